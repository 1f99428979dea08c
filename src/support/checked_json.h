#pragma once

#include <ingot/error.h>

#include <nlohmann/json.hpp>
#include <utility>

namespace ingot {

template <class T, class = void>
struct CheckedSerializer : nlohmann::adl_serializer<T> {};

template <class T>
  requires(std::is_enum_v<T> || (std::is_integral_v<T> && !std::is_same_v<T, bool>))
struct CheckedSerializer<T> : nlohmann::adl_serializer<T> {
  template <class Json>
  static void from_json(const Json& json, T& value) {
    bool fits = !json.is_number_float();
    if constexpr (std::is_integral_v<T>) {
      if (const auto* number = json.template get_ptr<const uint64_t*>()) {
        fits = std::in_range<T>(*number);
      } else if (const auto* negative = json.template get_ptr<const int64_t*>()) {
        fits = std::in_range<T>(*negative);
      }
    }
    if (!fits) throw ModelError(json.dump() + " is not a whole number in range");
    nlohmann::adl_serializer<T>::from_json(json, value);
  }
};

/// JSON that throws ModelError for a number that an integer cannot hold. The library's own would
/// just cast it, which is undefined for a large float.
using CheckedJson = nlohmann::basic_json<std::map, std::vector, std::string, bool, int64_t,
                                         uint64_t, double, std::allocator, CheckedSerializer>;

}  // namespace ingot

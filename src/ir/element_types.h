#pragma once

#include <ingot/tensor.h>

#include <bit>
#include <cmath>
#include <limits>
#include <type_traits>

/// The C++ type of each DType's elements, and what a Cast does between them.
namespace ingot::ir {

struct Boolean {
  uint8_t byte = 0;

  Boolean() = default;
  explicit Boolean(double value) : byte(value != 0) {}
  explicit operator double() const { return byte != 0; }
};

struct BFloat16 {
  uint16_t bits = 0;

  BFloat16() = default;
  explicit BFloat16(double value) {
    const auto wide = std::bit_cast<uint32_t>(static_cast<float>(value));
    const uint32_t to_even = 0x7fff + (wide >> 16 & 1);
    bits = std::isnan(value) ? 0x7fc0 : (wide + to_even) >> 16;
  }
  explicit operator double() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

template <class To, class From>
To convert(From value) {
  if constexpr (std::is_integral_v<To> && std::is_integral_v<From>) {
    return static_cast<To>(value);
  } else {
    const auto real = static_cast<double>(value);
    if constexpr (std::is_integral_v<To>) {
      using Limits = std::numeric_limits<To>;
      if (std::isnan(real)) return 0;
      if (real <= static_cast<double>(Limits::min())) return Limits::min();
      if (real >= static_cast<double>(Limits::max())) return Limits::max();
    }
    return static_cast<To>(real);
  }
}

/// Calls `use` with a value of the type's elements.
template <class Use>
void visit_type(DType dtype, Use use) {
  switch (dtype) {
    case DType::Bool:
      return use(Boolean{});
    case DType::I8:
      return use(int8_t{});
    case DType::U8:
      return use(uint8_t{});
    case DType::I16:
      return use(int16_t{});
    case DType::U16:
      return use(uint16_t{});
    case DType::I32:
      return use(int32_t{});
    case DType::U32:
      return use(uint32_t{});
    case DType::I64:
      return use(int64_t{});
    case DType::U64:
      return use(uint64_t{});
    case DType::F16:
      return use(_Float16{});
    case DType::BF16:
      return use(BFloat16{});
    case DType::F32:
      return use(float{});
    case DType::F64:
      return use(double{});
  }
}

}  // namespace ingot::ir

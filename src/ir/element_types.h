#pragma once

#include <ingot/tensor.h>

#include <algorithm>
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

/// E4M3FN, which has no infinity. Rounds to nearest even, and saturates.
struct Float8 {
  static constexpr double kLargest = 448;
  uint8_t bits = 0;

  Float8() = default;
  explicit Float8(double value) : bits(std::signbit(value) ? kSign : 0) {
    if (std::isnan(value)) {
      bits |= kNan;
      return;
    }
    const double magnitude = std::min(std::abs(value), kLargest);
    const int exponent = std::max(std::ilogb(magnitude), kLowestExponent);
    const auto steps = static_cast<int>(std::nearbyint(std::ldexp(magnitude, 3 - exponent)));
    bits |= 8 * (exponent - kLowestExponent) + steps;
  }
  explicit operator double() const {
    const int code = bits & ~kSign;
    const int binade = std::max(code / 8 - 1, 0);
    const double magnitude =
        code == kNan ? NAN : std::ldexp(code - 8 * binade, binade + kLowestExponent - 3);
    return bits & kSign ? -magnitude : magnitude;
  }

 private:
  static constexpr int kSign = 0x80;
  static constexpr int kNan = 0x7f;
  static constexpr int kLowestExponent = -6;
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
    case DType::F8:
      return use(Float8{});
  }
}

}  // namespace ingot::ir

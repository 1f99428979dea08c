#pragma once

#include "ir/element_types.h"

/// Scalar arithmetic in the elements' own types.
namespace ingot::cpu {

/// Calls `use` with a value of the type in which `dtype` does arithmetic, if it does any.
template <class Use>
void visit_arithmetic(DType dtype, Use use) {
  ir::visit_type(dtype == DType::Bool ? DType::U8 : dtype, [&]<class T>(T value) {
    if constexpr (std::is_integral_v<T> || std::is_same_v<T, float> || std::is_same_v<T, double>) {
      use(value);
    }
  });
}

template <class Use>
void visit_bits(DType dtype, Use use) {
  const size_t size = size_of(dtype);
  if (size == 1) return use(uint8_t{});
  if (size == 2) return use(uint16_t{});
  return size == 4 ? use(uint32_t{}) : use(uint64_t{});
}

// Integers wrap, so they add and multiply as unsigned ones.
template <class T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;

template <class T>
T plus(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) + static_cast<Wrapping<T>>(b));
}

template <class T>
T times(T a, T b) {
  return static_cast<T>(static_cast<Wrapping<T>>(a) * static_cast<Wrapping<T>>(b));
}

/// Whether `a` displaces `b` as the largest or smallest so far. The first NaN beats all.
template <bool kLargest, class T>
bool beats(T a, T b) {
  return !(kLargest ? a <= b : a >= b) && !std::isnan(b);
}

}  // namespace ingot::cpu

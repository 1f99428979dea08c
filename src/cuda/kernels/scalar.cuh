// The scalar operations of the IR, under their own names.
#pragma once

#include "bytes.cuh"

DEVICE f32 infinity() { return bitcast<f32>(0x7f800000); }

DEVICE f32 fast_exp2(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

constexpr f32 kLog2E = 1.4426950408889634f;

namespace op {

// Integers wrap, so they are computed without sign.
template <class T>
DEVICE auto wrapping(T x) {
  if constexpr (kIsReal<T>) {
    return x;
  } else if constexpr (sizeof(T) == 8) {
    return static_cast<u64>(x);
  } else {
    return static_cast<u32>(x);
  }
}

#define UNARY(name, ...)   \
  template <class T>       \
  DEVICE T name(T x) {     \
    return T(__VA_ARGS__); \
  }
#define BINARY(name, ...)   \
  template <class T>        \
  DEVICE T name(T a, T b) { \
    return T(__VA_ARGS__);  \
  }
#define REAL(name, function)                          \
  DEVICE f32 name(f32 x) { return ::function##f(x); } \
  DEVICE f64 name(f64 x) { return ::function(x); }    \
  UNARY(name, ::function(f64(x)))

// clang-format off
REAL(floor_, floor) REAL(ceil_, ceil) REAL(round_, rint) REAL(sqrt_, sqrt) REAL(rsqrt_, rsqrt)
REAL(exp_, exp) REAL(log_, log) REAL(sin_, sin) REAL(cos_, cos) REAL(tan_, tan) REAL(asin_, asin)
REAL(acos_, acos) REAL(atan_, atan) REAL(sinh_, sinh) REAL(cosh_, cosh) REAL(tanh_, tanh)
REAL(asinh_, asinh) REAL(acosh_, acosh) REAL(atanh_, atanh) REAL(erf_, erf)

UNARY(neg_, -wrapping(x))
UNARY(abs_, x <= T(0) ? 0 - wrapping(x) : wrapping(x))
UNARY(sign_, x != x ? x : T((x > T(0)) - (x < T(0))))
UNARY(not_, ~x)
UNARY(sigmoid_, 1 / (1 + exp_(-x)))
UNARY(gelu_, x / 2 * (1 + erf_(x * T(0.7071067811865476))))
BINARY(add_, wrapping(a) + wrapping(b))
BINARY(sub_, wrapping(a) - wrapping(b))
BINARY(mul_, wrapping(a) * wrapping(b))
BINARY(min_, a != a || a < b ? a : b)
BINARY(max_, a != a || a > b ? a : b)
BINARY(and_, a & b)
BINARY(or_, a | b)
BINARY(xor_, a ^ b)
BINARY(shift_left_, u64(b) < 8 * sizeof(T) ? wrapping(a) << b : 0)
BINARY(shift_right_, u64(b) < 8 * sizeof(T) ? a >> b : a < T(0) ? -1 : 0)
    // clang-format on

    DEVICE bool not_(bool x) {
  return !x;
}
DEVICE f32 abs_(f32 x) { return fabsf(x); }
/// Never contracted with a sum, so that coordinates round as they do on the CPU.
DEVICE f32 exact_mul_(f32 a, f32 b) { return __fmul_rn(a, b); }

DEVICE f32 min_(f32 a, f32 b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE f32 max_(f32 a, f32 b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

template <class T>
DEVICE T div_(T a, T b) {
  if constexpr (!kIsReal<T>) {
    if (b == T(0)) return 0;
    if (b < T(0) && b == T(-1)) return neg_(a);
  }
  return a / b;
}

template <class T>
DEVICE T rem_(T a, T b) {
  if constexpr (kIsReal<T>) {
    return fmod(a, b);
  } else {
    return b == T(0) ? T(0) : sub_(a, mul_(div_(a, b), b));
  }
}

template <class T>
DEVICE T floor_div_(T a, T b) {
  if (u64(a) >> 31 == 0 && (u64(b) - 1) >> 31 == 0) return T(u32(a) / u32(b));
  return T(div_(a, b) - (rem_(a, b) != T(0) && (a < T(0)) != (b < T(0))));
}

template <class T>
DEVICE T pow_(T a, T b) {
  if constexpr (kIsReal<T>) {
    return pow(a, b);
  } else {
    if (b < T(0) && abs_(a) != T(1)) return 0;
    T power = 1;
    for (u64 bits = abs_(b); bits != 0; bits >>= 1, a = mul_(a, a)) {
      if (bits & 1) power = mul_(power, a);
    }
    return power;
  }
}

template <class T>
DEVICE bool is_nan_(T x) {
  return x != x;
}
template <class T>
DEVICE bool equal_(T a, T b) {
  return a == b;
}
template <class T>
DEVICE bool less_(T a, T b) {
  return a < b;
}
template <class T>
DEVICE bool less_equal_(T a, T b) {
  return a <= b;
}
template <class T>
DEVICE T select_(bool condition, T yes, T no) {
  return condition ? yes : no;
}

DEVICE i64 check_index_(i64 index, i64 extent, Faults* faults) {
  if (index >= -extent && index < extent) return index < 0 ? index + extent : index;
  faults->bad_index = 1;
  return 0;
}

// For results that are stored in 16 bits, whose rounding exceeds the error of these.

DEVICE f32 fast_exp_(f32 x) { return fast_exp2(x * kLog2E); }

DEVICE f32 fast_sigmoid_(f32 x) {
  f32 y = 1 + fast_exp_(-x);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
  return y;
}

/// erf(x / sqrt(2)) as the tanh of a fitted odd polynomial.
DEVICE f32 fast_gelu_(f32 x) {
  const f32 square = fminf(x * x, 49.0f);
  f32 y = x * (0.7975079f + square * (0.03700565f - square * 0.0003515168f));
  asm("tanh.approx.f32 %0, %0;" : "+f"(y));
  return fmaf(0.5f * x, y, 0.5f * x);
}

}  // namespace op

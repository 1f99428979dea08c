#include "ir/scalar_math.h"

#include <fmt/format.h>
#include <ingot/error.h>

#include <cmath>
#include <numbers>

#include "ir/elements.h"

namespace ingot::ir {
namespace {

[[noreturn]] void undefined(ScalarOp op, DType dtype) {
  throw Error(fmt::format("{} is not defined for {}", name_of(op), name_of(dtype)));
}

int64_t wrapped(uint64_t bits) { return static_cast<int64_t>(bits); }

int64_t power(int64_t base, int64_t exponent, bool is_signed) {
  if (is_signed && exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t result = 1;
  auto factor = static_cast<uint64_t>(base);
  for (auto bits = static_cast<uint64_t>(exponent); bits != 0; bits >>= 1) {
    if (bits & 1) result *= factor;
    factor *= factor;
  }
  return wrapped(result);
}

int64_t divide(ScalarOp op, int64_t a, int64_t b, bool is_signed) {
  if (b == 0) return 0;
  const __int128 dividend = is_signed ? __int128{a} : __int128{static_cast<uint64_t>(a)};
  const __int128 divisor = is_signed ? __int128{b} : __int128{static_cast<uint64_t>(b)};
  const __int128 remainder = dividend % divisor;
  if (op == ScalarOp::Rem) return static_cast<int64_t>(remainder);
  const bool lower = op == ScalarOp::FloorDiv && remainder != 0 && (remainder < 0) != (divisor < 0);
  return static_cast<int64_t>(dividend / divisor - (lower ? 1 : 0));
}

}  // namespace

double apply(ScalarOp op, DType dtype, double a, double b) {
  using enum ScalarOp;
  switch (op) {
    case Neg:
      return -a;
    case Abs:
      return std::abs(a);
    case Sign:
      return a > 0 ? 1 : (a < 0 ? -1 : a);
    case Floor:
      return std::floor(a);
    case Ceil:
      return std::ceil(a);
    case Round:
      return std::nearbyint(a);
    case Sqrt:
      return std::sqrt(a);
    case Rsqrt:
      return 1 / std::sqrt(a);
    case Exp:
      return std::exp(a);
    case Log:
      return std::log(a);
    case Sin:
      return std::sin(a);
    case Cos:
      return std::cos(a);
    case Tan:
      return std::tan(a);
    case Asin:
      return std::asin(a);
    case Acos:
      return std::acos(a);
    case Atan:
      return std::atan(a);
    case Sinh:
      return std::sinh(a);
    case Cosh:
      return std::cosh(a);
    case Tanh:
      return std::tanh(a);
    case Asinh:
      return std::asinh(a);
    case Acosh:
      return std::acosh(a);
    case Atanh:
      return std::atanh(a);
    case Erf:
      return std::erf(a);
    case Sigmoid:
      return 1 / (1 + std::exp(-a));
    case Gelu:
      return a / 2 * (1 + std::erf(a / std::numbers::sqrt2));
    case IsNan:
      return std::isnan(a);
    case Add:
      return a + b;
    case Sub:
      return a - b;
    case Mul:
      return a * b;
    case Div:
      return a / b;
    case Rem:
      return std::fmod(a, b);
    case Pow:
      return std::pow(a, b);
    case Min:
      return a < b || std::isnan(a) ? a : b;
    case Max:
      return a > b || std::isnan(a) ? a : b;
    case Equal:
      return a == b;
    case Less:
      return a < b;
    case LessEqual:
      return a <= b;
    default:
      undefined(op, dtype);
  }
}

int64_t apply(ScalarOp op, DType dtype, int64_t a, int64_t b) {
  using enum ScalarOp;
  const bool is_signed = is_signed_integer(dtype);
  const auto x = static_cast<uint64_t>(a);
  const auto y = static_cast<uint64_t>(b);
  const bool is_negative = is_signed && a < 0;
  const bool is_less = is_signed ? a < b : x < y;
  switch (op) {
    case Neg:
      return wrapped(-x);
    case Abs:
      return is_negative ? wrapped(-x) : a;
    case Sign:
      return is_negative ? -1 : a != 0;
    case Not:
      return dtype == DType::Bool ? a == 0 : ~a;
    case Add:
      return wrapped(x + y);
    case Sub:
      return wrapped(x - y);
    case Mul:
      return wrapped(x * y);
    case Div:
    case FloorDiv:
    case Rem:
      return divide(op, a, b, is_signed);
    case Pow:
      return power(a, b, is_signed);
    case Min:
      return is_less ? a : b;
    case Max:
      return is_less ? b : a;
    case And:
      return a & b;
    case Or:
      return a | b;
    case Xor:
      return a ^ b;
    case ShiftLeft:
      return y < 64 ? wrapped(x << y) : 0;
    case ShiftRight:
      if (y >= 64) return is_negative ? -1 : 0;
      return is_signed ? a >> y : wrapped(x >> y);
    case Equal:
      return a == b;
    case Less:
      return is_less;
    case LessEqual:
      return is_less || a == b;
    case CheckIndex:
      if (a < -b || a >= b) {
        throw InputError(fmt::format("index {} is out of range for an axis of extent {}", a, b));
      }
      return a < 0 ? a + b : a;
    default:
      undefined(op, dtype);
  }
}

ScalarOp combiner_of(ReduceOp op) {
  switch (op) {
    case ReduceOp::Sum:
      return ScalarOp::Add;
    case ReduceOp::Prod:
      return ScalarOp::Mul;
    case ReduceOp::Min:
    case ReduceOp::ArgMin:
      return ScalarOp::Min;
    default:
      return ScalarOp::Max;
  }
}

}  // namespace ingot::ir

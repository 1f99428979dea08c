#include "ir/symbolic_map.h"

#include <bit>
#include <cmath>

namespace ingot::ir {
namespace {

using Number = SymbolicNumber;
using Result = std::optional<Number>;

/// F32 holds every integer below this, and rounds no quotient of two of them to a whole number.
constexpr int64_t kExactInFloat = int64_t{1} << 24;

class Arithmetic {
 public:
  Arithmetic(bool may_guard, Derivations* derivations)
      : may_guard_(may_guard), derivations_(derivations) {}

  Result apply(ScalarOp op, const Number& a, const Number& b, DType dtype) const {
    using enum ScalarOp;
    if (op == Floor) return Number{a.numerator / a.denominator};
    if (op == Ceil) return Number{ceil_div(a.numerator, a.denominator)};
    if (op == Cast && !is_float(dtype) && dtype != DType::Bool) {
      return truncated(a.numerator, a.denominator);
    }
    if (a.is_rounded || b.is_rounded) return std::nullopt;

    // Both over one denominator.
    const Dim x = a.numerator * b.denominator;
    const Dim y = b.numerator * a.denominator;
    const Dim common = a.denominator * b.denominator;
    switch (op) {
      case Cast:
        return dtype == DType::Bool ? truth(is_equal(x, 0), false) : a;
      case Neg:
        return Number{-x, common};
      case Abs:
        return choose(is_less(x, 0), {-x, common}, a);
      case Add:
        return Number{x + y, common};
      case Sub:
        return Number{x - y, common};
      case Mul:
        return Number{a.numerator * b.numerator, common};
      case Div:
        return is_float(dtype) ? float_quotient(x, y) : truncated(x, y);
      case FloorDiv:
        return Number{x / y};
      case Rem:
        return remainder(x, y, common);
      case Min:
        if (derives(common)) return Number{derivations_->smaller(x, y)};
        return choose(is_less(y, x), b, a);
      case Max:
        if (derives(common)) return Number{derivations_->larger(x, y)};
        return choose(is_less(x, y), b, a);
      case Equal:
        return truth(is_equal(x, y), true);
      case Less:
        return truth(is_less(x, y), true);
      case LessEqual:
        return truth(is_less(y, x), false);
      default:
        return std::nullopt;
    }
  }

  /// Whether the type holds the number without wrapping or further rounding.
  bool fits(const Number& x, DType dtype) const {
    if (dtype == DType::I64 || dtype == DType::Bool) return true;
    if (dtype == DType::F32 || dtype == DType::F64) {
      return is_within(x.numerator, -kExactInFloat, kExactInFloat) &&
             is_within(x.denominator, 0, kExactInFloat);
    }
    return dtype == DType::I32 && is_within(x.numerator, INT32_MIN, INT32_MAX);
  }

 private:
  bool derives(const Dim& denominator) const { return derivations_ && denominator.is(1); }

  std::optional<bool> is_less(const Dim& a, const Dim& b) const {
    const bool is_plain = is_nonnegative(a - b) || is_nonnegative(b - a - 1);
    return is_plain || may_guard_ ? std::optional(a < b) : std::nullopt;
  }

  std::optional<bool> is_equal(const Dim& a, const Dim& b) const {
    const bool is_plain = same(a, b) || is_nonnegative(a - b - 1) || is_nonnegative(b - a - 1);
    return is_plain || may_guard_ ? std::optional(a == b) : std::nullopt;
  }

  bool is_within(const Dim& x, int64_t low, int64_t end) const {
    return is_less(x, low) == false && is_less(x, end) == true;
  }

  static Result choose(std::optional<bool> condition, const Number& yes, const Number& no) {
    return condition ? Result(*condition ? yes : no) : std::nullopt;
  }

  static Result truth(std::optional<bool> answer, bool wanted) {
    return answer ? Result({*answer == wanted ? 1 : 0}) : std::nullopt;
  }

  Result truncated(const Dim& a, const Dim& b) const {
    if (is_multiple(a, b) && is_less(0, b) == true) return Number{a / b};
    const std::optional<bool> a_is_negative = is_less(a, 0);
    const std::optional<bool> b_is_negative = is_less(b, 0);
    if (!a_is_negative || !b_is_negative) return std::nullopt;
    return Number{*a_is_negative == *b_is_negative ? a / b : -(-a / b)};
  }

  Result remainder(const Dim& a, const Dim& b, const Dim& denominator) const {
    const Result quotient = is_less(0, b) == true ? truncated(a, b) : std::nullopt;
    return quotient ? Result({a - quotient->numerator * b, denominator}) : std::nullopt;
  }

  Result float_quotient(const Dim& a, const Dim& b) const {
    if (is_less(0, b) != true) return std::nullopt;
    if (is_multiple(a, b)) return Number{a / b};
    return Number{a, b, !b.is_static() || !std::has_single_bit(static_cast<uint64_t>(b.hint()))};
  }

  bool may_guard_;
  Derivations* derivations_;
};

}  // namespace

std::optional<SymbolicNumber> symbolic_float(double value) {
  constexpr int64_t kFinestFraction = 256;
  if (!(std::abs(value) < kExactInFloat)) return std::nullopt;
  for (int64_t denominator = 1; denominator <= kFinestFraction; denominator *= 2) {
    const double numerator = value * static_cast<double>(denominator);
    if (numerator == std::trunc(numerator)) {
      return Number{static_cast<int64_t>(numerator), denominator};
    }
  }
  return std::nullopt;
}

std::optional<SymbolicNumber> symbolic_map(ScalarOp op, std::span<const SymbolicNumber> operands,
                                           DType dtype, bool may_guard, Derivations* derivations) {
  if (op == ScalarOp::Select) return operands[operands[0].numerator.is(0) ? 2 : 1];
  if (operands[0].formula || operands.back().formula) return std::nullopt;
  const Arithmetic arithmetic(may_guard, derivations);
  const Result result =
      arithmetic.apply(op, operands[0], operands.size() > 1 ? operands[1] : Number{}, dtype);
  return result && arithmetic.fits(*result, dtype) ? result : std::nullopt;
}

}  // namespace ingot::ir

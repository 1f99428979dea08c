// Rules that make scalar arithmetic cheaper.

#include <algorithm>
#include <cmath>
#include <numbers>

#include "passes/match.h"
#include "passes/rules.h"

namespace ingot::passes {

using namespace ir;
using enum ScalarOp;

namespace {

bool is_near(double value, double wanted) { return std::abs(value - wanted) < 1e-6; }

bool survives(DType from, DType through) {
  if (from == DType::Bool) return true;
  return is_float(from) == is_float(through) && size_of(through) > size_of(from);
}

/// The x in `1 + erf(x / sqrt(2))`.
Value gelu_gate_argument(const Value& gate) {
  const WithConstant sum = with_constant(Add, gate);
  if (!sum || !is_filled_with(sum.constant, 1) || !sum.x->is(Erf)) return nullptr;
  const Scaled argument = unscaled(sum.x->inputs[0]);
  return is_near(argument.factor, 1 / std::numbers::sqrt2) ? argument.x : nullptr;
}

}  // namespace

Value drop_cast_round_trip(const Value& node, const Rewriter& /*context*/) {
  if (node->is(Bitcast) && node->inputs[0]->is(Bitcast)) {
    return bitcast(node->inputs[0]->inputs[0], node->dtype);
  }
  if (!node->is(Cast) || !node->inputs[0]->is(Cast)) return nullptr;
  const Value& x = node->inputs[0]->inputs[0];
  return x->dtype == node->dtype && survives(x->dtype, node->inputs[0]->dtype) ? x : nullptr;
}

Value expand_power(const Value& node, const Rewriter& context) {
  if (!node->is(Pow)) return nullptr;
  const Value& x = node->inputs[0];
  const std::optional<double> exponent = uniform_value(node->inputs[1]);
  if (exponent == 2) return x * x;
  if (!is_float(node->dtype)) return nullptr;
  if (exponent == 0.5) return unary(Sqrt, x);
  if (exponent == -1) return scalar(1, x->dtype) / x;
  if (!context.may_round()) return nullptr;
  if (exponent == -0.5) return unary(Rsqrt, x);
  return exponent == 3 ? x * x * x : nullptr;
}

Value recognize_gelu(const Value& node, const Rewriter& /*context*/) {
  // The half may stand on the product or on either factor.
  const Scaled outer = unscaled(node);
  if (!outer.x->is(Mul)) return nullptr;
  for (int side : {0, 1}) {
    const Scaled gate = unscaled(outer.x->inputs[side]);
    const Value x = gelu_gate_argument(gate.x);
    if (!x) continue;
    const Value& other = outer.x->inputs[1 - side];
    const Scaled linear = other == x ? Scaled{x} : unscaled(other);
    if (linear.x == x && outer.factor * gate.factor * linear.factor == 0.5) return unary(Gelu, x);
  }
  return nullptr;
}

Value add_negated_constant(const Value& node, const Rewriter& /*context*/) {
  if (!node->is(Sub) || !is_float(node->dtype) || !is_fixed(node->inputs[1])) return nullptr;
  return node->inputs[0] + unary(Neg, node->inputs[1]);
}

Value multiply_by_reciprocal(const Value& node, const Rewriter& context) {
  if (!node->is(Div) || !is_float(node->dtype) || !context.may_round()) return nullptr;
  const Value& x = node->inputs[0];
  const Value& divisor = node->inputs[1];
  const Value& small = unbroadcast(divisor);
  if (small->is(Sqrt)) return broadcast(x * unary(Rsqrt, small->inputs[0]), node->shape);
  if (small == divisor && !divisor->is_constant) return nullptr;
  const Value reciprocal = scalar(1, x->dtype) / divisor;
  const std::optional<double> number = uniform_value(reciprocal);
  return number && !std::isnormal(static_cast<float>(*number)) ? nullptr : x * reciprocal;
}

Value combine_constants(const Value& node, const Rewriter& context) {
  for (ScalarOp op : {Add, Mul}) {
    const WithConstant outer = with_constant(op, node);
    if (!outer || !context.has_one_user(outer.x) || !context.is_noisy(outer.x)) continue;
    const WithConstant inner = with_constant(op, outer.x);
    if (!inner) continue;
    const Value both = map(op, {inner.constant, outer.constant});
    if (stored_size(both) <= std::max(stored_size(inner.constant), stored_size(outer.constant))) {
      return map(op, {inner.x, both});
    }
  }
  return nullptr;
}

Value combine_biases(const Value& node, const Rewriter& context) {
  if (!node->is(Add)) return nullptr;
  const WithConstant a = with_constant(Add, node->inputs[0]);
  const WithConstant b = with_constant(Add, node->inputs[1]);
  const auto is_free = [&](const Value& x) {
    return context.has_one_user(x) && context.is_noisy(x);
  };
  if (!a || !b || !std::ranges::all_of(node->inputs, is_free) || !is_per_channel(a.constant) ||
      !is_per_channel(b.constant)) {
    return nullptr;
  }
  return a.x + b.x + (a.constant + b.constant);
}

}  // namespace ingot::passes

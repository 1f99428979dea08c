// Rules that keep tensors in 8 bits between layers, and shorten the arithmetic from one layer's
// sums to the next one's levels.

#include <algorithm>
#include <cmath>

#include "ir/elements.h"
#include "ir/levels.h"
#include "passes/match.h"
#include "passes/quantized.h"
#include "passes/rules.h"
#include "passes/weights.h"

namespace ingot::passes {

using namespace ir;
using enum ScalarOp;

namespace {

/// How many maps may lie between an anchor and a scale that goes into its own.
constexpr int kLongestEpilogue = 6;

bool is_lookup(const Value& x) { return is_table_lookup(*unbroadcast(x)); }

/// Known before the call, though perhaps looked up by position during it.
bool is_offset(const Value& x) { return is_fixed(x) || is_lookup(x); }

WithConstant with_offset(const Value& node) {
  if (!node->is(Add) || is_offset(node->inputs[0]) == is_offset(node->inputs[1])) return {};
  const int offset = is_offset(node->inputs[0]) ? 0 : 1;
  return {node->inputs[1 - offset], node->inputs[offset]};
}

/// Whether x counts steps of a grid: it is an 8-bit anchor's sums, or levels less their zero.
bool counts_steps(const Value& x) {
  if (x->is(Cast) && x->inputs[0]->dtype == DType::I32) return true;
  return x->is_8_bit_anchor() || is_dequantizing(*x);
}

bool is_positive(const Value& x) {
  const auto* known = unbroadcast(x)->as<prim::Constant>();
  return known != nullptr && std::ranges::all_of(to_reals(known->tensor), [](double number) {
           return number > 0 && std::isfinite(number);
         });
}

/// `x * factor`, if constants that x has anyway can take in the factor.
Value absorb(const Value& x, const Value& factor, const Rewriter& context, int reach) {
  if (is_filled_with(x, 0)) return x;
  if (is_offset(x)) return is_per_channel(factor) ? x * factor : nullptr;
  if (const WithConstant scaled = with_constant(Mul, x); scaled && counts_steps(scaled.x)) {
    // A residual is dequantised by each of its readers anyway.
    const bool is_residual = reach < kLongestEpilogue && is_dequantizing(*x);
    const bool is_free = context.has_one_user(x) || is_residual;
    return is_free && is_per_channel(factor) ? scaled.x * (scaled.constant * factor) : nullptr;
  }
  if (reach == 0 || !context.has_one_user(x)) return nullptr;
  if (!x->is(Add) && !((x->is(Max) || x->is(Min)) && is_positive(factor))) return nullptr;
  const Value a = absorb(x->inputs[0], factor, context, reach - 1);
  const Value b = a ? absorb(x->inputs[1], factor, context, reach - 1) : nullptr;
  return b ? map_like(x, {a, b}) : nullptr;
}

/// `cast(product) * scale + bias`, for one reader.
struct ScaledProduct {
  Value product;
  Value scale;
  Value bias;
};

/// Only of an 8-bit projection whose operand can be written into a concatenation.
ScaledProduct match_scaled_product(const Value& node, const Rewriter& context) {
  const WithConstant biased = with_constant(Add, node);
  const Value& unbiased = biased ? biased.x : node;
  const WithConstant scaled = with_constant(Mul, unbiased);
  if (!scaled) return {};
  const Value& product = scaled.x->is(Cast) ? scaled.x->inputs[0] : scaled.x;
  const auto has_one_user = [&](const Value& x) { return context.has_one_user(x); };
  if (!has_constant_matrix(product) || !product->is_8_bit_anchor() ||
      !std::ranges::all_of(std::array{node, unbiased, scaled.x, product}, has_one_user) ||
      !can_lie_in_concat(product->inputs[0], context)) {
    return {};
  }
  return {product, scaled.constant, biased ? biased.constant : full(node->shape, 0)};
}

/// Whether two scales differ by no more than their own rounding.
bool are_tied(const Value& a, const Value& b) {
  const Value quotient = a / b;
  const auto* ratios = unbroadcast(quotient)->as<prim::Constant>();
  return ratios != nullptr && std::ranges::all_of(to_reals(ratios->tensor), [](double ratio) {
           return std::abs(ratio - 1) < 5e-7;
         });
}

bool reads_levels(const Value& x) {
  return x->is_strided_view() || x->is<prim::Pad>() ? reads_levels(x->inputs[0])
                                                    : is_dequantizing(*x);
}

bool picks_extreme(const Value& node) {
  const auto* pool = node->as<prim::Reduce>();
  return pool != nullptr && (pool->op == ReduceOp::Max || pool->op == ReduceOp::Min);
}

Value quantize_attention(const Quantized& q, const plan::Target& target) {
  if (!target.attention_stores_8_bits) return nullptr;
  prim::Attention attributes = *q.x->as<prim::Attention>();
  attributes.result_type = q.dtype;
  attributes.result_scale = 1 / q.scale;
  attributes.result_zero = q.zero;
  const std::vector<Value>& x = q.x->inputs;
  const OriginScope origin(q.x->origin);
  return attention(x[0], x[1], x[2], x.size() > 3 ? x[3] : nullptr, attributes);
}

/// A scale for each channel of an attention's result, as smoothing leaves, goes to its values.
Value scale_values(const Value& node, const Rewriter& context) {
  const WithConstant scaled = with_constant(Mul, node);
  if (!scaled || !scaled.x->is<prim::Attention>() || !context.has_one_user(scaled.x) ||
      !is_uniform_along(scaled.constant, 1)) {
    return nullptr;
  }
  std::vector<Value> operands = scaled.x->inputs;
  operands[2] = operands[2] * unbroadcast(scaled.constant);
  return rebuild(scaled.x, std::move(operands));
}

/// Quantises the operands of a node that only picks among their elements.
Value quantize_operands(const Quantized& q, const Rewriter& context) {
  const Value& x = q.x;
  std::vector<Value> operands = x->inputs;
  const bool is_pool = picks_extreme(x) && !is_float(q.dtype) && context.has_one_user(operands[0]);
  if (is_pool || x->is<prim::Gather>()) {
    // The operand may be far larger. That costs nothing where a kernel computes it anyway, or
    // where it is levels already.
    if (!context.is_noisy(operands[0]) && (is_fixed(operands[0]) || !reads_levels(operands[0])))
      return nullptr;
    operands[0] = q.of(operands[0]);
  } else if (x->is<prim::Reshape, prim::Transpose, prim::Window, prim::Pad, prim::Concat>()) {
    for (Value& operand : operands) operand = q.of(operand);
  } else {
    return nullptr;
  }
  return rebuild(x, std::move(operands));
}

}  // namespace

Value keep_levels(const Value& node, const Rewriter& /*context*/) {
  const Quantized q = match_quantized(node);
  const Dequantized x = q ? match_dequantized(q.x) : Dequantized();
  constexpr double kLargestScale = 0x1p100;  // Beyond which a real value could overflow.
  const bool is_same_grid = x && x.levels->dtype == q.dtype && is_filled_with(x.zero, q.zero) &&
                            is_filled_with(x.scale, q.scale) && q.scale < kLargestScale;
  return is_same_grid ? x.levels : nullptr;
}

Value quantize_early(const Value& node, const Rewriter& context) {
  const Quantized q = match_quantized(node);
  if (!q || !context.has_one_user(q.x)) return nullptr;
  if (const Value unscaled = scale_values(q.x, context)) return q.of(unscaled);
  return q.x->is<prim::Attention>() ? quantize_attention(q, context.target())
                                    : quantize_operands(q, context);
}

Value map_into_table(const Value& node, const Rewriter& /*context*/) {
  if (!node->is<prim::Map>()) return nullptr;
  const auto lookup = std::ranges::find_if(node->inputs, is_lookup);
  if (lookup == node->inputs.end() || node->is(CheckIndex)) return nullptr;
  const Value& rows = unbroadcast(*lookup);
  const Value& table = unbroadcast(rows->inputs[0]);
  std::vector<Value> operands;
  for (const Value& x : node->inputs) {
    if (x != *lookup && !(is_fixed(x) && is_per_channel(x))) return nullptr;
    operands.push_back(x == *lookup ? table : channels_of(x));
  }
  const Value mapped = map_like(node, std::move(operands));
  return broadcast(gather(mapped, rows->inputs[1], rows->as<prim::Gather>()->axis), node->shape);
}

Value join_offsets(const Value& node, const Rewriter& context) {
  const WithConstant outer = with_constant(Add, node);
  if (!outer || !is_per_channel(outer.constant) || !context.has_one_user(outer.x)) return nullptr;
  const WithConstant inner = with_offset(outer.x);
  if (!inner || !is_lookup(inner.constant) || !context.is_noisy(inner.x)) return nullptr;
  return inner.x + (inner.constant + outer.constant);
}

Value scale_sums_first(const Value& node, const Rewriter& context) {
  const WithConstant scaled = with_constant(Mul, node);
  if (!scaled || node->dtype != DType::F32 || !scaled.x->is(Cast) ||
      !is_per_channel(scaled.constant) || !context.has_one_user(scaled.x)) {
    return nullptr;
  }
  const Value& whole = scaled.x->inputs[0];
  const WithConstant sum = with_offset(whole);
  if (!sum || !sum.x->is_8_bit_anchor() || !context.has_one_user(whole)) return nullptr;
  return cast(sum.x, DType::F32) * scaled.constant +
         cast(sum.constant, DType::F32) * scaled.constant;
}

Value absorb_scale(const Value& node, const Rewriter& context) {
  const WithConstant scaled = with_constant(Mul, node);
  if (!scaled || node->dtype != DType::F32 || !context.is_noisy(scaled.x)) return nullptr;
  return absorb(scaled.x, scaled.constant, context, kLongestEpilogue);
}

Value add_levels_at_once(const Value& node, const Rewriter& context) {
  if (!node->is(Add) || node->dtype != DType::F32) return nullptr;
  const ScaledProduct a = match_scaled_product(node->inputs[0], context);
  const ScaledProduct b = match_scaled_product(node->inputs[1], context);
  if (!a.product || !b.product || !are_tied(a.scale, b.scale)) return nullptr;
  const std::vector<Value>& first = a.product->inputs;
  const std::vector<Value>& second = b.product->inputs;
  if (first[0]->dtype != second[0]->dtype ||
      (first[1]->shape[1] + second[1]->shape[1]).hint() > kMostTerms) {
    return nullptr;
  }
  const Value product = matmul_for(a.product, concat({first[0], second[0]}, node->rank() - 1),
                                   concat({first[1], second[1]}, 1));
  if (!context.target().multiplies_8_bits(*unbroadcast(product))) return nullptr;
  return cast(product, DType::F32) * a.scale + (a.bias + b.bias);
}

Value drop_saturated_clamp(const Value& node, const Rewriter& /*context*/) {
  const Quantized q = match_quantized(node);
  if (!q || is_float(q.dtype)) return nullptr;
  const Scaled real = unscaled(q.x);
  const double lowest = q.dtype == DType::U8 ? 0 : -128;
  const auto level_of = [&](const WithConstant& bound) {
    return std::nearbyint(uniform_value(bound.constant).value_or(NAN) * real.factor / q.scale) +
           q.zero;
  };
  // Either bound may come first.
  const std::function<Value(const Value&)> without = [&](const Value& x) -> Value {
    const WithConstant floor = with_constant(Max, x);
    const WithConstant ceiling = with_constant(Min, x);
    if (floor && level_of(floor) <= lowest) return floor.x;
    if (ceiling && level_of(ceiling) >= lowest + 255) return ceiling.x;
    const WithConstant& bound = floor ? floor : ceiling;
    const bool has_another = bound && bound.x->is(floor ? Min : Max) && x == real.x;
    const Value inner = has_another ? without(bound.x) : nullptr;
    return inner ? map_like(x, {inner, bound.constant}) : nullptr;
  };
  const Value x = real.factor > 0 && !q.x->is(Div) ? without(real.x) : nullptr;
  return x ? q.of(real.factor == 1 ? x : x * real.factor) : nullptr;
}

}  // namespace ingot::passes

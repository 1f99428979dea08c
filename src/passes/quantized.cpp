#include "passes/quantized.h"

#include <algorithm>
#include <cmath>

#include "ir/elements.h"
#include "passes/match.h"

namespace ingot::passes {

using namespace ir;
using enum ScalarOp;

namespace {

/// How many views may lie between a dequantisation and its reader.
constexpr int kReach = 12;

bool widens_levels(const Node& node) {
  return node.is(Cast) && node.dtype == DType::F32 && holds_levels(node.inputs[0]->dtype);
}

bool is_level_of(DType dtype, const Value& zero) {
  const Node* source = zero.get();
  while (source->is_strided_view()) source = source->inputs[0].get();
  if (is_float(dtype)) return false;
  if (widens_levels(*source)) return source->inputs[0]->dtype == dtype;
  const auto* known = source->as<prim::Constant>();
  if (known == nullptr) return false;
  const std::vector<double> numbers = to_reals(known->tensor);
  return to_reals(from_reals(dtype, known->tensor.shape(), numbers)) == numbers;
}

Dequantized match_centred(const Value& node, const Value& scale) {
  const bool has_zero = node->is(Sub);
  const Value& wide = has_zero ? node->inputs[0] : node;
  if (!widens_levels(*wide)) return {};
  const Value& levels = wide->inputs[0];
  if (has_zero && !is_level_of(levels->dtype, node->inputs[1])) return {};
  return {levels, has_zero ? node->inputs[1] : full(node->shape, 0), scale};
}

Dequantized padded(const Value& node, const Dequantized& x) {
  const std::optional<double> zero = uniform_value(x.zero);
  if (!zero || !is_filled_with(node->inputs[1], 0)) return {};
  for (int axis = 0; axis < node->rank(); ++axis) {
    if (!same(node->shape[axis], x.scale->shape[axis]) && !is_uniform_along(x.scale, axis)) {
      return {};
    }
  }
  return {pad(x.levels, node->as<prim::Pad>()->before, padding_after(*node),
              scalar(*zero, x.levels->dtype)),
          full(node->shape, *zero), broadcast(unbroadcast(x.scale), node->shape)};
}

Dequantized match_dequantized(const Value& node, int reach) {
  if (node->is(Mul)) {
    const Dequantized x = match_centred(node->inputs[0], node->inputs[1]);
    return x ? x : match_centred(node->inputs[1], node->inputs[0]);
  }
  if (node->is<prim::Map>()) return match_centred(node, full(node->shape, 1));
  if (reach == 0 ||
      !node->is<prim::Reshape, prim::Transpose, prim::Slice, prim::Broadcast, prim::Pad>()) {
    return {};
  }
  const Dequantized x = match_dequantized(node->inputs[0], reach - 1);
  if (!x) return {};
  if (node->is<prim::Pad>()) return padded(node, x);
  return {rebuild(node, {x.levels}), rebuild(node, {x.zero}), rebuild(node, {x.scale})};
}

}  // namespace

Dequantized match_dequantized(const Value& node) {
  return node->dtype == DType::F32 ? match_dequantized(node, kReach) : Dequantized();
}

Value Quantized::of(const Value& other) const {
  Value y = scale == 1 ? other : other / scale;
  if (!is_float(dtype)) y = unary(Round, y);
  return cast(zero == 0 ? y : y + zero, dtype);
}

Quantized match_quantized(const Value& node) {
  if (!node->is(Cast) || !holds_levels(node->dtype) || node->inputs[0]->dtype != DType::F32) {
    return {};
  }
  Quantized result{node->inputs[0], node->dtype};
  Value& x = result.x;
  if (!is_float(node->dtype)) {
    if (const WithConstant sum = with_constant(Add, x)) {
      const std::optional<double> zero = uniform_value(sum.constant);
      if (!zero || !is_level_of(node->dtype, sum.constant)) return {};
      result.zero = *zero;
      x = sum.x;
    }
    if (!x->is(Round)) return {};
    x = x->inputs[0];
  }
  if (const auto scale = x->is(Div) ? uniform_value(x->inputs[1]) : std::nullopt) {
    if (*scale <= 0 || !std::isnormal(static_cast<float>(*scale))) return {};
    result.scale = *scale;
    x = x->inputs[0];
  }
  return result;
}

bool is_dequantizing(const Node& node) {
  const Node* x = &node;
  for (int steps = 0; steps < 2 && (x->is(Mul) || x->is(Add) || x->is(Sub)); ++steps) {
    if (is_fixed(x->inputs[0]) == is_fixed(x->inputs[1])) return false;
    x = x->inputs[is_fixed(x->inputs[0]) ? 1 : 0].get();
  }
  return widens_levels(*x);
}

}  // namespace ingot::passes

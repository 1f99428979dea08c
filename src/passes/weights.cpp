// Rules that move arithmetic into constant weights.

#include "passes/weights.h"

#include <algorithm>
#include <cmath>

#include "ir/elements.h"
#include "passes/match.h"
#include "passes/rules.h"

namespace ingot::passes {

using namespace ir;
using enum ScalarOp;

namespace {

/// Whether x was just scaled by a statistic of its rows, and so suits a narrow type.
bool is_normalized(const Value& x) {
  return x->is(Mul) && std::ranges::any_of(x->inputs, [](const Value& factor) {
           return factor->is<prim::Broadcast>() && factor->inputs[0]->is(Rsqrt);
         });
}

}  // namespace

bool can_absorb(const Value& anchor, const Value& scale, const plan::Target& target) {
  if (!is_float(anchor->dtype) || anchor->is_8_bit_anchor() || !anchor->inputs[1]->is_constant ||
      !is_per_channel(scale)) {
    return false;
  }
  const bool is_narrow = target.float_type(*anchor) == DType::F16;
  const auto* known = unbroadcast(scale)->as<prim::Constant>();
  if (!known) return !is_narrow;
  double largest = 0;
  for (double value : to_reals(known->tensor)) largest = std::max(largest, std::abs(value));
  const double limit = is_narrow ? 0x1p7 : 0x1p40;
  return largest >= 1 / limit && largest <= limit;
}

bool can_sum_rows(const Value& node, const plan::Target& target) {
  return target.matmul_row_moments && is_projection(node) && !node->is_constant &&
         node->dtype == DType::F32 && size_of(target.float_type(*node)) == 2;
}

bool can_lie_in_concat(const Value& x, const Rewriter& context) {
  const Value& source = x->is<prim::Reshape>() ? x->inputs[0] : x;
  return source->is<prim::Map, prim::Reduce, prim::Conv>() && context.is_noisy(x) &&
         is_multiple(x->shape.back(), context.target().row_alignment_of(x->dtype));
}

Value put_weights_right(const Value& node, const Rewriter& /*context*/) {
  if (!node->is<prim::MatMul>() || node->rank() < 2 || !is_fixed(node->inputs[0])) return nullptr;
  const Value& w = node->inputs[0];
  const Value& x = node->inputs[1];
  for (int axis = 0; axis < w->rank() - 2; ++axis) {
    if (!is_uniform_along(w, axis)) return nullptr;
  }
  if (is_fixed(x) || x->dtype != w->dtype) return nullptr;
  return broadcast(swap_last_axes(matmul(x, w)), node->shape);
}

Value fold_output_scale(const Value& node, const Rewriter& context) {
  const WithConstant scaled = with_constant(Mul, node);
  if (!scaled || !context.has_one_user(scaled.x)) return nullptr;
  const WithConstant biased = with_constant(Add, scaled.x);
  const Value& anchor = biased ? biased.x : scaled.x;
  if (!(is_projection(anchor) || anchor->is<prim::Conv>()) || !context.has_one_user(anchor) ||
      !can_absorb(anchor, scaled.constant, context.target())) {
    return nullptr;
  }
  const Value& w = anchor->inputs[1];
  const Value scale =
      reshape(channels_of(scaled.constant), with_extent(Shape(w->rank(), 1), 0, w->shape[0]));
  const Value y = rebuild(anchor, {anchor->inputs[0], w * scale});
  return biased ? y + biased.constant * scaled.constant : y;
}

Value fold_norm_affine(const Value& node, const Rewriter& context) {
  if (!is_projection(node)) return nullptr;
  std::vector<Value> views;
  Value x = node->inputs[0];
  for (; keeps_rows(x) && context.has_one_user(x); x = x->inputs[0]) views.push_back(x);
  if (!context.has_one_user(x)) return nullptr;

  const WithConstant shifted = with_constant(Add, x);
  if (shifted && (!is_per_channel(shifted.constant) || !context.has_one_user(shifted.x)))
    return nullptr;
  const WithConstant scaled = with_constant(Mul, shifted ? shifted.x : x);
  if (!scaled || !is_normalized(scaled.x) || !can_absorb(node, scaled.constant, context.target())) {
    return nullptr;
  }
  x = scaled.x;
  for (auto view = views.rbegin(); view != views.rend(); ++view) x = rebuild(*view, {x});
  const Value& w = node->inputs[1];
  const Value y = matmul(x, w * channels_of(scaled.constant));
  return shifted ? y + matmul(channels_of(shifted.constant), w) : y;
}

Value project_constant_apart(const Value& node, const Rewriter& context) {
  if (!is_projection(node) || !is_float(node->dtype)) return nullptr;
  // Pays where x is in memory anyway, and the sum would have to be as well.
  const WithConstant sum = with_constant(Add, node->inputs[0]);
  if (!sum || context.has_one_user(sum.x) || is_per_channel(sum.constant)) return nullptr;
  const Value& w = node->inputs[1];
  if (w->shape[0].hint() > w->shape[1].hint() || !context.is_noisy(sum.x)) return nullptr;
  return matmul(sum.x, w) + matmul(sum.constant, w);
}

Value merge_projections(const Value& node, const Rewriter& context) {
  if (!is_projection(node) || !is_float(node->dtype) || !context.has_one_user(node->inputs[0])) {
    return nullptr;
  }
  const WithConstant biased = with_constant(Add, node->inputs[0]);
  const Value& first = biased ? biased.x : node->inputs[0];
  const plan::Target& target = context.target();
  if (!is_projection(first) || !context.has_one_user(first) ||
      (biased && !is_per_channel(biased.constant)) ||
      target.float_type(*first) != target.float_type(*node)) {
    return nullptr;
  }
  const Value& w = node->inputs[1];
  const auto outer = static_cast<double>(w->shape[0].hint());
  const auto middle = static_cast<double>(w->shape[1].hint());
  const auto inner = static_cast<double>(first->inputs[1]->shape[1].hint());
  const double rows = static_cast<double>(node->size().hint()) / outer;
  // With few rows, the time goes into reading the weights.
  const double extra_weights = inner * outer - middle * (inner + outer);
  if (2 * std::max(rows, 256.0) * extra_weights > target.flops_per_launch) return nullptr;

  const Value y = matmul(first->inputs[0], matmul(w, swap_last_axes(first->inputs[1])));
  return biased ? y + matmul(biased.constant, w) : y;
}

Value project_sum_at_once(const Value& node, const Rewriter& context) {
  if (!node->is(Add) || !is_float(node->dtype)) return nullptr;
  std::vector<Value> products;
  std::vector<Value> biases;
  for (const Value& term : node->inputs) {
    const WithConstant biased = with_constant(Add, term);
    const Value& product = products.emplace_back(biased ? biased.x : term);
    if (biased) biases.push_back(biased.constant);
    if (!is_projection(product) || !context.has_one_user(term) || !context.has_one_user(product))
      return nullptr;
    if (!can_lie_in_concat(product->inputs[0], context)) return nullptr;
  }
  const Value& a = products[0];
  const Value& b = products[1];
  if (context.target().float_type(*a) != context.target().float_type(*b)) return nullptr;
  Value sum = matmul_for(a, concat({a->inputs[0], b->inputs[0]}, node->rank() - 1),
                         concat({a->inputs[1], b->inputs[1]}, 1));
  for (const Value& bias : biases) sum = sum + bias;
  return sum;
}

}  // namespace ingot::passes

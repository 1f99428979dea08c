// Finds attention in the pieces that exporters write.

#include <algorithm>
#include <cmath>

#include "passes/match.h"
#include "passes/quantized.h"
#include "passes/rules.h"

namespace ingot::passes {

using namespace ir;
using enum ScalarOp;

namespace {

/// How many nodes may lie between the two products, or between a scale and a product.
constexpr int kReach = 8;
/// Adding this much to a score leaves nothing of it, just as replacing the score does.
constexpr double kMasked = -1e9;

const Value& unreshaped(const Value& x) { return x->is<prim::Reshape>() ? x->inputs[0] : x; }

/// The operand of a reduction of the last axis, from the broadcast result.
Value reduced_row(const Value& x, ReduceOp op) {
  const Value& small = unbroadcast(x);
  const auto* reduce = small->as<prim::Reduce>();
  if (!reduce || reduce->op != op || reduce->axes != std::vector{x->rank() - 1}) return nullptr;
  return small->inputs[0];
}

Value softmax_argument(const Value& x) {
  if (!x->is(Div)) return nullptr;
  const Value& powers = x->inputs[0];
  if (!powers->is(Exp) || reduced_row(x->inputs[1], ReduceOp::Sum) != powers) return nullptr;
  const Value& shifted = powers->inputs[0];
  if (!shifted->is(Sub)) return nullptr;
  const Value& scores = shifted->inputs[0];
  return reduced_row(shifted->inputs[1], ReduceOp::Max) == scores ? scores : nullptr;
}

/// The x in `is_nan(x) ? 0 : x`.
Value nan_to_zero_argument(const Value& node) {
  if (!node->is(Select) || !node->inputs[0]->is(IsNan)) return nullptr;
  const Value& x = node->inputs[2];
  return node->inputs[0]->inputs[0] == x && is_filled_with(node->inputs[1], 0) ? x : nullptr;
}

/// `scale * row_scale * product + bias`. The tensors, which may be null, have the shape of the node
/// that this describes.
struct Scores {
  Value product;
  double scale = 1;
  Value row_scale;
  Value bias;
};

/// The scores of `node`, given those of its operand at `position`.
std::optional<Scores> extend(Scores scores, const Value& node, int position) {
  if (node->is<prim::Reshape>()) {
    for (Value* x : {&scores.row_scale, &scores.bias}) {
      if (*x) *x = reshape(*x, node->shape);
    }
    return scores;
  }
  if (node->is(Select)) {
    const std::optional<double> fill = uniform_value(node->inputs[3 - position]);
    if (!fill || !(*fill <= kMasked)) return std::nullopt;
    std::vector<Value> operands = node->inputs;
    operands[position] = scores.bias ? scores.bias : scalar(0);
    scores.bias = broadcast(map(Select, operands), node->shape);
    return scores;
  }
  const Value& other = node->inputs[1 - position];
  if (node->is(Add) || node->is(Sub)) {
    const Value term = node->is(Sub) ? unary(Neg, other) : other;
    scores.bias = scores.bias ? scores.bias + term : term;
    return scores;
  }
  const Value factor = node->is(Div) ? scalar(1) / other : other;
  if (const std::optional<double> number = uniform_value(factor)) {
    scores.scale *= *number;
  } else if (is_uniform_along(factor, factor->rank() - 1)) {
    scores.row_scale = scores.row_scale ? scores.row_scale * factor : factor;
  } else {
    return std::nullopt;
  }
  if (scores.bias) scores.bias = scores.bias * factor;
  return scores;
}

bool may_carry_scores(const Node& node, int position) {
  if (node.is<prim::Reshape>()) {
    const Value& x = node.inputs[0];
    return node.rank() > 0 && x->rank() > 0 && same(node.shape.back(), x->shape.back());
  }
  if (node.is(Sub) || node.is(Div)) return position == 0;
  return node.is(Add) || node.is(Mul) || (node.is(Select) && position > 0);
}

std::optional<Scores> match_scores(const Value& node, int reach) {
  if (node->is<prim::MatMul>())
    return node->is_constant ? std::nullopt : std::optional(Scores{node});
  for (int position = 0; position < std::ssize(node->inputs) && reach > 0; ++position) {
    if (!may_carry_scores(*node, position)) continue;
    std::optional<Scores> scores = match_scores(node->inputs[position], reach - 1);
    if (scores && (scores = extend(*scores, node, position))) return scores;
  }
  return std::nullopt;
}

/// Takes out the multiplications by positive numbers that only views follow.
Scaled without_scales(const Value& node, int reach) {
  if (reach == 0) return {node};
  if (node->is_strided_view()) {
    const Scaled inner = without_scales(node->inputs[0], reach - 1);
    return {rebuild(node, {inner.x}), inner.factor};
  }
  // A scale far from 1 may be what keeps the operand within the range of a narrow type.
  const Scaled outer = unscaled(node);
  if (outer.x == node || !(outer.factor >= 1.0 / 64 && outer.factor <= 64)) return {node};
  if (match_dequantized(node)) return {node};
  const Scaled inner = without_scales(outer.x, reach - 1);
  return {inner.x, inner.factor * outer.factor};
}

Shape batch_of(const Value& x) { return {x->shape.begin(), x->shape.end() - 2}; }

Shape appended(Shape batch, const Value& matrix) {
  batch.insert(batch.end(), matrix->shape.end() - 2, matrix->shape.end());
  return batch;
}

/// The right operand of a MatMul with the batch axes of its result.
Value batched_right(const Value& product) {
  return broadcast(product->inputs[1], appended(batch_of(product), product->inputs[1]));
}

/// `mixing` [batch.., queries, keys] times `values` [batch.., e, keys] as attention, if it is that.
Value fuse_attention(const Value& mixing, const Value& values, const Rewriter& context) {
  const Value& shares = unreshaped(mixing);
  const Value guarded = nan_to_zero_argument(shares);
  const Value argument = softmax_argument(guarded ? guarded : shares);
  if (!argument || !context.has_one_user(shares)) return nullptr;
  const std::optional<Scores> scores = match_scores(argument, kReach);
  if (!scores || scores->product->rank() < 2) return nullptr;
  const Value& product = scores->product;
  if (!same(appended({}, product), appended({}, mixing))) return nullptr;

  Scaled q = without_scales(product->inputs[0], kReach);
  const Scaled k = without_scales(batched_right(product), kReach);
  const double scale = scores->scale * q.factor * k.factor;
  if (!(scale > 0) || !std::isfinite(scale)) return nullptr;
  if (scores->row_scale) {
    const Value rows = slice(scores->row_scale, argument->rank() - 1, 0, 1);
    q.x = q.x * reshape(rows, with_extent(product->shape, product->rank() - 1, 1));
  }

  Shape batch = batch_of(product);
  const Dim heads = batch.size() > 1 ? batch.back() : 1;
  if (batch.size() > 1) batch.pop_back();
  const auto by_head = [&](const Value& x) {
    return reshape(x, appended({ir::product(batch), heads}, x));
  };
  const auto by_token = [&](const Value& x) { return transpose(by_head(x), {0, 2, 1, 3}); };
  const Value bias = scores->bias ? by_head(reshape(scores->bias, product->shape)) : nullptr;
  const auto attend = [&](int64_t multiple) {
    const auto operand = [&](const Value& x) {
      const Value tokens = by_token(x);
      const Dim& depth = tokens->shape[3];
      return pad(tokens, Shape(4, 0), {0, 0, 0, depth.is_static() ? -depth % multiple : 0},
                 scalar(0));
    };
    return attention(operand(q.x), operand(k.x), operand(swap_last_axes(values)), bias,
                     {.scale = scale, .zero_if_masked = guarded && bias});
  };
  Value fused = attend(1);
  const Dim depth = fused->shape[3];
  if (!context.target().has_attention(*fused)) fused = attend(context.target().row_alignment);
  if (!context.target().has_attention(*fused)) return nullptr;
  const Value result = transpose(slice(fused, 3, 0, depth), {0, 2, 1, 3});
  return reshape(result, appended(batch_of(mixing), result));
}

}  // namespace

Value recognize_attention(const Value& node, const Rewriter& context) {
  if (!node->is<prim::MatMul>() || node->inputs[0]->dtype != DType::F32 || node->rank() < 2)
    return nullptr;
  const auto may_be_shares = [](const Value& x) {
    return unreshaped(x)->is(Div) || unreshaped(x)->is(Select);
  };
  if (may_be_shares(node->inputs[0]))
    return fuse_attention(node->inputs[0], batched_right(node), context);
  // Convolutional networks keep the channels first, and so multiply the other way round.
  if (!may_be_shares(node->inputs[1])) return nullptr;
  const Value fused = fuse_attention(batched_right(node), node->inputs[0], context);
  return fused ? swap_last_axes(fused) : nullptr;
}

}  // namespace ingot::passes

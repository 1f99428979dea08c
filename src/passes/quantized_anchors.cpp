// Rules that choose between 8-bit anchors and those of floats.

#include "ir/levels.h"
#include "passes/match.h"
#include "passes/quantized.h"
#include "passes/rules.h"

namespace ingot::passes {

using namespace ir;

namespace {

/// So many products of 8-bit integers add up exactly in F32.
constexpr int64_t kExactTerms = 512;

Dim terms_of(const Value& anchor) {
  const Shape& w = anchor->inputs[1]->shape;
  return anchor->is<prim::Conv>() ? product(std::span(w).subspan(1)) : w.back();
}

/// x with extent 1 on the axes from `first` on, if it does not vary along them.
Value first_along(const Value& x, int first) {
  const Value small = uniform_value(x) ? full(x->shape, *uniform_value(x)) : x;
  Shape shape = x->shape;
  for (int axis = first; axis < x->rank(); ++axis) {
    if (!is_uniform_along(small, axis)) return nullptr;
    shape[axis] = 1;
  }
  return broadcast(unbroadcast(small), shape);
}

/// An operand whose zero and scale are the same for all the terms of each sum.
struct Factor {
  Levels levels;
  Value scale;

  explicit operator bool() const { return scale != nullptr; }
};

Factor factor_of(const Value& operand, int first_summed_axis) {
  const Dequantized x = match_dequantized(operand);
  const Value zero = x ? first_along(x.zero, first_summed_axis) : nullptr;
  if (!zero) return {};
  return {{x.levels, is_filled_with(zero, 0) ? nullptr : cast(zero, DType::I32)},
          first_along(x.scale, first_summed_axis)};
}

Value same_product(const Value& anchor, const Value& x, const Value& w) {
  const auto* attributes = anchor->as<prim::Conv>();
  return attributes != nullptr ? conv(x, w, *attributes) : matmul(x, w);
}

Value convolve(Levels x, const Levels& w, prim::Conv attributes, const plan::Target& target) {
  // `space_to_depth` copies such an input anyway, so padding it with its zero costs nothing.
  constexpr int64_t kFewChannels = 4;
  if (x.zero && target.conv_channel_multiple > 1 && x.values->shape.back().hint() <= kFewChannels) {
    x.values = pad_for(attributes, x.values, cast(x.zero, x.values->dtype));
  }
  return centred_conv(x, w, std::move(attributes));
}

Value sum_of_halves(const Dim& length, const std::function<Value(Dim, Dim)>& part) {
  constexpr int64_t kAligned = 16;
  const int64_t whole = length.specialize();
  const int64_t half = whole < 2 * kAligned ? whole / 2 : whole / (2 * kAligned) * kAligned;
  return part(0, half) + part(half, whole - half);
}

Value halve_channels(const Value& anchor) {
  const Value& x = anchor->inputs[0];
  const Value& w = anchor->inputs[1];
  const int64_t groups = anchor->is<prim::Conv>() ? anchor->as<prim::Conv>()->groups : 1;
  const int last = x->rank() - 1;
  Shape by_group = with_extent(x->shape, last, groups);
  by_group.push_back(w->shape.back());
  return sum_of_halves(w->shape.back(), [&](const Dim& start, const Dim& count) {
    const Value part = groups == 1 ? slice(x, last, start, count)
                                   : reshape(slice(reshape(x, by_group), last + 1, start, count),
                                             with_extent(x->shape, last, count * groups));
    return same_product(anchor, part, slice(w, w->rank() - 1, start, count));
  });
}

Value halve_kernel(const Value& anchor) {
  const Value& w = anchor->inputs[1];
  prim::Conv attributes = *anchor->as<prim::Conv>();
  const Value x = pad_for(attributes, anchor->inputs[0], scalar(0, anchor->inputs[0]->dtype));
  int axis = 1;
  while (w->shape[axis] == 1) ++axis;
  const int64_t dilation = attributes.dilations[axis - 1];
  return sum_of_halves(w->shape[axis], [&](const Dim& start, const Dim& count) {
    const Dim length = x->shape[axis] - (w->shape[axis] - count) * dilation;
    return conv(slice(x, axis, start * dilation, length), slice(w, axis, start, count), attributes);
  });
}

}  // namespace

Value multiply_levels(const Value& node, const Rewriter& context) {
  const auto* attributes = node->as<prim::Conv>();
  if (attributes != nullptr ? attributes->transposed : !node->is<prim::MatMul>()) return nullptr;
  const Value& a = node->inputs[0];
  const Value& b = node->inputs[1];
  const Factor x = factor_of(a, attributes != nullptr ? 0 : a->rank() - 1);
  const Factor w = x ? factor_of(b, attributes != nullptr ? 1 : b->rank() - 1) : Factor();
  if (!w) return nullptr;
  const bool is_real = is_float(x.levels.values->dtype);
  if (is_real != is_float(w.levels.values->dtype) || (!is_real && terms_of(node) > kMostTerms)) {
    return nullptr;
  }
  const Levels weights = is_real ? w.levels : as_signed(w.levels);
  // Between two activations, the kernels that sum the rows cost more than 8 bits save.
  if (!b->is_constant && (x.levels.zero || weights.zero)) return nullptr;
  Value sums = same_product(node, x.levels.values, weights.values);
  if (!unbroadcast(sums)->is_anchor() || !context.target().multiplies_8_bits(*unbroadcast(sums))) {
    return nullptr;
  }
  if (!is_real) {
    sums = attributes != nullptr ? convolve(x.levels, weights, *attributes, context.target())
                                 : centred_matmul(x.levels, weights);
  }
  const bool is_batched = attributes == nullptr && b->rank() > 2;
  const Value columns = is_batched ? swap_last_axes(w.scale) : reshape(w.scale, {b->shape[0]});
  return cast(sums, DType::F32) * (x.scale * columns);
}

Value multiply_levels_as_floats(const Value& node, const Rewriter& context) {
  if (!node->is_8_bit_anchor() || context.target().multiplies_8_bits(*node)) return nullptr;
  if (node->dtype == DType::I32 && terms_of(node) > kExactTerms) {
    return node->inputs[1]->shape.back() > 1 ? halve_channels(node) : halve_kernel(node);
  }
  const Value sums =
      same_product(node, cast(node->inputs[0], DType::F32), cast(node->inputs[1], DType::F32));
  return node->dtype == DType::F32 ? sums : cast(unary(ScalarOp::Round, sums), node->dtype);
}

}  // namespace ingot::passes

// Rules that turn convolutions into simpler anchors.

#include <algorithm>

#include "passes/match.h"
#include "passes/rules.h"

namespace ingot::passes {

using namespace ir;

namespace {

/// With fewer channels than this, a convolution's rows are too short to read well in place.
constexpr int64_t kFewChannels = 16;

bool all_are(const std::vector<int64_t>& values, int64_t wanted) {
  return std::ranges::count(values, wanted) == std::ssize(values);
}

/// An ungrouped convolution in which each pixel meets one tap of the kernel: its windows tile.
bool is_tiled(const Value& node) {
  const auto* conv = node->as<prim::Conv>();
  if (!conv || conv->groups != 1 || !all_are(conv->pads_before, 0) ||
      !all_are(conv->pads_after, 0)) {
    return false;
  }
  for (int i = 0; i < node->rank() - 2; ++i) {
    const Dim& taps = node->inputs[1]->shape[i + 1];
    const bool is_one_window = !conv->transposed && same(taps, node->inputs[0]->shape[i + 1]);
    if (!(taps.is(conv->strides[i]) || is_one_window) || (conv->dilations[i] != 1 && !taps.is(1))) {
      return false;
    }
  }
  return true;
}

/// Merges the axes from `first` on.
Value flatten_from(const Value& x, int first) {
  Shape shape(x->shape.begin(), x->shape.begin() + first);
  shape.push_back(product(std::span(x->shape).subspan(first)));
  return reshape(x, shape);
}

}  // namespace

Value fold_padding(const Value& node, const Rewriter& /*context*/) {
  const auto* original = node->as<prim::Conv>();
  if (!original || original->transposed) return nullptr;
  const Value& padded = node->inputs[0];
  const auto* pad = padded->as<prim::Pad>();
  if (!pad || !is_filled_with(padded->inputs[1], 0)) return nullptr;

  prim::Conv attributes = *original;
  const std::vector<Dim> after = padding_after(*padded);
  for (int axis = 0; axis < node->rank(); ++axis) {
    const Dim& before = pad->before[axis];
    if (before.is(0) && after[axis].is(0)) continue;
    if (axis == 0 || axis == node->rank() - 1 || !before.is_static() || !after[axis].is_static()) {
      return nullptr;
    }
    attributes.pads_before[axis - 1] += before.hint();
    attributes.pads_after[axis - 1] += after[axis].hint();
  }
  return conv(padded->inputs[0], node->inputs[1], attributes);
}

Value pointwise_conv_to_matmul(const Value& node, const Rewriter& /*context*/) {
  if (!is_tiled(node)) return nullptr;
  const Value& w = node->inputs[1];
  if (!same(w->size(), w->shape[0] * w->shape.back())) return nullptr;
  return matmul(node->inputs[0], flatten_from(w, 1));
}

Value patch_conv_to_matmul(const Value& node, const Rewriter& /*context*/) {
  if (!is_tiled(node) || node->as<prim::Conv>()->transposed) return nullptr;
  const Value& x = node->inputs[0];
  const Value& w = node->inputs[1];
  const int rank = node->rank();
  if (std::ranges::equal(std::span(x->shape).subspan(1), std::span(w->shape).subspan(1),
                         [](const Dim& a, const Dim& b) { return same(a, b); })) {
    return reshape(matmul(flatten_from(x, 1), flatten_from(w, 1)), node->shape);
  }
  if (x->shape.back().hint() >= kFewChannels) return nullptr;

  // [n, rows, taps, columns, taps, c] becomes [n, rows, columns, one patch].
  Shape covered = x->shape;
  Shape split = {x->shape[0]};
  std::vector<int> order = {0};
  for (int axis = 1; axis < rank - 1; ++axis) {
    covered[axis] = node->shape[axis] * w->shape[axis];
    split.insert(split.end(), {node->shape[axis], w->shape[axis]});
    order.push_back(2 * axis - 1);
  }
  split.push_back(x->shape.back());

  // A patch keeps the order in which it lies in memory.
  std::vector<int> w_order = identity_order(rank);
  if (x->is<prim::Transpose>()) std::rotate(w_order.begin() + 1, w_order.end() - 1, w_order.end());
  for (int axis : std::span(w_order).subspan(1)) {
    order.push_back(axis == rank - 1 ? 2 * axis - 1 : 2 * axis);
  }
  const Value whole = slice(x, Shape(rank, 0), std::vector<int64_t>(rank, 1), covered);
  return matmul(flatten_from(transpose(reshape(whole, split), order), rank - 1),
                flatten_from(transpose(w, w_order), 1));
}

Value tiling_conv_to_matmul(const Value& node, const Rewriter& /*context*/) {
  if (!is_tiled(node) || !node->as<prim::Conv>()->transposed) return nullptr;
  const Value& x = node->inputs[0];
  const int spatial = node->rank() - 2;

  // Each pixel gives a tile: [n, rows, columns, taps, taps, o].
  std::vector<int> w_order = identity_order(node->rank());
  std::rotate(w_order.begin(), w_order.begin() + 1, w_order.end() - 1);
  const Value w = transpose(node->inputs[1], w_order);
  const std::span tile(w->shape.begin(), w->shape.end() - 1);
  Shape tiles(x->shape.begin(), x->shape.end() - 1);
  tiles.insert(tiles.end(), tile.begin(), tile.end());
  const Value y = reshape(matmul(x, reshape(w, {product(tile), w->shape.back()})), tiles);

  std::vector<int> order = {0};
  for (int axis = 1; axis <= spatial; ++axis) {
    order.push_back(axis);
    order.push_back(spatial + axis);
  }
  order.push_back(2 * spatial + 1);
  return reshape(transpose(y, order), node->shape);
}

}  // namespace ingot::passes

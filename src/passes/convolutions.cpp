// Rules that turn convolutions into simpler anchors.

#include <algorithm>
#include <bit>
#include <numeric>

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

/// The first `blocks` blocks along each spatial axis, as [n, blocks.., place in the block.., c].
Value in_blocks(const Value& x, const Shape& blocks, const std::vector<int64_t>& sizes) {
  const int spatial = x->rank() - 2;
  Shape covered = x->shape;

  Shape split = {x->shape[0]};
  std::vector<int> order(2 * spatial + 2, 2 * spatial + 1);
  order[0] = 0;
  for (int i = 0; i < spatial; ++i) {
    covered[i + 1] = blocks[i] * sizes[i];
    split.insert(split.end(), {blocks[i], sizes[i]});
    order[1 + i] = 2 * i + 1;
    order[1 + spatial + i] = 2 * i + 2;
  }
  split.push_back(x->shape.back());
  const Value whole = slice(x, Shape(x->rank(), 0), std::vector<int64_t>(x->rank(), 1), covered);
  return transpose(reshape(whole, split), order);
}

/// A kernel in blocks of the strides, filled up with zeros.
Value kernel_in_blocks(const Value& w, const std::vector<int64_t>& strides, int64_t more_channels) {
  Shape blocks;
  Shape after(w->rank(), more_channels);
  after[0] = 0;
  for (size_t i = 0; i < strides.size(); ++i) {
    blocks.push_back(ceil_div(w->shape[i + 1], strides[i]));
    after[i + 1] = blocks[i] * strides[i] - w->shape[i + 1];
  }
  return in_blocks(pad(w, Shape(w->rank(), 0), after, scalar(0, w->dtype)), blocks, strides);
}

prim::Conv plain_conv(int spatial) {
  const std::vector<int64_t> ones(spatial, 1);
  const std::vector<int64_t> zeros(spatial, 0);
  return {ones, ones, zeros, zeros};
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

Value frames_to_batch(const Value& node, const Rewriter& /*context*/) {
  const auto* whole = node->as<prim::Conv>();
  if (!whole || node->rank() != 5 || !node->inputs[1]->shape[1].is(1) || whole->strides[0] != 1 ||
      whole->pads_before[0] != 0 || whole->pads_after[0] != 0) {
    return nullptr;
  }
  prim::Conv flat = *whole;
  for (auto* by_axis : {&flat.strides, &flat.dilations, &flat.pads_before, &flat.pads_after}) {
    by_axis->erase(by_axis->begin());
  }
  const auto merged = [](const Value& x) {
    return reshape(x, {x->shape[0] * x->shape[1], x->shape[2], x->shape[3], x->shape[4]});
  };
  return reshape(conv(merged(node->inputs[0]), merged(node->inputs[1]), flat), node->shape);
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

  // A patch keeps the order in which it lies in memory.
  const Shape kernel(w->shape.begin() + 1, w->shape.end() - 1);
  if (!product(kernel).is_static()) return nullptr;
  const auto flatten_patch = [&](const Value& y, int first) {
    std::vector<int> order = identity_order(y->rank());
    if (x->is<prim::Transpose>()) std::rotate(order.begin() + first, order.end() - 1, order.end());
    return flatten_from(transpose(y, order), first);
  };
  const Shape blocks(node->shape.begin() + 1, node->shape.end() - 1);
  return matmul(flatten_patch(in_blocks(x, blocks, specialize(kernel)), rank - 1),
                flatten_patch(w, 1));
}

Value space_to_depth(const Value& node, const Rewriter& context) {
  constexpr int64_t kMostChannels = 4;
  const auto* original = node->as<prim::Conv>();
  const int64_t multiple = context.target().conv_channel_multiple;
  if (!original || multiple == 1 || original->transposed || original->groups != 1 ||
      !all_are(original->dilations, 1) || !node->inputs[1]->is_constant) {
    return nullptr;
  }
  const Value& w = node->inputs[1];
  const std::vector<int64_t>& strides = original->strides;
  const int64_t block = product(to_shape(strides)).hint();
  const int64_t channels = w->shape.back().hint();
  const int64_t widened =
      std::max<int64_t>(std::bit_ceil<uint64_t>(channels), multiple / std::gcd(multiple, block));
  const int spatial = node->rank() - 2;
  if (block == 1 || widened > kMostChannels) return nullptr;

  const Value kernel = kernel_in_blocks(w, strides, widened - channels);
  Shape before(node->rank(), 0);
  Shape after = with_extent(before, spatial + 1, widened - channels);
  Shape blocks;
  for (int i = 0; i < spatial; ++i) {
    if (w->shape[i + 1].hint() < strides[i]) return nullptr;
    before[i + 1] = original->pads_before[i];
    after[i + 1] = original->pads_after[i] + kernel->shape[i + 1] * strides[i] - w->shape[i + 1];
    blocks.push_back(node->shape[i + 1] + kernel->shape[i + 1] - 1);
  }
  const Value x = in_blocks(pad(node->inputs[0], before, after, scalar(0, node->inputs[0]->dtype)),
                            blocks, strides);
  return reshape(
      conv(flatten_from(x, spatial + 1), flatten_from(kernel, spatial + 1), plain_conv(spatial)),
      node->shape);
}

Value merge_narrow_groups(const Value& node, const Rewriter& context) {
  constexpr int64_t kShortestRowBytes = 32;
  constexpr int64_t kMostChannels = 256;
  const auto* original = node->as<prim::Conv>();
  const plan::Target& target = context.target();
  if (!original || target.conv_channel_multiple == 1 || original->transposed ||
      original->groups == 1 || !node->inputs[1]->is_constant ||
      !node->inputs[1]->size().is_static()) {
    return nullptr;
  }
  const Value& w = node->inputs[1];
  const DType dtype = w->dtype == DType::F32 ? target.float_type(*node) : w->dtype;
  const int64_t groups = original->groups;
  const int64_t channels = w->shape.back().hint();
  const int64_t columns = w->shape[0].hint() / groups;
  const auto suits = [&](int64_t count, int64_t fewest_bytes) {
    return count * static_cast<int64_t>(size_of(dtype)) >= fewest_bytes &&
           count % target.row_alignment_of(dtype) == 0;
  };
  if (size_of(dtype) > 2 || channels * columns == 1 || suits(channels, kShortestRowBytes))
    return nullptr;
  int64_t merged = 2;
  while (merged < groups &&
         (groups % merged != 0 || !suits(merged * channels, 2 * kShortestRowBytes))) {
    ++merged;
  }
  if (merged * channels > kMostChannels) return nullptr;

  // The groups' kernels lie on the diagonal of a wider one.
  const Dim taps = w->size() / w->shape[0] / channels;
  const Value blocks = reshape(w, {groups / merged, merged, columns * taps, 1, channels});
  const Value is_diagonal = map(ScalarOp::Equal, {reshape(iota(merged), {merged, 1, 1, 1}),
                                                  reshape(iota(merged), {merged, 1})});
  prim::Conv attributes = *original;
  attributes.groups = groups / merged;
  return conv(node->inputs[0],
              reshape(select(is_diagonal, blocks, scalar(0, w->dtype)),
                      with_extent(w->shape, w->rank() - 1, merged * channels)),
              attributes);
}

Value transposed_conv_by_phases(const Value& node, const Rewriter& /*context*/) {
  const auto* original = node->as<prim::Conv>();
  if (!original || !original->transposed || original->groups != 1 ||
      !all_are(original->dilations, 1) || std::ranges::min(original->pads_before) < 0 ||
      !node->inputs[1]->size().is_static()) {
    return nullptr;
  }
  const std::vector<int64_t>& strides = original->strides;
  const int spatial = node->rank() - 2;

  // Each place in a block of the result, or phase, is a plain convolution by every stride-th tap.
  Value w = kernel_in_blocks(node->inputs[1], strides, 0);
  prim::Conv attributes = plain_conv(spatial);
  Shape starts(node->rank(), 0);
  for (int i = 0; i < spatial; ++i) {
    const int64_t taps = w->shape[i + 1].hint();
    w = slice(w, i + 1, taps - 1, taps, -1);
    const int64_t skipped = std::min(original->pads_before[i] / strides[i], taps - 1);
    const Dim overhang = (node->inputs[1]->shape[i + 1] - original->pads_after[i] - 1) / strides[i];
    attributes.pads_before[i] = taps - 1 - skipped;
    attributes.pads_after[i] = std::max<int64_t>(overhang.hint(), 0);
    starts[i + 1] = original->pads_before[i] - skipped * strides[i];
  }
  std::vector<int> phases_first = identity_order(w->rank());
  std::rotate(phases_first.begin(), phases_first.begin() + spatial + 1, phases_first.end() - 1);
  w = transpose(w, phases_first);
  const Shape tile(w->shape.begin(), w->shape.begin() + spatial + 1);
  Shape kernel(w->shape.begin() + spatial, w->shape.end());
  kernel[0] = product(tile);
  const Value y = conv(node->inputs[0], reshape(w, kernel), attributes);

  // [n, rows, columns, phases, phases, o] becomes [n, rows, phases, columns, phases, o].
  Shape tiles(y->shape.begin(), y->shape.end() - 1);
  tiles.insert(tiles.end(), tile.begin(), tile.end());
  std::vector<int> order = identity_order(2 * spatial + 2);
  Shape whole = node->shape;
  for (int i = 0; i < spatial; ++i) {
    order[2 * i + 1] = 1 + i;
    order[2 * i + 2] = 1 + spatial + i;
    whole[i + 1] = y->shape[i + 1] * strides[i];
  }
  return slice(reshape(transpose(reshape(y, tiles), order), whole), starts,
               std::vector<int64_t>(node->rank(), 1), node->shape);
}

}  // namespace ingot::passes

#include "onnx/ops/sampling.h"

#include "onnx/ops/window.h"

namespace ingot::onnx {
namespace {

/// One of the places that go into a sample. Its index is within range.
struct Tap {
  Value index;
  Value weight;
};
using Taps = std::vector<Tap>;

/// Of an index that may lie outside its axis.
Tap bounded_tap(Value index, Value weight, const Dim& extent, std::string_view padding,
                bool aligns_corners) {
  if (padding == "zeros") weight = select(is_inside(index, extent), weight, like(0, weight));
  if (padding == "reflection") {
    const Value period = maximum(number(aligns_corners ? 2 * extent - 2 : 2 * extent), number(1));
    index = modulo(index, period);
    index = minimum(index, period - index - (aligns_corners ? 0 : 1));
  }
  return {clamp_index(index, extent), weight};
}

Taps axis_taps(const Value& coordinate, const Dim& extent, std::string_view mode,
               std::string_view padding, bool aligns_corners = false) {
  // Far places stay far, and safe to convert to integers.
  const Value x = clamp(coordinate, -1e9, 1e9);
  if (mode == "nearest") {
    return {bounded_tap(cast(unary(ScalarOp::Round, x), DType::I64), like(1, x), extent, padding,
                        aligns_corners)};
  }
  const int radius = mode.ends_with("cubic") ? 2 : 1;
  const Value whole = floor(x);
  Taps taps;
  for (int offset = 1 - radius; offset <= radius; ++offset) {
    const Value distance = abs(x - whole - offset);
    taps.push_back(
        bounded_tap(cast(whole, DType::I64) + offset,
                    radius == 2 ? cubic_weight(distance, -0.75) : linear_weight(distance), extent,
                    padding, aligns_corners));
  }
  return taps;
}

/// Every pair of taps, as row-major positions in a space with one more axis.
Taps extended(const Taps& outer, const Taps& inner, const Dim& extent) {
  Taps taps;
  for (const Tap& a : outer) {
    for (const Tap& b : inner) {
      taps.push_back(
          {a.index * number(extent) + b.index, a.weight ? a.weight * b.weight : b.weight});
    }
  }
  return taps;
}

/// Combines the weighted rows of a matrix. The result has the taps' axes, and then the row's.
Value combine_rows(const Value& rows, const Taps& taps, ScalarOp combine = ScalarOp::Add) {
  Value result;
  for (const Tap& tap : taps) {
    const int rank = tap.index->rank();
    const Value source =
        reshape(rows, joined({{rows->shape[0]}, Shape(rank - 1, 1), {rows->shape[1]}}));
    const Value term = gather(source, unsqueeze(tap.index, rank), 0) *
                       cast(unsqueeze(tap.weight, tap.weight->rank()), rows->dtype);
    result = result ? map(combine, {result, term}) : term;
  }
  return result;
}

/// From [n, c, spatial..] to one row of channels for each place.
Value pixel_rows(const Value& x) { return merge_axes(channels_last(x), 0, x->rank() - 1); }

Outputs grid_sample(Op& op) {
  const Value& x = with_rank(op[0], 3, 6);
  const Value& grid = with_rank(op[1], x->rank());
  const int last = x->rank() - 1;
  const int count = x->rank() - 2;
  if (grid->shape[last] != count || grid->shape[0] != x->shape[0]) {
    fail("the grid {} does not suit the input {}", ir::text(grid->shape), ir::text(x->shape));
  }
  const std::string_view mode =
      op.choice("mode", {"linear", "bilinear", "nearest", "cubic", "bicubic"});
  const std::string_view padding = op.choice("padding_mode", {"zeros", "border", "reflection"});
  const bool aligns_corners = op.flag("align_corners");
  Taps taps = {{positions(x->shape[0], 0, last)}};
  for (int i = 0; i < count; ++i) {
    const Dim& extent = x->shape[i + 2];
    const Value unit = pick(grid, last, count - 1 - i) + 1;
    const Value place = aligns_corners ? unit / 2 * number(extent - 1, grid->dtype)
                                       : (unit * number(extent, grid->dtype) - 1) / 2;
    taps = extended(taps, axis_taps(place, extent, mode, padding, aligns_corners), extent);
  }
  return cast(channels_first(combine_rows(pixel_rows(as_float(x)), taps)), x->dtype);
}

Outputs affine_grid(Op& op) {
  const Value& theta = with_rank(op[0], 3);
  const Shape size = op.dims(1);
  const int count = static_cast<int>(size.size()) - 2;
  if (theta->shape[1] != count || theta->shape[2] != count + 1)
    fail("theta does not suit the size {}", ir::text(size));
  const auto column = [&](int position) {
    return reshape(pick(theta, 2, position), joined({{theta->shape[0]}, Shape(count, 1), {count}}));
  };
  Value grid = column(count);
  for (int i = 0; i < count; ++i) {
    const Value extent = number(size[i + 2], theta->dtype);
    const Value index = positions(size[i + 2], i + 1, count + 2, theta->dtype);
    const Value unit = op.flag("align_corners") ? index * 2 / maximum(extent - 1, like(1, extent))
                                                : (index * 2 + 1) / extent;
    grid = grid + column(count - 1 - i) * (unit - 1);
  }
  return grid;
}

/// Works in the space [region, y, x, sample along y, sample along x].
Outputs roi_align(Op& op) {
  const Value& x = with_rank(op[0], 4);
  const Shape bins = {op.integer("output_height", 1), op.integer("output_width", 1)};
  if (with_rank(op[1], 2)->shape[0] == 0)
    return ir::full({0, x->shape[1], bins[0], bins[1]}, 0, x->dtype);
  const bool is_centred =
      op.opset() >= 16 && op.choice("coordinate_transformation_mode",
                                    {"half_pixel", "output_half_pixel"}) == "half_pixel";
  const Value regions = op[1] * op.real("spatial_scale", 1) - (is_centred ? 0.5 : 0);
  const int64_t ratio = op.integer("sampling_ratio", 0);

  Taps taps = {{along(checked_index(op[2], x->shape[0]), 0, 5)}};
  Value total_count = like(1, x);
  for (int i = 0; i < 2; ++i) {
    const Value start = along(pick(regions, 1, 1 - i), 0, 5);
    const Value length = along(pick(regions, 1, 3 - i), 0, 5) - start;
    const Value bin =
        (is_centred ? length : maximum(length, like(1, x))) / number(bins[i], x->dtype);
    const Value count = ratio > 0 ? number(ratio, x->dtype) : relu(unary(ScalarOp::Ceil, bin));
    const Dim most =
        ratio > 0
            ? ratio
            : op.measure(cast(reduce(ReduceOp::Max, maximum(count, like(1, x)), {0}), DType::I64));
    const Value divisor = maximum(count, like(1, x));
    // Surplus samples repeat the last one, which leaves a maximum as it is.
    const Value sample = positions(most, 3 + i, 5, x->dtype);
    const Value place = start + positions(bins[i], 1 + i, 5, x->dtype) * bin +
                        (minimum(sample, divisor - 1) + 0.5) * bin / divisor;
    const Dim& extent = x->shape[2 + i];
    Value counts = both(is_inside(place + 1, extent + 2), less(like(0, x), count));
    if (op.choice("mode", {"avg", "max"}) == "avg") counts = both(counts, less(sample, count));
    Taps inner = axis_taps(clamp_index(place, extent), extent, "linear", "border");
    for (Tap& tap : inner) tap.weight = select(counts, tap.weight, like(0, x));
    taps = extended(taps, inner, extent);
    total_count = total_count * divisor;
  }
  const Value rows = pixel_rows(x);
  const Value pooled =
      op.text("mode", "avg") == "avg"
          ? sum(combine_rows(rows, taps), {3, 4}) / unsqueeze(total_count, total_count->rank())
          : reduce(ReduceOp::Max, combine_rows(rows, taps, ScalarOp::Max), {3, 4});
  return channels_first(merge_axes(pooled, 3, 6));
}

Outputs max_roi_pool(Op& op) {
  const std::vector<int64_t> bins = op.integers("pooled_shape");
  if (bins.size() != 2) fail("pooled_shape needs two values");
  const Value& x = with_rank(op[0], 4);
  const Value& regions = with_rank(op[1], 2);
  const auto corner = [&](int column) {
    const Value scaled = along(pick(regions, 1, column), 0, 5) * op.real("spatial_scale", 1);
    return unary(ScalarOp::Sign, scaled) * floor(abs(scaled) + 0.5);
  };
  Value y = take(x, checked_index(cast(pick(regions, 1, 0), DType::I64), x->shape[0]), 0);
  for (int axis = 2; axis < 4; ++axis) {
    const Value start = corner(4 - axis);
    const Value length =
        maximum(corner(6 - axis) - start + 1, like(1, x)) / static_cast<double>(bins[axis - 2]);
    const Value bin = positions(bins[axis - 2], axis, 5, x->dtype);
    const Value place = positions(x->shape[axis], axis + 1, 5, x->dtype) - start;
    const Value is_within = both(at_most(floor(bin * length), place),
                                 less(place, unary(ScalarOp::Ceil, (bin + 1) * length)));
    y = squeeze(reduce(ReduceOp::Max, select(is_within, unsqueeze(y, axis), like(-kInfinity, x)),
                       {axis + 1}),
                axis + 1);
  }
  return select(equal(y, like(-kInfinity, x)), like(0, x), y);
}

/// Samples into the space [n, result.., kernel.., offset group], and multiplies that by the
/// weights.
Outputs deform_conv(Op& op) {
  const Value& x = with_rank(op[0], 3, 5);
  const Value& w = with_rank(op[1], x->rank());
  const int count = x->rank() - 2;
  const int rank = 2 * count + 2;
  const Shape kernel = extents(w, 2);
  const std::vector<WindowAxis> window = explicit_window(op, ir::specialize(kernel));
  const Dim offset_groups = op.integer("offset_group", 1);
  const auto per_sample = [&](const Value& values) {
    const Value split = split_axis(channels_last(with_rank(values, x->rank())), count + 1,
                                   joined({{offset_groups}, kernel}));
    return move_axis(split, count + 1, -1);
  };
  const Dim offset_count = with_rank(op[2], x->rank())->shape[1];
  const Value offsets = split_axis(op[2], 1, {offset_count / count, count});

  Taps taps = {{positions(x->shape[0], 0, rank), op.has(4) ? per_sample(op[4]) : nullptr}};
  for (int i = 0; i < count; ++i) {
    const WindowAxis& axis = window[i];
    const Value regular = positions(op[2]->shape[i + 2], 1 + i, rank) * number(axis.stride) +
                          positions(axis.size, 1 + count + i, rank) * number(axis.dilation) -
                          number(axis.before);
    const Value place = cast(regular, x->dtype) + per_sample(pick(offsets, 2, i));
    taps = extended(taps, axis_taps(place, x->shape[i + 2], "linear", "zeros"), x->shape[i + 2]);
  }
  taps = extended(taps, {{positions(offset_groups, rank - 1, rank), like(1, x)}}, offset_groups);
  const Dim channels = x->shape[1] / offset_groups;
  const Value samples =
      combine_rows(reshape(pixel_rows(x), {x->size() / channels, channels}), taps);

  const Dim groups = op.integer("group", 1);
  const Shape places = extents(samples, 0, count + 1);
  const Value grouped =
      reshape(samples, {ir::product(places), ir::product(kernel), groups, w->shape[1]});
  const Value filters =
      split_axis(merge_axes(channels_last(w), 1, w->rank()), 0, {groups, w->shape[0] / groups});
  const Value y = move_axis(contract(merge_axes(move_axis(grouped, 2, 0), 2, 4), filters), 0, 1);
  return channels_first(plus_optional(reshape(y, joined({places, {w->shape[0]}})), op.optional(3)));
}

constexpr Operator kOperators[] = {
    {"AffineGrid", affine_grid},
    {"DeformConv", deform_conv},
    {"GridSample", grid_sample, "Up to four spatial axes."},
    {"MaxRoiPool", max_roi_pool},
    {"RoiAlign", roi_align, "Staged if `sampling_ratio` is 0."},
    {"com.microsoft.GridSample", grid_sample},
};

}  // namespace

Operators sampling_operators() { return kOperators; }

}  // namespace ingot::onnx

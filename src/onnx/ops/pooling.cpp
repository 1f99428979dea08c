#include <algorithm>

#include "onnx/ops/window.h"

namespace ingot::onnx {
namespace {

using Window = std::vector<WindowAxis>;

Window pool_window(const Op& op) {
  if (!op.has("kernel_shape")) fail("it lacks the attribute 'kernel_shape'");
  return sliding_window(op, op[0], op.integers("kernel_shape"));
}

/// Under ceil_mode, pads so that a partial window fits too, unless it would start in the padding.
Window with_overhang(const Op& op, Window window) {
  if (!op.flag("ceil_mode")) return window;
  for (size_t i = 0; i < window.size(); ++i) {
    WindowAxis& axis = window[i];
    axis.after = std::min(axis.after + axis.stride - 1, axis.span() - 1);
    const Dim slack = op[0]->shape[i + 2] + axis.before + axis.after - axis.span();
    if (slack.is_static())
      axis.after = std::max<int64_t>(axis.after - (slack % axis.stride).hint(), 0);
  }
  return window;
}

/// Reduces [n, c, result.., kernel..] to [n, c, result..].
Value reduce_windows(ReduceOp op, const Value& windows, int rank) {
  return reshape(reduce(op, windows, axes_from(rank, windows->rank())), extents(windows, 0, rank));
}

/// The position in the whole of x of each window's first largest element.
Value largest_positions(const Op& op, const Window& window, const Value& windows) {
  const Value& x = op[0];
  const int rank = x->rank();
  Value tap =
      squeeze(reduce(ReduceOp::ArgMax, merge_axes(windows, rank, windows->rank()), {rank}), rank);
  Value flat =
      (positions(x->shape[0], 0, rank) * number(x->shape[1]) + positions(x->shape[1], 1, rank)) *
      number(ir::product(extents(x, 2)));
  for (int axis = rank - 1; axis >= 2; --axis) {
    const WindowAxis& w = window[axis - 2];
    const Value coordinate = positions(windows->shape[axis], axis, rank) * number(w.stride) +
                             modulo(tap, number(w.size)) * number(w.dilation) - number(w.before);
    const Shape inner = op.flag("storage_order") ? extents(x, 2, axis) : extents(x, axis + 1);
    // Padding can only win a tie among the lowest values.
    flat = flat + clamp_index(coordinate, x->shape[axis]) * number(ir::product(inner));
    tap = floor_div(tap, number(w.size));
  }
  return flat;
}

Outputs max_pool(Op& op) {
  if (op.has("kernel_shape") && !op.wants(1) && !op.flag("ceil_mode")) {
    const auto [padded, window] = padded_window(op, op[0], op.integers("kernel_shape"), -kInfinity);
    return reduce_windows(ReduceOp::Max, windows_of(padded, window, -kInfinity), op[0]->rank());
  }
  const Window window = with_overhang(op, pool_window(op));
  const Value windows = windows_of(op[0], window, -kInfinity);
  return {reduce_windows(ReduceOp::Max, windows, op[0]->rank()),
          op.wants(1) ? largest_positions(op, window, windows) : nullptr};
}

Outputs average_pool(Op& op) {
  const Value& x = op[0];
  const Window declared = pool_window(op);
  const Window window = with_overhang(op, declared);
  const Value total = reduce_windows(ReduceOp::Sum, windows_of(x, window, 0), x->rank());
  const bool counts_padding = op.flag("count_include_pad");
  Value count = like(1, x);
  for (int i = 0; i < std::ssize(window); ++i) {
    const WindowAxis& w = window[i];
    const int64_t before = counts_padding ? w.before : 0;
    const int64_t after = counts_padding ? declared[i].after : 0;
    if (w.before == before && w.after <= after) {
      count = count * static_cast<double>(w.size);
      continue;
    }
    const Value place = positions(total->shape[i + 2], 0, 2) * number(w.stride) +
                        positions(w.size, 1, 2) * number(w.dilation) + number(before - w.before);
    const Value is_counted = is_inside(place, x->shape[i + 2] + before + after);
    count = count * along(sum(cast(is_counted, x->dtype), {1}), i + 2, x->rank());
  }
  return total / count;
}

Outputs lp_pool(Op& op) {
  const int rank = op[0]->rank();
  const Value windows = windows_of(op[0], with_overhang(op, pool_window(op)), 0);
  return reshape(norm(windows, axes_from(rank, windows->rank()), op.integer("p", 2)),
                 extents(windows, 0, rank));
}

Outputs max_unpool(Op& op) {
  const Value& x = op[0];
  const Window window = sliding_window(op, x, op.integers("kernel_shape"));
  Shape shape = x->shape;
  for (size_t i = 0; i < window.size(); ++i) {
    const WindowAxis& w = window[i];
    shape[i + 2] = (shape[i + 2] - 1) * w.stride + w.size - w.before - w.after;
  }
  if (op.has(2)) {
    // ONNX's reference counts the indices in the shape above, and MaxPool in the given one.
    const Shape given = op.dims(2);
    if (op.was_read(2) && given != shape) {
      fail(
          "runtimes disagree on the indices if an output_shape that is given at run time is not "
          "{}; make it a constant, or the Shape of the pool's input",
          ir::text(shape));
    }
    shape = given;
  }
  const Dim size = ir::product(shape);
  const Value indices = checked_index(along(op[1], 0, 1), size);
  return reshape(scatter(ir::full({size}, 0, x->dtype), indices, along(x, 0, 1), 0), shape);
}

Outputs col2im(Op& op) {
  const Value& x = with_rank(op[0], 3);
  const Shape image = op.dims(1);
  const Window window = explicit_window(op, op.integers(2));
  if (image.size() != window.size()) fail("the image and the block differ in rank");
  // Each column's element goes where the windows of an image of positions took theirs from.
  const Dim size = ir::product(image);
  const Value places = reshape(ir::iota(size), joined({{1, 1}, image}));
  const Value windows = windows_of(places + 1, window, 0);
  const int rank = places->rank();
  const Value targets =
      swap_last_axes(merge_axes(merge_axes(windows, rank, windows->rank()), 2, rank));
  const Dim channels = x->shape[1] / targets->shape[2];
  const Value updates = reshape(x, {x->shape[0], channels, targets->size()});
  const Value sums =
      scatter(ir::full({x->shape[0], channels, size + 1}, 0, x->dtype),
              broadcast(along(targets, 2, 3), updates->shape), updates, 2, ReduceOp::Sum);
  return split_axis(slice(sums, 2, 1, size), 2, image);
}

std::vector<int> spatial_axes(const Value& x) { return axes_from(2, x->rank()); }

constexpr Operator kOperators[] = {
    {"AveragePool", average_pool},
    {"Col2Im", col2im},
    {"GlobalAveragePool", [](Op& op) -> Outputs { return mean(op[0], spatial_axes(op[0])); }},
    {"GlobalLpPool",
     [](Op& op) -> Outputs { return norm(op[0], spatial_axes(op[0]), op.integer("p", 2)); }},
    {"GlobalMaxPool",
     [](Op& op) -> Outputs { return reduce(ReduceOp::Max, op[0], spatial_axes(op[0])); }},
    {"LpPool", lp_pool},
    {"MaxPool", max_pool},
    {"MaxUnpool", max_unpool,
     "Indices count within `output_shape`. One that enlarges the result is refused if it is an "
     "input of the call."},
};

}  // namespace

Operators pooling_operators() { return kOperators; }

}  // namespace ingot::onnx

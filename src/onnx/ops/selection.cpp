// Each of these reads one count back from the device, and so ends a stage.

#include "ir/graph.h"
#include "onnx/ops/boxes.h"
#include "onnx/ops/convert.h"
#include "onnx/ops/tools.h"

namespace ingot::onnx {
namespace {

/// The ascending row-major positions at which a mask is true.
Value true_positions(Op& op, const Value& mask) {
  const Dim size = mask->size();
  if (size == 0 || ir::uniform_value(mask) == 1) return ir::iota(size);
  const Value flat = op.keep(along(mask, 0, 1));
  const Dim count = op.measure(reduce(ReduceOp::Sum, cast(flat, DType::I64), {0}), size);
  return slice(arg_sort(flat, true), 0, 0, count);
}

/// For each axis of the shape, the coordinates of row-major positions.
std::vector<Value> unravel(Value flat, const Shape& shape) {
  std::vector<Value> coordinates(shape.size(), flat);
  for (size_t axis = shape.size(); axis-- > 1;) {
    coordinates[axis] = modulo(flat, number(shape[axis]));
    coordinates[0] = flat = floor_div(flat, number(shape[axis]));
  }
  return coordinates;
}

Outputs non_zero(Op& op) {
  const Value found = true_positions(op, cast(numbers_of(op.item(0)), DType::Bool));
  if (op[0]->rank() == 0) return ir::full({0, found->size()}, 0, DType::I64);
  return stack(unravel(found, op[0]->shape), 0);
}

Outputs compress(Op& op) {
  const Value x = op.has("axis") ? op[0] : along(op[0], 0, 1);
  const int axis = op.has("axis") ? op.axis(0) : 0;
  const Value& condition = with_rank(op[1], 1);
  const Value usable = slice(condition, 0, 0, smaller(condition->size(), x->shape[axis]));
  return take(x, true_positions(op, usable), axis);
}

/// As min y, min x, max y, max x.
Value box_corners(const Op& op) {
  const Value first = slice(op[0], 2, 0, 2);
  const Value second = slice(op[0], 2, 2, 2);
  if (op.flag("center_point_box")) return ir::concat({first - second / 2, first + second / 2}, 2);
  return ir::concat({minimum(first, second), maximum(first, second)}, 2);
}

Outputs non_max_suppression(Op& op) {
  const Value& scores = with_rank(op[1], 3);
  const Shape& shape = scores->shape;
  if (op[0]->shape != Shape{shape[0], shape[2], 4}) {
    fail("the boxes {} do not suit the scores {}", ir::text(op[0]->shape), ir::text(shape));
  }
  const auto setting = [&](size_t input, const Value& fallback) {
    return op.has_elements(input) ? reshape(op[input], {}) : fallback;
  };
  const Value order = op.keep(arg_sort(scores, true));
  const Value boxes = gather(unsqueeze(box_corners(op), 1), unsqueeze(order, 3), 2);
  const Value candidates = op.has_elements(4) ? less(reshape(op[4], {}), gather(scores, order, 2))
                                              : ir::full(shape, 1, DType::Bool);
  const Value most = setting(2, number(0));
  Value kept = ir::suppress_until(merge_axes(boxes, 0, 2), merge_axes(candidates, 0, 2),
                                  setting(3, ir::scalar(0)), most);
  kept = both(kept, at_most(scan(ReduceOp::Sum, cast(kept, DType::I64)), most));

  const Value found = true_positions(op, kept);
  std::vector<Value> columns = unravel(found, shape);
  columns[2] = take(along(order, 0, 1), found, 0);
  return stack(columns, 1);
}

/// The stable lexicographic order of the rows of a matrix.
Value order_of_rows(const Value& rows) {
  constexpr int64_t kLongest = 1024;
  const int64_t length = rows->shape[1].specialize();
  if (length > kLongest) fail("it compares slices of up to {} elements", kLongest);
  Value order;
  for (int64_t column = length - 1; column >= 0; --column) {
    const Value keys = pick(rows, 1, column);
    order = order ? take(order, arg_sort(take(keys, order, 0), false), 0) : arg_sort(keys, false);
  }
  return order ? order : ir::iota(rows->shape[0]);
}

Outputs unique(Op& op) {
  const Value x = op.has("axis") ? op[0] : along(op[0], 0, 1);
  const int axis = op.has("axis") ? op.axis(0) : 0;
  const Dim& size = x->shape[axis];
  if (size == 0) return {x, ir::iota(0), ir::iota(0), ir::iota(0)};
  const Value rows = merge_axes(move_axis(x, axis, 0), 1, x->rank());
  const Value order = op.keep(order_of_rows(rows));
  const Value sorted = take(rows, order, 0);
  const Value differs =
      negation(equal(slice(sorted, 0, 1, size - 1), slice(sorted, 0, 0, size - 1)));
  const Value starts_run = pad_axis(squeeze(reduce(ReduceOp::Max, differs, {1}), 1), 0, 1, 0, 1);

  const Value starts = true_positions(op, starts_run);
  const Value ends = slice(ir::concat({starts, vector_of({size})}, 0), 0, 1, starts->size());
  Value first = take(order, starts, 0);
  Value counts = ends - starts;
  Value inverse = scatter(order, order, scan(ReduceOp::Sum, cast(starts_run, DType::I64)) - 1, 0);
  if (!op.flag("sorted", true)) {
    const Value by_appearance = arg_sort(first, false);
    first = take(first, by_appearance, 0);
    counts = take(counts, by_appearance, 0);
    inverse = take(arg_sort(by_appearance, false), inverse, 0);
  }
  return {take(x, first, axis), first, inverse, counts};
}

constexpr Operator kOperators[] = {
    {"Compress", compress},
    {"NonMaxSuppression", non_max_suppression},
    {"NonZero", non_zero},
    {"Unique", unique, "With `axis`, slices of up to 1024 elements."},
    {"ingot.SuppressByClass",
     [](Op& op) -> Outputs { return suppress_by_class(op[0], op[1], op[2], op[3]); }},
};

}  // namespace

Operators selection_operators() { return kOperators; }

}  // namespace ingot::onnx

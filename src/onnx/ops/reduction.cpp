#include <algorithm>

#include "onnx/ops/tools.h"

namespace ingot::onnx {
namespace {

using Axes = std::vector<int>;

Value drop_axes_unless_kept(const Op& op, const Value& x, const Axes& axes) {
  if (op.flag("keepdims", true)) return x;
  Shape shape;
  for (int axis = 0; axis < x->rank(); ++axis) {
    if (std::ranges::count(axes, axis) == 0) shape.push_back(x->shape[axis]);
  }
  return reshape(x, shape);
}

template <Value (*kReduce)(const Value&, const Axes&)>
Outputs reduction(Op& op) {
  const Value& x = op[0];
  Axes axes;
  for (const Dim& given : op.dims(1, "axes")) {
    const int axis = normal_axis(given.specialize(), x->rank());
    if (std::ranges::count(axes, axis) == 0) axes.push_back(axis);
  }
  if (axes.empty() && !op.flag("noop_with_empty_axes")) axes = axes_from(0, x->rank());
  return drop_axes_unless_kept(op, cast(kReduce(x, axes), x->dtype), axes);
}

template <ReduceOp kOp>
Value plain(const Value& x, const Axes& axes) {
  return reduce(kOp, x, axes);
}

Value l1(const Value& x, const Axes& axes) { return norm(x, axes, 1); }
Value l2(const Value& x, const Axes& axes) { return norm(as_float(x), axes, 2); }
Value sum_square(const Value& x, const Axes& axes) { return sum(x * x, axes); }
Value log_sum(const Value& x, const Axes& axes) { return log(sum(as_float(x), axes)); }

Value log_sum_exp(const Value& x, const Axes& axes) {
  const Value real = as_float(x);
  const Value largest = reduce(ReduceOp::Max, real, axes);
  const Value shift = select(less(abs(largest), like(kInfinity, real)), largest, like(0, real));
  return log(sum(exp(real - shift), axes)) + shift;
}

template <ReduceOp kOp>
Outputs position_of(Op& op) {
  const int axis = op.axis(0);
  const Value position =
      op.flag("select_last_index")
          ? number(op[0]->shape[axis] - 1) - reduce(kOp, reversed(op[0], axis), {axis})
          : reduce(kOp, op[0], {axis});
  return drop_axes_unless_kept(op, position, {axis});
}

template <ReduceOp kOp>
Outputs cumulative(Op& op) {
  const int axis = normal_axis(op.dim(1).specialize(), op[0]->rank());
  const int last = op[0]->rank() - 1;
  Value rows = move_axis(op[0], axis, last);
  if (op.flag("reverse")) rows = reversed(rows, last);
  if (op.flag("exclusive")) {
    const double neutral = kOp == ReduceOp::Prod ? 1 : 0;
    rows = slice(pad_axis(rows, last, 1, 0, neutral), last, 0, rows->shape[last]);
  }
  rows = scan(kOp, rows);
  return move_axis(op.flag("reverse") ? reversed(rows, last) : rows, last, axis);
}

/// Before opset 13 these operators took all axes from the given one as a single row.
template <Value (*kNormalize)(const Value&, const Axes&)>
Outputs over_rows(Op& op) {
  const Value& x = op[0];
  if (op.opset() >= 13) return kNormalize(x, {op.axis(-1)});
  const int axis = op.axis(x->rank() > 1 ? 1 : 0);
  return reshape(kNormalize(merge_axes(x, axis, x->rank()), {axis}), x->shape);
}

Value hardmax(const Value& x, const Axes& axes) {
  const Value all = positions(x->shape[axes[0]], axes[0], x->rank());
  return cast(equal(reduce(ReduceOp::ArgMax, x, axes), all), x->dtype);
}

constexpr Operator kOperators[] = {
    {"ArgMax", position_of<ReduceOp::ArgMax>},
    {"ArgMin", position_of<ReduceOp::ArgMin>},
    {"CumProd", cumulative<ReduceOp::Prod>},
    {"CumSum", cumulative<ReduceOp::Sum>},
    {"Hardmax", over_rows<hardmax>},
    {"LogSoftmax", over_rows<log_softmax>},
    {"ReduceL1", reduction<l1>},
    {"ReduceL2", reduction<l2>},
    {"ReduceLogSum", reduction<log_sum>},
    {"ReduceLogSumExp", reduction<log_sum_exp>},
    {"ReduceMax", reduction<plain<ReduceOp::Max>>},
    {"ReduceMean", reduction<mean>},
    {"ReduceMin", reduction<plain<ReduceOp::Min>>},
    {"ReduceProd", reduction<plain<ReduceOp::Prod>>},
    {"ReduceSum", reduction<plain<ReduceOp::Sum>>},
    {"ReduceSumSquare", reduction<sum_square>},
    {"Softmax", over_rows<softmax>},
};

}  // namespace

Operators reduction_operators() { return kOperators; }

}  // namespace ingot::onnx

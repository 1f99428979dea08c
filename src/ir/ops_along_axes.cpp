// The builders that index, reduce, scan or sort along axes.

#include <algorithm>
#include <limits>

#include "ir/axes.h"
#include "ir/build.h"
#include "ir/ops.h"

namespace ingot::ir {
namespace {

/// What a reduction of no elements gives. Infinities become the limits of integer types.
double neutral_element(ReduceOp op, DType dtype) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (gives_position(op)) build::fail("{}: the axis is empty", name_of(op));
  if (op == ReduceOp::Min) return kInfinity;
  if (op == ReduceOp::Max) return dtype == DType::Bool ? 0 : -kInfinity;
  return op == ReduceOp::Prod ? 1 : 0;
}

void check_combiner(std::string_view what, ReduceOp op, const Value& x) {
  build::check_arithmetic(what, x);
  if (gives_position(op)) build::fail("{}: cannot combine elements by {}", what, name_of(op));
}

}  // namespace

Value gather(const Value& x, const Value& indices, int axis) {
  build::check_axis("gather", x, axis);
  build::check_type("gather", indices, DType::I64);
  if (indices->rank() != x->rank()) {
    build::fail("gather: the data {} and the indices {} differ in rank", text(x->shape),
                text(indices->shape));
  }
  const Shape shape = build::joint_shape(with_extent(x->shape, axis, 1), indices->shape);
  if (build::is_empty(shape)) return build::empty(x->dtype, shape);
  if (build::is_empty(x)) build::fail("gather: axis {} of {} is empty", axis, text(x->shape));

  const Value source = broadcast(x, with_extent(shape, axis, x->shape[axis]));
  const Value positions = broadcast(indices, shape);
  Shape varying = shape;
  for (int i = 0; i < x->rank(); ++i) {
    if (is_uniform_along(positions, i) && (i == axis || is_uniform_along(source, i)))
      varying[i] = 1;
  }
  return broadcast(
      build::node(prim::Gather{axis},
                  {broadcast(unbroadcast(source), with_extent(varying, axis, x->shape[axis])),
                   broadcast(unbroadcast(positions), varying)},
                  x->dtype, varying),
      shape);
}

Value resample(const Value& x, const Value& indices, const Value& weights, int axis) {
  build::check_axis("resample", x, axis);
  build::check_arithmetic("resample", x);
  build::check_type("resample", indices, DType::I64);
  build::check_type("resample", weights, x->dtype);
  if (!is_float(x->dtype)) build::fail("resample: is not defined for {}", name_of(x->dtype));
  if (indices->rank() != 2 || !indices->shape[1].is_static() ||
      !build::equal(indices->shape, weights->shape)) {
    build::fail("resample: the indices {} and the weights {} must be [n, a fixed number of taps]",
                text(indices->shape), text(weights->shape));
  }
  Shape shape = with_extent(x->shape, axis, indices->shape[0]);
  if (build::is_empty(shape) || build::is_empty(indices)) return full(shape, 0, x->dtype);
  if (build::is_empty(x)) build::fail("resample: axis {} of {} is empty", axis, text(x->shape));
  return build::node(prim::Resample{axis}, {x, indices, weights}, x->dtype, std::move(shape));
}

Value scatter(const Value& x, const Value& indices, const Value& updates, int axis,
              std::optional<ReduceOp> combine) {
  build::check_axis("scatter", x, axis);
  build::check_type("scatter", indices, DType::I64);
  build::check_type("scatter", updates, x->dtype);
  if (combine) check_combiner("scatter", *combine, x);
  if (updates->rank() != x->rank() || !build::equal(indices->shape, updates->shape) ||
      !build::equal(with_extent(updates->shape, axis, 1), with_extent(x->shape, axis, 1))) {
    build::fail("scatter: the indices {} and the updates {} do not suit axis {} of {}",
                text(indices->shape), text(updates->shape), axis, text(x->shape));
  }
  if (build::is_empty(updates)) return x;
  if (build::is_empty(x)) build::fail("scatter: axis {} of {} is empty", axis, text(x->shape));
  return build::node(prim::Scatter{axis, combine}, {x, indices, updates}, x->dtype, x->shape);
}

Value reduce(ReduceOp op, const Value& x, std::vector<int> axes) {
  const std::string_view name = name_of(op);
  build::check_arithmetic(name, x);
  std::ranges::sort(axes);
  axes.erase(std::unique(axes.begin(), axes.end()), axes.end());
  if (gives_position(op) && axes.size() != 1) build::fail("{}: takes exactly one axis", name);
  Shape shape = x->shape;
  for (int axis : axes) {
    build::check_axis(name, x, axis);
    shape[axis] = 1;
  }
  const DType dtype = gives_position(op) ? DType::I64 : x->dtype;
  if (build::is_empty(shape)) return build::empty(dtype, shape);
  if (build::is_empty(x)) return full(shape, neutral_element(op, dtype), dtype);

  // Repeated elements change only a sum or a product.
  const bool counts_repeats = op == ReduceOp::Sum || op == ReduceOp::Prod;
  Shape inner_from = unbroadcast(x)->shape;
  Shape inner_to = inner_from;
  for (int axis : axes) {
    if (counts_repeats) inner_from[axis] = x->shape[axis];
    inner_to[axis] = 1;
  }
  const Value inner = broadcast(unbroadcast(x), inner_from);
  std::erase_if(axes, [&](int axis) { return inner_from[axis].is(1); });
  if (axes.empty()) return gives_position(op) ? full(shape, 0, dtype) : broadcast(inner, shape);
  return broadcast(build::node(prim::Reduce{op, std::move(axes)}, {inner}, dtype, inner_to), shape);
}

Value scan(ReduceOp op, const Value& x) {
  build::check_axis("scan", x, x->rank() - 1);
  check_combiner("scan", op, x);
  if (x->shape.back().is(1)) return x;
  return build::node(prim::Scan{op}, {x}, x->dtype, x->shape);
}

Value arg_sort(const Value& x, bool descending) {
  build::check_axis("sort", x, x->rank() - 1);
  build::check_arithmetic("sort", x);
  return build::node(prim::ArgSort{descending}, {x}, DType::I64, x->shape);
}

Value suppress(const Value& boxes, const Value& candidates, const Value& threshold) {
  build::check_type("suppress", boxes, DType::F32);
  build::check_type("suppress", candidates, DType::Bool);
  build::check_type("suppress", threshold, DType::F32);
  const Shape& shape = candidates->shape;
  if (shape.size() != 2 || !build::equal(boxes->shape, {shape[0], shape[1], 4})) {
    build::fail("suppress: the boxes {} do not suit the candidates {}", text(boxes->shape),
                text(shape));
  }
  return build::node(prim::Suppress{}, {boxes, candidates, reshape(threshold, {})}, DType::Bool,
                     shape);
}

Value suppress_until(const Value& boxes, const Value& candidates, const Value& threshold,
                     const Value& enough) {
  build::check_type("suppress", enough, DType::I64);
  std::vector<Value> inputs = suppress(boxes, candidates, threshold)->inputs;
  inputs.push_back(reshape(enough, {}));
  return build::node(prim::Suppress{}, inputs, DType::Bool, candidates->shape);
}

}  // namespace ingot::ir

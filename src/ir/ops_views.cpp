// The builders that only rearrange elements.

#include <fmt/ranges.h>

#include <algorithm>

#include "ir/axes.h"
#include "ir/build.h"
#include "ir/ops.h"

namespace ingot::ir {
namespace {

Value plain_reshape(const Value& x, Shape shape) {
  if (same(x->shape, shape)) return x;
  return build::node(prim::Reshape{}, {x}, x->dtype, std::move(shape));
}

/// Repetition stays inside only where the reshape merges a repeated axis with a varying one.
Value reshape_broadcast(const Value& x, const Shape& shape) {
  Shape inner_from = x->shape;
  Shape inner_to = shape;
  for (const AxisGroup& group : reshape_groups(x->shape, shape)) {
    if (!std::ranges::all_of(group.from, [&](int axis) { return is_uniform_along(x, axis); })) {
      continue;
    }
    for (int axis : group.from) inner_from[axis] = 1;
    for (int axis : group.to) inner_to[axis] = 1;
  }
  const Value inner = broadcast(x->inputs[0], inner_from);
  return broadcast(
      inner->is<prim::Broadcast>() ? plain_reshape(inner, inner_to) : reshape(inner, inner_to),
      shape);
}

bool is_zero(const Dim& dim) { return dim.is(0); }

}  // namespace

Value reshape(const Value& x, Shape shape) {
  if (same(x->shape, shape)) return x;
  const bool is_empty = build::is_empty(shape);
  if (x->size() != product(shape)) {
    build::fail("cannot reshape {} to {}", text(x->shape), text(shape));
  }
  if (is_empty) return build::empty(x->dtype, shape);
  if (x->is<prim::Reshape>()) return reshape(x->inputs[0], std::move(shape));
  if (x->is<prim::Broadcast>()) return reshape_broadcast(x, shape);
  return plain_reshape(x, std::move(shape));
}

Value transpose(const Value& x, std::vector<int> order) {
  const std::vector<int> identity = identity_order(x->rank());
  if (order == identity) return x;
  if (!std::ranges::is_permutation(order, identity)) {
    build::fail("transpose: {} is not an order of the axes of {}", order, text(x->shape));
  }
  if (const auto* inner = x->as<prim::Transpose>()) {
    return transpose(x->inputs[0], permuted(inner->order, order));
  }
  Shape shape = permuted(x->shape, order);
  if (x->is<prim::Broadcast>()) return broadcast(transpose(x->inputs[0], order), shape);
  return build::node(prim::Transpose{std::move(order)}, {x}, x->dtype, std::move(shape));
}

Value broadcast(const Value& x, Shape shape) {
  if (same(x->shape, shape)) return x;
  const auto fail = [&] { build::fail("cannot broadcast {} to {}", text(x->shape), text(shape)); };
  if (x->shape.size() > shape.size()) fail();

  const size_t added = shape.size() - x->shape.size();
  const Value& source = unbroadcast(x);
  Shape inner(added, 1);
  inner.insert(inner.end(), source->shape.begin(), source->shape.end());
  for (size_t axis = added; axis < shape.size(); ++axis) {
    const Dim& extent = x->shape[axis - added];
    if (extent.is(1)) continue;
    if (extent.hint() == shape[axis].hint() && extent == shape[axis]) {
      if (shape[axis].is(1)) inner[axis] = 1;
      if (!inner[axis].is(1)) shape[axis] = extent;
    } else if (extent == 1) {
      inner[axis] = 1;
    } else if (extent != shape[axis]) {  // Guards the failure.
      fail();
    }
  }
  const Value small = reshape(source, inner);
  if (same(inner, shape)) return small;
  return build::node(prim::Broadcast{}, {unbroadcast(small)}, x->dtype, std::move(shape));
}

Value slice(const Value& x, std::vector<Dim> starts, std::vector<int64_t> steps, Shape shape) {
  const int rank = x->rank();
  if (std::ssize(starts) != rank || std::ssize(steps) != rank || std::ssize(shape) != rank) {
    build::fail("slice: the bounds do not match the rank of {}", text(x->shape));
  }
  if (build::is_empty(shape)) return build::empty(x->dtype, shape);
  bool is_whole = true;
  for (int axis = 0; axis < rank; ++axis) {
    if (shape[axis].is(1)) steps[axis] = 1;
    const Dim& extent = x->shape[axis];
    if (starts[axis].is(0) && steps[axis] == 1 && same(shape[axis], extent)) continue;
    is_whole = false;
    const Dim last = starts[axis] + (shape[axis] - 1) * steps[axis];
    const bool ascends = steps[axis] > 0;
    if (steps[axis] == 0 || (ascends ? starts[axis] : last) < 0 ||
        (ascends ? last : starts[axis]) >= extent) {
      build::fail("slice: {} elements from {} in steps of {} do not fit axis {} of {}",
                  shape[axis].text(), starts[axis].text(), steps[axis], axis, text(x->shape));
    }
  }
  if (is_whole) return x;

  if (const auto* inner = x->as<prim::Slice>()) {
    for (int axis = 0; axis < rank; ++axis) {
      starts[axis] = inner->starts[axis] + starts[axis] * inner->steps[axis];
      steps[axis] *= inner->steps[axis];
    }
    return slice(x->inputs[0], std::move(starts), std::move(steps), std::move(shape));
  }
  if (x->is<prim::Broadcast>()) {
    Shape small = shape;
    for (int axis = 0; axis < rank; ++axis) {
      if (!is_uniform_along(x, axis)) continue;
      starts[axis] = 0;
      small[axis] = 1;
    }
    return broadcast(slice(x->inputs[0], std::move(starts), std::move(steps), small), shape);
  }
  return build::node(prim::Slice{std::move(starts), std::move(steps)}, {x}, x->dtype,
                     std::move(shape));
}

Value slice(const Value& x, int axis, const Dim& start, const Dim& count, int64_t step) {
  build::check_axis("slice", x, axis);
  std::vector<int64_t> steps(x->rank(), 1);
  steps[axis] = step;
  return slice(x, with_extent(Shape(x->rank(), 0), axis, start), std::move(steps),
               with_extent(x->shape, axis, count));
}

Value window(const Value& x, int axis, const Dim& size, int64_t stride, int64_t dilation) {
  build::check_axis("window", x, axis);
  if (stride < 1 || dilation < 1 || size < 1) {
    build::fail("window: size {}, stride {} and dilation {} must be positive", size.text(), stride,
                dilation);
  }
  const Dim count = (x->shape[axis] - (size - 1) * dilation - 1) / stride + 1;
  if (count < 0) {
    build::fail("a window of {} with dilation {} does not fit axis {} of {}", size.text(), dilation,
                axis, text(x->shape));
  }
  Shape shape = with_extent(x->shape, axis, count);
  shape.push_back(size);
  if (build::is_empty(shape)) return build::empty(x->dtype, shape);
  if (size.is(1)) return reshape(slice(x, axis, 0, count, stride), shape);
  if (x->is<prim::Broadcast>()) {
    const Value& source = x->inputs[0];
    if (!is_uniform_along(x, axis)) {
      return broadcast(window(source, axis, size, stride, dilation), shape);
    }
    Shape small = source->shape;
    small.emplace_back(1);
    return broadcast(reshape(source, small), shape);
  }
  return build::node(prim::Window{axis, stride, dilation}, {x}, x->dtype, std::move(shape));
}

Value pad(const Value& x, std::vector<Dim> before, const std::vector<Dim>& after, Value fill) {
  if (std::ssize(before) != x->rank() || std::ssize(after) != x->rank()) {
    build::fail("pad: the amounts do not match the rank of {}", text(x->shape));
  }
  build::check_type("pad", fill, x->dtype);
  fill = reshape(fill, {});
  if (std::ranges::all_of(before, is_zero) && std::ranges::all_of(after, is_zero)) return x;

  Shape shape;
  Shape inner_from = x->shape;
  Shape inner_to;
  for (int axis = 0; axis < x->rank(); ++axis) {
    if (before[axis] < 0 || after[axis] < 0) {
      build::fail("pad: the amounts {} and {} must not be negative", text(before), text(after));
    }
    shape.push_back(before[axis] + x->shape[axis] + after[axis]);
    if (before[axis].is(0) && after[axis].is(0) && is_uniform_along(x, axis)) inner_from[axis] = 1;
    inner_to.push_back(before[axis] + inner_from[axis] + after[axis]);
  }
  if (build::is_empty(x)) return broadcast(fill, shape);
  return broadcast(build::node(prim::Pad{std::move(before)},
                               {broadcast(unbroadcast(x), inner_from), fill}, x->dtype, inner_to),
                   shape);
}

Value concat(std::vector<Value> parts, int axis) {
  if (parts.empty()) build::fail("concat: there are no operands");
  const Value first = parts[0];
  build::check_axis("concat", first, axis);
  Shape shape = with_extent(first->shape, axis, 0);
  Dim length = 0;
  for (const Value& part : parts) {
    build::check_type("concat", part, first->dtype);
    if (part->rank() != first->rank() || !build::equal(with_extent(part->shape, axis, 0), shape)) {
      build::fail("cannot concatenate {} and {} along axis {}", text(first->shape),
                  text(part->shape), axis);
    }
    length = length + part->shape[axis];
  }
  shape[axis] = length;
  std::erase_if(parts, [](const Value& part) { return build::is_empty(part); });
  if (parts.empty()) return build::empty(first->dtype, shape);
  if (parts.size() == 1) return parts[0];

  Shape varying = shape;
  for (int other = 0; other < first->rank(); ++other) {
    const auto is_uniform = [&](const Value& part) { return is_uniform_along(part, other); };
    if (other != axis && std::ranges::all_of(parts, is_uniform)) varying[other] = 1;
  }
  for (Value& part : parts) {
    if (!same(varying, shape)) {
      part = broadcast(unbroadcast(part), with_extent(varying, axis, part->shape[axis]));
    }
  }
  return broadcast(build::node(prim::Concat{axis}, std::move(parts), first->dtype, varying), shape);
}

}  // namespace ingot::ir

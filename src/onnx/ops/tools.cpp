#include "onnx/ops/tools.h"

#include <algorithm>
#include <numeric>

#include "ir/elements.h"

namespace ingot::onnx {

int normal_axis(int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) fail("axis {} is out of range for rank {}", axis, rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

std::vector<int> normal_axes(const std::vector<Dim>& axes, int rank) {
  std::vector<int> result;
  for (const Dim& axis : axes) {
    result.push_back(normal_axis(axis.specialize(), rank));
    if (std::ranges::count(result, result.back()) > 1) fail("axis {} is repeated", result.back());
  }
  return result;
}

std::vector<int> axes_from(int first, int end) {
  std::vector<int> axes(std::max(end - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

const Value& with_rank(const Value& x, int least, int most) {
  if (x->rank() < least || x->rank() > most) {
    fail("an input of shape {} has too {} axes", ir::text(x->shape),
         x->rank() < least ? "few" : "many");
  }
  return x;
}

Shape extents(const Value& x, int first, int end) {
  with_rank(x, end == kAnyRank ? first : end, kAnyRank);
  return {x->shape.begin() + first, x->shape.begin() + std::min(end, x->rank())};
}

Shape joined(std::initializer_list<Shape> parts) {
  Shape shape;
  for (const Shape& part : parts) shape.insert(shape.end(), part.begin(), part.end());
  return shape;
}

Value number(const Dim& value, DType dtype) { return cast(ir::dims({value}, {}), dtype); }

Value vector_of(std::vector<Dim> values) {
  const Dim count = values.size();
  return ir::dims(std::move(values), {count});
}

Value positions(const Dim& count, int axis, int rank, DType dtype) {
  return along(cast(ir::iota(count), dtype), axis, rank);
}

Value unsqueeze(const Value& x, int axis) {
  return reshape(x, joined({extents(x, 0, axis), {1}, extents(x, axis)}));
}

Value squeeze(const Value& x, int axis) {
  return reshape(x, joined({extents(x, 0, axis), extents(x, axis + 1)}));
}

Value merge_axes(const Value& x, int first, int end) {
  const Dim merged = ir::product(extents(x, first, end));
  return reshape(x, joined({extents(x, 0, first), {merged}, extents(x, end)}));
}

Value split_axis(const Value& x, int axis, const Shape& parts) {
  return reshape(x, joined({extents(x, 0, axis), parts, extents(x, axis + 1)}));
}

Value move_axis(const Value& x, int from, int to) {
  std::vector<int> order = ir::identity_order(x->rank());
  order.erase(order.begin() + normal_axis(from, x->rank()));
  order.insert(order.begin() + normal_axis(to, x->rank()), normal_axis(from, x->rank()));
  return transpose(x, order);
}

Value swap_last_axes(const Value& x) { return move_axis(x, -1, -2); }

Value along(const Value& x, int axis, int rank) {
  return reshape(x, with_extent(Shape(rank, 1), normal_axis(axis, rank), x->size()));
}

Value pick(const Value& x, int axis, const Dim& position) {
  return squeeze(slice(x, axis, position, 1), axis);
}

Value reversed(const Value& x, int axis) {
  return slice(x, axis, x->shape[axis] - 1, x->shape[axis], -1);
}

Value stack(const std::vector<Value>& parts, int axis) {
  std::vector<Value> layers;
  for (const Value& part : parts) layers.push_back(unsqueeze(part, axis));
  return concat(std::move(layers), axis);
}

Value repeat_each(const Value& x, int axis, const Dim& times) {
  const Value single = unsqueeze(x, axis + 1);
  return merge_axes(broadcast(single, with_extent(single->shape, axis + 1, times)), axis, axis + 2);
}

Value pad_axis(const Value& x, int axis, const Dim& before, const Dim& after, double fill) {
  const Shape none(x->rank(), 0);
  return pad(x, with_extent(none, axis, before), with_extent(none, axis, after), like(fill, x));
}

std::vector<Value> split(const Value& x, int axis, const std::vector<Dim>& lengths) {
  std::vector<Value> parts;
  Dim start = 0;
  for (const Dim& length : lengths) {
    parts.push_back(slice(x, axis, start, length));
    start = start + length;
  }
  if (start != x->shape[axis]) {
    fail("the parts {} do not add up to axis {} of {}", ir::text(lengths), axis,
         ir::text(x->shape));
  }
  return parts;
}

Value checked_index(const Value& indices, const Dim& extent) {
  if (is_float(indices->dtype)) fail("indices must be integers");
  const auto* constant = indices->as<ir::prim::Constant>();
  if (constant == nullptr) {
    return map(ScalarOp::CheckIndex, {cast(indices, DType::I64), number(extent)});
  }
  const std::vector<int64_t> values = ir::to_integers(constant->tensor);
  if (values.empty()) return cast(indices, DType::I64);
  const auto [low, high] = std::ranges::minmax(values);
  if (low < -extent || high >= extent) {
    fail("index {} is out of range for an axis of {}", high >= extent ? high : low, extent.hint());
  }
  const Value wide = cast(indices, DType::I64);
  return low >= 0 ? wide : select(less(wide, number(0)), wide + number(extent), wide);
}

Value take(const Value& x, const Value& indices, int axis) {
  return split_axis(gather(x, along(indices, axis, x->rank()), axis), axis, indices->shape);
}

Value clamp(const Value& x, double low, double high) {
  return minimum(maximum(x, like(low, x)), like(high, x));
}

Value clamp_index(const Value& x, const Dim& extent) {
  return minimum(relu(x), number(extent - 1, x->dtype));
}

Value is_inside(const Value& x, const Dim& extent) {
  return both(at_most(like(0, x), x), at_most(x, number(extent - 1, x->dtype)));
}

Value modulo(const Value& a, const Value& b) {
  if (!is_float(a->dtype)) return a - floor_div(a, b) * b;
  const Value zero = like(0, a);
  const Value rest = map(ScalarOp::Rem, {a, b});
  const Value has_wrong_sign = map(ScalarOp::Xor, {less(rest, zero), less(b, zero)});
  const Value signed_zero = select(less(b, zero), like(-0.0, a), zero);
  return select(equal(rest, zero), signed_zero, select(has_wrong_sign, rest + b, rest));
}

Value power(const Value& x, double exponent) {
  if (exponent == 1) return x;
  if (exponent == 2) return x * x;
  if (exponent == 3) return x * x * x;
  if (exponent == 0.5) return sqrt(x);
  return map(ScalarOp::Pow, {x, like(exponent, x)});
}

Value as_float(const Value& x) { return is_float(x->dtype) ? x : cast(x, DType::F64); }

Value mean(const Value& x, const std::vector<int>& axes) {
  const Value total = sum(x, axes);
  Dim count = 1;
  for (const int axis : axes) count = count * x->shape[axis];
  return total / number(count, x->dtype);
}

Value softmax(const Value& x, const std::vector<int>& axes) {
  const Value weights = exp(x - reduce(ReduceOp::Max, x, axes));
  return weights / sum(weights, axes);
}

Value log_softmax(const Value& x, const std::vector<int>& axes) {
  const Value shifted = x - reduce(ReduceOp::Max, x, axes);
  return shifted - log(sum(exp(shifted), axes));
}

Value norm(const Value& x, const std::vector<int>& axes, int64_t p) {
  if (p < 1) fail("the order of a norm must be positive, not {}", p);
  const auto order = static_cast<double>(p);
  return power(sum(power(p == 2 ? x : abs(x), order), axes), 1 / order);
}

Value contract(const Value& a, const Value& b) {
  if (a->dtype == DType::F32) return matmul(a, b);
  if (a->shape.back() != b->shape.back()) {
    fail("cannot multiply {} by {}", ir::text(a->shape), ir::text(swap_last_axes(b)->shape));
  }
  const Value terms =
      unsqueeze(a, a->rank() - 1) * (b->rank() == 2 ? b : unsqueeze(b, b->rank() - 2));
  const int last = terms->rank() - 1;
  return squeeze(sum(terms, {last}), last);
}

Value matrix_product(const Value& a, const Value& b) {
  with_rank(a, 1, kAnyRank);
  if (b->rank() == 1) return squeeze(contract(a, unsqueeze(b, 0)), a->rank() - 1);
  if (a->rank() > 1) return contract(a, swap_last_axes(b));
  return squeeze(contract(unsqueeze(a, 0), swap_last_axes(b)), b->rank() - 2);
}

}  // namespace ingot::onnx

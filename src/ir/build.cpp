#include "ir/build.h"

#include <algorithm>

#include "ir/ops.h"

namespace ingot::ir::build {

bool is_empty(const Shape& shape) {
  for (const Dim& extent : shape) {
    if (extent.hint() < 0 && extent < 0) fail("the shape {} has a negative extent", text(shape));
  }
  return std::ranges::any_of(shape, [](const Dim& extent) { return extent < 1; });
}

bool is_empty(const Value& x) { return x->is<prim::Constant>() && is_empty(x->shape); }

Value empty(DType dtype, const Shape& shape) {
  // The other extents stay symbolic, so that one plan serves every shape with nothing in it.
  Shape kept;
  std::vector<int64_t> extents;
  for (const Dim& extent : shape) {
    kept.push_back(extent < 1 ? extent.specialize() : extent);
    extents.push_back(extent.hint());
  }
  return node(prim::Constant{Tensor(dtype, std::move(extents))}, {}, dtype, std::move(kept));
}

bool equal(const Shape& a, const Shape& b) { return std::ranges::equal(a, b); }

void check_axis(std::string_view what, const Value& x, int axis) {
  if (axis < 0 || axis >= x->rank()) {
    fail("{}: axis {} is out of range for the shape {}", what, axis, text(x->shape));
  }
}

void check_type(std::string_view what, const Value& x, DType dtype) {
  if (x->dtype != dtype) {
    fail("{}: an operand has type {} where {} is needed", what, name_of(x->dtype), name_of(dtype));
  }
}

void check_arithmetic(std::string_view what, const Value& x) {
  if (is_float(x->dtype) && size_of(x->dtype) < size_of(DType::F32)) {
    fail("{}: an operand of type {} must first be cast to float32", what, name_of(x->dtype));
  }
}

Shape joint_shape(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return joint_shape(b, a);
  Shape result = a;
  auto extent = result.end() - std::ssize(b);
  for (const Dim& other : b) {
    Dim& own = *extent++;
    if (other.is(1) || same(own, other)) continue;
    if (own.is(1)) {
      own = other;
    } else if (own.hint() == other.hint() && own == other) {
      if (other.is_static()) own = other;
    } else if (own.hint() == 1 && own == 1) {
      own = other;
    } else if (other != 1 && own != other && own != 1) {  // All three guard the failure.
      fail("the shapes {} and {} do not broadcast", text(a), text(b));
    }
  }
  return result;
}

}  // namespace ingot::ir::build

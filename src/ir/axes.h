#pragma once

#include "ir/node.h"

/// Reasoning about axes. None of it records a guard.
namespace ingot::ir {

/// 0, 1, ... rank - 1.
std::vector<int> identity_order(int rank);
std::vector<int> inverse_order(const std::vector<int>& order);

template <class T>
std::vector<T> permuted(const std::vector<T>& items, const std::vector<int>& order) {
  std::vector<T> result;
  result.reserve(order.size());
  for (int axis : order) result.push_back(items[axis]);
  return result;
}

inline Shape with_extent(Shape shape, int axis, Dim extent) {
  shape[axis] = std::move(extent);
  return shape;
}

/// The operand of a Broadcast, and any other value itself.
inline const Value& unbroadcast(const Value& x) {
  return x->is<prim::Broadcast>() ? x->inputs[0] : x;
}

/// Whether x is plainly the same at every position along the axis.
inline bool is_uniform_along(const Value& x, int axis) { return unbroadcast(x)->shape[axis].is(1); }

/// What a Pad adds at the end of each axis.
std::vector<Dim> padding_after(const Node& pad);

/// Axes before and after a reshape that hold the same elements.
struct AxisGroup {
  std::vector<int> from;
  std::vector<int> to;
};

/// The finest such groups, in order. Axes of extent 1 are in none.
std::vector<AxisGroup> reshape_groups(const Shape& from, const Shape& to);

}  // namespace ingot::ir

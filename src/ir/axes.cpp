#include "ir/axes.h"

#include <numeric>

namespace ingot::ir {
namespace {

std::vector<int> long_axes(const Shape& shape) {
  std::vector<int> axes;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (!shape[axis].is(1)) axes.push_back(static_cast<int>(axis));
  }
  return axes;
}

}  // namespace

std::vector<int> identity_order(int rank) {
  std::vector<int> order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

std::vector<int> inverse_order(const std::vector<int>& order) {
  std::vector<int> inverse(order.size());
  for (size_t i = 0; i < order.size(); ++i) inverse[order[i]] = static_cast<int>(i);
  return inverse;
}

std::vector<Dim> padding_after(const Node& pad) {
  std::vector<Dim> after;
  for (int axis = 0; axis < pad.rank(); ++axis) {
    after.push_back(pad.shape[axis] - pad.inputs[0]->shape[axis] -
                    pad.as<prim::Pad>()->before[axis]);
  }
  return after;
}

std::vector<AxisGroup> reshape_groups(const Shape& from, const Shape& to) {
  const std::vector<int> sources = long_axes(from);
  const std::vector<int> targets = long_axes(to);
  std::vector<AxisGroup> groups;
  auto source = sources.begin();
  auto target = targets.begin();
  // Ends a group at the first pair of prefixes that provably have one size.
  const auto take_group = [&] {
    Dim source_size = 1;
    for (auto s = source; s != sources.end();) {
      source_size = source_size * from[*s++];
      Dim target_size = 1;
      for (auto t = target; t != targets.end() && target_size.hint() <= source_size.hint();) {
        target_size = target_size * to[*t++];
        if (!same(source_size, target_size)) continue;
        groups.push_back({{source, s}, {target, t}});
        source = s;
        target = t;
        return true;
      }
    }
    return false;
  };
  while (take_group()) {
  }
  if (source != sources.end() || target != targets.end()) {
    groups.push_back({{source, sources.end()}, {target, targets.end()}});
  }
  return groups;
}

}  // namespace ingot::ir

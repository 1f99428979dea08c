// Joins small pointwise kernels that follow one another, such as the steps from a sampling grid to
// its taps. Each was stored because several others use it.

#include <algorithm>

#include "passes/fuse/state.h"

namespace ingot::passes::fusion {
namespace {

using plan::Access;
using plan::Expr;
using plan::ExprId;
using plan::Group;
using plan::kNoExpr;

/// Larger kernels are bound by memory, and each needs the vectors that suit its own accesses.
constexpr int64_t kMostElements = 1 << 19;
constexpr size_t kMostExpressions = 400;

/// The same group over other extents of the same size, if its loops allow that.
std::optional<Group> over(Group group, const Shape& extents) {
  if (same(group.extents, extents)) return group;
  if (group.extents.size() > 1 || !same(group.extents[0], product(extents)) ||
      std::ranges::count(group.exprs, Expr::Kind::Position, &Expr::kind) > 0) {
    return std::nullopt;
  }
  for (Access* access : accesses_of(group)) {
    const Dim step = access->strides[0];
    access->strides = dense_strides(extents);
    for (Dim& stride : access->strides) stride = stride * step;
  }
  group.extents = extents;
  return group;
}

/// What a group stores at the very element that a load reads, or `kNoExpr`.
ExprId stored_for(const Group& group, const Expr& load) {
  const auto store = std::ranges::find_if(group.stores, [&](const plan::Store& candidate) {
    return candidate.access.buffer == load.access.buffer && candidate.shift == kNoExpr &&
           same_places(candidate.access, load.access) &&
           group.exprs[candidate.value].dtype == load.dtype;
  });
  const bool is_plain = load.shift() == kNoExpr && load.condition() == kNoExpr;
  return is_plain && store != group.stores.end() ? store->value : kNoExpr;
}

std::optional<Group> joined(const Group& earlier, const Group& later) {
  if (earlier.as<plan::Pointwise>() == nullptr || later.as<plan::Pointwise>() == nullptr ||
      product(later.extents).hint() > kMostElements ||
      earlier.exprs.size() + later.exprs.size() > kMostExpressions) {
    return std::nullopt;
  }
  const Shape& extents = (earlier.extents.size() > 1 ? earlier : later).extents;
  std::optional<Group> first = over(earlier, extents);
  std::optional<Group> second = over(later, extents);
  if (!first || !second) return std::nullopt;

  const std::vector<int> read = buffers_read(*first);
  const std::vector<int> written = buffers_written(*first);
  std::vector<ExprId> moved;
  const auto renumber = [&](ExprId& id) { id = id == kNoExpr ? kNoExpr : moved[id]; };
  for (Expr& expr : second->exprs) {
    if (std::ranges::count(written, expr.access.buffer) > 0) {
      if (moved.emplace_back(stored_for(*first, expr)) == kNoExpr) return std::nullopt;
      continue;
    }
    std::ranges::for_each(expr.args, renumber);
    moved.push_back(static_cast<ExprId>(first->exprs.size()));
    first->exprs.push_back(std::move(expr));
  }
  for (plan::Store& store : second->stores) {
    if (std::ranges::count(read, store.access.buffer) > 0) return std::nullopt;
    renumber(store.value);
    renumber(store.shift);
    first->stores.push_back(std::move(store));
  }
  for (const auto& origin : later.origins) {
    if (std::ranges::count(first->origins, origin) == 0) first->origins.push_back(origin);
  }
  return first;
}

}  // namespace

void merge_pointwise(plan::Schedule& schedule) {
  std::vector<Group> groups;
  for (Group& group : schedule.groups) {
    std::optional<Group> both = groups.empty() ? std::nullopt : joined(groups.back(), group);
    if (both) groups.pop_back();
    groups.push_back(std::move(both ? *both : group));
  }
  std::vector<bool> is_read(schedule.buffers.size());
  for (const Group& group : groups) {
    for (const int buffer : buffers_read(group)) is_read[buffer] = true;
  }
  const auto is_dead = [&](const plan::Store& store) {
    return schedule.buffers[store.access.buffer].kind == plan::Buffer::Kind::Arena &&
           !is_read[store.access.buffer];
  };
  for (Group& group : groups) {
    if (group.as<plan::Pointwise>() == nullptr) continue;
    if (!std::ranges::all_of(group.stores, is_dead)) std::erase_if(group.stores, is_dead);
    tidy_group(group);
  }
  schedule.groups = std::move(groups);
}

}  // namespace ingot::passes::fusion

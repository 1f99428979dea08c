// Joins kernels that fusion has left apart.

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
constexpr int64_t kFewestStreamed = 1 << 16;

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

/// Appends a group over the same extents, unless it depends on the first at other positions.
std::optional<Group> appended(Group first, Group second) {
  const std::vector<int> read = buffers_read(first);
  const std::vector<int> written = buffers_written(first);
  std::vector<ExprId> moved;
  const auto renumber = [&](ExprId& id) { id = id == kNoExpr ? kNoExpr : moved[id]; };
  for (Expr& expr : second.exprs) {
    if (std::ranges::count(written, expr.access.buffer) > 0) {
      if (moved.emplace_back(stored_for(first, expr)) == kNoExpr) return std::nullopt;
      continue;
    }
    std::ranges::for_each(expr.args, renumber);
    moved.push_back(static_cast<ExprId>(first.exprs.size()));
    first.exprs.push_back(std::move(expr));
  }
  for (plan::Store& store : second.stores) {
    if (std::ranges::count(read, store.access.buffer) > 0) return std::nullopt;
    renumber(store.value);
    renumber(store.shift);
    first.stores.push_back(std::move(store));
  }
  for (const auto& origin : second.origins) {
    if (std::ranges::count(first.origins, origin) == 0) first.origins.push_back(origin);
  }
  return first;
}

/// The load of a reduction along long, dense rows of a tensor too large for the cache, or null.
const Expr* streamed_rows(const Group& group) {
  constexpr int64_t kShortestRow = 64;
  const auto* rows = group.as<plan::Rows>();
  if (rows == nullptr || rows->reduced_axes != 1 || group.extents.back().hint() < kShortestRow ||
      product(group.extents).hint() < kFewestStreamed) {
    return nullptr;
  }
  const auto load = std::ranges::find(group.exprs, Expr::Kind::Load, &Expr::kind);
  return load != group.exprs.end() && load->access.strides.back().is(1) ? &*load : nullptr;
}

bool reads_same_rows(const Group& a, const Group& b) {
  const Expr* first = streamed_rows(a);
  const Expr* second = streamed_rows(b);
  return first != nullptr && second != nullptr && first->access.buffer == second->access.buffer &&
         same(a.extents, b.extents) && same_places(first->access, second->access);
}

bool feeds(const Group& earlier, const Group& later) {
  const std::vector<int> written = buffers_written(earlier);
  return std::ranges::find_first_of(written, buffers_read(later)) != written.end();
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
  return appended(std::move(*first), std::move(*second));
}

}  // namespace

void merge_reductions(plan::Schedule& schedule) {
  constexpr size_t kReach = 3;
  std::vector<Group> groups;
  const auto joins_earlier = [&](const Group& group) {
    for (size_t back = 1; back <= std::min(kReach, groups.size()); ++back) {
      Group& earlier = groups[groups.size() - back];
      if (feeds(earlier, group)) return false;
      if (!reads_same_rows(earlier, group)) continue;
      std::optional<Group> both = appended(earlier, group);
      if (both) earlier = std::move(*both);
      return both.has_value();
    }
    return false;
  };
  for (Group& group : schedule.groups) {
    if (streamed_rows(group) == nullptr || !joins_earlier(group))
      groups.push_back(std::move(group));
  }
  schedule.groups = std::move(groups);
}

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

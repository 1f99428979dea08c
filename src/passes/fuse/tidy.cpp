#include <algorithm>

#include "passes/fuse/state.h"

namespace ingot::passes::fusion {
namespace {

using plan::Expr;
using plan::ExprId;
using plan::Group;
using plan::kNoExpr;

void drop_unused(Group& group) {
  std::vector<bool> is_used(group.exprs.size());
  const auto mark = [&](ExprId id) {
    if (id != kNoExpr) is_used[id] = true;
  };
  for (const plan::Store& store : group.stores)
    std::ranges::for_each(std::array{store.value, store.shift}, mark);
  for (size_t id = group.exprs.size(); id-- > 0;) {
    if (is_used[id]) std::ranges::for_each(group.exprs[id].args, mark);
  }
  std::vector<ExprId> moved(group.exprs.size());
  const auto renumber = [&](ExprId& id) { id = id == kNoExpr ? kNoExpr : moved[id]; };
  std::vector<Expr> kept;
  for (size_t id = 0; id < group.exprs.size(); ++id) {
    if (!is_used[id]) continue;
    moved[id] = static_cast<ExprId>(kept.size());
    std::ranges::for_each(kept.emplace_back(std::move(group.exprs[id])).args, renumber);
  }
  group.exprs = std::move(kept);
  for (plan::Store& store : group.stores) {
    renumber(store.value);
    renumber(store.shift);
  }
}

/// The count of trailing axes that must stay apart from the others, if the group has any.
int* inner_axes_of(Group& group) {
  if (auto* rows = std::get_if<plan::Rows>(&group.kind)) return &rows->reduced_axes;
  if (auto* matmul = std::get_if<plan::MatMul>(&group.kind)) return &matmul->column_axes;
  auto* conv = std::get_if<plan::Conv>(&group.kind);
  return conv == nullptr ? nullptr : &conv->column_axes;
}

void merge_axes(Group& group) {
  const std::vector<plan::Access*> accesses = accesses_of(group);
  int none = 0;
  int& inner = inner_axes_of(group) != nullptr ? *inner_axes_of(group) : none;
  Shape& extents = group.extents;
  const auto boundary = [&] { return static_cast<int>(extents.size()) - inner; };
  const auto shift_positions = [&](int from, int by) {
    for (Expr& expr : group.exprs) {
      if (expr.kind == Expr::Kind::Position && expr.axis >= from) expr.axis += by;
    }
  };
  const auto erase = [&](int axis) {
    if (axis >= boundary()) --inner;
    extents.erase(extents.begin() + axis);
    for (plan::Access* access : accesses) access->strides.erase(access->strides.begin() + axis);
    shift_positions(axis, -1);
  };
  const auto insert_unit = [&](int axis) {
    extents.insert(extents.begin() + axis, 1);
    for (plan::Access* access : accesses) access->strides.insert(access->strides.begin() + axis, 0);
    shift_positions(axis, 1);
  };
  const auto follows = [&](int axis) {
    const auto reads_position = [&](const Expr& expr) {
      return expr.kind == Expr::Kind::Position && (expr.axis == axis || expr.axis == axis - 1);
    };
    return axis != boundary() && std::ranges::none_of(group.exprs, reads_position) &&
           std::ranges::all_of(accesses, [&](const plan::Access* access) {
             return same(access->strides[axis - 1], access->strides[axis] * extents[axis]);
           });
  };

  for (int axis = static_cast<int>(extents.size()) - 1; axis >= 0; --axis) {
    if (extents[axis].is(1)) erase(axis);
  }
  for (int axis = static_cast<int>(extents.size()) - 1; axis > 0; --axis) {
    if (!follows(axis)) continue;
    extents[axis] = extents[axis] * extents[axis - 1];
    erase(axis - 1);
  }
  if (boundary() == 0) insert_unit(0);
  if (inner == 0 && !plan::operands_of(group).empty()) {
    insert_unit(static_cast<int>(extents.size()));
    inner = 1;
  }
}

void find_variation(Group& group) {
  const uint32_t all = (uint32_t{1} << group.extents.size()) - 1;
  const auto* rows = group.as<plan::Rows>();
  for (Expr& expr : group.exprs) {
    expr.varies = 0;
    for (const ExprId arg : expr.args) {
      if (arg != kNoExpr) expr.varies |= group.exprs[arg].varies;
    }
    for (size_t axis = 0; axis < expr.access.strides.size(); ++axis) {
      if (!expr.access.strides[axis].is(0)) expr.varies |= uint32_t{1} << axis;
    }
    if (expr.kind == Expr::Kind::Position) expr.varies = uint32_t{1} << expr.axis;
    if (expr.kind == Expr::Kind::Accumulator) expr.varies = all;
    if (expr.kind == Expr::Kind::RowSum || expr.kind == Expr::Kind::RowSquares) {
      expr.varies = all >> group.as<plan::MatMul>()->column_axes;
    }
    if (expr.kind == Expr::Kind::Reduce) expr.varies &= all >> rows->reduced_axes;
  }
}

}  // namespace

void tidy_group(Group& group) {
  drop_unused(group);
  merge_axes(group);
  find_variation(group);
}

}  // namespace ingot::passes::fusion

#include "cuda/adapt.h"

#include <algorithm>
#include <numeric>

#include "cuda/in_place.h"
#include "cuda/moments.h"
#include "ir/ops.h"

namespace ingot::cuda {
namespace {

void move_axis_last(plan::Group& group, int axis) {
  const int last = static_cast<int>(group.extents.size()) - 1;
  const auto rotate = [&](std::vector<ir::Dim>& by_axis) {
    if (!by_axis.empty())
      std::rotate(by_axis.begin() + axis, by_axis.begin() + axis + 1, by_axis.end());
  };
  rotate(group.extents);
  for (plan::Store& store : group.stores) rotate(store.access.strides);
  for (plan::Expr& expr : group.exprs) {
    rotate(expr.access.strides);
    const uint32_t from = expr.varies >> axis;
    expr.varies = (expr.varies & ~(~0U << axis)) | from >> 1 << axis | (from & 1) << last;
    if (expr.kind == plan::Expr::Kind::Position && expr.axis >= axis)
      expr.axis = expr.axis == axis ? last : expr.axis - 1;
  }
}

/// Reorders a contraction's weights so that neighbouring columns are stored side by side, which
/// after a pixel shuffle they are not.
void order_columns(plan::Group& group, plan::Operand& weights, int column_axes) {
  const std::vector<ir::Dim>& strides = group.stores.at(0).access.strides;
  const auto first = strides.end() - column_axes;
  const auto dense = std::find_if(first, strides.end(), [](const ir::Dim& s) { return s.is(1); });
  if (!weights.constant || strides.end() - dense <= 1) return;

  ir::Shape split(group.extents.end() - column_axes, group.extents.end());
  split.push_back(product(weights.shape) / product(split));
  std::vector<int> order(split.size());
  std::iota(order.begin(), order.end(), 0);
  const auto moved = order.begin() + (dense - first);
  std::rotate(moved, moved + 1, order.end() - 1);
  weights.constant =
      ir::reshape(ir::transpose(ir::reshape(weights.constant, split), order), weights.shape);
  move_axis_last(group, static_cast<int>(dense - strides.begin()));
}

}  // namespace

void adapt(plan::Schedule& schedule) {
  for (plan::Group& group : schedule.groups) {
    auto* matmul = std::get_if<plan::MatMul>(&group.kind);
    auto* conv = std::get_if<plan::Conv>(&group.kind);
    if (group.stores.empty()) continue;
    if (matmul != nullptr && matmul->b.shape[0].is(1))
      order_columns(group, matmul->b, matmul->column_axes);
    if (conv != nullptr && conv->attributes.groups == 1)
      order_columns(group, conv->w, conv->column_axes);
  }
  route_moments(schedule);
  overwrite_residuals(schedule);
  schedule.delays_reuse = true;
}

}  // namespace ingot::cuda

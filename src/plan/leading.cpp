#include "plan/leading.h"

#include <algorithm>

namespace ingot::plan {
namespace {

/// One past the last place in a row that a load reaches, if that is plain.
std::optional<Dim> reach_of(const Expr& load, const ir::Shape& extents, const Dim& length) {
  if (load.shift() != kNoExpr || !is_nonnegative(load.access.offset)) return std::nullopt;
  Dim reach = load.access.offset + 1;
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    const Dim& stride = load.access.strides[axis];
    if (is_multiple(stride, length)) continue;
    if (!is_nonnegative(stride)) return std::nullopt;
    reach = reach + stride * (extents[axis] - 1);
  }
  return reach;
}

}  // namespace

Dim leading_elements_read(const Schedule& schedule, int buffer, const Dim& length) {
  if (schedule.buffers[buffer].kind != Buffer::Kind::Arena) return length;
  std::optional<Dim> count;
  for (const Group& group : schedule.groups) {
    const auto* opaque = group.as<Opaque>();
    const auto reads_it = [&](const Operand* operand) { return operand->access.buffer == buffer; };
    if ((opaque != nullptr && std::ranges::count(opaque->operands, buffer) > 0) ||
        std::ranges::any_of(operands_of(group), reads_it)) {
      return length;
    }
    for (const Expr& expr : group.exprs) {
      if (expr.kind != Expr::Kind::Load || expr.access.buffer != buffer) continue;
      const std::optional<Dim> reach = reach_of(expr, group.extents, length);
      if (!reach) return length;
      if (!count || is_nonnegative(*reach - *count)) {
        count = reach;
      } else if (!is_nonnegative(*count - *reach)) {
        count = *count + *reach;
      }
    }
  }
  return count.value_or(length);
}

}  // namespace ingot::plan

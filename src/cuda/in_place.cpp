#include "cuda/in_place.h"

#include <algorithm>
#include <numeric>

namespace ingot::cuda {
namespace {

using plan::Access;
using plan::Buffer;
using plan::Expr;
using plan::Group;

/// By buffer. Two stores in one group count as two.
std::vector<int> count_writes(const plan::Schedule& schedule) {
  std::vector<int> writes(schedule.buffers.size());
  for (const Group& group : schedule.groups) {
    for (const int buffer : buffers_written(group)) {
      const auto is_here = [&](const plan::Store& store) { return store.access.buffer == buffer; };
      writes[buffer] += std::ranges::count_if(group.stores, is_here) > 1 ? 2 : 1;
    }
  }
  return writes;
}

void rename_reads(Group& group, const std::vector<int>& names) {
  const auto rename = [&](auto&... buffers) {
    ((buffers = buffers < 0 ? -1 : names[buffers]), ...);
  };
  for (Expr& expr : group.exprs) rename(expr.access.buffer);
  if (auto* matmul = std::get_if<plan::MatMul>(&group.kind)) {
    rename(matmul->a.access.buffer, matmul->b.access.buffer);
  } else if (auto* conv = std::get_if<plan::Conv>(&group.kind)) {
    rename(conv->x.access.buffer, conv->w.access.buffer);
  } else if (auto* attention = std::get_if<plan::Attention>(&group.kind)) {
    rename(attention->q.access.buffer, attention->k.access.buffer, attention->v.access.buffer);
    if (attention->bias) rename(attention->bias->access.buffer);
  } else if (auto* opaque = std::get_if<plan::Opaque>(&group.kind)) {
    std::ranges::for_each(opaque->operands, rename);
  }
}

/// Threads outside the result load elements that others own, so no address may depend on a load.
bool has_plain_epilogue(const Group& group) {
  return (group.as<plan::MatMul>() != nullptr || group.as<plan::Conv>() != nullptr) &&
         std::ranges::none_of(group.exprs, [](const Expr& expr) {
           return expr.kind == Expr::Kind::Load &&
                  (expr.shift() != plan::kNoExpr || expr.condition() != plan::kNoExpr);
         });
}

/// Whether all that the group reads of a buffer, at each position, is the element that it stores.
bool reads_only_at(const Group& group, int buffer, const Access& stored) {
  const auto is_operand = [&](const plan::Operand* a) { return a->access.buffer == buffer; };
  return std::ranges::none_of(operands_of(group), is_operand) &&
         std::ranges::all_of(group.exprs, [&](const Expr& expr) {
           return expr.access.buffer != buffer || same_places(expr.access, stored);
         });
}

bool is_interchangeable(const Buffer& a, const Buffer& b) {
  return a.kind == Buffer::Kind::Arena && b.kind == a.kind && a.dtype == b.dtype &&
         same(a.size, b.size);
}

}  // namespace

std::vector<size_t> last_readers(const plan::Schedule& schedule) {
  std::vector<size_t> readers(schedule.buffers.size());
  for (size_t i = 0; i < schedule.groups.size(); ++i) {
    for (const int buffer : buffers_read(schedule.groups[i])) readers[buffer] = i;
  }
  return readers;
}

void overwrite_residuals(plan::Schedule& schedule) {
  const std::vector<int> writes = count_writes(schedule);
  std::vector<size_t> last_reader = last_readers(schedule);
  std::vector<int> names(writes.size());
  std::iota(names.begin(), names.end(), 0);
  for (size_t i = 0; i < schedule.groups.size(); ++i) {
    Group& group = schedule.groups[i];
    rename_reads(group, names);
    if (!has_plain_epilogue(group)) continue;
    for (plan::Store& store : group.stores) {
      const int result = store.access.buffer;
      if (writes[result] > 1 || last_reader[result] <= i || store.shift != plan::kNoExpr ||
          store.once_a_row) {
        continue;
      }
      const auto residual = std::ranges::find_if(group.exprs, [&](const Expr& expr) {
        const int buffer = expr.access.buffer;
        return expr.kind == Expr::Kind::Load && last_reader[buffer] == i &&
               is_interchangeable(schedule.buffers[buffer], schedule.buffers[result]) &&
               reads_only_at(group, buffer, store.access);
      });
      if (residual == group.exprs.end()) continue;
      store.access.buffer = names[result] = residual->access.buffer;
      last_reader[store.access.buffer] = last_reader[result];
    }
  }
}

}  // namespace ingot::cuda

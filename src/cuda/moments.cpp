#include "cuda/moments.h"

#include <algorithm>

#include "cuda/epilogue.h"
#include "ir/polynomial.h"

namespace ingot::cuda {
namespace {

using plan::Expr;
using plan::Group;
using plan::Moments;

constexpr int64_t kColumnsPerPart = 32;

bool needs_moments(const Group& group) {
  return std::ranges::any_of(group.exprs, [](const Expr& expr) {
    return expr.kind == Expr::Kind::RowSum || expr.kind == Expr::Kind::RowSquares;
  });
}

int add_buffer(plan::Schedule& schedule, const Dim& size) {
  schedule.buffers.push_back({plan::Buffer::Kind::Arena, DType::F32, size});
  return static_cast<int>(schedule.buffers.size()) - 1;
}

/// Whether its epilogue gets whole parts, as vectors of 8 columns in four neighbouring threads.
bool can_write_moments(const Group& group, const Dim& columns) {
  const auto* matmul = group.as<plan::MatMul>();
  const auto* conv = group.as<plan::Conv>();
  const bool suits = matmul != nullptr ? matmul->b.constant && matmul->column_axes == 1
                                       : conv != nullptr && conv->w.constant &&
                                             conv->column_axes == 1 && conv->attributes.groups == 1;
  return suits && same(group.extents.back(), columns) && is_multiple(columns, 8) &&
         epilogue_lanes(group, 8) == 8;
}

/// The moments of `a`, if each of its rows is one that `store` of `writer` fills.
std::optional<Moments> take_from(plan::Schedule& schedule, Group& writer, const plan::Store& store,
                                 const plan::Operand& a) {
  const std::vector<Dim>& strides = store.access.strides;
  Moments& written = writer.moments_written;
  if (!can_write_moments(writer, a.shape[2]) || store.shift != plan::kNoExpr ||
      !strides.back().is(1) || (written.buffer >= 0 && written.of != store.value)) {
    return std::nullopt;
  }
  const size_t last = strides.size() - 2;
  for (size_t axis = 0; axis < last; ++axis) {
    if (!same(strides[axis], strides[axis + 1] * writer.extents[axis + 1])) return std::nullopt;
  }
  const auto first = exact_quotient(a.access.offset - store.access.offset, strides[last]);
  const auto step = exact_quotient(a.access.strides[1], strides[last]);
  if (!first || !step) return std::nullopt;
  const int64_t parts = ceil_div(a.shape[2], kColumnsPerPart).hint();
  if (written.buffer < 0) {
    const Dim rows = ir::product({writer.extents.begin(), writer.extents.end() - 1});
    written = {add_buffer(schedule, rows * 2 * parts), 0, 2 * parts, parts, store.value};
  }
  return Moments{written.buffer, *first * 2 * parts, *step * 2 * parts, parts};
}

/// A group that sums the rows of `a` itself, in one part.
Group summing_group(const plan::Operand& a, int buffer) {
  using Kind = Expr::Kind;
  constexpr plan::ExprId kNone = plan::kNoExpr;
  Group group{plan::Rows{1}, {a.shape[1], a.shape[2]}};
  group.exprs = {{.kind = Kind::Load,
                  .varies = 3,
                  .access = {a.access.buffer, a.access.offset, {a.access.strides[1], 1}}},
                 {.kind = Kind::Map, .op = ir::ScalarOp::Mul, .args = {0, 0, kNone}, .varies = 3},
                 {.kind = Kind::Reduce, .args = {0, kNone, kNone}, .varies = 1},
                 {.kind = Kind::Reduce, .args = {1, kNone, kNone}, .varies = 1}};
  group.stores = {{2, {buffer, 0, {2, 0}}, kNone, true}, {3, {buffer, 1, {2, 0}}, kNone, true}};
  return group;
}

}  // namespace

void route_moments(plan::Schedule& schedule) {
  std::vector<Group> groups;
  std::vector<std::vector<std::pair<size_t, size_t>>> stores_to(schedule.buffers.size());
  for (Group& group : schedule.groups) {
    if (needs_moments(group)) {
      const plan::Operand& a = group.as<plan::MatMul>()->a;
      std::optional<Moments> moments;

      if (const auto& stores = stores_to[a.access.buffer];
          stores.size() == 1 &&
          same(schedule.buffers[a.access.buffer].size, product(groups[stores[0].first].extents))) {
        Group& writer = groups[stores[0].first];
        moments = take_from(schedule, writer, writer.stores[stores[0].second], a);
      }
      if (!moments) {
        moments = {add_buffer(schedule, a.shape[1] * 2), 0, 2, 1};
        groups.push_back(summing_group(a, moments->buffer));
        groups.back().origins = group.origins;
      }
      group.moments_read = *moments;
    }
    for (size_t store = 0; store < group.stores.size(); ++store) {
      stores_to[group.stores[store].access.buffer].emplace_back(groups.size(), store);
    }
    groups.push_back(std::move(group));
  }
  schedule.groups = std::move(groups);
}

}  // namespace ingot::cuda

// Rules that do a reduction in two stages, to spread it over the device or to share its work.

#include <algorithm>
#include <cmath>

#include "passes/match.h"
#include "passes/rules.h"

namespace ingot::passes {

using namespace ir;
using enum ScalarOp;

namespace {

/// This many neighbouring elements are read as one.
constexpr int64_t kLanes = 16;
/// With less work than this for each worker, one more kernel costs more than it saves.
constexpr int64_t kLongRow = 16384;
/// Shorter chunks leave too much to the second stage.
constexpr int64_t kShortestChunk = 32;

/// The first stage sees the operand in `shape`, and reduces `axis`; the second reduces `rest`.
struct Stages {
  Shape shape;
  int axis = 0;
  std::vector<int> rest;
};

bool is_worth_splitting(const Node& node, const plan::Target& target) {
  const Shape& shape = node.inputs[0]->shape;
  const std::vector<int>& axes = node.as<prim::Reduce>()->axes;
  const int64_t rows = node.size().hint();
  const int64_t length = product(shape).hint() / rows;
  int64_t run = 1;
  for (int axis = node.rank() - 1; axis >= 0 && node.shape[axis].is(1); --axis) {
    run *= shape[axis].hint();
  }
  const int64_t rows_at_once = std::clamp<int64_t>(kLanes / run, 1, rows);
  if (length * rows_at_once <= kLongRow) return false;
  // Short runs, as a group norm has, are read best with the rows beside them.
  const bool is_interleaved = run > 1 && run < 2 * kLanes && axes.size() > 1;
  return is_interleaved || rows / rows_at_once < target.parallel_rows;
}

std::optional<Stages> plan_stages(const Node& node) {
  Stages stages{node.inputs[0]->shape, 0, node.as<prim::Reduce>()->axes};
  stages.axis = *std::ranges::max_element(stages.rest.rbegin(), stages.rest.rend(), {},
                                          [&](int axis) { return stages.shape[axis].hint(); });
  const Dim extent = stages.shape[stages.axis];
  if (extent.hint() < kShortestChunk) return std::nullopt;
  const int64_t length = product(stages.shape).hint() / node.size().hint();
  if (length / extent.hint() >= kShortestChunk) return stages;

  for (auto chunks = static_cast<int64_t>(std::sqrt(extent.hint())); chunks >= 8; --chunks) {
    if (!is_multiple(extent, chunks)) continue;
    stages.shape[stages.axis] = extent / chunks;
    stages.shape.insert(stages.shape.begin() + stages.axis, chunks);
    for (int& axis : stages.rest) axis += axis > stages.axis ? 1 : 0;
    ++stages.axis;
    return stages;
  }
  return std::nullopt;
}

/// The sum of the squares of `x - centre` over a chunk, from the chunk's own mean. Both that and
/// the squares around it take one kernel, which need not wait for the centre.
Value squares_by_chunk(const Value& squares, const Stages& stages) {
  if (!squares->is(Mul) || squares->inputs[0] != squares->inputs[1]) return nullptr;
  const Value& difference = squares->inputs[0];
  if (!difference->is(Sub) || !is_float(difference->dtype)) return nullptr;
  const Value x = reshape(difference->inputs[0], stages.shape);
  const Value centre = reshape(difference->inputs[1], stages.shape);
  if (!is_uniform_along(centre, stages.axis)) return nullptr;

  const Value count = cast(dims({stages.shape[stages.axis]}, {}), x->dtype);
  const Value mean = reduce(ReduceOp::Sum, x, {stages.axis}) / count;
  const Value spread = x - mean;
  const Value shift = mean - unbroadcast(centre);
  return reduce(ReduceOp::Sum, spread * spread, {stages.axis}) + shift * shift * count;
}

}  // namespace

Value split_long_reduction(const Value& node, const Rewriter& context) {
  const auto* whole = node->as<prim::Reduce>();
  if (!whole || gives_position(whole->op) || !is_worth_splitting(*node, context.target())) {
    return nullptr;
  }
  const std::optional<Stages> stages = plan_stages(*node);
  if (!stages) return nullptr;
  const Value& x = node->inputs[0];
  Value partial = whole->op == ReduceOp::Sum ? squares_by_chunk(x, *stages) : nullptr;
  if (!partial) partial = reduce(whole->op, reshape(x, stages->shape), {stages->axis});
  return reshape(reduce(whole->op, partial, stages->rest), node->shape);
}

Value separate_wide_pool(const Value& node, const Rewriter& context) {
  constexpr double kLoadsInAPass = 6;
  constexpr double kFlopsInALoad = 64;
  const auto* pool = node->as<prim::Reduce>();
  const int last = node->rank() - 1;
  if (!pool || (pool->op != ReduceOp::Max && pool->op != ReduceOp::Min) ||
      pool->axes != std::vector{last - 1, last}) {
    return nullptr;
  }
  const Value& squares = node->inputs[0];
  const auto* across = squares->as<prim::Window>();
  if (!across || across->axis == last - 1 || !squares->inputs[0]->is<prim::Window>())
    return nullptr;
  const Value& lines = squares->inputs[0];

  const auto size = [](const Value& x) { return static_cast<double>(x->size().hint()); };
  const auto count = [](const Dim& extent) { return static_cast<double>(extent.hint()); };
  const double separated = size(lines) * (1 + kLoadsInAPass / count(lines->shape.back())) +
                           size(node) * count(squares->shape.back());
  if ((size(squares) - separated) * kFlopsInALoad <= context.target().flops_per_launch)
    return nullptr;
  const Value first = reduce(pool->op, lines, {last - 1});
  return reduce(
      pool->op,
      window(first, across->axis, squares->shape.back(), across->stride, across->dilation), {last});
}

Value sum_for_one_column(const Value& node, const Rewriter& context) {
  constexpr int64_t kLongestRow = 64;
  if (!is_projection(node) || !node->shape.back().is(1) || node->dtype != DType::F32 ||
      context.target().flops_per_launch == 0) {
    return nullptr;
  }
  // The kernel of a softmax can then also take the expected value, as for a box's distances.
  const Value& rows = node->inputs[0];
  const bool is_moved = keeps_rows(rows) && !rows->is<prim::Slice>();
  const Value& x = is_moved ? rows->inputs[0] : rows;
  const auto is_statistic = [&](const Value& operand) {
    return !is_fixed(operand) && is_uniform_along(operand, x->rank() - 1);
  };
  if (!x->is(Mul) || std::ranges::none_of(x->inputs, is_statistic) ||
      x->shape.back().hint() > kLongestRow) {
    return nullptr;
  }
  const Value sums =
      reduce(ReduceOp::Sum, x * reshape(node->inputs[1], {x->shape.back()}), {x->rank() - 1});
  const auto* moved = rows->as<prim::Transpose>();
  return moved && is_moved ? transpose(sums, moved->order) : reshape(sums, node->shape);
}

}  // namespace ingot::passes

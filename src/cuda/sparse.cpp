#include "cuda/sparse.h"

#include "cuda/geometry.h"
#include "ir/ops.h"

namespace ingot::cuda {
namespace {

using ir::ScalarOp;
using ir::Value;

Value in_fours(const Value& weights) { return ir::reshape(weights, {weights->size() / 4, 4}); }

Value is_zero(const Value& x) {
  return ir::map(ScalarOp::Equal, {ir::cast(x, DType::F32), ir::scalar(0)});
}

/// Warp w multiplies rows 16w to 16w + 15 of both blocks of 64, which must be 32 neighbours.
Value deal_to_warps(const Value& packed, int tile_columns) {
  const Value padded = ir::pad(packed, {0, 0, 0, 0}, {0, -packed->shape[1] % tile_columns, 0, 0},
                               ir::scalar(0, packed->dtype));
  const ir::Shape& shape = padded->shape;
  const Value split =
      ir::reshape(padded, {shape[1] / kSparseColumns, 4, 2, 16, shape[2] * shape[3]});
  return ir::reshape(ir::transpose(split, {0, 2, 1, 3, 4}), shape);
}

/// From a byte for every eight weights, in rows, to the order in which the threads read them.
Value deal_to_threads(const Value& bytes, const Dim& columns, size_t weight_size) {
  const Dim groups = columns / kSparseColumns;
  const Dim steps = bytes->size() / columns / static_cast<int64_t>(16 / weight_size);
  // A row is (group, block, warp, half, lane / 4). A step has two products, and each of those two
  // parts. With 16-bit weights a thread has one part of both halves, and with 8-bit ones one part
  // of one half, for both products.
  const Value split =
      ir::reshape(bytes, {groups, 2, 4, 2, 8, steps, 2, 2, static_cast<int64_t>(4 / weight_size)});
  return ir::transpose(split, weight_size == 2 ? std::vector{5, 0, 2, 4, 6, 7, 1, 3, 8}
                                               : std::vector{5, 0, 2, 4, 7, 3, 1, 6, 8});
}

}  // namespace

bool has_sparse_weights(const plan::Group& group, const plan::ConstantEvaluator& evaluate) {
  if (group.as<plan::MatMul>() == nullptr && group.as<plan::Conv>() == nullptr) return false;
  const Geometry g(group);
  if (!g.b->constant || !g.slices.is(1) || size_of(group.operand_type) > 2 ||
      !is_multiple(g.channels, 4)) {
    return false;
  }
  const Value zeros = ir::cast(is_zero(in_fours(g.weights())), DType::F32);
  const Value fewest =
      ir::reduce(ir::ReduceOp::Min, ir::reduce(ir::ReduceOp::Sum, zeros, {1}), {0, 1});
  return evaluate(fewest).values<float>()[0] >= 2;
}

SparseWeights compress_weights(const Value& packed, int tile_columns) {
  const Value weights = deal_to_warps(packed, tile_columns);
  const Value fours = in_fours(weights);
  const auto at = [&](int position) {
    return ir::cast(ir::slice(fours, 1, position, 1), DType::F32);
  };
  // The first kept is one of the first three, and the second a later one.
  const Value has_0 = ir::unary(ScalarOp::Not, is_zero(at(0)));
  const Value has_1 = ir::unary(ScalarOp::Not, is_zero(at(1)));
  const auto pick = [&](const std::function<Value(int)>& of) {
    const Value after_1 = select(is_zero(at(2)), of(3), of(2));
    return std::pair{select(has_0, of(0), select(has_1, of(1), of(2))),
                     select(has_0, select(has_1, of(1), after_1), select(has_1, after_1, of(3)))};
  };
  const auto [first, second] = pick(at);
  const auto [low, high] = pick([](int position) { return ir::scalar(position); });
  const Value nibbles = ir::reshape(low + high * 4, {weights->size() / 8, 2});
  const Value bytes = ir::slice(nibbles, 1, 0, 1) + ir::slice(nibbles, 1, 1, 1) * 16;

  ir::Shape shape = weights->shape;
  shape[3] = shape[3] / 2;
  return {ir::cast(ir::reshape(ir::concat({first, second}, 1), shape), packed->dtype),
          deal_to_threads(ir::cast(bytes, DType::U8), shape[1], size_of(packed->dtype))};
}

}  // namespace ingot::cuda

#include <ingot/error.h>

#include <numbers>

#include "ir/interpreter.h"
#include "passes/check.h"
#include "passes/passes.h"
#include "passes/targets.h"

namespace ingot::test {
namespace {

using namespace ir;
using enum ScalarOp;

class Algebra : public Passes {
 protected:
  /// Twice as large along both middle axes.
  Value upsample(Value x) {
    for (int axis : {1, 2}) {
      const Dim count = x->shape[axis] * 2;
      const Value first = reshape(iota(count), {count, 1}) / 2;
      const Value second = map(Min, {first + 1, dims({x->shape[axis] - 1}, {})});
      x = resample(x, concat({first, second}, 1), weights({count.hint(), 2}), axis);
    }
    return x;
  }
};

TEST_F(Algebra, NeutralOperandsVanish) {
  const Value x = input({2, 3});
  const Value ones = constant(tensor_of(DType::F32, {3}, {1, 1, 1}));
  compile({cast(cast((x * ones + 0 - 0) / 1, DType::F64), DType::F32)});
  EXPECT_EQ(optimized.outputs[0], x);
}

TEST_F(Algebra, ANarrowingCastStays) {
  compile({cast(cast(input({8}), DType::BF16), DType::F32)});
  EXPECT_EQ(count("cast"), 2);
}

TEST_F(Algebra, CommonSubexpressionsMerge) {
  const Value x = input({4});
  compile({unary(Exp, x + 1) * unary(Exp, x + 1)});
  EXPECT_EQ(count("exp"), 1);
}

TEST_F(Algebra, SmallPowersAndDivisionsBecomeProducts) {
  const Value x = unary(Exp, input({3, 4}));
  std::vector<Value> outputs = {x / 3, x / unary(Sqrt, x + 1), x / slice(x, 1, 0, 1)};
  for (double exponent : {2.0, 3.0, 0.5, -0.5}) outputs.push_back(map(Pow, {x, scalar(exponent)}));
  compile(outputs);
  EXPECT_EQ(count("pow"), 0);
  EXPECT_EQ(count("div"), 1);
}

TEST_F(Algebra, ADivisionThatIsFlooredStaysExact) {
  const Value multiples = cast(iota(5000), DType::F32) * 41 + unary(Floor, input({1}) * 0.1 + 0.5);
  compile({cast(multiples / 41, DType::I32)});
  EXPECT_EQ(count("div"), 1);
}

TEST_F(Algebra, GeluInEachSpelling) {
  const auto gate = [](const Value& x) { return unary(Erf, x / std::numbers::sqrt2) + 1; };
  const Value a = input({5});
  const Value b = input({5}) * 3;
  const Value c = input({5});
  compile({a * gate(a) * 0.5, b * (scalar(0.5) * gate(b)), c * 0.5 * gate(c), a * gate(c) * 0.5});
  EXPECT_EQ(count("gelu"), 3);
}

TEST_F(Algebra, IndicesFromTheCallerStayChecked) {
  const Value indices = input({1}, DType::I64);
  const Graph graph{{indices},
                    {gather(full({4}, 1), map(CheckIndex, {indices, scalar(4, DType::I64)}), 0)}};
  const Tensor outside = tensor_of(DType::I64, {1}, {4});
  EXPECT_THROW(interpret(passes::optimize(graph, target), {&outside, 1}), InputError);
}

TEST_F(Algebra, ABatchNormFoldsIntoTheConvolution) {
  const Value y = conv2d(input({1, 4, 5, 5}), 6, 3) - weights({6, 1, 1});
  compile({y / (weights({6, 1, 1}) + 1) * weights({6, 1, 1}) + weights({6, 1, 1})});
  EXPECT_EQ(count("mul") + count("div") + count("sub"), 0);
  EXPECT_EQ(count("add"), 1);
}

TEST_F(Algebra, ATinyScaleStaysOutOfNarrowWeights) {
  target = demanding_target(DType::F16);
  compile({linear(input({3, 8}), 8) * weights({8}, 1e-7)});
  EXPECT_EQ(count("mul"), 1);
}

TEST_F(Algebra, ANormsScaleAndShiftFoldIntoTheProjection) {
  compile({linear(slice(layer_norm(input({1, 9, 8})), 1, 1, 8), 4)});
  EXPECT_EQ(count("add"), 2);  // The epsilon and the bias.
  EXPECT_EQ(count("mul"), 4);  // Two means, the square and the deviation.
}

TEST_F(Algebra, AConstantLeftOperandBecomesTheWeights) {
  compile({matmul(weights({4, 6}), input({2, 5, 6}))});
  ASSERT_EQ(kernels(), "matmul");
  EXPECT_TRUE(schedule.groups[0].as<plan::MatMul>()->b.constant);
}

TEST_F(Algebra, PositionsAddedToSomeProjectionsDoNotPartThem) {
  const Value x = relu(linear(input({1, 6, 8}), 8));
  const Value placed = x + weights({6, 8});
  const auto head = [&](const Value& y) { return reshape(linear(y, 8), {1, 6, 1, 8}); };
  compile({attention(head(placed), head(placed), head(x), nullptr, {1, false})});
  EXPECT_EQ(kernels(), "matmul matmul attention");
}

TEST_F(Algebra, ProjectionsMergeOnlyIfThatIsLessWork) {
  const Value x = input({4, 8});
  compile({linear(linear(x, 16), 8)});
  EXPECT_EQ(count("matmul"), 1);
  compile({linear(linear(x, 2), 8)});
  EXPECT_EQ(count("matmul"), 2);
}

TEST_F(Algebra, AProjectedShortcutJoinsTheMainProjection) {
  const Value x = relu(linear(input({5, 8}), 8));
  compile({relu(linear(relu(linear(x, 4)), 16) + linear(x, 16))});
  EXPECT_EQ(kernels(), "matmul matmul matmul");
}

TEST_F(Algebra, AFeaturePyramidIsProjectedAtItsOwnResolutions) {
  const Value coarse = upsample(linear(input({1, 2, 3, 8}), 16));
  const Value fine = linear(input({1, 4, 6, 4}), 16);
  compile({relu(linear(concat({coarse, fine}, 3), 16))});
  EXPECT_EQ(kernels(), "matmul matmul");
  EXPECT_EQ(flops(), 2 * 16 * (2 * 3 * 8 + 4 * 6 * 4));
}

TEST_F(Algebra, RepeatedPixelsAreProjectedOnce) {
  const Value repeated = reshape(broadcast(input({1, 3, 1, 16}), {1, 3, 2, 16}), {1, 6, 16});
  const Value pooled = broadcast(input({1, 1, 16}), {1, 6, 16});
  compile({linear(concat({repeated, pooled}, 2), 4)});
  EXPECT_EQ(flops(), 2 * 4 * 16 * (3 + 1));
}

TEST_F(Algebra, OnlyTheClassTokenGoesThroughTheLastLayer) {
  const Value x = input({symbols->add("batch", 1), 9, 8});
  compile({slice(layer_norm(x + linear(relu(linear(layer_norm(x), 16)), 8)), 1, 0, 1)}, {{3}});
  EXPECT_EQ(flops(), 2 * 2 * 8 * 16);
}

TEST_F(Algebra, ALongGroupNormTakesTwoStagesAndKeepsItsPrecision) {
  const Value x = input({1, 72, 64, 2, 4}) + 30;
  const auto mean = [](const Value& y) {
    return reduce(ReduceOp::Sum, y, {1, 2, 4}) / (72 * 64 * 4);
  };
  const Value centred = x - mean(x);
  compile({centred / unary(Sqrt, mean(centred * centred))});
  EXPECT_EQ(kernels(), "rows rows pointwise");
}

TEST_F(Algebra, ALongRowIsSplitWhereItWouldLeaveTheDeviceIdle) {
  const Value largest = reduce(ReduceOp::Max, input({2, 40000}), {1});
  compile({largest});
  EXPECT_EQ(kernels(), "rows");
  target = demanding_target();
  compile({largest});
  EXPECT_EQ(kernels(), "rows rows");
}

TEST_F(Algebra, AWidePoolTakesOneAxisAtATime) {
  const Value x = pad(input({1, 20, 20, 2}), {0, 4, 4, 0}, {0, 4, 4, 0}, scalar(-9));
  const auto pool = [&](int size) {
    return reduce(ReduceOp::Max, window(window(x, 1, size, 1), 2, size, 1), {4, 5});
  };
  compile({pool(9)});
  EXPECT_EQ(kernels(), "rows rows");
  compile({pool(3)});
  EXPECT_EQ(kernels(), "rows");
}

TEST_F(Algebra, AVeryDeepGraphCompiles) {
  Value x = input({2, 4});
  for (int i = 0; i < 4000; ++i) x = transpose(unary(Tanh, x * 1.5) + x * 0.25, {1, 0});
  compile({x});
  EXPECT_EQ(count("transpose"), 0);
}

}  // namespace
}  // namespace ingot::test

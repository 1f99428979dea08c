#include <algorithm>

#include "passes/check.h"
#include "passes/targets.h"

namespace ingot::test {
namespace {

using namespace ir;

class Fuse : public Passes {
 protected:
  int64_t arena_buffers(DType dtype) const {
    return std::ranges::count_if(schedule.buffers, [&](const plan::Buffer& buffer) {
      return buffer.kind == plan::Buffer::Kind::Arena && buffer.dtype == dtype;
    });
  }
};

TEST_F(Fuse, BiasActivationAndResidualRideOnTheAnchor) {
  const Value x = input({1, 4, 5, 5});
  compile({relu(conv2d(x, 4, 3, 1, 1) + x)});
  EXPECT_EQ(kernels(), "conv");
}

TEST_F(Fuse, NormsAndSoftmaxShareOneRowKernel) {
  compile({softmax(layer_norm(layer_norm(input({3, 7}) + input({7}))))});
  EXPECT_EQ(kernels(), "rows");
}

TEST_F(Fuse, IndependentReductionsOfLargeRowsShareAKernel) {
  const Value x = input({256, 256});
  const Value largest = reduce(ReduceOp::Max, x, {1});
  const Value top = reduce(ReduceOp::Max, largest, {0});
  compile({top, reduce(ReduceOp::Min, x, {1}), reduce(ReduceOp::Sum, x - top, {1})});
  EXPECT_EQ(kernels(), "rows rows rows");
}

TEST_F(Fuse, ProducersWriteStraightIntoAConcatenation) {
  const Value x = input({3, 8});
  compile({linear(concat({relu(linear(x, 4)), softmax(x)}, 1), 5)});
  EXPECT_EQ(kernels(), "matmul rows matmul");
}

TEST_F(Fuse, AnOperandIsCopiedOnlyIfTheTargetAsks) {
  const Value y = linear(transpose(input({8, 3}), {1, 0}), 8);
  compile({y});
  EXPECT_EQ(kernels(), "matmul");
  target = demanding_target();
  compile({y});
  EXPECT_EQ(kernels(), "pointwise matmul");
}

TEST_F(Fuse, ActivationsAreNarrowAndStatisticsWide) {
  target = demanding_target(DType::F16);
  const Value x = linear(input({4, 8}), 64);
  compile({reduce(ReduceOp::Max, x * x, {1}) * linear(x, 4)});
  EXPECT_EQ(arena_buffers(DType::F16), 2);
  EXPECT_EQ(arena_buffers(DType::F32), 1);
}

TEST_F(Fuse, OutputsMayBeInputsConstantsRepeatsOrEmpty) {
  const Value x = input({2, 3});
  const Value y = relu(x);
  compile({x, y, y, weights({4}), full({2, 2}, 7, DType::I32), slice(x, 0, 0, 0)});
  EXPECT_EQ(count("max"), 1);
}

TEST_F(Fuse, SmallPointwiseKernelsInARowAreOne) {
  target = demanding_target();
  const Value table = input({6, 5});
  const Value places = unary(ScalarOp::Exp, input({6, 4}) * input({6, 4})) + input({1, 4});
  const Value low = unary(ScalarOp::Floor, places) * unary(ScalarOp::Sqrt, places * places);
  const Value high = unary(ScalarOp::Tanh, low + places) * places;
  const auto spread = [&](const Value& x) {
    return reshape(x, {6, 4, 1}) * reshape(table, {6, 1, 5});
  };
  compile({spread(low) + spread(high) + spread(unary(ScalarOp::Exp, high - low))});
  EXPECT_EQ(kernels(), "pointwise pointwise");
  EXPECT_EQ(schedule.groups[0].stores.size(), 3U);
}

TEST_F(Fuse, ASoftmaxTakesItsExpectedValue) {
  target = demanding_target();
  compile({matmul(transpose(softmax(input({9, 4, 16})), {1, 0, 2}), weights({1, 16}))});
  EXPECT_EQ(kernels(), "rows");
}

TEST_F(Fuse, AChainOfDiamondsStaysSmall) {
  Value x = input({40});
  for (int i = 0; i < 30; ++i) x = (slice(x, 0, 0, 39 - i) + slice(x, 0, 1, 39 - i)) * 0.5;
  compile({x});
  for (const plan::Group& group : schedule.groups) EXPECT_LT(group.exprs.size(), 100U);
}

}  // namespace
}  // namespace ingot::test

#include <set>

#include "passes/check.h"
#include "passes/targets.h"

namespace ingot::test {
namespace {

using namespace ir;

class Layout : public Passes {
 protected:
  /// Channels last in memory, and first to the graph.
  Value image(const Shape& shape) { return transpose(input(shape), {0, 3, 1, 2}); }
  static Value channels_last(const Value& x) { return transpose(x, {0, 2, 3, 1}); }

  static Value max_pool(const Value& x) {
    const Value padded = pad(x, {0, 0, 1, 1}, {0, 0, 1, 1}, scalar(-100));
    const Value y = reduce(ReduceOp::Max, window(window(padded, 2, 3, 2), 3, 3, 2), {4, 5});
    return reshape(y, {y->shape.begin(), y->shape.begin() + 4});
  }
};

TEST_F(Layout, AConvolutionalNetworkRunsChannelsLast) {
  const Dim batch = symbols->add("batch", 1);
  const Dim height = symbols->add("height", 8);
  const Value x = max_pool(relu(conv2d(image({batch, height, 6, 4}), 8, 3, 1, 1)));
  const Value gate = unary(ScalarOp::Sigmoid, conv2d(reduce(ReduceOp::Sum, x, {2, 3}), 8, 1));
  const Value both = concat({x * gate, slice(conv2d(x, 8, 3, 1, 1) + x, 1, 2, 4)}, 1);
  compile({channels_last(conv2d(both, 5, 3, 1, 1))}, {{3, 11}});
  EXPECT_EQ(count("transpose"), 0) << text(optimized);
}

TEST_F(Layout, TokensAndImagesShareTheirMemory) {
  const Dim height = symbols->add("height", 3);
  const Value x = conv2d(image({2, height, 4, 16}), 8, 3, 1, 1);
  const Value tokens = layer_norm(transpose(reshape(x, {2, 8, height * 4}), {0, 2, 1}));
  const Value y = reshape(transpose(linear(tokens, 16), {0, 2, 1}), {2, 16, height, 4});
  compile({channels_last(conv2d(y, 4, 3, 1, 1))}, {{5}});
  EXPECT_EQ(count("transpose") + count("reshape"), 0) << text(optimized);
}

TEST_F(Layout, AGroupNormNeedsNoTranspose) {
  const Value x = conv2d(image({2, 3, 5, 4}), 8, 3, 1, 1);
  const Value groups = reshape(x, {2, 4, 30});
  const Value y = reshape(groups - reduce(ReduceOp::Sum, groups, {2}) / 30, x->shape);
  compile({channels_last(conv2d(y * weights({8, 1, 1}), 4, 3, 1, 1))});
  EXPECT_EQ(count("transpose"), 0) << text(optimized);
}

TEST_F(Layout, AnInputFollowsTheConvolutionThatItMeets) {
  const Value x = input({1, 4, 5, 5});
  compile({channels_last(conv2d(relu(x + conv2d(x, 4, 3, 1, 1)), 4, 3, 1, 1))});
  EXPECT_EQ(count("transpose"), 1) << text(optimized);
}

TEST_F(Layout, AChannelShuffleKeepsTheChannelsLast) {
  const Value x = reshape(conv2d(image({1, 3, 5, 4}), 6, 3, 1, 1), {1, 2, 3, 3, 5});
  const Value shuffled = reshape(transpose(x, {0, 2, 1, 3, 4}), {1, 6, 3, 5});
  compile({channels_last(conv2d(relu(slice(shuffled, 1, 1, 4)), 4, 3, 1, 1))});
  EXPECT_EQ(count("transpose"), 1) << text(optimized);
}

TEST_F(Layout, ZeroPaddingJoinsTheConvolution) {
  const Value x = image({1, 5, 5, 4});
  const auto padded = [&](double fill) { return pad(x, {0, 0, 0, 1}, {0, 0, 1, 2}, scalar(fill)); };
  compile({conv2d(padded(0), 4, 3, 2), conv2d(padded(1), 4, 3, 2)});
  EXPECT_EQ(count("pad"), 1);
}

TEST_F(Layout, FramesThatAreConvolvedApartBecomeABatch) {
  const Value video = input({2, symbols->add("frames", 3), 5, 6, 4});
  const auto convolved = [&](int64_t stride) {
    return conv(video, random_constant({8, 1, 3, 3, 4}, stride),
                {{stride, 1, 2}, {1, 1, 1}, {0, 1, 1}, {0, 1, 0}});
  };
  compile({relu(convolved(1)), convolved(2)}, {{5}});
  std::multiset<size_t> ranks;
  for (const plan::Group& group : schedule.groups)
    ranks.insert(group.as<plan::Conv>()->x.shape.size());
  EXPECT_EQ(ranks, (std::multiset<size_t>{4, 5}));
}

TEST_F(Layout, ConvolutionsThatTileBecomeMatMuls) {
  const Dim width = symbols->add("width", 13);
  const Value patches = relu(conv2d(input({2, 3, 8, width}), 16, 4, 4));
  const Value tiles = relu(conv2d(relu(conv2d(patches, 16, 1)), 16, 2, 2, 0, true));
  compile({conv2d(tiles, 4, 2, 2)}, {{8}});
  EXPECT_EQ(kernels(), "pointwise matmul matmul matmul conv");
}

TEST_F(Layout, ATransposedConvolutionBecomesAPlainOne) {
  const Value x = image({2, symbols->add("height", 5), 6, 4});
  for (const auto& [size, stride, padding] :
       {std::array{4, 2, 1}, {3, 2, 0}, {3, 1, 1}, {5, 3, 4}}) {
    const Value y = conv2d(x, 8, size, stride, padding, true);
    compile({conv2d(y * unary(ScalarOp::Sigmoid, y), 4, 3, 1, 1)}, {{8}});
    ASSERT_EQ(kernels(), "conv conv") << text(optimized);
  }
}

TEST_F(Layout, AStemGetsWholeVectorsOfChannels) {
  target = demanding_target();
  const Value x = input({2, 3, symbols->add("height", 16), 13});
  for (const auto& [size, stride, padding] :
       {std::array{7, 2, 3}, {3, 2, 1}, {6, 2, 2}, {7, 4, 3}}) {
    compile({conv2d(x, 8, size, stride, padding)}, {{9}, {10}, {11}});
    ASSERT_EQ(kernels(), "pointwise conv");
    EXPECT_TRUE(schedule.groups[1].as<plan::Conv>()->x.shape[3].is(4 * stride * stride));
  }
}

TEST_F(Layout, NarrowGroupsAreMergedForTensorCores) {
  target = demanding_target(DType::F16);
  // Groups, channels and columns in each, and the groups that are left.
  for (const auto& [groups, channels, columns, left] :
       {std::array{32, 4, 4, 4}, {6, 1, 2, 1}, {9, 12, 5, 1}, {3, 24, 8, 3}, {40, 1, 1, 40}}) {
    const Value x = input({1, 4, 5, groups * channels});
    const Value y = conv(x, weights({int64_t{groups} * columns, 3, 3, channels}),
                         {{1, 1}, {1, 1}, {1, 1}, {1, 1}, groups});
    compile({y});
    EXPECT_EQ(schedule.groups.back().as<plan::Conv>()->attributes.groups, left);
  }
}

TEST_F(Layout, ASmallGateIsAppliedByItsLastProjection) {
  target = demanding_target();
  const Value x = conv2d(image({1, 3, 4, 8}), 8, 3, 1, 1);
  const Value hidden = relu(conv2d(reduce(ReduceOp::Sum, x, {2, 3}) / 12, 3, 1));
  compile({conv2d(x * unary(ScalarOp::Sigmoid, conv2d(hidden, 8, 1)), 8, 1)});
  EXPECT_EQ(kernels(), "conv rows matmul matmul matmul");
}

TEST_F(Layout, ARollIsReadInPlace) {
  const auto roll = [](const Value& x, int axis) {
    return concat({slice(x, axis, 2, 3), slice(x, axis, 0, 2)}, axis);
  };
  compile({linear(roll(roll(linear(input({2, 5, 5, 8}), 8), 1), 2), 8)});
  EXPECT_EQ(kernels(), "matmul pointwise matmul");
}

TEST_F(Layout, PartsThatAreJoinedAgainVanish) {
  const Value x = input({3, 9});
  compile({concat({slice(x, 1, 0, 4), slice(x, 1, 4, 5)}, 1)});
  EXPECT_EQ(optimized.outputs[0], x);
}

TEST_F(Layout, APartThatIsTakenOutAgainIsNeverJoined) {
  compile({slice(concat({input({3, 4}), input({3, 5})}, 1), 1, 5, 3)});
  EXPECT_EQ(count("concat"), 0);
}

TEST_F(Layout, ABypassIsWrittenStraightIntoItsConcatenation) {
  target = demanding_target();
  const auto block = [&](const Value& x, int64_t size) {
    const Value y = conv2d(x, 8, size, 1, size / 2);
    return y * unary(ScalarOp::Sigmoid, y);
  };
  const Value x = image({1, 4, 4, 16});
  const Value main = block(x, 1);
  compile({block(concat({main + block(main, 3), block(x, 1)}, 1), 1)});
  EXPECT_EQ(kernels(), "matmul conv matmul");
}

}  // namespace
}  // namespace ingot::test

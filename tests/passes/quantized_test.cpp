#include "support/quantized.h"

#include <algorithm>
#include <cmath>

#include "ir/interpreter.h"
#include "ir/levels.h"
#include "passes/check.h"
#include "passes/passes.h"
#include "passes/targets.h"

namespace ingot::test {
namespace {

using namespace ir;
using enum ScalarOp;

constexpr Grid kUnsigned{DType::U8, 1.0 / 32, 0};
constexpr Grid kSigned{DType::I8, 1.0 / 16, 0};
constexpr Grid kSkewed{DType::U8, 1.0 / 32, 37};
constexpr Grid kFloat{DType::F8, 1.0 / 32, 0};

prim::Conv padded_by(int64_t padding, int64_t stride = 1, int64_t dilation = 1) {
  return {{stride, stride}, {dilation, dilation}, {padding, padding}, {padding, padding}};
}

class Quantized : public Passes {
 protected:
  void SetUp() override { target = demanding_target(); }

  /// These two are channels-last, and have a bias.
  Value convolve(const Value& x, int64_t channels, int64_t size, const prim::Conv& attributes) {
    const Value w = filters({channels, size, size, x->shape.back().hint()});
    return conv(x, w, attributes) + coarse_constant({channels}, ++seed_);
  }
  Value project(const Value& x, int64_t columns) {
    return matmul(x, filters({columns, x->shape.back().hint()})) +
           coarse_constant({columns}, ++seed_);
  }

  int count_8_bit_anchors() const {
    return static_cast<int>(std::ranges::count_if(schedule.groups, [](const plan::Group& group) {
      return size_of(group.operand_type) == 1;
    }));
  }

  /// The maps of a group in order, such as "cast mul add".
  std::string maps_of(size_t group) const {
    std::string names;
    for (const plan::Expr& expr : schedule.groups.at(group).exprs) {
      if (expr.kind != plan::Expr::Kind::Map) continue;
      names += (names.empty() ? "" : " ") + std::string(name_of(expr.op));
    }
    return names;
  }

  int count_buffers(size_t element_size) const {
    return static_cast<int>(std::ranges::count_if(schedule.buffers, [&](const plan::Buffer& b) {
      return b.kind == plan::Buffer::Kind::Arena && size_of(b.dtype) == element_size;
    }));
  }

  DType weight_type = DType::I8;

 private:
  Value filters(const std::vector<int64_t>& shape) {
    return quantized_weights(shape, seed_ += 3, weight_type);
  }

  uint64_t seed_ = 0;
};

TEST_F(Quantized, AnEpilogueIsOneMultiplyAdd) {
  const Value x = dequantize(input({1, 6, 5, 16}, DType::U8), kUnsigned);
  compile({quantize(relu(convolve(x, 16, 3, padded_by(1))), kUnsigned)});
  EXPECT_EQ(count_8_bit_anchors(), 1);
  EXPECT_EQ(maps_of(0), "cast mul add round cast") << text(schedule);
}

TEST_F(Quantized, AClampThatSaturationDoesNotImplyStays) {
  const Value x = dequantize(input({9, 16}, DType::I8), kSigned);
  compile({quantize(map(Min, {relu(project(x, 16)), scalar(8)}), kSigned)});
  EXPECT_EQ(maps_of(0), "cast mul add max round cast") << text(schedule);
}

TEST_F(Quantized, AResidualReadsTheLevelsThatTheNextLayerDoes) {
  Value x = on_grid(input({1, 5, 5, 32}), kUnsigned);
  for (int block = 0; block < 2; ++block) {
    const Value inner = on_grid(relu(convolve(x, 16, 3, padded_by(1))), kUnsigned);
    x = on_grid(relu(convolve(inner, 32, 1, padded_by(0)) + x), kUnsigned);
  }
  compile({project(x, 8)});
  EXPECT_EQ(kernels(), "pointwise conv matmul conv matmul matmul") << text(schedule);
  EXPECT_EQ(count_buffers(1), 5);
  EXPECT_EQ(count_buffers(4), 0);
  EXPECT_EQ(maps_of(4), "cast mul add cast add round cast") << text(schedule);
}

TEST_F(Quantized, BordersWithAZeroPointAreLookedUpForAnySize) {
  const Dim size = symbols->add("size", 12);
  const Value x = dequantize(input({2, size, 7, 16}, DType::U8), kSkewed);
  compile({convolve(x, 8, 3, padded_by(1)), convolve(x, 8, 3, padded_by(2, 2, 2)),
           convolve(x, 8, 5, padded_by(3, 3))},
          {{1}, {2}, {5}});
  EXPECT_EQ(count_buffers(1) + count_buffers(4), 0) << text(schedule);
  EXPECT_EQ(count_8_bit_anchors(), 3);
}

TEST_F(Quantized, TheBorderTableOfAFixedSizeStaysSmallAndTakesTheBias) {
  const Value x = dequantize(input({1, 24, 24, 16}, DType::U8), kSkewed);
  compile({quantize(relu(convolve(x, 16, 3, padded_by(1))), kUnsigned)});
  EXPECT_EQ(kernels(), "conv");
  EXPECT_EQ(count("add"), 1) << text(optimized);
  for (const plan::Buffer& buffer : schedule.buffers) {
    if (buffer.constant) {
      EXPECT_LE(buffer.size.hint(), 24 * 24);
    }
  }
}

TEST_F(Quantized, UnsignedWeightsNeedNoSumsOfRows) {
  weight_type = DType::U8;
  compile({project(dequantize(input({5, 32}, DType::U8), kSkewed), 8)});
  EXPECT_EQ(kernels(), "matmul");
  EXPECT_EQ(count_8_bit_anchors(), 1);
}

TEST_F(Quantized, PoolsUpsamplingAndConcatenationsMoveLevels) {
  const Value x = relu(convolve(on_grid(input({1, 8, 8, 16}), kSigned), 16, 3, padded_by(1)));
  const Value padded = pad(x, {0, 1, 1, 0}, {0, 1, 1, 0}, scalar(-INFINITY));
  const Value windows = window(window(padded, 1, 3, 2), 2, 3, 2);
  const Value small =
      on_grid(reshape(reduce(ReduceOp::Max, windows, {4, 5}), {1, 4, 4, 16}), kUnsigned);
  const Value other = convolve(small, 16, 3, padded_by(1));
  const Value both = concat({small, other}, 3);
  const Value large = reshape(
      broadcast(reshape(on_grid(both, kUnsigned), {1, 4, 1, 4, 1, 32}), {1, 4, 2, 4, 2, 32}),
      {1, 8, 8, 32});
  compile({convolve(on_grid(large, kUnsigned), 8, 3, padded_by(1))});
  EXPECT_EQ(kernels(), "pointwise conv rows conv pointwise conv") << text(schedule);
  EXPECT_EQ(count_buffers(4), 0) << text(schedule);
}

TEST_F(Quantized, SiblingsWithGridsOfTheirOwnMerge) {
  const Value x = on_grid(input({6, 32}), kSigned);
  const Value a = on_grid(project(x, 16), kSigned) + coarse_constant({16}, 1);
  const Value b = on_grid(project(x, 32), {DType::I8, 0.25, 0}) + coarse_constant({32}, 2);
  compile({project(on_grid(a, kSkewed), 8), project(on_grid(b, kSkewed), 8)});
  EXPECT_EQ(kernels(), "pointwise matmul matmul matmul") << text(schedule);
}

TEST_F(Quantized, ASiblingMayMoveToTheGridOfAConcatenation) {
  constexpr Grid kJoint{DType::U8, 1.0 / 8, 11};
  const Value x = on_grid(input({6, 32}), kSigned);
  const Value through = on_grid(project(on_grid(project(x, 16), kSkewed), 16), kSkewed);
  const Value past = on_grid(project(x, 16), kSkewed);
  compile({project(on_grid(concat({through, past}, 1), kJoint), 8)});
  EXPECT_EQ(kernels(), "pointwise matmul matmul matmul") << text(schedule);
}

TEST_F(Quantized, AnUpsampleIsStoredByTheKernelBeforeIt) {
  const Value small = on_grid(project(on_grid(input({1, 3, 4, 16}), kSigned), 16), kSkewed);
  const Value large =
      reshape(broadcast(reshape(small, {1, 3, 1, 4, 1, 16}), {1, 3, 2, 4, 2, 16}), {1, 6, 8, 16});
  compile({convolve(on_grid(large, kUnsigned), 8, 3, padded_by(1))});
  EXPECT_EQ(kernels(), "pointwise matmul conv") << text(schedule);
}

TEST_F(Quantized, AGateIsAppliedByItsLastProjection) {
  const Value x = on_grid(project(on_grid(input({1, 4, 4, 16}), kSigned), 32), kSkewed);
  const Value pooled = on_grid(reduce(ReduceOp::Sum, x, {1, 2}) / 16, kSkewed);
  const Value excited = project(on_grid(relu(project(pooled, 16)), kUnsigned), 32);
  const Value gate = on_grid(relu(on_grid(excited, kSkewed)), kUnsigned);
  compile({project(on_grid(x * gate, kSkewed), 8)});
  EXPECT_EQ(kernels(), "pointwise matmul rows matmul matmul matmul") << text(schedule);
}

TEST_F(Quantized, ProductsOfOneScaleAreAddedAtOnce) {
  const Value source = on_grid(input({6, 32}), kSigned);
  const Value a = on_grid(relu(project(source, 16)), kUnsigned);
  const Value b = on_grid(project(a, 32), kSkewed);
  const auto weights_by = [](int64_t depth) {
    return cast(random_levels({8, depth}, DType::I8, depth), DType::F32) * 0x1p-9;
  };
  compile({relu(matmul(a, weights_by(16)) + (matmul(b, weights_by(32)) + weights({8})))});
  EXPECT_EQ(kernels(), "pointwise matmul matmul matmul") << text(schedule);
}

TEST_F(Quantized, AScaleForEachChannelPassesThroughARectifier) {
  const Value x = dequantize(input({9, 16}, DType::I8), kSigned);
  const Value smoothing = unary(Abs, coarse_constant({16}, 1)) + 0.5;
  compile({quantize(relu(project(x, 16)) * smoothing, kUnsigned)});
  EXPECT_EQ(maps_of(0), "cast mul add round cast") << text(schedule);
}

TEST_F(Quantized, ATransformerLayerHasOneKernelForEachStep) {
  const Value x = input({1, 6, 32});
  const Value norm = on_grid(layer_norm(x), kSigned);
  const auto heads = [&] {
    return transpose(reshape(project(norm, 32), {1, 6, 2, 16}), {0, 2, 1, 3});
  };
  const Value q = heads();
  const Value k = heads();
  const Value mixed = matmul(softmax(matmul(q, k) / 4), transpose(heads(), {0, 1, 3, 2}));
  const Value smoothed = reshape(transpose(mixed, {0, 2, 1, 3}), {1, 6, 32}) * (weights({32}) + 1);
  compile({x + project(on_grid(smoothed, kSkewed), 32)});
  EXPECT_EQ(kernels(), "rows matmul attention matmul") << text(schedule);
  EXPECT_EQ(count_8_bit_anchors(), 2);
}

TEST_F(Quantized, AStemOfThreeChannelsIsRearranged) {
  const Value x = transpose(on_grid(input({1, 3, 12, 12}), kSkewed), {0, 2, 3, 1});
  compile({convolve(x, 16, 7, padded_by(3, 2))});
  ASSERT_EQ(kernels(), "pointwise conv") << text(schedule);
  EXPECT_EQ(schedule.groups[1].operand_type, DType::U8);
  EXPECT_TRUE(schedule.groups[1].as<plan::Conv>()->x.shape.back().is(16));
}

TEST_F(Quantized, ATransposedConvolutionRunsByPhases) {
  prim::Conv attributes = padded_by(1, 2);
  attributes.transposed = true;
  compile({convolve(dequantize(input({1, 4, 5, 16}, DType::U8), kSkewed), 8, 3, attributes)});
  EXPECT_EQ(count_8_bit_anchors(), 1) << text(schedule);
}

TEST_F(Quantized, FloatsOfEightBits) {
  weight_type = DType::F8;
  const Value x = on_grid(input({1, 5, 5, 16}), kFloat);
  compile({project(on_grid(relu(convolve(x, 16, 3, padded_by(1))), kFloat), 8)});
  EXPECT_EQ(count_8_bit_anchors(), 2);
  EXPECT_EQ(maps_of(1), "mul add max cast") << text(schedule);
}

TEST_F(Quantized, AZeroBetweenLevelsKeepsTheAnchorWide) {
  compile({project(dequantize(input({5, 32}, DType::U8), {DType::U8, 0.5, 127.5}), 8)});
  EXPECT_EQ(count_8_bit_anchors(), 0);
}

TEST_F(Quantized, WithoutSuchKernelsIntegerProductsStayExact) {
  target = {};
  const auto levels = [](const std::vector<int64_t>& shape, uint64_t seed) {
    return Levels{random_levels(shape, DType::U8, seed), scalar(250, DType::I32)};
  };
  prim::Conv grouped = padded_by(1);
  grouped.groups = 2;
  compile(
      {centred_matmul({input({2, 3000}, DType::U8)}, levels({3, 3000}, 1)),
       centred_conv({input({1, 3, 3, 300}, DType::U8), scalar(200, DType::I32)},
                    levels({4, 3, 3, 150}, 2), grouped),
       centred_conv({input({1, 40, 40, 1}, DType::I8)}, levels({2, 40, 40, 1}, 3), padded_by(1))});
  EXPECT_EQ(count_8_bit_anchors(), 0);
}

}  // namespace
}  // namespace ingot::test

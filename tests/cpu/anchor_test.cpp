#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "cpu/harness.h"
#include "ir/elements.h"
#include "ir/interpreter.h"
#include "ir/ops.h"
#include "support/tensors.h"

namespace ingot::test {
namespace {

using namespace ir;

/// The forms that the kernels treat differently: all in registers, partly so, and not at all.
std::vector<Value> epilogues_of(const std::function<Value(uint64_t)>& make, Value& residual) {
  const Value y = make(1);
  residual = input(1, DType::F32, y->shape);
  const Value bias = random_constant({y->shape.back().hint()}, 7);
  std::vector<int> order = {y->rank() - 1};
  for (int axis = 0; axis + 1 < y->rank(); ++axis) order.push_back(axis);
  return {map(ScalarOp::Max, {y + bias + residual, scalar(0)}),
          unary(ScalarOp::Gelu, make(2) + bias) * residual, transpose(make(3), order)};
}

void expect_conv(const std::string& kernel, const std::vector<int64_t>& x_shape,
                 const std::vector<int64_t>& w_shape, int64_t stride, int64_t dilation, int64_t pad,
                 int64_t groups = 1, bool transposed = false) {
  const auto each = [&](int64_t value) { return std::vector(x_shape.size() - 2, value); };
  const prim::Conv attributes{each(stride), each(dilation), each(pad),
                              each(pad),    groups,         transposed};
  const Value x = input(0, DType::F32, to_shape(x_shape));
  Value residual;
  const auto make = [&](uint64_t seed) {
    return conv(x, random_constant(w_shape, seed), attributes);
  };
  const std::vector<Value> outputs = epilogues_of(make, residual);
  const Graph graph{{x, residual}, outputs};
  SCOPED_TRACE(text(x->shape) + " by " + text(to_shape(w_shape)));
  EXPECT_TRUE(matches_reference(graph));
  const std::string kernels = kernels_of(graph);
  EXPECT_NE(kernels.find(kernel), std::string::npos) << kernels;
}

TEST(CpuAnchors, MultipliesMatricesOfAwkwardSizes) {
  for (const auto [m, n, k] :
       {std::array{1, 1, 1}, {1, 530, 33}, {7, 23, 5}, {200, 9, 17}, {13, 70, 801}, {50, 1, 40}}) {
    const Value a = input(0, DType::F32, {m, k});
    const std::vector<int64_t> b_shape = {k, n};
    Value residual;
    const std::vector<Value> outputs = epilogues_of(
        [&](uint64_t seed) { return matmul(a, transpose(random_constant(b_shape, seed), {1, 0})); },
        residual);
    EXPECT_TRUE(matches_reference({{a, residual}, outputs})) << m << " " << n << " " << k;
  }
}

TEST(CpuAnchors, FinishesAClampThatTheKernelBegan) {
  const Value x = input(0, DType::F32, {7, 20});
  const Value y = matmul(x, random_constant({16, 20}, 1)) + random_constant({16}, 2);
  const Value positive = map(ScalarOp::Max, {y, scalar(0)});
  EXPECT_TRUE(matches_reference({{x}, {map(ScalarOp::Min, {positive, scalar(1)}) + positive}}));
}

TEST(CpuAnchors, AddsThePartThatAnIndexPicks) {
  const Value x = input(0, DType::F32, {1, 4, 20});
  const Value parts = input(1, DType::F32, {3, 4, 16});
  const Value index = input(2, DType::I64, {1, 1, 1});
  const Value checked = map(ScalarOp::CheckIndex, {index, scalar(3, DType::I64)});
  const Graph graph{{x, parts, index},
                    {matmul(x, random_constant({16, 20}, 1)) + gather(parts, checked, 0)}};
  std::vector<Tensor> inputs = random_inputs(graph);
  inputs[2].values<int64_t>()[0] = -1;
  EXPECT_TRUE(matches_reference(graph, inputs));
  inputs[2].values<int64_t>()[0] = 3;
  CpuRun run(graph);
  run(inputs);
  EXPECT_TRUE(run.faults().bad_index);
}

TEST(CpuAnchors, MultipliesBatchesInAnyLayoutAndType) {
  for (const DType dtype : {DType::F32, DType::F64, DType::I32}) {
    const Value a = input(0, dtype, {3, 21, 21});
    const Value b = input(1, dtype, {3, 21, 21});
    const Value fixed = constant(random_tensor(dtype, {3, 21, 21}, 5));
    EXPECT_TRUE(matches_reference({{a, b},
                                   {matmul(a, b) + a, matmul(a, transpose(b, {0, 2, 1})),
                                    matmul(transpose(a, {2, 0, 1}), transpose(b, {2, 0, 1})),
                                    matmul(a, fixed), matmul(fixed, a)}}));
  }
}

TEST(CpuAnchors, ReadsTheOtherOperandInPlaceForFewRows) {
  const Value a = input(0, DType::F32, {2, 3, 803});
  const Value b = input(1, DType::F32, {2, 21, 803});
  const Value c = input(2, DType::F32, {2, 803, 21});
  const Value biased = matmul(a, b) + random_constant({21}, 1);
  const Value q = reshape(slice(a, 2, 0, 21), {2, 3, 1, 21});
  const Value dense = reshape(c, {2, 803, 1, 21});
  const Value transposed = reshape(transpose(b, {0, 2, 1}), {2, 803, 1, 21});
  EXPECT_TRUE(matches_reference(
      {{a, b, c},
       {map(ScalarOp::Max, {biased, scalar(0)}), matmul(a, transpose(c, {0, 2, 1})),
        attention(q, dense, transposed, reshape(a, {2, 1, 3, 803}), {1, false}),
        attention(q, transposed, dense, nullptr, {1, false})}}));
}

TEST(CpuAnchors, ConvolvesAsAProduct) {
  expect_conv("gemm", {2, 9, 11, 3}, {20, 7, 7, 3}, 2, 1, 3);
  expect_conv("gemm", {2, 9, 41, 3}, {20, 7, 7, 3}, 2, 1, 3);
  expect_conv("gemm", {1, 3, 4, 13, 1}, {2, 2, 3, 5, 1}, 1, 1, 6);
  expect_conv("gemm", {1, 4, 19, 33}, {2, 3, 3, 33}, 1, 1, 1);
  expect_conv("gemm", {2, 5, 4, 19}, {33, 1, 1, 19}, 1, 1, 0);
  expect_conv("gemm", {1, 7, 7, 19}, {5, 1, 1, 19}, 2, 1, 1);
  expect_conv("gemm", {1, 8, 9, 50}, {6, 3, 3, 50}, 2, 2, 2);
  expect_conv("gemm", {1, 6, 6, 12}, {9, 3, 2, 4}, 1, 1, 1, 3);
  expect_conv("gemm", {1, 6, 6, 24}, {16, 3, 3, 3}, 1, 1, 1, 8);
  expect_conv("gemm", {1, 6, 6, 3}, {3, 5, 5, 1}, 1, 1, 2, 3);
  expect_conv("gemm", {2, 40, 5}, {7, 4, 5}, 3, 1, 5);
  expect_conv("gemm", {1, 4, 5, 6, 2}, {3, 3, 2, 3, 2}, 1, 1, 1);
  expect_conv("gemm", {1, 4, 5, 6}, {4, 3, 4, 3}, 2, 1, 1, 2, true);
}

TEST(CpuAnchors, ConvolvesWithWeightsThatAreInputs) {
  const Value x = input(0, DType::F32, {1, 6, 7, 8});
  const Value w = input(1, DType::F32, {10, 3, 3, 4});
  EXPECT_TRUE(matches_reference({{x, w}, {conv(x, w, {{1, 1}, {1, 1}, {1, 0}, {2, 1}, 2})}}));
}

TEST(CpuAnchors, ConvolvesDepthwise) {
  expect_conv("depthwise", {2, 6, 9, 19}, {19, 3, 3, 1}, 1, 1, 1, 19);
  expect_conv("depthwise", {1, 7, 17, 24}, {24, 5, 5, 1}, 2, 1, 2, 24);
  expect_conv("depthwise", {2, 7, 38, 20}, {20, 5, 5, 1}, 1, 3, 5, 20);
  expect_conv("depthwise", {1, 5, 5, 270}, {270, 3, 3, 1}, 1, 2, 2, 270);
  expect_conv("depthwise", {1, 3, 4, 5, 16}, {16, 2, 2, 4, 1}, 1, 1, 1, 16);
}

TEST(CpuAnchors, ConvolvesByWinograd) {
  expect_conv("winograd4", {2, 12, 15, 35}, {33, 3, 3, 35}, 1, 1, 1);
  expect_conv("winograd4", {1, 15, 16, 32}, {40, 3, 3, 32}, 1, 2, 2);
  expect_conv("winograd", {1, 14, 14, 261}, {17, 3, 3, 261}, 1, 1, 0);
  expect_conv("winograd4", {1, 24, 29, 48}, {50, 3, 3, 48}, 2, 1, 1);
  expect_conv("winograd4", {1, 12, 11, 72}, {75, 3, 3, 24}, 1, 1, 1, 3);
  expect_conv("winograd4", {1, 16, 19, 32}, {32, 3, 3, 4}, 1, 1, 1, 8);
  expect_conv("winograd2", {12, 2, 2, 64}, {64, 3, 3, 64}, 1, 1, 1);
}

TEST(CpuAnchors, DividesWinogradsPointsWhereTilesAreFew) {
  const Value x = input(0, DType::F32, {1, 11, 14, 70});
  const auto make = [&](uint64_t seed) {
    return conv(x, random_constant({83, 3, 3, 70}, seed), {{1, 1}, {1, 1}, {1, 1}, {1, 1}});
  };
  Value residual;
  const std::vector<Value> outputs = epilogues_of(make, residual);
  const Graph graph{{x, residual}, outputs};
  const std::vector<Tensor> inputs = random_inputs(graph);
  CpuRun run(graph, {}, DType::F32, CpuRun::make_backend(24));
  EXPECT_TRUE(is_close(run(inputs), interpret(graph, inputs), 1e-4));
  EXPECT_NE(run.kernels(inputs).find("in phases"), std::string::npos) << run.kernels(inputs);
}

TEST(CpuAnchors, ConvolvesPlaneByPlane) {
  expect_conv("planes", {2, 5, 45, 3}, {3, 5, 3, 1}, 1, 2, 2, 3);
  expect_conv("planes", {1, 2100, 1}, {1, 7, 1}, 1, 1, 9);
  const Value x = input(0, DType::F32, {2, 19, 9, 37});
  const auto make = [&](uint64_t seed) {
    return conv(transpose(x, {0, 2, 3, 1}), random_constant({19, 3, 3, 1}, seed),
                {{2, 1}, {1, 1}, {1, 2}, {0, 1}, 19});
  };
  Value residual;
  const std::vector<Value> outputs = epilogues_of(make, residual);
  EXPECT_TRUE(matches_reference({{x, residual}, outputs}));
  EXPECT_EQ(kernels_of({{x, residual}, outputs}).find("tiles"), std::string::npos);
}

/// The small results alone, so that large ones do not hide their errors.
Value clipped(const Value& y) {
  return map(ScalarOp::Min, {map(ScalarOp::Max, {y, scalar(-100)}), scalar(100)});
}

TEST(CpuAnchors, AnOutlierReachesOnlyItsOwnWindows) {
  for (const auto& [channels, groups, stride, side] : {std::array<int64_t, 4>{32, 1, 1, 13},
                                                       {48, 1, 2, 24},
                                                       {64, 1, 1, 2},
                                                       {8, 4, 1, 5},
                                                       {32, 8, 1, 16}}) {
    const Value x = input(0, DType::F32, {side == 2 ? 12 : 1, side, side, channels});
    const Value y = conv(x, random_constant({channels, 3, 3, channels / groups}, 1),
                         {{stride, stride}, {1, 1}, {1, 1}, {1, 1}, groups});
    const Graph graph{{x}, {clipped(y)}};
    int64_t pixel = side + 1;
    for (const float outlier : {INFINITY, NAN, -1e12F, 3e38F}) {
      const std::vector<Tensor> inputs = random_inputs(graph);
      inputs[0].values<float>()[pixel++ * channels + 3] = outlier;
      EXPECT_TRUE(matches_reference(graph, inputs)) << outlier << " among " << channels;
    }
  }
}

TEST(CpuAnchors, RunsChainsBandByBand) {
  for (const auto [size, stride] : {std::pair{3, 1}, {5, 2}}) {
    const Value x = input(0, DType::F32, {3, 131, 47, 2});
    const Value wide = map(ScalarOp::Max, {matmul(x, random_constant({33, 2}, 1)), scalar(0)});
    const Value mixed = conv(wide, random_constant({33, size, size, 1}, 2),
                             {{stride, stride}, {1, 1}, {2, 1}, {1, 2}, 33});
    const Graph graph{{x}, {matmul(unary(ScalarOp::Tanh, mixed), random_constant({2, 33}, 3))}};
    EXPECT_TRUE(matches_reference(graph));
    EXPECT_NE(kernels_of(graph).find("chain"), std::string::npos) << kernels_of(graph);
  }
}

TEST(CpuAnchors, MultipliesOneOrTwoRowsBySeveralPanels) {
  for (const int rows : {1, 2}) {
    const Value x = input(0, DType::F32, {rows, 901});
    const Value residual = input(1, DType::F32, {rows, 333});
    const Value sums = matmul(x, random_constant({333, 901}, 1)) + random_constant({333}, 2);
    EXPECT_TRUE(
        matches_reference({{x, residual}, {map(ScalarOp::Max, {sums + residual, scalar(0)})}}));
  }
}

/// Six rounds of a gated cell, each of which passes its state through `between`.
Graph recurrence(int64_t rows, const std::function<Value(const Value&)>& between) {
  const Value first = input(0, DType::F32, {rows, 64});
  const Value weights = random_constant({192, 64}, 1) * 0.2;
  std::vector<Value> states = {first};
  while (states.size() <= 6) {
    const Value sums = matmul(states.back(), weights);
    const auto gate = [&](int i) { return unary(ScalarOp::Tanh, slice(sums, 1, 64 * i, 64)); };
    states.push_back(between(gate(0) * gate(1) + gate(2) * states.back()));
  }
  return {{first}, {concat(states, 0)}};
}

TEST(CpuAnchors, RunsTheRowsOfARecurrenceApart) {
  for (const int rows : {5, 8}) {
    const Graph graph = recurrence(rows, [](const Value& x) { return x; });
    EXPECT_TRUE(matches_reference(graph));
    EXPECT_NE(kernels_of(graph).find("strands"), std::string::npos) << kernels_of(graph);
  }
}

TEST(CpuAnchors, KeepsRowsTogetherThatMeetBetweenRounds) {
  const std::function<Value(const Value&)> mixers[] = {
      [](const Value& x) { return x + slice(x, 0, 7, 8, -1); },
      [](const Value& x) { return x + slice(x, 0, 0, 1); },
      [](const Value& x) { return x + reduce(ReduceOp::Max, x, {0}); },
      [](const Value& x) { return reshape(transpose(x, {1, 0}), x->shape); },
      [](const Value& x) { return x + cast(reshape(iota(8), {8, 1}), DType::F32); },
      [](const Value& x) { return concat({slice(x, 0, 1, 7), slice(x, 0, 0, 1)}, 0); }};
  for (const auto& mix : mixers) EXPECT_TRUE(matches_reference(recurrence(8, mix)));
}

class CpuPairs : public testing::Test {
  void SetUp() override { setenv("INGOT_CPU_PAIRS", "1", 1); }
  void TearDown() override { unsetenv("INGOT_CPU_PAIRS"); }

 protected:
  static Graph product_by(const Tensor& weights, int64_t rows) {
    const Value x = input(0, DType::F32, {rows, weights.shape()[1]});
    return {{x}, {matmul(x, constant(weights))}};
  }
};

TEST_F(CpuPairs, MultipliesAndConvolves) {
  expect_conv("paired", {1, 3, 9, 403}, {101, 1, 1, 403}, 1, 1, 0);
  expect_conv("paired", {1, 5, 6, 26}, {200, 2, 5, 13}, 1, 1, 1, 2);
  expect_conv("x96 paired", {1, 12, 20, 96}, {97, 3, 3, 96}, 1, 1, 1);
}

TEST_F(CpuPairs, EachResultIsAccurateAtAnyScale) {
  constexpr int64_t kRows = 30;
  constexpr int64_t kSize = 128;
  const auto scale_of = [](int64_t i) { return std::pow(10.0F, static_cast<float>(i % 13 - 6)); };
  const auto row_scale = [](int64_t r) {
    return r == 0 ? 0 : std::pow(9.0F, static_cast<float>(r - 14) * 1.6F);
  };
  const Tensor weights = random_tensor(DType::F32, {kSize, kSize}, 1);
  const Tensor x = random_tensor(DType::F32, {kRows, kSize}, 2);
  const std::vector<double> plain =
      to_reals(interpret(product_by(weights, kRows), std::vector{x})[0]);
  for (int64_t k = 0; k < kSize; ++k) {
    for (int64_t c = 0; c < kSize; ++c)
      weights.values<float>()[c * kSize + k] *= scale_of(c) / scale_of(k);
    for (int64_t r = 0; r < kRows; ++r)
      x.values<float>()[r * kSize + k] *= row_scale(r) * scale_of(k);
  }
  x.values<float>().back() = NAN;
  CpuRun run(product_by(weights, kRows));
  EXPECT_NE(run.kernels({x}).find("paired"), std::string::npos);
  const std::vector<double> actual = to_reals(run({x})[0]);
  for (int64_t i = 0; i < (kRows - 1) * kSize; ++i) {
    const double scale = double{row_scale(i / kSize)} * scale_of(i % kSize);
    ASSERT_NEAR(actual[i], plain[i] * scale, 1e-4 * scale) << i;
  }
  EXPECT_TRUE(std::isnan(actual.back()));
}

TEST_F(CpuPairs, InfinitiesAndOutliersActAsInAPlainProduct) {
  constexpr int64_t kSize = 140;
  const Tensor weights = random_tensor(DType::F32, {kSize, kSize}, 1);
  for (int64_t c = 0; c < kSize; c += 2) weights.values<float>()[c * kSize + 5] = 0;
  Graph graph = product_by(weights, 30);
  graph.outputs[0] = clipped(graph.outputs[0]);
  EXPECT_NE(kernels_of(graph).find("paired"), std::string::npos);
  const std::vector<Tensor> inputs = random_inputs(graph);
  int64_t row = 0;
  for (const float outlier : {INFINITY, -INFINITY, NAN, 1e9F, -3e38F}) {
    inputs[0].values<float>()[row * kSize + 5] = outlier;
    row += 6;
  }
  EXPECT_TRUE(matches_reference(graph, inputs));
}

TEST_F(CpuPairs, LargeTermsWithoutWeightLeaveNoTrace) {
  constexpr int64_t kSize = 128;
  const Tensor weights = random_tensor(DType::F32, {kSize, kSize}, 1);
  std::fill_n(weights.values<float>().begin(), 20, 0.0F);
  Graph graph = product_by(weights, 8);
  graph.outputs[0] = clipped(graph.outputs[0]);
  const std::vector<Tensor> inputs = random_inputs(graph);
  for (float& x : inputs[0].values<float>().first(20)) x *= 1e9F;
  EXPECT_TRUE(matches_reference(graph, inputs));
}

TEST_F(CpuPairs, LeavesOutSparseAndWholeWeights) {
  const Tensor sparse = random_tensor(DType::F32, {128, 128}, 1);
  const Tensor whole = random_tensor(DType::F32, {128, 128}, 2);
  for (int64_t i = 0; i < sparse.size(); ++i) {
    if (i % 2 == i / 128 % 2) sparse.values<float>()[i] = 0;
    whole.values<float>()[i] = std::round(100 * whole.values<float>()[i]);
  }
  for (const Tensor& weights : {sparse, whole}) {
    EXPECT_EQ(kernels_of(product_by(weights, 40)).find("paired"), std::string::npos);
    EXPECT_TRUE(matches_reference(product_by(weights, 40)));
  }
}

TEST(CpuAnchors, AttendsOverSeveralBlocksOfKeys) {
  const Value q = input(0, DType::F32, {1, 53, 2, 10});
  const Value k = input(1, DType::F32, {1, 401, 2, 10});
  const Value v = input(2, DType::F32, {1, 401, 2, 19});
  const Value bias = input(3, DType::F32, {1, 1, 53, 401});
  for (const bool zero_if_masked : {false, true}) {
    const Graph graph{{q, k, v, bias}, {attention(q, k, v, bias, {3, zero_if_masked})}};
    const std::vector<Tensor> inputs = random_inputs(graph);
    // All of the first row is masked, and the first block of the second.
    std::fill_n(inputs[3].values<float>().begin(), 401 + 390, -INFINITY);
    inputs[3].values<float>()[5 * 401] = NAN;
    EXPECT_TRUE(matches_reference(graph, inputs));
  }
}

}  // namespace
}  // namespace ingot::test

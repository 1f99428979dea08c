#include <hwy/targets.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "cpu/emulated_multipliers.h"
#include "cpu/harness.h"
#include "ir/elements.h"
#include "ir/interpreter.h"
#include "passes/passes.h"
#include "support/quantized.h"
#include "support/random_graph.h"
#include "support/tensors.h"

namespace ingot::test {
namespace {

using namespace ir;
using enum ScalarOp;
using cpu::narrow::Multiplier;

/// Calls `use` with each multiplier preferred, under each instruction set that the CPU has.
void for_each_multiplier(DType operands, const std::function<void()>& use) {
  bool is_best = true;
  for (const int64_t target : {HWY_AVX3, HWY_AVX2, HWY_STATIC_TARGET}) {
    if (!(hwy::SupportedTargets() & target)) continue;
    hwy::SetSupportedTargetsForTest(target);
    std::vector<const Multiplier*> all = cpu::narrow::multipliers(operands);
    if (std::exchange(is_best, false)) {
      std::ranges::copy(emulated_multipliers(operands), std::back_inserter(all));
    }
    for (const Multiplier* multiplier : all) {
      SCOPED_TRACE(std::string(multiplier->name) + " with " + hwy::TargetName(target));
      cpu::narrow::prefer_for_test(multiplier);
      use();
      cpu::narrow::prefer_for_test(nullptr);
    }
    hwy::SetSupportedTargetsForTest(0);
  }
}

Graph optimized(const Graph& graph) {
  return passes::optimize(graph, CpuRun::make_backend()->target(nullptr));
}

/// Over the whole range of levels, and for floats within what BF16 holds exactly.
std::vector<Tensor> inputs_of(const Graph& graph) {
  std::vector<Tensor> inputs;
  for (const Value& x : graph.inputs) {
    const std::vector<int64_t> shape = specialize(x->shape);
    const Value values = is_float(x->dtype) ? coarse_constant(shape, inputs.size())
                                            : random_levels(shape, x->dtype, inputs.size());
    inputs.push_back(values->as<prim::Constant>()->tensor);
  }
  return inputs;
}

/// Expects the exact results from every multiplier. Gives the names of the kernels.
std::string expect_exact(const Graph& graph, DType float_type = DType::F32,
                         std::vector<Tensor> inputs = {}) {
  if (inputs.empty()) inputs = inputs_of(graph);
  const std::vector<Tensor> expected = interpret(graph, inputs);
  std::string kernels;
  for_each_multiplier(float_type == DType::F32 ? DType::U8 : float_type, [&] {
    CpuRun run(graph, {}, float_type);
    EXPECT_TRUE(is_close(run(inputs), expected, 0)) << text(run.schedule());
    const auto has = [&](const char* word) { return kernels.find(word) != std::string::npos; };
    if (!has("winograd") && !has("shifted")) kernels = run.kernels(inputs);
  });
  return kernels;
}

struct ConvCase {
  std::vector<int64_t> x;
  std::vector<int64_t> w;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;

  prim::Conv attributes() const {
    const auto each = [&](int64_t value) { return std::vector(x.size() - 2, value); };
    return {each(stride), each(dilation), each(padding), each(padding), x.back() / w.back()};
  }
};

const std::vector<ConvCase> kConvolutions = {
    {{1, 13, 11, 3}, {20, 7, 7, 3}, 2, 3},   {{2, 5, 6, 17}, {35, 3, 3, 17}, 1, 1},
    {{1, 6, 7, 8}, {9, 3, 2, 8}, 1, 2, 2},   {{1, 7, 7, 70}, {16, 1, 1, 70}, 2},
    {{1, 40, 10}, {18, 5, 5}, 3, 2},         {{1, 3, 4, 3, 5}, {7, 2, 3, 2, 5}, 1, 1},
    {{2, 9, 10, 21}, {21, 3, 3, 1}, 1, 1},   {{1, 8, 9, 100}, {100, 5, 5, 1}, 2, 2},
    {{1, 2, 300, 4}, {4, 2, 3, 1}, 1, 2, 2}, {{1, 33, 2}, {2, 7, 1}, 1, 3},
};

TEST(CpuNarrow, ProductsOfBytesAreExact) {
  for (const auto& [m, n, k] :
       {std::array{1, 1, 1}, {5, 17, 3}, {37, 70, 66}, {70, 33, 130}, {3, 150, 64}}) {
    for (const DType dtype : {DType::U8, DType::I8}) {
      const Value x = input(0, dtype, {m, k});
      const std::string kernels =
          expect_exact({{x}, {matmul(x, random_levels({n, k}, DType::I8, 1))}});
      EXPECT_NE(kernels.find("int8"), std::string::npos) << kernels;
    }
  }
}

TEST(CpuNarrow, MostlySmallLevelsAreExactWithTheLargestWeights) {
  const Value x = input(0, DType::U8, {9, 550});
  const Value is_high = map(Less, {random_constant({85, 1}, 1), random_constant({85, 550}, 2)});
  const Value w = select(is_high, scalar(127, DType::I8), scalar(-128, DType::I8));
  for (const auto& [centre, spread] : {std::pair(0, 30), {60, 60}, {128, 30}, {128, 64}}) {
    std::vector<double> levels = to_reals(random_tensor(DType::F32, {9, 550}, 3));
    for (double& level : levels) level = centre + spread * level + 300 * std::pow(level, 201);
    expect_exact({{x}, {matmul(x, w)}}, DType::F32, {from_reals(DType::U8, {9, 550}, levels)});
  }
}

TEST(CpuNarrow, ConvolutionsOfBytesAreExact) {
  for (size_t i = 0; i < kConvolutions.size(); ++i) {
    const ConvCase& one = kConvolutions[i];
    const Value x = input(0, i % 2 == 0 ? DType::U8 : DType::I8, to_shape(one.x));
    const std::string kernels =
        expect_exact({{x}, {conv(x, random_levels(one.w, DType::I8, i), one.attributes())}});
    EXPECT_NE(kernels.find("int8"), std::string::npos) << kernels;
  }
}

TEST(CpuNarrow, TilesReadShiftedCopiesAndTheInputItself) {
  const std::vector<ConvCase> cases = {{{1, 7, 7, 64}, {70, 3, 3, 64}, 1, 1},
                                       {{2, 23, 25, 64}, {3, 3, 3, 64}, 2, 1},
                                       {{1, 45, 64}, {5, 4, 64}, 1, 5},
                                       {{2, 9, 9, 64}, {70, 1, 1, 64}}};
  for (size_t i = 0; i < cases.size(); ++i) {
    const ConvCase& one = cases[i];
    const Value levels = input(0, i % 2 == 0 ? DType::I8 : DType::U8, to_shape(one.x));
    expect_exact(
        {{levels},
         {cast(conv(levels, random_levels(one.w, DType::I8, i), one.attributes()), DType::F32)}});
    const Value x = input(0, DType::F32, to_shape(one.x));
    // A stage, and then something that only the interpreter does.
    const Value y = unary(Abs, conv(x, coarse_constant(one.w, 1), one.attributes()) * 0.5);
    const std::string kernels = expect_exact({{x}, {y}}, DType::BF16);
    EXPECT_EQ(kernels.find("shifted") == std::string::npos, i == 3) << kernels;
  }
}

TEST(CpuNarrow, WinogradIsExact) {
  for (const auto& [one, dtype, method] :
       {std::tuple(ConvCase{{1, 15, 16, 33}, {7, 3, 3, 33}, 1, 1}, DType::U8, "winograd4"),
        {ConvCase{{1, 15, 16, 32}, {4, 3, 3, 32}, 1, 2, 2}, DType::I8, "winograd4"},
        {ConvCase{{2, 2, 10, 40}, {66, 3, 3, 40}, 1, 1}, DType::I8, "winograd2"}}) {
    const Value x = input(0, dtype, to_shape(one.x));
    const Value sums = conv(x, random_levels(one.w, DType::I8, 1), one.attributes());
    const std::string kernels = expect_exact({{x}, {cast(sums, DType::F32) * 0.5}});
    EXPECT_NE(kernels.find(method), std::string::npos) << kernels;
  }
}

TEST(CpuNarrow, TheLargestSumsNeitherSaturateNorWrap) {
  for (const int64_t channels : {112, 128}) {
    const Value x = input(0, DType::U8, {1, 12, 12, channels});
    const Value w = full({1, 3, 3, channels}, -128, DType::I8);
    const Tensor largest = interpret(Graph{{}, {full(x->shape, 255, DType::U8)}}, {})[0];
    expect_exact({{x}, {conv(x, w, {{1, 1}, {1, 1}, {0, 0}, {0, 0}})}}, DType::F32, {largest});
  }
}

TEST(CpuNarrow, Bf16ProductsAreExactWhereTheirOperandsAre) {
  for (const ConvCase& one : kConvolutions) {
    const Value x = input(0, DType::F32, to_shape(one.x));
    const std::string kernels =
        expect_exact({{x}, {conv(x, coarse_constant(one.w, 1), one.attributes())}}, DType::BF16);
    EXPECT_NE(kernels.find("bfloat16"), std::string::npos) << kernels;
  }
}

TEST(CpuNarrow, Bf16IsStoredAndReadBetweenLayers) {
  const Value x = input(0, DType::F32, {11, 21});
  const Value hidden = map(Max, {matmul(x, coarse_constant({37, 21}, 1)), scalar(0)});
  const Graph graph{{x}, {matmul(hidden, coarse_constant({37, 37}, 2)) + hidden}};
  const std::vector<Tensor> inputs = inputs_of(graph);
  for_each_multiplier(DType::BF16, [&] {
    EXPECT_TRUE(is_close(CpuRun(graph, {}, DType::BF16)(inputs), interpret(graph, inputs), 1e-2));
  });
}

TEST(CpuNarrow, Bf16Attends) {
  for (const auto& [queries, keys, depth, width] :
       {std::array{35, 71, 10, 19}, {16, 128, 64, 64}}) {
    const Value q = input(0, DType::F32, {2, queries, 2, depth});
    const Value k = input(1, DType::F32, {2, keys, 2, depth});
    const Value v = input(2, DType::F32, {2, keys, 2, width});
    const Value bias = input(3, DType::F32, {1, 1, queries, keys});
    const Value mixed =
        matmul(attention(q, k, v, nullptr, {0.25, false}), coarse_constant({8, width}, 1));
    const Graph graph{{q, k, v, bias},
                      {attention(q, k, v, bias, {0.25, true}), mixed * unary(Sigmoid, mixed)}};
    const std::vector<Tensor> inputs = inputs_of(graph);
    // All of the first row is masked, and a part of the second.
    std::fill_n(inputs[3].values<float>().begin(), keys + 30, -INFINITY);
    inputs[3].values<float>()[5 * static_cast<size_t>(keys)] = NAN;
    const std::vector<Tensor> expected = interpret(graph, inputs);
    for_each_multiplier(DType::BF16, [&] {
      CpuRun run(graph, {}, DType::BF16);
      EXPECT_TRUE(is_close(run(inputs), expected, 3e-2));
      EXPECT_EQ(run.kernels(inputs).find("attention "), std::string::npos) << run.kernels(inputs);
    });
  }
}

TEST(CpuNarrow, WeightsOfSevenBitsNeverSaturate) {
  const Value x = input(0, DType::U8, {9, 130});
  const Value is_high = map(Less, {random_constant({40, 1}, 1), random_constant({40, 130}, 2)});
  for (const int largest : {64, 65}) {
    expect_exact(
        {{x}, {matmul(x, select(is_high, scalar(largest, DType::I8), scalar(-64, DType::I8)))}});
  }
}

TEST(CpuNarrow, UsualEpiloguesStayInRegisters) {
  constexpr Grid kSkewed{DType::U8, 1.0 / 32, 37};
  constexpr Grid kSigned{DType::I8, 1.0 / 16, -5};
  const Value levels = input(0, DType::U8, {1, 15, 14, 21});
  const Value floats = input(1, DType::F32, levels->shape);
  const Value x = dequantize(levels, kSkewed);
  const Value y = conv(x, quantized_weights({21, 3, 3, 21}, 1), {{1, 1}, {1, 1}, {1, 1}, {1, 1}}) +
                  coarse_constant({21}, 2);
  const Value rounded = on_grid(y, kSigned);
  const auto silu = [](const Value& z) { return z * unary(Sigmoid, z); };
  const auto clamp = [](const Value& z, double low, double high) {
    return map(Min, {map(Max, {z, scalar(low)}), scalar(high)});
  };
  const std::vector<std::vector<Value>> epilogues = {
      {quantize(clamp(y + x, 0, 2), kSigned)},
      {quantize(rounded + x, kSkewed), rounded + x},
      {quantize(silu(rounded), kSkewed)},
      {quantize(y, kSigned), quantize(rounded, kSkewed)},
      {quantize(on_grid(silu(rounded), kSkewed) + floats, kSigned)},
      {y * clamp(y * 0.25 + 0.5, 0, 1)},
      {silu(y)},
      {unary(Gelu, y + floats)}};
  for (const std::vector<Value>& outputs : epilogues) {
    const Graph graph{{levels, floats}, outputs};
    const std::vector<Tensor> inputs = inputs_of(graph);
    const Graph rewritten = optimized(graph);
    EXPECT_TRUE(matches_reference(rewritten, inputs));
    const std::string kernels = CpuRun(rewritten).kernels(inputs);
    EXPECT_TRUE(kernels.ends_with("stages;") && std::ranges::count(kernels, ';') == 1)
        << kernels << "\n"
        << text(rewritten);
  }
}

TEST(CpuNarrow, RandomQuantizedGraphs) {
  for (int seed = 0; seed < 120; ++seed) {
    const Graph graph = random_graph(seed, {.steps = 2 + seed % 11, .quantized = true}).graph;
    ASSERT_TRUE(matches_reference(optimized(graph))) << "seed " << seed;
  }
}

}  // namespace
}  // namespace ingot::test

#include <cmath>

#include "cpu/harness.h"
#include "ir/interpreter.h"
#include "ir/ops.h"
#include "passes/passes.h"
#include "support/random_graph.h"
#include "support/tensors.h"

namespace ingot::test {
namespace {

using namespace ir;

TEST(CpuBackend, RunsRandomGraphs) {
  for (uint64_t seed = 0; seed < 300; ++seed) {
    ASSERT_TRUE(matches_reference(random_graph(seed).graph)) << "seed " << seed;
  }
}

TEST(CpuBackend, RunsOptimizedRandomGraphs) {
  const plan::Target target = CpuRun::make_backend()->target(nullptr);
  for (uint64_t seed = 300; seed < 600; ++seed) {
    const Graph graph = random_graph(seed).graph;
    const std::vector<Tensor> inputs = random_inputs(graph);
    ASSERT_TRUE(
        is_close(CpuRun(passes::optimize(graph, target))(inputs), interpret(graph, inputs), 1e-3))
        << "seed " << seed;
  }
}

TEST(CpuBackend, RebindsForNewShapes) {
  for (uint64_t seed = 0; seed < 150; ++seed) {
    const RandomGraph random = random_graph(seed, {.dynamic = true});
    CpuRun run(random.graph, random.symbols->hints());
    for (const std::vector<int64_t>& bindings : random.bindings()) {
      const std::vector<Tensor> inputs = random_inputs(random.graph, bindings);
      ASSERT_TRUE(is_close(run(inputs, bindings), interpret(random.graph, inputs, bindings)))
          << "seed " << seed << "\n"
          << text(run.schedule());
    }
  }
}

TEST(CpuBackend, SimulatesNarrowTypes) {
  const Value x = input(0, DType::F32, {2, 9, 4, 16});
  const Value y = matmul(x, random_constant({16, 16}, 1, 0.3));
  const Graph graph{{x}, {matmul(attention(y, x, y, nullptr, {0.25, false}), x)}};
  const std::vector<Tensor> inputs = random_inputs(graph);
  const std::vector<Tensor> expected = interpret(graph, inputs);
  for (const DType dtype : {DType::F16, DType::BF16}) {
    CpuRun run(graph, {}, dtype);
    EXPECT_TRUE(is_close(run(inputs), expected, dtype == DType::F16 ? 5e-3 : 5e-2));
    EXPECT_FALSE(is_close(run(inputs), expected, 1e-6));
    EXPECT_FALSE(run.faults().overflow);
  }
}

TEST(CpuBackend, ReportsOverflowOnce) {
  const Value x = input(0, DType::F32, {1, 3});
  CpuRun run({{x}, {matmul(x * 1000, random_constant({4, 3}, 1))}}, {}, DType::F16);
  run({tensor_of(DType::F32, {1, 3}, {1, 66, 1})});
  EXPECT_TRUE(run.faults().overflow);
  run({tensor_of(DType::F32, {1, 3}, {1, 65, INFINITY})});
  EXPECT_FALSE(run.faults().overflow);
}

TEST(CpuBackend, ReportsBadIndices) {
  const Value x = input(0, DType::F32, {5});
  const Value indices = input(1, DType::I64, {2});
  const Value checked = map(ScalarOp::CheckIndex, {indices, scalar(5, DType::I64)});
  CpuRun run({{x, indices}, {gather(x, checked, 0)}});
  const Tensor values = tensor_of(DType::F32, {5}, {1, 2, 3, 4, 5});
  run({values, tensor_of(DType::I64, {2}, {0, 5})});
  EXPECT_TRUE(run.faults().bad_index);
  EXPECT_TRUE(is_close(run({values, tensor_of(DType::I64, {2}, {-5, 4})})[0],
                       tensor_of(DType::F32, {2}, {1, 5})));
  EXPECT_FALSE(run.faults().bad_index);
}

TEST(CpuBackend, SharesWeightsWhileExecutablesLive) {
  const auto backend = CpuRun::make_backend();
  const Value weights = random_constant({64, 100}, 1);
  const auto product = [&](int rows) {
    const Value x = input(0, DType::F32, {rows, 100});
    return Graph{{x}, {matmul(x, weights)}};
  };
  {
    const CpuRun few(product(3), {}, DType::F32, backend);
    const CpuRun many(product(300), {}, DType::F32, backend);
    EXPECT_EQ(backend->weight_bytes(), sizeof(float) * 64 * 100);
  }
  EXPECT_EQ(backend->weight_bytes(), 0U);
}

}  // namespace
}  // namespace ingot::test

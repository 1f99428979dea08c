// Random graphs against the interpreter. INGOT_TEST_GRAPHS sets how many.

#include <cstdlib>

#include "ir/interpreter.h"
#include "passes/passes.h"
#include "passes/targets.h"
#include "support/random_graph.h"
#include "support/run_schedule.h"
#include "support/tensors.h"

namespace ingot::passes {
namespace {

/// Gives a graph's outputs for the inputs and bindings. Null for a graph that does not suit a test.
using Runner = std::function<std::vector<Tensor>(std::span<const Tensor>, ir::Bindings)>;
using Compiler = std::function<Runner(const ir::Graph&, const plan::Target&)>;

testing::AssertionResult matches(const test::RandomGraph& random, const Runner& run) {
  for (const std::vector<int64_t>& bindings : random.bindings()) {
    const std::vector<Tensor> inputs = test::random_inputs(random.graph, bindings);
    const std::vector<Tensor> expected = ir::interpret(random.graph, inputs, bindings);
    std::vector<Tensor> actual = run(inputs, bindings);
    for (size_t i = 0; i < actual.size(); ++i) actual[i] = actual[i].reshaped(expected[i].shape());
    if (auto result = test::is_close(actual, expected, 1e-3); !result) return result;
  }
  return testing::AssertionSuccess();
}

int graph_count() {
  const char* setting = std::getenv("INGOT_TEST_GRAPHS");
  return setting ? std::stoi(setting) : 400;
}

void check_random_graphs(const Compiler& compile, bool quantized = false) {
  for (int seed = 0; seed < graph_count(); ++seed) {
    const test::RandomGraph random = test::random_graph(seed, {.steps = 2 + seed % 17,
                                                               .dynamic = seed % 3 == 0,
                                                               .scalars = seed % 5 < 2,
                                                               .quantized = quantized});
    const plan::Target target = seed % 2 == 0 ? plan::Target() : test::demanding_target();
    try {
      const Runner run = compile(random.graph, target);
      ASSERT_TRUE(!run || matches(random, run)) << "seed " << seed << "\n" << text(random.graph);
    } catch (const std::exception& error) {
      FAIL() << error.what() << " for seed " << seed << "\n" << text(random.graph);
    }
  }
}

Runner runner_of(plan::Schedule schedule) {
  return [schedule = std::move(schedule)](auto inputs, auto bindings) {
    return test::run_schedule(schedule, inputs, bindings);
  };
}

Runner fused(const ir::Graph& graph, const plan::Target& target) {
  return runner_of(fuse(graph, target));
}

DType widened(DType dtype) { return dtype == DType::F16 ? DType::F32 : dtype; }

TEST(RandomGraphs, OptimizeKeepsResults) {
  check_random_graphs([](const ir::Graph& graph, const plan::Target& target) {
    return [optimized = optimize(graph, target)](auto inputs, auto bindings) {
      return ir::interpret(optimized, inputs, bindings);
    };
  });
}

TEST(RandomGraphs, FuseKeepsResults) { check_random_graphs(fused); }

TEST(RandomGraphs, OptimizeThenFuseKeepsResults) {
  check_random_graphs([](const ir::Graph& graph, const plan::Target& target) {
    return fused(optimize(graph, target), target);
  });
}

TEST(RandomGraphs, QuantizedOnesKeepResults) {
  check_random_graphs(
      [](const ir::Graph& graph, const plan::Target& target) {
        return fused(optimize(graph, target), target);
      },
      true);
}

TEST(RandomGraphs, ServeAsManyShapesAfterwards) {
  const plan::Target target = test::demanding_target();
  for (int seed = 0; seed < graph_count(); ++seed) {
    const test::RandomGraph random =
        test::random_graph(seed, {.dynamic = true, .quantized = seed % 4 == 0});
    const auto served = random.bindings();
    fuse(optimize(random.graph, target), target);
    ASSERT_EQ(random.bindings(), served) << "seed " << seed << "\n"
                                         << random.symbols->describe_guards() << text(random.graph);
  }
}

TEST(RandomGraphs, SchedulesForNarrowTypesKeepResults) {
  check_random_graphs([](const ir::Graph& graph, const plan::Target& /*target*/) {
    const plan::Target target = test::demanding_target(DType::F16);
    plan::Schedule schedule = fuse(optimize(graph, target), target);
    // Without the rounding, a wrong element stands out.
    for (plan::Group& group : schedule.groups) group.operand_type = widened(group.operand_type);
    for (plan::Buffer& buffer : schedule.buffers) {
      if (buffer.dtype == DType::F16 && buffer.constant) return Runner();
      buffer.dtype = widened(buffer.dtype);
    }
    return runner_of(std::move(schedule));
  });
}

}  // namespace
}  // namespace ingot::passes

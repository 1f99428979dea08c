// Tests that need a GPU, and are skipped without one.

#include <algorithm>
#include <cstring>
#include <deque>
#include <random>

#include "cuda/backend.h"
#include "cuda/cases.h"
#include "cuda/executable.h"
#include "cuda/source.h"
#include "cuda/stream.h"
#include "ir/interpreter.h"
#include "ir/ops.h"
#include "passes/passes.h"
#include "runtime/constants.h"
#include "support/random_graph.h"
#include "support/tensors.h"

namespace ingot::test {
namespace {

plan::BackendOptions options_at(int level) {
  return {.optimization_level = level,
          .evaluate = [](const ir::Value& value) { return runtime::evaluate_constant(value); }};
}

struct Outcome {
  std::vector<Tensor> outputs;
  plan::Faults faults;
};

/// Tensors start `offset` bytes into their allocations, and outputs start out as garbage.
Outcome run(plan::Stream& stream, const std::shared_ptr<const plan::Executable>& executable,
            const ir::Graph& graph, const std::vector<Tensor>& inputs, ir::Bindings bindings = {},
            size_t offset = 0) {
  const cuda::Context context(0);
  std::vector<std::shared_ptr<void>> memory;
  const auto upload = [&](const Tensor& tensor) {
    memory.push_back(context.allocate(tensor.bytes() + offset));
    void* address = static_cast<char*>(memory.back().get()) + offset;
    stream.upload(address, tensor.data(), tensor.bytes());
    return address;
  };
  Outcome outcome;
  std::vector<void*> sources(inputs.size());
  std::vector<void*> results;
  std::ranges::transform(inputs, sources.begin(), upload);
  for (const ir::Value& output : graph.outputs) {
    const Tensor& tensor =
        outcome.outputs.emplace_back(output->dtype, ir::evaluate(output->shape, bindings));
    std::memset(tensor.data(), 0x7f, tensor.bytes());
    results.push_back(upload(tensor));
  }
  stream.launch(executable, {bindings, sources, results});
  for (size_t i = 0; i < results.size(); ++i) {
    stream.download(outcome.outputs[i].data(), results[i], outcome.outputs[i].bytes());
  }
  outcome.faults = stream.wait();
  return outcome;
}

bool is_identical(const std::vector<Tensor>& a, const std::vector<Tensor>& b) {
  return std::ranges::equal(a, b, [](const Tensor& x, const Tensor& y) {
    return std::memcmp(x.data(), y.data(), x.bytes()) == 0;
  });
}

class CudaHardware : public testing::Test {
 protected:
  void SetUp() override {
    if (const cuda::Survey found = cuda::survey(); found.gpus.empty())
      GTEST_SKIP() << found.problem;
  }
};

class CudaKernels : public CudaHardware, public testing::WithParamInterface<CudaCase> {
 protected:
  /// Runs a seeded sample of each group's candidates, directly and then as a graph.
  static void check_candidates(cuda::Hardware hardware, size_t most_variants) {
    const CudaCase& c = GetParam();
    hardware.tf32 = c.tf32;
    const ir::Graph graph = c.make();
    const std::vector<Tensor> inputs = random_inputs(graph);
    const std::vector<Tensor> expected = ir::interpret(graph, inputs);
    const plan::Schedule schedule = c.schedule(graph);

    std::deque<cuda::Problem> problems;
    std::vector<std::vector<cuda::Candidate>> candidates;
    size_t variants = 0;
    for (const plan::Group& group : schedule.groups) {
      auto& all = candidates.emplace_back(
          c.candidates(problems.emplace_back(cuda::Problem::of(schedule, group, hardware))));
      std::shuffle(all.begin() + 1, all.end(), std::minstd_rand(all.size()));
      variants = std::min(std::max(variants, all.size()), most_variants);
    }
    std::vector<cuda::Kernel> kernels;
    for (size_t variant = 0; variant < variants; ++variant) {
      for (const auto& all : candidates) kernels.push_back(all[variant % all.size()].generate());
    }
    const cuda::Context context(0);
    cuda::Store store(context, hardware, options_at(0));
    const std::vector<cuda::LoadedKernel> loaded = store.load(std::move(kernels), schedule, false);

    auto next = loaded.begin();
    for (size_t variant = 0; variant < variants; ++variant) {
      auto executable = std::make_shared<cuda::Executable>(schedule);
      executable->has_branches = true;
      std::string labels;
      for (const auto& all : candidates) {
        labels += all[variant % all.size()].label + "; ";
        executable->steps.push_back(
            {*next++, "", {cuda::Manner::Release::AtOnce, variant % 2 == 0}});
      }
      SCOPED_TRACE(labels);
      cuda::Hardware serial = hardware;
      serial.dependent_launch = false;
      const auto stream = make_stream(context, hardware, {}, std::nullopt);
      Outcome first;
      ASSERT_NO_THROW(
          first = run(*make_stream(context, serial, {}, std::nullopt), executable, graph, inputs));
      EXPECT_TRUE(is_close(first.outputs, expected, c.tolerance()));
      EXPECT_FALSE(first.faults.overflow || first.faults.bad_index);
      for (int call = 0; call < 3; ++call) {
        EXPECT_TRUE(is_identical(run(*stream, executable, graph, inputs).outputs, first.outputs));
      }
    }
  }
};

TEST_P(CudaKernels, MatchTheInterpreter) { check_candidates(cuda::Hardware::of_device(0), 12); }

TEST_P(CudaKernels, MatchWhenBlocksLoopOverTiles) {
  cuda::Hardware hardware = cuda::Hardware::of_device(0);
  hardware.multiprocessors = 2;
  const std::string& name = GetParam().name;
  check_candidates(
      hardware, name == "matmul" || name == "conv" || name == "u8_matmul" || name == "u8_conv" ? 32
                : name.starts_with("sparse")                                                   ? 12
                                                                                               : 4);
}

TEST_P(CudaKernels, MatchOnThePortablePath) {
  cuda::Hardware hardware = cuda::Hardware::of_device(0);
  hardware.hopper_kernels = false;
  check_candidates(hardware, 3);
}

INSTANTIATE_TEST_SUITE_P(Cases, CudaKernels, testing::ValuesIn(cuda_cases()),
                         testing::PrintToStringParamName());

class CudaRandom : public CudaHardware, public testing::WithParamInterface<int> {};

TEST_P(CudaRandom, GraphMatchesTheInterpreter) {
  // There is no kernel for attention in FP32: an imported model keeps it in pieces.
  const auto has_attention = [](const RandomGraph& candidate) {
    return std::ranges::any_of(
        topological_order(candidate.graph.outputs),
        [](const ir::Value& node) { return node->is<ir::prim::Attention>(); });
  };
  RandomGraph random;
  for (int seed = GetParam(); !random.symbols || has_attention(random); seed += 1000) {
    random = random_graph(seed, {.dynamic = GetParam() % 2 == 1, .quantized = GetParam() >= 40});
  }
  const auto backend = cuda::make_backend(options_at(0));
  const plan::Target target = backend->target([](const ir::Node&) { return DType::F32; });
  const auto executable = backend->compile(
      passes::fuse(passes::optimize(random.graph, target), target), random.symbols->hints());
  const auto stream = backend->make_stream(std::nullopt);
  for (const std::vector<int64_t>& bindings : random.bindings()) {
    const std::vector<Tensor> inputs = random_inputs(random.graph, bindings);
    EXPECT_TRUE(is_close(run(*stream, executable, random.graph, inputs, bindings).outputs,
                         ir::interpret(random.graph, inputs, bindings), 1e-3))
        << text(executable->schedule());
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, CudaRandom, testing::Range(0, 64));

TEST_F(CudaHardware, ReportsOverflowAndServesUnalignedTensors) {
  const ir::Value x = ir::input(0, DType::F32, {8, 64});
  const ir::Value middle = ir::matmul(x, random_constant({64, 64}, 1, 100));
  const ir::Graph graph{{x}, {ir::matmul(middle, random_constant({16, 64}, 2))}};
  const auto backend = cuda::make_backend(options_at(1));
  const auto executable = backend->compile(
      passes::fuse(graph, backend->target([](const ir::Node&) { return DType::F16; })), {});
  const auto stream = backend->make_stream(std::nullopt);
  const std::vector<Tensor> large = {
      tensor_of(DType::F32, {8, 64}, std::vector<double>(512, 1000))};
  EXPECT_TRUE(run(*stream, executable, graph, large).faults.overflow);

  const std::vector<Tensor> mild = random_inputs(graph);
  const Outcome outcome = run(*stream, executable, graph, mild, {}, 4);
  EXPECT_FALSE(outcome.faults.overflow);
  EXPECT_TRUE(is_close(outcome.outputs, ir::interpret(graph, mild), 1e-2));
}

}  // namespace
}  // namespace ingot::test

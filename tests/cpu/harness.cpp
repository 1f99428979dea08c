#include "cpu/harness.h"

#include <hwy/targets.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "cpu/backend.h"
#include "ir/interpreter.h"
#include "passes/passes.h"
#include "support/tensors.h"

namespace ingot::test {
namespace {

/// A tensor that ends at a page which may not be touched, so that any overrun is fatal.
Tensor guarded(DType dtype, std::vector<int64_t> shape) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t bytes = Tensor(dtype, shape, nullptr).bytes();
  const size_t usable = (bytes + page - 1) / page * page;
  auto* base = static_cast<std::byte*>(
      mmap(nullptr, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  EXPECT_EQ(mprotect(base + usable, page, PROT_NONE), 0);
  return {dtype,
          std::move(shape),
          base + usable - bytes,
          {},
          std::shared_ptr<void>(base, [=](void* mapped) { munmap(mapped, usable + page); })};
}

Tensor guarded_copy(const Tensor& tensor) {
  Tensor copy = guarded(tensor.dtype(), tensor.shape());
  std::copy_n(static_cast<const std::byte*>(tensor.data()), tensor.bytes(),
              static_cast<std::byte*>(copy.data()));
  return copy;
}

std::vector<void*> addresses_of(const std::vector<Tensor>& tensors) {
  std::vector<void*> addresses;
  for (const Tensor& tensor : tensors) addresses.push_back(tensor.data());
  return addresses;
}

std::vector<Tensor> outputs_of(const ir::Graph& graph, ir::Bindings bindings) {
  std::vector<Tensor> outputs;
  for (const ir::Value& output : graph.outputs) {
    outputs.push_back(guarded(output->dtype, ir::evaluate(output->shape, bindings)));
  }
  return outputs;
}

template <class Use>
void for_each_instruction_set(const Use& use) {
  for (const int64_t target : {HWY_AVX3, HWY_AVX2, HWY_STATIC_TARGET}) {
    if (!(hwy::SupportedTargets() & target)) continue;
    hwy::SetSupportedTargetsForTest(target);
    use(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(0);
  }
}

}  // namespace

std::shared_ptr<plan::Backend> CpuRun::make_backend(int threads) {
  return cpu::make_backend({.threads = threads, .evaluate = [](const ir::Value& value) {
                              return ir::interpret(ir::Graph{{}, {value}}, {})[0];
                            }});
}

CpuRun::CpuRun(const ir::Graph& graph, ir::Bindings hints, DType float_type,
               std::shared_ptr<plan::Backend> backend)
    : graph_(graph), stream_(backend->make_stream({})) {
  const plan::Target target = backend->target([=](const ir::Node&) { return float_type; });
  executable_ = backend->compile(passes::fuse(graph, target), hints);
}

std::vector<Tensor> CpuRun::operator()(const std::vector<Tensor>& inputs, ir::Bindings bindings) {
  std::vector<Tensor> outputs = outputs_of(graph_, bindings);
  std::vector<Tensor> copies(inputs.size());
  std::ranges::transform(inputs, copies.begin(), guarded_copy);
  stream_->launch(executable_, {bindings, addresses_of(copies), addresses_of(outputs)});
  faults_ = stream_->wait();
  return outputs;
}

std::string CpuRun::kernels(const std::vector<Tensor>& inputs) {
  const std::vector<Tensor> outputs = outputs_of(graph_, {});
  std::string names;
  for (const plan::KernelTiming& timing :
       stream_->profile(executable_, {{}, addresses_of(inputs), addresses_of(outputs)})) {
    names += timing.kernel + ";";
  }
  return names;
}

std::string kernels_of(const ir::Graph& graph) {
  std::string names;
  for_each_instruction_set(
      [&](const char*) { names += CpuRun(graph).kernels(random_inputs(graph)); });
  return names;
}

testing::AssertionResult matches_reference(const ir::Graph& graph, std::vector<Tensor> inputs,
                                           double tolerance) {
  if (inputs.empty()) inputs = random_inputs(graph);
  const std::vector<Tensor> expected = ir::interpret(graph, inputs);
  testing::AssertionResult result = testing::AssertionSuccess();
  for_each_instruction_set([&](const char* name) {
    if (!result) return;
    CpuRun run(graph);
    result = is_close(run(inputs), expected, tolerance);
    if (!result) result << "\nwith " << name << "\n" << text(run.schedule());
  });
  return result;
}

}  // namespace ingot::test

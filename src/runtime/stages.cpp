#include "runtime/stages.h"

#include <ingot/error.h>

#include "runtime/devices.h"
#include "runtime/stage_run.h"
#include "support/log.h"

namespace ingot::runtime {

struct StagedRunner::Shared : StageResources {
  struct IdlePools {
    std::mutex mutex;
    std::vector<std::unique_ptr<StagePool>> pools;
  };
  /// Results may outlive the runner.
  std::shared_ptr<IdlePools> idle = std::make_shared<IdlePools>();

  std::shared_ptr<StagePool> borrow_pool() const {
    const std::scoped_lock lock(idle->mutex);
    if (idle->pools.empty()) idle->pools.push_back(std::make_unique<StagePool>());
    std::unique_ptr<StagePool> pool = std::move(idle->pools.back());
    idle->pools.pop_back();
    return {pool.release(), [idle = idle](StagePool* returned) {
              returned->end_call();
              const std::scoped_lock lock(idle->mutex);
              idle->pools.emplace_back(returned);
            }};
  }
};

StagedRunner::StagedRunner(std::shared_ptr<const onnx::Importer> importer,
                           std::vector<onnx::ValueInfo> inputs,
                           std::shared_ptr<plan::Backend> backend, Compiler compile)
    : shared_(new Shared{
          {std::move(importer), std::move(inputs), std::move(backend), std::move(compile)}}) {
  // A wait costs the CPU nothing.
  shared_->looks_ahead =
      shared_->backend->device() != Device() || is_switched_on("INGOT_LOOK_AHEAD");
}

StagedRunner::~StagedRunner() = default;

StagedRunner::Result StagedRunner::run(plan::Stream& stream, std::span<const Tensor> inputs,
                                       bool stops_on_overflow) const {
  // The outputs' blocks go back to the pool before the pool goes back to the runner.
  struct Loan {
    std::shared_ptr<StagePool> pool;
    std::vector<Tensor> outputs;
  };
  const auto loan = std::make_shared<Loan>(shared_->borrow_pool());
  StageRun call(*shared_, *loan->pool, stream, stops_on_overflow);
  try {
    loan->outputs = call.run(inputs);
  } catch (const plan::Faults& faults) {
    return {{}, faults};
  }
  const StageRun::Counts& counts = call.counts();
  log::debug("ran {} stages of {} kernels, with {} waits", counts.stages, counts.kernels,
             counts.waits);
  Result result{.kernels = counts.kernels};
  for (const Tensor& output : loan->outputs) {
    result.outputs.emplace_back(output.dtype(), output.shape(), output.data(),
                                shared_->backend->device(), loan);
  }
  return result;
}

void StagedRunner::rehearse(Trial& trial, std::span<const ir::Shape> shapes) const {
  std::vector<Tensor> inputs;
  for (const ir::Shape& shape : shapes) {
    std::vector<int64_t> extents;
    for (const ir::Dim& extent : shape) extents.push_back(extent.hint());
    inputs.emplace_back(onnx::storage_type(shared_->inputs.at(inputs.size()).type), extents,
                        nullptr);
  }
  try {
    StageRun(*shared_, trial).run(inputs, shapes);
  } catch (const ModelError& error) {
    log::debug("a trial ends: {}", error.what());
  } catch (const OutOfMemory& error) {
    log::debug("a trial ends: {}", error.what());
  }
}

}  // namespace ingot::runtime

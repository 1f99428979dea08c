#include "runtime/stages.h"

#include <ingot/error.h>

#include "runtime/devices.h"
#include "runtime/stage_run.h"
#include "support/log.h"

namespace ingot::runtime {

StagedRunner::StagedRunner(std::shared_ptr<const onnx::Importer> importer,
                           std::vector<onnx::ValueInfo> inputs,
                           std::shared_ptr<plan::Backend> backend, Compiler compile,
                           bool stores_narrow)
    : shared_(std::make_unique<StageResources>(std::move(importer), std::move(inputs),
                                               std::move(backend), std::move(compile),
                                               stores_narrow)) {
  // A wait costs the CPU nothing.
  shared_->looks_ahead =
      shared_->backend->device() != Device() || is_switched_on("INGOT_LOOK_AHEAD");
}

StagedRunner::~StagedRunner() = default;

StagedRunner::Result StagedRunner::start(plan::Stream& stream, StagePool& pool,
                                         std::span<const Tensor> inputs,
                                         bool stops_on_overflow) const {
  StageRun call(*shared_, pool, stream, stops_on_overflow);
  Result result;
  try {
    for (onnx::Slot& output : call.run(inputs)) result.outputs.push_back(std::move(output.tensor));
  } catch (const plan::Faults& faults) {
    result.faults = faults;
  }
  const StageRun::Counts& counts = call.counts();
  result.has_compiled = counts.compilations > 0;
  log::debug("ran {} stages of {} kernels, with {} waits", counts.stages, counts.kernels,
             counts.waits);
  return result;
}

std::optional<std::vector<TrialOutput>> StagedRunner::rehearse(
    Trial& trial, std::span<const ir::Shape> shapes) const {
  std::vector<Tensor> inputs;
  for (const ir::Shape& shape : shapes) {
    std::vector<int64_t> extents;
    for (const ir::Dim& extent : shape) extents.push_back(extent.hint());
    inputs.emplace_back(onnx::storage_type(shared_->inputs.at(inputs.size()).type), extents,
                        nullptr);
  }
  try {
    std::vector<TrialOutput> results;
    for (const onnx::Slot& output : StageRun(*shared_, trial).run(inputs, shapes)) {
      results.push_back({output.tensor.dtype(), output.all_terms()});
    }
    return results;
  } catch (const ModelError& error) {
    log::debug("a trial ends: {}", error.what());
  } catch (const OutOfMemory& error) {
    log::debug("a trial ends: {}", error.what());
  }
  return std::nullopt;
}

}  // namespace ingot::runtime

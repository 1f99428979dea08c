#pragma once

#include <atomic>
#include <random>
#include <unordered_set>

#include "runtime/rehearsal.h"
#include "runtime/stage_cache.h"
#include "runtime/stage_pool.h"
#include "runtime/stages.h"

namespace ingot::runtime {

/// What the calls of one StagedRunner share.
struct StageResources {
  std::shared_ptr<const onnx::Importer> importer;
  std::vector<onnx::ValueInfo> inputs;
  std::shared_ptr<plan::Backend> backend;
  StagedRunner::Compiler compile;
  /// Whether a stage may store floats in fewer than 32 bits.
  bool stores_narrow = true;
  /// Whether a loop runs several rounds before it learns if they were all due.
  bool looks_ahead = false;

  StageCache stages;
  std::atomic<int64_t> stages_run = 0;
  int64_t chance = std::random_device()();

  std::mutex mutex;
  /// The batches of rounds that are no plain graph.
  std::unordered_set<const onnx::Block*> unusable_batches;
};

/// One call in stages, or a trial of one. In a trial, tensors have no memory and nothing runs.
class StageRun {
 public:
  using Slot = onnx::Slot;

  /// The largest size that a trial expects data to decide, if nothing else bounds it.
  static constexpr int64_t kLargestChoice = INT32_MAX;

  StageRun(StageResources& shared, StagePool& pool, plan::Stream& stream, bool stops_on_overflow);
  StageRun(StageResources& shared, Trial& trial);

  /// Throws the faults, since what was computed after one cannot be trusted to steer the run.
  /// `terms` is for trials, and has each input's extents.
  std::vector<Slot> run(std::span<const Tensor> inputs, std::span<const ir::Shape> terms = {});

  struct Counts {
    size_t stages = 0;
    size_t kernels = 0;
    size_t draws = 0;  // Stages with random operators.
    size_t waits = 0;
    size_t compilations = 0;
  };
  const Counts& counts() const { return counts_; }

 private:
  friend class LoopRun;

  void wait();
  Tensor allocate(DType dtype, std::vector<int64_t> shape);
  /// Complete after `wait`.
  Tensor download(const Tensor& tensor);
  /// In a trial, a size that nothing bounds.
  ir::Dim guess(int64_t low, int64_t high, int64_t usual);
  /// In a trial, what a tensor might hold. A count says the `most` that it can be.
  Slot imagine(const Tensor& tensor, const std::optional<ir::Dim>& most);
  /// `terms` is for trials, and has those of the stage's symbols.
  std::vector<Slot> read(std::span<const Tensor> sources, std::span<const onnx::Stage::Read> wanted,
                         std::span<const ir::Dim> terms = {});

  Slot get(onnx::Variable variable) const;
  /// The same content, as Integers.
  Slot integers(const Slot& slot);
  ir::Dim integer(const Slot& slot);
  Slot stored(const Slot& slot);

  void set_inputs(const onnx::Block& block, std::vector<Slot> inputs);
  std::vector<Slot> run_block(const onnx::Block& block, std::vector<Slot> inputs);
  BoundStage find_stage(const onnx::Progress& progress);
  BoundStage add_stage(const onnx::Progress& progress);
  std::vector<Slot> run_stage(BoundStage bound);
  std::vector<Slot> results_of(const onnx::Step& step);
  void run_hosted(const onnx::Step& step);
  std::vector<Slot> run_loop(const onnx::Step& step);

  StageResources& shared_;
  const onnx::Program& program_;
  onnx::Slots slots_;
  Counts counts_;

  StagePool* pool_ = nullptr;
  plan::Stream* stream_ = nullptr;
  bool stops_on_overflow_ = false;

  Trial* trial_ = nullptr;
  /// Unset in the later rounds of a loop, where data is taken to be as usual.
  bool is_choosing_ = true;
};

}  // namespace ingot::runtime

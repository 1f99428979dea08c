#pragma once

#include "runtime/program.h"

namespace ingot::runtime {

/// Runs a model with disabled ops as a chain of smaller models: one on the CPU for each such node,
/// and one on the engine's device for each run of the others. Safe from many threads.
class Partition {
 public:
  Partition(const onnx::Model& model, std::shared_ptr<plan::Backend> backend, FloatTypes types,
            const Program::Options& options);

  /// As `Program::run_staged`.
  StagedRunner::Result run(plan::Stream& stream, std::span<const Tensor> inputs);
  /// As `Program::rehearse`.
  std::optional<std::vector<TrialOutput>> rehearse(Trial& trial, std::span<const ir::Shape> terms);

 private:
  /// An input's type and extents, of which a free one is -1.
  using Pattern = std::pair<DType, Shape>;
  struct Variant {
    std::vector<Pattern> inputs;
    std::shared_ptr<Program> program;
  };

  struct Segment {
    bool is_disabled = false;
    /// Its inputs have no types or shapes: the tensors that arrive supply those.
    onnx::Model model;
    std::vector<std::string> last_uses;
    /// An axis that has changed from one to the next is free from then on.
    std::vector<Variant> variants;
  };

  std::shared_ptr<Program> program_for(Segment& segment, std::vector<Pattern> inputs);
  Tensor move_to(Device device, const Tensor& tensor, plan::Stream& stream) const;

  std::shared_ptr<plan::Backend> backend_;
  std::shared_ptr<plan::Backend> host_;
  FloatTypes types_;
  uint64_t workspace_size_;
  std::vector<onnx::ValueInfo> inputs_;
  std::vector<onnx::ValueInfo> outputs_;
  std::vector<Segment> segments_;
  std::mutex mutex_;
};

}  // namespace ingot::runtime

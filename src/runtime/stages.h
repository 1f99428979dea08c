#pragma once

#include "onnx/import.h"
#include "plan/backend.h"

namespace ingot::runtime {

class StagePool;
class Trial;
struct StageResources;

/// An output of a trial of a call.
struct TrialOutput {
  DType dtype;
  /// In terms of the trial's choices.
  ir::Shape shape;
};

/// Runs a model in which sizes or branches depend on the content of tensors, as a chain of plain
/// graphs. Each is compiled when it is first reached, and cached. Safe from many threads.
class StagedRunner {
 public:
  /// Optimises, fuses and compiles a graph, tuned for these hints. No input or output is empty.
  /// The runner seals the symbols afterwards.
  using Compiler = std::function<std::shared_ptr<const plan::Executable>(const ir::Graph& graph,
                                                                         ir::Bindings hints)>;

  /// `inputs` describes the model's inputs. Only their free axes become symbols.
  /// `stores_narrow` says whether the compiler may store floats in fewer than 32 bits.
  StagedRunner(std::shared_ptr<const onnx::Importer> importer, std::vector<onnx::ValueInfo> inputs,
               std::shared_ptr<plan::Backend> backend, Compiler compile, bool stores_narrow);
  ~StagedRunner();

  struct Result {
    /// Dense and on the back end's device. They may share memory with each other and with the
    /// inputs. Absent after a fault.
    std::vector<Tensor> outputs;
    plan::Faults faults;
    bool has_compiled = false;
  };

  /// Takes dense tensors on the back end's device, by position. Waits for the stream only where
  /// data decides what comes next, so the outputs and later faults are known after one more wait.
  /// Where no layer was narrowed, an overflow is the model's own cast, and stops nothing.
  Result start(plan::Stream& stream, StagePool& pool, std::span<const Tensor> inputs,
               bool stops_on_overflow) const;

  /// Goes through a call on these shapes without running it, and keeps the stages that it meets.
  /// Gives nothing if the call fails.
  std::optional<std::vector<TrialOutput>> rehearse(Trial& trial,
                                                   std::span<const ir::Shape> shapes) const;

 private:
  std::unique_ptr<StageResources> shared_;
};

}  // namespace ingot::runtime

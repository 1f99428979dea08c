#pragma once

#include <list>
#include <mutex>

#include "runtime/profile_axes.h"
#include "runtime/selectors.h"
#include "runtime/stages.h"

namespace ingot::runtime {

class Partition;

std::vector<TensorInfo> describe_inputs(const onnx::Model& model);
TensorInfo describe(const onnx::ValueInfo& declared);

/// Prints a schedule if `$INGOT_DUMP` asks for plans.
void dump_plan(const plan::Schedule& schedule);

/// A model lowered for some input shapes, with a symbol for each free axis.
struct Lowering {
  std::shared_ptr<ir::Symbols> symbols = std::make_shared<ir::Symbols>();
  ir::Derivations derivations{symbols};
  /// For each axis of each input: its symbol, or -1 if it is fixed.
  std::vector<std::vector<int>> symbol_of_axis;
  ir::Graph graph;
};

/// Gives nothing if the model must run in stages.
std::optional<Lowering> lower(const onnx::Importer& importer, std::span<const TensorInfo> inputs,
                              std::span<const Shape> shapes);

/// What one set of input shapes runs.
struct Call {
  InputShapes input_shapes;
  /// If set, the rest is empty, and `Program::start_staged` does the work.
  bool is_staged = false;
  std::vector<DType> output_types;
  std::vector<Shape> output_shapes;
  std::vector<int64_t> bindings;
  /// Computes the outputs that have elements. Null if there are none.
  std::shared_ptr<const plan::Executable> executable;
};

/// A model on one back end with one choice of float types, and its plans. Safe from many threads.
class Program {
 public:
  struct Options {
    /// The most bytes of arena that a plan may need, or zero.
    uint64_t workspace_size = 0;
    /// Nodes to run unfused, in FP32, on the CPU.
    std::vector<Selector> disabled_ops;
    int min_subgraph_size = 0;
    int threads = 0;
  };

  Program(std::shared_ptr<const onnx::Importer> importer, std::shared_ptr<plan::Backend> backend,
          FloatTypes types, Options options);
  ~Program();

  const FloatTypes& types() const { return types_; }

  /// Compiles a plan only if none serves these shapes, which suit the declared ones.
  Call bind(std::span<const Shape> shapes);
  /// Makes a plan that is tuned for just these shapes, and stays.
  void prepare(std::span<const Shape> shapes);
  /// Sees that plans for all of its shapes exist and stay, or warns that they cannot. That is quick
  /// given what an `earlier` call found for a program like this one.
  Rehearsal prepare(const Profile& profile, const Rehearsal* earlier);
  /// As `StagedRunner::rehearse`, for a model with or without stages.
  std::optional<std::vector<TrialOutput>> rehearse(Trial& trial, std::span<const ir::Shape> terms);

  /// As `StagedRunner::start`, but with disabled ops an output may also be on the host.
  StagedRunner::Result start_staged(plan::Stream& stream, StagePool& pool,
                                    std::span<const Tensor> inputs) const;
  /// The same, in memory of its own, and waits for the outputs.
  StagedRunner::Result run_staged(plan::Stream& stream, std::span<const Tensor> inputs) const;

 private:
  struct Plan {
    /// Without its graph.
    Lowering lowering;
    /// The shapes that it admits need stages.
    bool is_staged = false;
    std::vector<DType> output_types;
    std::vector<ir::Shape> output_shapes;
    std::shared_ptr<const plan::Executable> executable;

    std::optional<std::vector<int64_t>> bindings_for(std::span<const Shape> shapes) const;
    Call call(std::span<const Shape> shapes, std::vector<int64_t> bindings) const;
  };
  struct BoundPlan {
    std::shared_ptr<const Plan> plan;
    std::vector<int64_t> bindings;
  };
  struct CachedPlan {
    std::shared_ptr<const Plan> plan;
    bool stays = false;
  };

  std::optional<BoundPlan> find(std::span<const Shape> shapes, bool stays,
                                const ir::Symbols* preferred = nullptr);
  /// If it throws, `lowering` has the guards that led there.
  BoundPlan add_plan(Lowering& lowering, std::span<const Shape> shapes, bool stays,
                     bool is_general);
  bool has_many_plans();
  AxisGroups equal_axes(const Profile& profile);
  /// Warns, once, if a call on these shapes should not have compiled.
  void note_compilation(std::span<const Shape> shapes) const;
  std::shared_ptr<const plan::Executable> compile(const ir::Graph& graph, ir::Bindings hints) const;

  std::shared_ptr<const onnx::Importer> importer_;
  std::vector<TensorInfo> inputs_;
  std::shared_ptr<plan::Backend> backend_;
  FloatTypes types_;
  Options options_;
  StagedRunner stages_;
  std::unique_ptr<Partition> partition_;

  /// Separate, so that known shapes keep running while a new one compiles.
  std::mutex compiling_;
  mutable std::mutex plans_mutex_;
  /// Those that are fully prepared, until a call within one has compiled.
  mutable std::vector<Profile> profiles_;
  std::list<CachedPlan> plans_;  // The most recently used first.
};

}  // namespace ingot::runtime

#pragma once

#include <atomic>

#include "runtime/devices.h"
#include "runtime/engine_file.h"
#include "runtime/program.h"
#include "runtime/underflow.h"

namespace ingot::runtime {

/// Where and how an engine runs in this process.
struct Placement {
  Device device;
  int threads = 0;
  bool debug_sync = false;
  std::optional<bool> zero_copy;
  /// Unless it is set, the cost model picks the kernels, whatever the optimisation level.
  bool may_tune = true;
  /// Such as "sm_90": compile for that GPU, and run nothing.
  std::string target;
  bool reads_cache_folder = true;
  /// Makes the CPU round as a GPU would, which is slower than its FP32.
  bool simulates_rounding = is_switched_on("INGOT_SIMULATE_ROUNDING");

  /// The engine's file, if it is mapped. Its pages leave the process once the weights are packed.
  SharedBytes mapping;

  bool has_narrow_types() const { return device != Device() || simulates_rounding; }
};

/// What the copies of an Engine share.
class EngineState {
 public:
  EngineState(std::shared_ptr<const onnx::Importer> importer, Settings settings,
              Placement placement, Blobs kernels = {});
  ~EngineState();

  const Settings& settings() const { return settings_; }
  const Placement& placement() const { return placement_; }
  const std::shared_ptr<const onnx::Importer>& importer() const { return importer_; }
  const std::vector<TensorInfo>& inputs() const { return inputs_; }
  const std::vector<TensorInfo>& outputs() const { return settings_.outputs; }
  plan::Backend& backend() const { return *backend_; }
  /// The settings' precision, or a wider one where the device lacks it.
  Precision precision() const { return precision_; }
  bool is_zero_copy() const { return is_zero_copy_; }

  /// Makes the plans that the settings list.
  void prepare();
  /// For the builder, before the engine is shared.
  void note_check(Accuracy accuracy, std::vector<float> magnitudes);

  std::shared_ptr<Program> program() const;
  /// Quicker than comparing with `program()`.
  bool is_current(const Program* program) const { return program == current_; }
  /// Replaces a program that overflowed by a wider one, unless another thread has done so. The
  /// host inputs at fault, where they are known, let it widen only the layers that need it.
  void widen(const Program& failed, std::optional<std::span<const Tensor>> inputs);
  /// Checks inputs that are far smaller than those of the build's check, and replaces the program
  /// by one in FP32 if they need that. `to_host` fetches them, and is seldom called.
  void check_small_inputs(std::span<const Tensor> inputs,
                          const std::function<Tensor(const Tensor&)>& to_host);

  /// Null, unless an input lies far from the calibration data of an 8-bit engine. Then, a program
  /// that rounds no activation, for this call alone.
  std::shared_ptr<Program> program_for_strays(std::span<const Tensor> inputs);
  std::span<const InputRange> calibrated_inputs() const;

  /// Makes `widen` throw Overflow, for an engine that is only on trial.
  void forbid_widening() { may_widen_ = false; }

  /// Lends a session from the pool. One for tensors in device memory runs on the default stream,
  /// and thus after whatever made them.
  std::shared_ptr<Session> borrow_session(bool on_default_stream = false);

  EngineFile file() const;

 private:
  void install(Widening widening);
  std::shared_ptr<Program> make_program(std::shared_ptr<const onnx::Importer> importer,
                                        FloatTypes types) const;
  std::vector<Rehearsal> prepare(Program& program) const;
  /// The call that needs a wider program has to compile, but later ones within a profile must not.
  void prepare_replacement(Program& program) const;

  std::shared_ptr<const onnx::Importer> importer_;
  Settings settings_;
  Placement placement_;
  std::vector<TensorInfo> inputs_;
  std::shared_ptr<KernelCache> kernels_;
  std::shared_ptr<plan::Backend> backend_;
  Precision precision_;
  bool is_zero_copy_;

  UnderflowGuard underflow_;
  std::mutex widening_mutex_;
  std::shared_ptr<Program> unrounded_;
  int widenings_ = 0;
  bool may_widen_ = true;
  bool has_prepared_profiles_ = false;

  mutable std::mutex mutex_;
  std::shared_ptr<Program> program_;
  std::atomic<const Program*> current_ = nullptr;
  std::array<std::vector<std::unique_ptr<Session>>, 2> idle_sessions_;
};

/// An engine that serves only to compute: it is not tuned, and has no plan prepared.
Engine scratch_engine(std::shared_ptr<const onnx::Importer> importer, Settings settings,
                      Placement placement);
/// A scratch engine in FP32, whose outputs are the model's own.
Engine reference_engine(std::shared_ptr<const onnx::Importer> importer,
                        std::vector<TensorInfo> outputs, Placement placement);

}  // namespace ingot::runtime

#include "runtime/engine_state.h"

#include <ingot/error.h>
#include <sys/mman.h>

#include <algorithm>

#include "cpu/backend.h"
#include "ir/ops.h"
#include "runtime/constants.h"
#include "runtime/overflow.h"
#include "runtime/range_guard.h"
#include "runtime/session.h"
#include "runtime/tensors.h"
#include "support/log.h"

namespace ingot::runtime {
namespace {

bool multiplies_bf16_on_cpu(const Placement& placement, const Settings& settings) {
  return !placement.has_narrow_types() && FloatTypes(settings).may_use(DType::BF16) &&
         cpu::multiplies_bf16();
}

/// Each takes a compilation, so data that keeps growing ends in FP32 throughout.
constexpr int kMostPartialWidenings = 3;

bool multiplies_fp8(const plan::Backend& backend) {
  const ir::Value square = ir::input(0, DType::F8, {64, 64});
  return backend.target(plan::Target().float_type).multiplies_8_bits(*ir::matmul(square, square));
}

Precision precision_on(const Placement& placement, const Settings& settings,
                       const plan::Backend& backend) {
  if (settings.precision == Precision::Int8) return Precision::Int8;
  if (settings.precision == Precision::Fp8 && placement.device != Device()) {
    return multiplies_fp8(backend) ? Precision::Fp8 : Precision::Fp16;
  }
  const bool needs_gpu =
      settings.precision == Precision::Tf32 || settings.precision == Precision::Fp8;
  const bool has_type = placement.has_narrow_types() ||
                        (settings.precision == Precision::Bf16 && cpu::multiplies_bf16());
  const bool is_lacking = needs_gpu ? placement.device == Device() : !has_type;
  return is_lacking || settings.widening.everything ? Precision::Fp32 : settings.precision;
}

/// They are read again if they are needed again.
void release_pages(const SharedBytes& mapping) {
  if (mapping.bytes.empty()) return;
  madvise(const_cast<char*>(mapping.bytes.data()), mapping.bytes.size(), MADV_DONTNEED);
}

plan::ConstantEvaluator evaluator_for(const Placement& placement) {
  return [placement](const ir::Value& value) {
    // The CPU packs one weight after another into host memory, so this halves its peak.
    if (placement.device == Device()) release_pages(placement.mapping);
    return evaluate_constant(value, placement.threads);
  };
}

}  // namespace

EngineState::EngineState(std::shared_ptr<const onnx::Importer> importer, Settings settings,
                         Placement placement, Blobs kernels)
    : importer_(std::move(importer)),
      settings_(std::move(settings)),
      placement_(std::move(placement)),
      inputs_(describe_inputs(importer_->model())),
      kernels_(std::make_shared<KernelCache>(std::move(kernels), placement_.reads_cache_folder)),
      backend_(make_backend(
          placement_.device,
          {.threads = placement_.threads,
           .optimization_level = placement_.may_tune ? settings_.optimization_level : 0,
           .tf32 = settings_.precision == Precision::Tf32 && !settings_.widening.everything,
           .sparse = settings_.sparse.value_or(false),
           .target = placement_.target,
           .debug_sync = placement_.debug_sync,
           .evaluate = evaluator_for(placement_),
           .cache = kernels_})),
      precision_(precision_on(placement_, settings_, *backend_)),
      is_zero_copy_(placement_.device == Device() ||
                    placement_.zero_copy.value_or(backend_->is_integrated())),
      underflow_(inputs_.size()) {
  const auto is_unknown = [&](const InputRange& range) { return range.input >= inputs_.size(); };
  if (settings_.outputs.size() != importer_->model().graph.outputs.size() ||
      std::ranges::any_of(calibrated_inputs(), is_unknown)) {
    throw ModelError("its settings do not match its graph");
  }
  if (placement_.has_narrow_types() && settings_.checked_magnitudes) {
    underflow_.trust(*settings_.checked_magnitudes);
  }
  install(settings_.widening);
}

EngineState::~EngineState() = default;

void EngineState::prepare() {
  std::vector<Rehearsal> rehearsals = prepare(*program());
  has_prepared_profiles_ = !rehearsals.empty();
  if (has_prepared_profiles_) settings_.rehearsals = std::move(rehearsals);
}

std::vector<Rehearsal> EngineState::prepare(Program& program) const {
  for (const InputShapes& shapes : settings_.tuned_shapes) program.prepare(shapes);
  std::vector<Rehearsal> rehearsals;
  for (const Profile& profile : settings_.profiles.value_or(std::vector<Profile>())) {
    const size_t i = rehearsals.size();
    const bool is_known = settings_.rehearsals && i < settings_.rehearsals->size();
    rehearsals.push_back(
        program.prepare(profile, is_known ? &(*settings_.rehearsals)[i] : nullptr));
  }
  release_pages(placement_.mapping);
  return rehearsals;
}

void EngineState::prepare_replacement(Program& program) const {
  if (!has_prepared_profiles_) return;
  try {
    prepare(program);
  } catch (const OutOfMemory& error) {
    log::warning("in FP32, some calls within the profile will compile: {}", error.what());
  }
}

void EngineState::note_check(Accuracy accuracy, std::vector<float> magnitudes) {
  if (placement_.has_narrow_types()) underflow_.trust(magnitudes);
  settings_.accuracy = std::move(accuracy);
  settings_.checked_magnitudes = std::move(magnitudes);
}

std::shared_ptr<Program> EngineState::program() const {
  const std::scoped_lock lock(mutex_);
  return program_;
}

std::shared_ptr<Program> EngineState::make_program(std::shared_ptr<const onnx::Importer> importer,
                                                   FloatTypes types) const {
  return std::make_shared<Program>(
      std::move(importer), backend_, std::move(types),
      Program::Options{settings_.workspace_size, settings_.disabled_ops,
                       settings_.min_subgraph_size, placement_.threads});
}

void EngineState::install(Widening widening) {
  const bool has_bf16 = multiplies_bf16_on_cpu(placement_, settings_);
  if (!placement_.has_narrow_types() && !has_bf16) widening.everything = true;
  FloatTypes types(settings_.precision, settings_.pins, std::move(widening));
  if (has_bf16) types.fit_to_cpu();
  auto program = make_program(importer_, std::move(types));
  prepare_replacement(*program);
  const std::scoped_lock lock(mutex_);
  program_.swap(program);
  current_ = program_.get();
}

void EngineState::widen(const Program& failed, std::optional<std::span<const Tensor>> inputs) {
  if (!may_widen_) throw Overflow("a value did not fit FP16");
  const std::scoped_lock lock(widening_mutex_);
  if (!is_current(&failed)) return;
  Widening widening = failed.types().widening();
  const size_t before = widening.layers.size();
  if (inputs && ++widenings_ <= kMostPartialWidenings) {
    widening.layers.merge(layers_beyond_fp16(importer_->model(), *inputs, placement_.threads));
  }
  widening.everything = widening.layers.size() == before;
  log::warning(
      "a value did not fit FP16, so {} of '{}' run in FP32 from now on",
      widening.everything ? "all layers" : fmt::format("{} layers", widening.layers.size()),
      settings_.name);
  install(std::move(widening));
}

void EngineState::check_small_inputs(std::span<const Tensor> inputs,
                                     const std::function<Tensor(const Tensor&)>& to_host) {
  if (!underflow_.doubts(inputs)) return;
  const std::scoped_lock lock(widening_mutex_);
  const auto current = program();
  if (current->types().may_use(DType::F16) && underflow_.doubts(inputs)) {
    Settings settings = settings_;
    settings.widening = current->types().widening();
    std::vector<Tensor> on_host;
    std::ranges::transform(inputs, std::back_inserter(on_host), to_host);
    log::info("an input is far smaller than those of the build's check, so it is being checked");
    if (misses_tolerance(importer_, std::move(settings), on_host, placement_.threads)) {
      log::warning("an input is too small for FP16, so all layers of '{}' run in FP32 from now on",
                   settings_.name);
      install({.everything = true});
    }
  }
  underflow_.accept(inputs);
}

std::span<const InputRange> EngineState::calibrated_inputs() const {
  return settings_.calibrated_inputs ? *settings_.calibrated_inputs : std::span<const InputRange>();
}

std::shared_ptr<Program> EngineState::program_for_strays(std::span<const Tensor> inputs) {
  const InputRange* range = find_stray_input(calibrated_inputs(), inputs);
  if (!range) return nullptr;
  const std::scoped_lock lock(widening_mutex_);
  if (!unrounded_) {
    log::warning(
        "the input '{}' reaches a magnitude of {:.3g}, but '{}' was calibrated for {:.3g} to "
        "{:.3g}; such "
        "calls run in FP32, which is slower. Check the preprocessing, or calibrate on such data",
        inputs_[range->input].name, magnitude_of(inputs[range->input]), settings_.name, range->low,
        range->high);
    unrounded_ =
        make_program(std::make_shared<onnx::Importer>(without_rounding(importer_->model())),
                     FloatTypes(settings_.precision, settings_.pins, {.everything = true}));
    prepare_replacement(*unrounded_);
  }
  return unrounded_;
}

std::shared_ptr<Session> EngineState::borrow_session(bool on_default_stream) {
  auto& idle = idle_sessions_[on_default_stream];
  std::unique_ptr<Session> session;
  if (const std::scoped_lock lock(mutex_); !idle.empty()) {
    session = std::move(idle.back());
    idle.pop_back();
  }
  if (!session) {
    session = std::make_unique<Session>(
        *this,
        backend_->make_stream(on_default_stream ? std::optional<uintptr_t>(0) : std::nullopt));
  }
  return {session.release(), [this, &idle](Session* returned) {
            const std::scoped_lock lock(mutex_);
            idle.emplace_back(returned);
          }};
}

EngineFile EngineState::file() const {
  EngineFile file{settings_, importer_->model(), kernels_->kept()};
  if (placement_.has_narrow_types()) file.settings.widening = program()->types().widening();
  return file;
}

Engine scratch_engine(std::shared_ptr<const onnx::Importer> importer, Settings settings,
                      Placement placement) {
  settings.optimization_level = 0;
  settings.checked_magnitudes.reset();
  settings.calibrated_inputs.reset();
  settings.workspace_size = 0;
  return Engine(std::make_shared<EngineState>(std::move(importer), std::move(settings),
                                              std::move(placement)));
}

Engine reference_engine(std::shared_ptr<const onnx::Importer> importer,
                        std::vector<TensorInfo> outputs, Placement placement) {
  return scratch_engine(std::move(importer), {.outputs = std::move(outputs)}, std::move(placement));
}

}  // namespace ingot::runtime

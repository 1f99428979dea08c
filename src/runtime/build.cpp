#include <ingot/error.h>

#include <algorithm>

#include "quantize/for_engine.h"
#include "quantize/survey.h"
#include "runtime/cache_folder.h"
#include "runtime/compare.h"
#include "runtime/custom_ops.h"
#include "runtime/files.h"
#include "runtime/judge.h"
#include "runtime/precision_check.h"
#include "runtime/samples.h"
#include "runtime/shapes.h"
#include "runtime/tensors.h"
#include "support/log.h"
#include "vision/detection_head.h"
#include "vision/network.h"
#include "vision/settings.h"

namespace ingot {
namespace {

namespace fs = std::filesystem;
using namespace runtime;

bool skips_check() { return is_switched_on("INGOT_SKIP_CHECK"); }

void refuse_unsupported(const BuildOptions& options) {
  if (options.calibration_frames > 0 && options.calibration.empty()) {
    throw OptionError("--calibration-frames needs --calibration");
  }
  for (const auto& entry : options.profile) {
    if (!options.shape.contains(entry.first)) continue;
    throw OptionError(fmt::format("'{}' has both --shape and --profile", entry.first));
  }
}

Placement place(const BuildOptions& options) {
  Placement placement{.threads = options.threads,
                      .debug_sync = options.debug_sync,
                      .zero_copy = options.zero_copy,
                      .may_tune = options.target.empty(),
                      .target = options.target,
                      .reads_cache_folder = !options.rebuild};
  placement.device =
      choose_device(!options.target.empty() && options.device == "auto" ? "cuda" : options.device);
  if (!options.target.empty() && placement.device == Device()) {
    throw OptionError("--target names a GPU, so it cannot go with --device cpu");
  }
  return placement;
}

/// Engines have no 16-bit integers, and take that name for the 16-bit float.
Precision available(Precision wanted) {
  return wanted == Precision::Int16 ? Precision::Fp16 : wanted;
}

/// All that follows from the options. In a model that `is_quantized`, the least difference moves
/// some values by a whole level, so it has the tolerance of 8 bits.
Settings initial_settings(const BuildOptions& options, Device device, bool is_quantized) {
  const Precision wanted =
      options.precision.value_or(device == Device() ? Precision::Fp32 : Precision::Fp16);
  Settings settings{.precision = available(wanted),
                    .pins = options.layer_precision,
                    .disabled_ops = options.disable_ops,
                    .min_subgraph_size = options.min_subgraph_size,
                    .max_batch_size = options.max_batch_size,
                    .optimization_level = options.optimization_level,
                    .sparse = options.sparse,
                    .workspace_size = options.workspace_size,
                    .vision = vision::resolve_settings(options.vision),
                    .built_by = std::string(version())};
  double tolerance = default_tolerance(is_quantized ? Precision::Int8 : settings.precision);
  for (LayerPrecision& pin : settings.pins) {
    pin.precision = available(pin.precision);
    tolerance = std::max(tolerance, default_tolerance(pin.precision));
  }
  settings.accuracy.tolerance = options.tolerance.value_or(tolerance);
  if (options.judge != Judge::Outputs) settings.judge = options.judge;
  return settings;
}

bool is_narrow(const Settings& settings) {
  const FloatTypes types(settings);
  return settings.precision == Precision::Tf32 || types.may_use(DType::F16) ||
         types.may_use(DType::BF16);
}

void announce(const EngineState& engine, const LoadOptions& options) {
  const Settings& settings = engine.settings();
  const std::string device = engine.backend().name();
  if (options.device == "auto" && engine.placement().target.empty()) {
    log::info("using {} ({})", name_of(engine.placement().device), device);
  }
  if (settings.sparse.value_or(false) && engine.placement().device == Device()) {
    log::info("--sparse has no effect on a CPU");
  }
  if (settings.widening.everything) return;
  if (engine.precision() != settings.precision) {
    log::warning("{} has no {} kernels, so the engine runs in {} there", device,
                 name_of(settings.precision), name_of(engine.precision()));
  }
}

std::shared_ptr<EngineState> open_engine(EngineFile file, const Placement& placement) {
  auto engine =
      std::make_shared<EngineState>(std::make_shared<onnx::Importer>(std::move(file.model)),
                                    std::move(file.settings), placement, std::move(file.kernels));
  engine->prepare();
  return engine;
}

/// Generated inputs are only a guess, so a model that refuses them is not at fault.
std::shared_ptr<EngineState> check_on_generated_inputs(
    const std::shared_ptr<const onnx::Importer>& source, std::shared_ptr<EngineState> engine) {
  Settings settings = engine->settings();
  const Placement placement = engine->placement();
  std::string cause = "no shape that it takes is known";
  try {
    if (settings.example_shapes) {
      const auto sample = [&](size_t) {
        return generate_inputs(source->model(), *settings.example_shapes, 0);
      };
      return check_precision(source, std::move(engine), {1, sample});
    }
  } catch (const InputError& error) {
    cause = error.what();
  } catch (const ModelError& error) {
    cause = error.what();
  }
  log::warning(
      "the model runs in FP32, since {} cannot be checked on generated inputs ({}); give real "
      "ones with --calibration",
      name_of(settings.precision), cause);
  settings.widening.everything = true;
  engine = make_engine(source, settings, placement);
  engine->prepare();
  return engine;
}

bool has_cached_ranges(const BuildOptions& options) {
  std::error_code ignored;
  return fs::exists(options.calibration_cache, ignored);
}

/// Whether the build must round the model to 8 bits. Throws OptionError if the options do not suit
/// the answer.
bool must_quantize(const onnx::Model& model, const Settings& settings,
                   const BuildOptions& options) {
  const std::optional<Precision> precision = quantization::eight_bit_precision(settings);
  if (!precision || quantization::is_quantized(model)) {
    if (options.calibration_cache.empty() && !options.calibration_iterations) return false;
    throw OptionError(fmt::format(
        "--calibration-cache and --calibration-iterations {}",
        precision ? "do not suit a model that is quantised already" : "need int8 or fp8 layers"));
  }
  if (!options.calibration.empty() || has_cached_ranges(options)) return true;
  if (options.calibration_cache.empty() && quantization::has_quantized_weights(model)) return false;
  throw OptionError(fmt::format(
      "{} needs --calibration, a --calibration-cache that exists, or a model that is quantised",
      name_of(*precision)));
}

std::optional<InputShapes> sample_shapes(const std::optional<Calibration>& calibration) {
  return calibration ? std::optional(shapes_of(calibration->at(0))) : std::nullopt;
}

void keep_head_in_fp32(Settings& settings) {
  settings.pins.insert(settings.pins.begin(), {{std::string(vision::kHeadNodes)}, Precision::Fp32});
}

/// Gives the model as QDQ, and notes in the settings what its check found.
onnx::Model round_to_8_bits(onnx::Model model, Settings& settings, const BuildOptions& options,
                            const Placement& placement,
                            const std::optional<Calibration>& calibration) {
  const bool has_head = vision::end_at_raw_heads(model, settings.vision);
  const auto source = std::make_shared<const onnx::Importer>(std::move(model));
  Settings trial = settings;
  trial.vision.clear();
  settle_shapes(*source, options, sample_shapes(calibration), trial);
  check_judge(trial);
  model = quantization::quantize_for_engine(source, trial, options, placement,
                                            samples_of(calibration), !skips_check());
  settings.precision = trial.precision;
  settings.widening = trial.widening;
  settings.accuracy = trial.accuracy;
  settings.calibrated_inputs = trial.calibrated_inputs;
  if (has_head) {
    vision::attach_detection_head(model, settings.vision);
    keep_head_in_fp32(settings);
  }
  return model;
}

std::shared_ptr<EngineState> compile(onnx::Model model, Settings settings,
                                     const BuildOptions& options, const Placement& placement,
                                     const std::optional<Calibration>& calibration) {
  const std::vector<ir::Origin> layers = all_layers(model);
  for (const auto& pin : settings.pins) check_selector(pin.selector, layers, "--layer-precision");
  for (const auto& ops : settings.disabled_ops) check_selector(ops, layers, "--disable-ops");

  const bool quantizes = must_quantize(model, settings, options);
  if (quantizes)
    model = round_to_8_bits(std::move(model), settings, options, placement, calibration);
  // A CPU computes in FP32 around the 8-bit layers of such a model, so there is nothing to check.
  if (!quantizes && placement.device == Device() && quantization::eight_bit_precision(settings)) {
    settings.widening.everything = true;
  }
  const bool needs_check = is_narrow(settings) && !quantizes;
  const auto source = std::make_shared<const onnx::Importer>(std::move(model));

  onnx::Model raw_heads = source->model();
  const bool is_checked_before_nms =
      needs_check && vision::end_at_raw_heads(raw_heads, settings.vision);
  if (is_checked_before_nms) {
    Settings trial = settings;
    trial.optimization_level = 0;
    trial.vision.clear();
    const auto checked = compile(std::move(raw_heads), trial, options, placement, calibration);
    settings.widening = checked->settings().widening;
    settings.accuracy = checked->settings().accuracy;
    settings.checked_magnitudes = checked->settings().checked_magnitudes;
    keep_head_in_fp32(settings);
  }
  settle_shapes(*source, options, sample_shapes(calibration), settings);
  check_judge(settings);

  std::shared_ptr<EngineState> engine = make_engine(source, settings, placement);
  engine->prepare();
  if (!needs_check || is_checked_before_nms || skips_check()) return engine;
  if (!calibration) return check_on_generated_inputs(source, std::move(engine));
  return check_precision(source, std::move(engine), samples_of(calibration));
}

/// Covers the content of every file used, the options and the device, but no name.
std::string cache_key(std::string_view content, const onnx::Model& model, const Settings& settings,
                      const BuildOptions& options, const std::optional<Calibration>& calibration) {
  std::string key = digest(content) + to_json(settings);
  // Custom operators are in no file.
  key += digest(onnx::serialize_model({.functions = model.functions}));
  for (const fs::path& file : model.external_files) key += digest(map_file(file).bytes);
  if (calibration) {
    for (const fs::path& file : calibration->files()) key += digest(map_file(file).bytes);
    key += fmt::format("frames {}", calibration->size());
  }
  if (has_cached_ranges(options)) key += digest(map_file(options.calibration_cache).bytes);
  key += fmt::format("rounds {}", options.calibration_iterations.value_or(-1));
  for (const auto& [name, shape] : options.shape) key += digest(name) + text(shape);
  for (const auto& [name, ranges] : options.profile) {
    key += digest(name);
    for (const ShapeRange& range : ranges)
      key += text(range.low) + text(range.best) + text(range.high);
  }
  return digest(key + fmt::format("{} {}", options.target, skips_check()));
}

std::shared_ptr<EngineState> find_in_cache(const fs::path& path, const std::string& name,
                                           Placement placement) {
  std::error_code ignored;
  if (!fs::exists(path, ignored)) return nullptr;
  try {
    placement.mapping = map_file(path);
    EngineFile file = parse_engine(placement.mapping);
    file.settings.name = name;
    mark_used(path);
    return open_engine(std::move(file), placement);
  } catch (const ModelError& error) {
    log::warning("building anew, since the cached {} cannot be used: {}", path.string(),
                 error.what());
    return nullptr;
  }
}

void keep_in_cache(const EngineState& engine, const fs::path& path) {
  try {
    AtomicFile file(path);
    write_engine(engine.file(), [&](std::string_view bytes) { file.write(bytes); });
    file.commit(/*durable=*/false);
    trim_cache();
  } catch (const Error& error) {
    log::warning("the engine is not cached: {}", error.what());
  }
}

/// `content` is what the model was read from, and `label` names that in errors.
Engine build_model(onnx::Model model, std::string_view content, const fs::path& label,
                   const BuildOptions& options) {
  refuse_unsupported(options);
  const Placement placement = place(options);
  Settings settings =
      initial_settings(options, placement.device, quantization::is_quantized(model));
  settings.built_for = make_backend(placement.device, {.target = placement.target})->name();
  try {
    expand_custom_ops(model);
    vision::attach_detection_head(model, settings.vision);
    fix_shapes(model, options.shape);
    std::optional<Calibration> calibration;
    if (!options.calibration.empty()) {
      calibration.emplace(options.calibration, options.calibration_frames, describe_inputs(model),
                          settings.vision);
    }
    fs::path cached;
    if (options.cache) {
      cached = cache_path("engines",
                          cache_key(content, model, settings, options, calibration) + ".ingot");
    }
    settings.name = options.model_name.empty() ? label.stem().string() : options.model_name;
    const bool writes_ranges = !options.calibration_cache.empty() && !has_cached_ranges(options);
    auto engine = options.rebuild || writes_ranges
                      ? nullptr
                      : find_in_cache(cached, settings.name, placement);
    if (!engine) {
      engine = compile(std::move(model), std::move(settings), options, placement, calibration);
      vision::prepare_for_pictures(Engine(engine), options.vision);
      if (!cached.empty()) keep_in_cache(*engine, cached);
    }
    announce(*engine, options);
    return Engine(std::move(engine));
  } catch (const ModelError& error) {
    throw ModelError(fmt::format("{}: {}", label.string(), error.what()));
  }
}

Engine load_engine(const SharedBytes& content, bool is_mapped, std::string_view label,
                   const LoadOptions& options) {
  try {
    EngineFile file = parse_engine(content);
    if (options.recompile) file.kernels.clear();
    // Tuning would take seconds and NVRTC at each load, where the file has all that it needs.
    const bool may_tune = options.recompile || !file.settings.built_for.starts_with("sm_");
    const auto engine =
        open_engine(std::move(file), {.device = choose_device(options.device),
                                      .threads = options.threads,
                                      .debug_sync = options.debug_sync,
                                      .zero_copy = options.zero_copy,
                                      .may_tune = may_tune,
                                      .mapping = is_mapped ? content : SharedBytes()});
    announce(*engine, options);
    const Settings& settings = engine->settings();
    if (settings.built_for != engine->backend().name() || settings.built_by != version()) {
      log::info("{} was built for {} by Ingot {}, and is adapted to {}", label, settings.built_for,
                settings.built_by, engine->backend().name());
    }
    return Engine(engine);
  } catch (const ModelError& error) {
    throw ModelError(fmt::format("cannot load {}: {}", label, error.what()));
  }
}

}  // namespace

Engine build(const fs::path& model, const BuildOptions& options) {
  if (is_engine_file(model)) {
    throw ModelError(fmt::format("{} is an engine already, and not an ONNX model", model.string()));
  }
  return build_model(onnx::read_model(model), map_file(model).bytes, model, options);
}

Engine build(std::span<const std::byte> model, const BuildOptions& options) {
  const std::string_view content(reinterpret_cast<const char*>(model.data()), model.size());
  return build_model(onnx::parse_model(content), content, "model", options);
}

Engine load(const fs::path& engine, const LoadOptions& options) {
  return load_engine(map_file(engine), /*is_mapped=*/true, engine.string(), options);
}

Engine load(std::span<const std::byte> engine, const LoadOptions& options) {
  const auto copy = std::make_shared<Tensor>(DType::U8, Shape{std::ssize(engine)});
  std::ranges::copy(engine, static_cast<std::byte*>(copy->data()));
  return load_engine({{static_cast<const char*>(copy->data()), engine.size()}, copy},
                     /*is_mapped=*/false, "the engine", options);
}

}  // namespace ingot

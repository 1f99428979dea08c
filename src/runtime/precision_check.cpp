#include "runtime/precision_check.h"

#include <ingot/error.h>

#include <algorithm>

#include "quantize/survey.h"
#include "runtime/layer_search.h"
#include "runtime/model_edits.h"
#include "runtime/tensors.h"
#include "runtime/weights.h"
#include "support/log.h"

namespace ingot::runtime {
namespace {

std::vector<std::string> narrow_layers(const onnx::Model& model, const FloatTypes& types) {
  const std::vector<std::string> tensors = computed_tensors(model);
  const std::set<std::string> computed(tensors.begin(), tensors.end());
  const auto is_computed = [&](const std::string& name) { return computed.contains(name); };
  std::vector<std::string> layers;
  for (const size_t i : node_order(model.graph)) {
    const ir::Origin origin = origin_of(model.graph.nodes[i]);
    if (std::ranges::any_of(origin.outputs, is_computed) && types.of(origin) != DType::F32) {
      layers.push_back(layer_name(origin));
    }
  }
  return layers;
}

}  // namespace

Engine trial_engine(onnx::Model model, Settings settings, const Placement& placement) {
  model = narrow_weights(std::move(model), FloatTypes(settings), placement.threads);
  return scratch_engine(std::make_shared<onnx::Importer>(std::move(model)), std::move(settings),
                        placement);
}

Placement place_check(const Placement& own) {
  if (own.target.empty() && own.has_narrow_types()) return own;
  return {.threads = own.threads, .simulates_rounding = true};
}

void widen_to_pass(const std::shared_ptr<const onnx::Importer>& source, Settings& settings,
                   const Placement& placement, std::span<const Case> cases, double limit) {
  settings.widening.everything = false;
  const auto error_with = [&](const std::set<std::string>& wide) {
    Settings trial = settings;
    trial.widening.layers.insert(wide.begin(), wide.end());
    const Engine engine = trial_engine(source->model(), trial, placement);
    engine.state()->forbid_widening();
    try {
      return error_within(limit, engine, cases);
    } catch (const Overflow&) {
      return std::optional<double>();
    }
  };
  auto found = search_wide_layers(narrow_layers(source->model(), FloatTypes(settings)), error_with);
  if (found) {
    settings.widening.layers.merge(found->layers);
  } else {
    settings.widening = {.everything = true};
  }
  settings.accuracy.error = found ? found->error : 0;
}

void announce_widening(const Settings& settings) {
  if (settings.widening.everything) {
    log::warning("all float layers run in FP32, since nothing narrower met the tolerance of {}",
                 settings.accuracy.tolerance);
  } else if (!settings.widening.layers.empty()) {
    log::warning("to meet the tolerance of {}, these layers run in FP32: {}",
                 settings.accuracy.tolerance, name_some(settings.widening.layers));
  }
}

std::shared_ptr<EngineState> make_engine(const std::shared_ptr<const onnx::Importer>& source,
                                         const Settings& settings, const Placement& placement) {
  const FloatTypes types(settings);
  std::shared_ptr<const onnx::Importer> importer = source;
  if (types.may_use(DType::F16) || types.may_use(DType::BF16)) {
    importer =
        std::make_shared<onnx::Importer>(narrow_weights(source->model(), types, placement.threads));
  }
  return std::make_shared<EngineState>(std::move(importer), settings, placement);
}

std::shared_ptr<EngineState> check_precision(const std::shared_ptr<const onnx::Importer>& source,
                                             std::shared_ptr<EngineState> engine,
                                             const Samples& samples) {
  Settings settings = engine->settings();
  const Placement placement = place_check(engine->placement());
  // Plans for the samples' shapes would otherwise stay in the engine, tuned for the wrong ones.
  const bool checks_itself = engine->placement().target.empty() &&
                             engine->placement().has_narrow_types() &&
                             std::ranges::all_of(engine->inputs(), is_fixed);
  std::vector<float> magnitudes;
  const auto noted_sample = [&](size_t i) {
    std::vector<Tensor> sample = samples.at(i);
    note_magnitudes(sample, magnitudes);
    return sample;
  };
  std::vector<Case> cases;
  {
    const Engine subject =
        checks_itself ? Engine(engine) : scratch_engine(engine->importer(), settings, placement);
    cases = hardest_cases(subject, reference_engine(source, settings.outputs, placement),
                          {samples.count, noted_sample});
    settings.widening = subject.state()->program()->types().widening();
  }
  settings.accuracy.error = cases[0].error;

  const bool misses = cases[0].error > kToleranceMargin * settings.accuracy.tolerance;
  if (misses && quantization::is_quantized(source->model())) {
    // Any narrow layer tips some roundings, and those grow to the model's own noise.
    log::warning(
        "16-bit floats move this quantised model's outputs by {:.2g}; a larger --tolerance would "
        "allow them",
        cases[0].error);
    settings.widening = {.everything = true};
    settings.accuracy.error = 0;
  } else if (misses || settings.widening.everything) {
    log::info("{} misses the tolerance, so the layers at fault are being sought",
              name_of(settings.precision));
    widen_to_pass(source, settings, placement, cases,
                  kToleranceMargin * settings.accuracy.tolerance);
  }
  if (!settings.widening.everything && settings.widening.layers.empty()) {
    engine->note_check(settings.accuracy, std::move(magnitudes));
    return engine;
  }
  settings.accuracy.widened_layers.assign(settings.widening.layers.begin(),
                                          settings.widening.layers.end());
  settings.checked_magnitudes = std::move(magnitudes);
  announce_widening(settings);
  const Placement own = engine->placement();
  engine.reset();
  engine = make_engine(source, settings, own);
  engine->prepare();
  return engine;
}

}  // namespace ingot::runtime

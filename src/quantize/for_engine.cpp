#include "quantize/for_engine.h"

#include <ingot/error.h>

#include <algorithm>

#include "quantize/quantizer.h"
#include "runtime/layer_search.h"
#include "runtime/precision_check.h"
#include "runtime/range_guard.h"
#include "runtime/samples.h"
#include "runtime/shapes.h"
#include "support/log.h"

namespace ingot::quantization {
namespace {

using namespace runtime;

/// Noise within the ranges that real inputs had.
std::vector<Tensor> plausible_inputs(const onnx::Model& model, const Settings& settings,
                                     const Ranges& ranges) {
  constexpr float kDeviations = 3;
  const std::vector<TensorInfo> infos = describe_inputs(model);
  std::vector<Tensor> inputs =
      generate_inputs(model, complete_shapes(infos, {}, settings.example_shapes), 0);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto found = ranges.find(infos[i].name);
    if (found == ranges.end() || inputs[i].dtype() != DType::F32) continue;
    const Range range = found->second.range;
    for (float& value : inputs[i].values<float>()) {
      value =
          std::lerp(range.low, range.high, std::clamp(value / kDeviations / 2 + 0.5F, 0.F, 1.F));
    }
  }
  return inputs;
}

std::vector<InputRange> cached_input_ranges(const onnx::Model& model, const Ranges& ranges) {
  const std::vector<TensorInfo> infos = describe_inputs(model);
  std::vector<InputRange> inputs;
  for (size_t i = 0; i < infos.size(); ++i) {
    const auto found = ranges.find(infos[i].name);
    if (found == ranges.end() || infos[i].dtype != DType::F32) continue;
    const Range range = found->second.range;
    inputs.push_back({i, range.low, range.high, range.reach()});
  }
  return inputs;
}

}  // namespace

std::optional<Precision> eight_bit_precision(const Settings& settings) {
  const auto is_wanted = [&](Precision precision) {
    return settings.precision == precision ||
           std::ranges::count(settings.pins, precision, &LayerPrecision::precision) > 0;
  };
  if (is_wanted(Precision::Int8) && is_wanted(Precision::Fp8)) {
    throw OptionError("--layer-precision: one engine cannot have both int8 and fp8 layers");
  }
  for (const Precision precision : {Precision::Int8, Precision::Fp8}) {
    if (is_wanted(precision)) return precision;
  }
  return std::nullopt;
}

onnx::Model quantize_for_engine(const std::shared_ptr<const onnx::Importer>& source,
                                Settings& settings, const BuildOptions& options,
                                const Placement& placement, const Samples& samples, bool checks) {
  const Precision precision = eight_bit_precision(settings).value();
  const Scheme scheme{precision == Precision::Fp8 ? Format::Fp8 : Format::Int8,
                      placement.device == Device() ? Consumer::Cpu : Consumer::Gpu};
  std::vector<InputRange> inputs;
  const Samples noted{samples.count, [&](size_t i) {
                        std::vector<Tensor> sample = samples.at(i);
                        note_ranges(sample, inputs);
                        return sample;
                      }};
  Quantizer quantizer(source, scheme, precision, settings, place_check(placement), noted);
  const Ranges& ranges = quantizer.find_ranges(options.calibration_cache, /*everywhere=*/false);
  quantizer.round_weights(checks && options.calibration_iterations != 0);
  if (checks) {
    const auto generate = [&](size_t) {
      return plausible_inputs(source->model(), settings, ranges);
    };
    if (samples.count == 0) log::info("without --calibration, the check is on generated inputs");
    quantizer.choose_cases(samples.count > 0 ? noted : Samples{1, generate});
    quantizer.correct_biases(options.calibration_iterations);
    settings.accuracy.error = quantizer.meet_tolerance();
    settings.widening = quantizer.settings().widening;
  }

  std::set<std::string> widened = quantizer.wide_layers();
  std::erase_if(widened, [&](const auto& name) { return settings.widening.layers.contains(name); });
  if (!widened.empty()) {
    log::warning("to meet the tolerance of {}, {} of {} layers are not in {}: {}",
                 settings.accuracy.tolerance, widened.size(), quantizer.layer_count(),
                 name_of(precision), name_some(widened));
  }
  announce_widening(settings);
  widened.insert(settings.widening.layers.begin(), settings.widening.layers.end());
  settings.accuracy.widened_layers.assign(widened.begin(), widened.end());
  if (quantizer.wide_layers().size() == quantizer.layer_count()) {
    log::warning("no layer {} {}", quantizer.layer_count() == 0 ? "gains from" : "can bear",
                 name_of(precision));
    if (settings.precision == precision) settings.precision = Precision::Fp16;
  }
  onnx::Model model = quantizer.model();
  if (samples.count == 0) inputs = cached_input_ranges(source->model(), ranges);
  keep_ranges_that_matter(model, inputs);
  if (!inputs.empty()) settings.calibrated_inputs = std::move(inputs);
  return model;
}

}  // namespace ingot::quantization

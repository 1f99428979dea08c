#include "quantize/quantizer.h"

#include <ingot/error.h>

#include <algorithm>
#include <cmath>
#include <ranges>

#include "quantize/bias_correction.h"
#include "quantize/cache.h"
#include "quantize/calibrate.h"
#include "quantize/sensitivity.h"
#include "runtime/compare.h"
#include "runtime/judge.h"
#include "runtime/layer_search.h"
#include "runtime/precision_check.h"
#include "runtime/samples.h"
#include "runtime/shapes.h"
#include "runtime/tensors.h"
#include "support/log.h"
#include "support/thread_pool.h"

namespace ingot::quantization {
namespace {

using namespace runtime;

constexpr int64_t kFirstOpsetWithAxes = 13;
constexpr size_t kMostCases = 32;
constexpr size_t kMostCaseBytes = size_t{256} << 20;
constexpr size_t kSearchCases = 4;

Survey survey_of(std::shared_ptr<const onnx::Importer> source, const Settings& settings,
                 const Samples& samples) {
  const onnx::Model& model = source->model();
  const InputShapes shapes = complete_shapes(describe_inputs(model), {}, settings.example_shapes);
  return {std::move(source), shapes,
          [&] { return samples.count > 0 ? samples.at(0) : generate_inputs(model, shapes, 0); }};
}

size_t bytes_of(const Case& sample) {
  size_t bytes = 0;
  for (const Tensor& tensor : sample.inputs) bytes += tensor.bytes();
  for (const Tensor& tensor : sample.expected) bytes += tensor.bytes();
  return std::max<size_t>(bytes, 1);
}

/// In floating-point operations. Wider tensors and weights also take longer to move.
double cost_of_widening(const Survey& survey, const Layer& layer) {
  constexpr double kFlopsPerElement = 100;
  int64_t elements = element_count(survey.shape(layer.name));
  for (const std::string& input : layer.inputs) elements += element_count(survey.shape(input));
  if (layer.weight) elements += layer.weight->values.size();
  return layer.flops + kFlopsPerElement * static_cast<double>(elements);
}

/// Whether the graph shows that no value is negative.
bool is_rectified(const Survey& survey, const std::string& tensor) {
  static const std::set<std::string_view> kKeepSigns = {
      "MaxPool", "AveragePool", "GlobalAveragePool", "Flatten", "Reshape", "Transpose", "Identity"};
  std::optional<size_t> producer = survey.producer(tensor);
  while (producer && kKeepSigns.contains(survey.node(*producer).op_type)) {
    producer = survey.producer(survey.node(*producer).inputs[0]);
  }
  return producer && survey.node(*producer).op_type == "Relu";
}

}  // namespace

Quantizer::Quantizer(std::shared_ptr<const onnx::Importer> source, const Scheme& scheme,
                     Precision precision, Settings settings, Placement placement, Samples samples)
    : scheme_(scheme),
      precision_(precision),
      settings_(std::move(settings)),
      placement_(std::move(placement)),
      samples_(std::move(samples)),
      survey_(survey_of(std::move(source), settings_, samples_)),
      types_(settings_),
      layers_(find_layers(survey_, scheme_, types_, precision)) {
  // Other compilers run in FP32 what is not rounded.
  if (!scheme.is_for_engine()) settings_.widening.everything = true;
}

bool Quantizer::is_narrow(size_t node) const {
  const ir::Origin origin = origin_of(survey_.node(node));
  return !settings_.widening.layers.contains(layer_name(origin)) &&
         types_.precision_of(origin) == precision_;
}

std::vector<const Layer*> Quantizer::layers_without(const Names& wide) const {
  std::vector<const Layer*> layers;
  for (const Layer& layer : layers_) {
    if (!wide.contains(layer.name)) layers.push_back(&layer);
  }
  return layers;
}

Sites Quantizer::sites_of(std::span<const Layer* const> layers) const {
  return place_rounding(survey_, layers, scheme_, [&](size_t node) { return is_narrow(node); });
}

onnx::Model Quantizer::model_with(const Names& wide) const {
  const std::vector<const Layer*> layers = layers_without(wide);
  return insert_qdq(survey_, layers, weights_, sites_of(layers), ranges_, scheme_,
                    [&](size_t node) { return is_narrow(node); });
}

Engine Quantizer::engine_with(const Names& wide) const {
  return trial_engine(model_with(wide), settings_, placement_);
}

void Quantizer::read_cache(const std::filesystem::path& cache, const Sites& sites) {
  ranges_ = read_ranges(cache);
  std::erase_if(ranges_, [&](const auto& entry) { return !survey_.is_activation(entry.first); });
  if (ranges_.empty()) {
    throw InputError(fmt::format("{} names none of the model's tensors", cache.string()));
  }
  for (auto& [tensor, entry] : ranges_) {
    // TensorRT's ranges are all symmetric.
    if (is_rectified(survey_, tensor)) entry.range.low = 0;
    const auto site = sites.find(tensor);
    if (site == sites.end() || !site->second.may_be_smoothed) entry.factors.clear();
  }
  for (const Layer& layer : layers_) {
    if (!layer.weight || layer.inputs.empty() || !ranges_.contains(layer.inputs[0])) continue;
    const int64_t count = std::ssize(ranges_[layer.inputs[0]].factors);
    if (count > 0 && count != layer.weight->values.shape()[*layer.weight->input_axis]) {
      throw InputError(fmt::format("{} is for another model: '{}' does not have {} channels",
                                   cache.string(), layer.inputs[0], count));
    }
  }
}

const Ranges& Quantizer::find_ranges(const std::filesystem::path& cache, bool everywhere) {
  const Sites sites = sites_of(layers_without({}));
  const bool is_cached = !cache.empty() && std::filesystem::exists(cache);
  if (is_cached) read_cache(cache, sites);
  const auto is_known = [&](const std::string& name) { return ranges_.contains(name); };

  Names needed;
  for (const Layer& layer : layers_) {
    needed.insert(layer.inputs.begin(), layer.inputs.end());
    if (!layer.result.empty()) needed.insert(layer.result);
  }
  for (const auto& [tensor, shape] : survey_.activations()) {
    if (everywhere && element_count(shape) > 0) needed.insert(tensor);
  }
  std::erase_if(needed, is_known);
  if (!needed.empty() && samples_.count == 0) {
    throw InputError(fmt::format("{} has no range for {}; give --calibration too", cache.string(),
                                 name_some(needed)));
  }
  if (!needed.empty()) {
    for (const Site& site : sites | std::views::values) {
      needed.insert(site.covered->begin(), site.covered->end());
    }
    // With only the cache, a build is checked on generated inputs of the same range.
    for (const onnx::ValueInfo& input : survey_.model().graph.inputs) {
      const bool is_usable =
          survey_.is_activation(input.name) && element_count(survey_.shape(input.name)) > 0;
      if (!cache.empty() && is_usable) needed.insert(input.name);
    }
    std::erase_if(needed, is_known);
    ranges_.merge(calibrate(survey_, layers_, sites, needed, samples_, scheme_, placement_));
  }
  if (!cache.empty() && !is_cached) write_ranges(cache, ranges_);
  return ranges_;
}

WeightRounding Quantizer::rounding_of(const Layer& layer, bool keeps_means) const {
  if (layer.inputs.empty()) return {};
  const Weight& weight = *layer.weight;
  const Calibrated& input = ranges_.at(layer.inputs[0]);
  WeightRounding how{scheme_.weight_type(),
                     scheme_.is_for_engine() || opset_of(survey_.model()) >= kFirstOpsetWithAxes,
                     scheme_.power_of_two, input.factors};
  // A transposed convolution's taps do not all meet in each result.
  if (keeps_means && layer.bias && weight.input_axis &&
      survey_.node(layer.node).op_type != "ConvTranspose" &&
      std::ssize(input.channel_means) == weight.values.shape()[*weight.input_axis]) {
    how.means = input.channel_means;
  }
  return how;
}

void Quantizer::tie_scales(bool keeps_means) {
  const std::vector<const Layer*> layers = layers_without({});
  const Sites sites = sites_of(layers);
  const auto input_scale = [&](const Layer* layer) {
    return grid_of(layer->inputs[0], sites.at(layer->inputs[0]), ranges_, scheme_).scale;
  };
  for (const auto& pair : summed_projections(survey_, layers)) {
    std::vector<float> products(pair[0]->weight->outputs());
    for (const Layer* layer : pair) {
      std::ranges::transform(weights_.at(layer->name).scales, products, products.begin(),
                             [input = input_scale(layer)](float scale, float other) {
                               return std::max(input * scale, other);
                             });
    }
    for (const Layer* layer : pair) {
      WeightRounding how = rounding_of(*layer, keeps_means);
      std::ranges::transform(
          products, std::back_inserter(how.scales),
          [input = input_scale(layer)](float product) { return product / input; });
      weights_[layer->name] = round_weight(*layer->weight, how).value();
    }
  }
}

void Quantizer::round_weights(bool keeps_means) {
  std::vector<std::optional<RoundedWeight>> rounded(layers_.size());
  parallel_for(std::ssize(layers_), placement_.threads, [&](int64_t i) {
    const Layer& layer = layers_[i];
    if (layer.weight) rounded[i] = round_weight(*layer.weight, rounding_of(layer, keeps_means));
  });
  for (size_t i = 0; i < layers_.size(); ++i) {
    if (!rounded[i]) continue;
    // A weight that several layers use is stored once.
    for (size_t j = 0; j < i; ++j) {
      if (rounded[j] && is_same(*rounded[i], *rounded[j])) rounded[i]->levels = rounded[j]->levels;
    }
    weights_[layers_[i].name] = *rounded[i];
  }
  std::erase_if(layers_, [&](const Layer& x) { return x.weight && !weights_.contains(x.name); });
  if (scheme_.is_for_engine()) tie_scales(keeps_means);
  for (Layer& layer : layers_) {
    if (!layer.bias) continue;
    const std::vector<float>& lost = weights_.at(layer.name).lost_means;
    for (size_t c = 0; c < lost.size(); ++c) layer.bias->values[c] += lost[c];
  }
}

void Quantizer::choose_cases(const Samples& samples) {
  const Engine reference = reference_engine(survey_.source(), settings_.outputs, placement_);
  cases_ = {make_case(reference, samples.at(0), nullptr)};
  const Samples some =
      spread(samples, std::clamp(kMostCaseBytes / bytes_of(cases_[0]), kSearchCases, kMostCases));
  for (size_t i = 1; i < some.count; ++i) {
    cases_.push_back(make_case(reference, some.at(i), &cases_.back()));
  }
}

void Quantizer::correct_biases(std::optional<int> most_rounds) {
  quantization::correct_biases(survey_, layers_, cases_, most_rounds, settings_, placement_,
                               [&] { return model_with({}); });
}

double Quantizer::measure(double enough) {
  const Engine engine = engine_with(wide_);
  auto end = cases_.begin();
  for (double error = 0; end != cases_.end() && error <= enough; ++end) {
    error = end->error = error_on(engine, *end);
  }
  if (end == cases_.end()) {
    std::ranges::stable_sort(cases_, std::greater(), &Case::error);
  } else {
    std::rotate(cases_.begin(), end - 1, end);
  }
  // An overflow widens an engine as it runs.
  settings_.widening = engine.state()->program()->types().widening();
  return cases_[0].error;
}

void Quantizer::widen_floats_if_needed(double limit, const Names& all) {
  const std::span hardest = std::span(cases_).first(std::min(cases_.size(), kSearchCases));
  const double share = limit / 2;
  if (settings_.widening.everything || error_within(share, engine_with(all), hardest)) return;
  widen_to_pass(survey_.source(), settings_, placement_, hardest, share);
  for (const Layer& layer : layers_) {
    if (settings_.widening.layers.contains(layer.name)) wide_.insert(layer.name);
  }
}

std::vector<std::string> Quantizer::rank_layers(const Names& all) const {
  constexpr double kLeastNoise = 5e-5;
  std::vector<Suspect> suspects;
  for (const Layer* layer : layers_without(wide_)) {
    Suspect& suspect =
        suspects.emplace_back(Suspect{layer->name, kLeastNoise, cost_of_widening(survey_, *layer)});
    for (const std::string& input : layer->inputs) suspect.noise += ranges_.at(input).noise;
  }
  if (suspects.empty()) return {};
  return rank_by_harm(suspects, [&](const Names& rounded) {
    Names wide = all;
    std::erase_if(wide, [&](const std::string& name) { return rounded.contains(name); });
    const Engine engine = engine_with(wide);
    double sum = 0;
    for (const Case& sample : cases_ | std::views::take(kSearchCases)) {
      sum += std::pow(error_on(engine, sample), 2) / kSearchCases;
    }
    return sum;
  });
}

double Quantizer::meet_tolerance() {
  const double limit = kToleranceMargin * settings_.accuracy.tolerance;
  double error = measure();
  if (error <= limit) return error;
  log::info("the error is {:.2g}, so the layers at fault are being sought", error);
  if (settings_.judge != Judge::Detections && find_query_outputs(settings_.outputs)) {
    log::warning(
        "the boxes of queries that detect nothing seldom bear 8 bits, so many layers may be "
        "widened; "
        "--judge detections holds only the detections to the tolerance");
  }
  Names all;
  for (const Layer& layer : layers_) all.insert(layer.name);
  widen_floats_if_needed(limit, all);
  const Names in_fp32 = wide_;
  const std::vector<std::string> ranked = rank_layers(all);
  const auto widening = [&](size_t count) {
    Names wide = in_fp32;
    wide.insert(ranked.begin(), ranked.begin() + static_cast<ptrdiff_t>(count));
    return wide;
  };

  // The search sees only the hardest cases, so it goes on if others turn out harder.
  for (size_t least = 0; error > limit && least <= ranked.size();) {
    const std::span hardest = std::span(cases_).first(std::min(cases_.size(), kSearchCases));
    const auto counts = std::views::iota(least, ranked.size());
    const auto enough = std::ranges::partition_point(counts, [&](size_t count) {
      const bool passes = error_within(limit, engine_with(widening(count)), hardest).has_value();
      log::debug("{} wide layers are {}", count, passes ? "enough" : "too few");
      return !passes;
    });
    const size_t count = least + (enough - counts.begin());
    wide_ = widening(count);
    error = measure(limit);
    log::debug("with {} wide layers, an error of {:.2g} is found", count, error);
    // In a sensitive model some count passes the hardest cases by luck, and so would the next.
    least = std::max(count + 1, std::min(count + count / 8, ranked.size()));
  }
  if (error > limit) {
    settings_.widening = {.everything = true};
    error = measure();
  }
  return error;
}

}  // namespace ingot::quantization

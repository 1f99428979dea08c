#include <ingot/error.h>
#include <ingot/quantize.h>

#include <algorithm>

#include "quantize/qdq.h"
#include "runtime/cases.h"
#include "runtime/compare.h"
#include "runtime/custom_ops.h"
#include "runtime/engine_state.h"
#include "runtime/files.h"
#include "runtime/layer_search.h"
#include "runtime/model_edits.h"
#include "runtime/samples.h"
#include "runtime/shapes.h"
#include "runtime/tensors.h"
#include "support/log.h"
#include "support/thread_pool.h"
#include "vision/detection_head.h"
#include "vision/settings.h"

namespace ingot {
namespace quantization {
namespace {

namespace fs = std::filesystem;
using namespace runtime;

constexpr size_t kMostCorrectionSamples = 32;
constexpr int kMostCorrections = 16;
/// All layers move at once, so a full step would count an early layer's shift again in later ones.
constexpr float kCorrectionStep = 0.25F;

using Means = std::map<std::string, std::vector<double>>;

void check_options(const BuildOptions& options) {
  const std::pair<bool, const char*> unused[] = {{!options.target.empty(), "--target"},
                                                 {!options.profile.empty(), "--profile"},
                                                 {options.max_batch_size > 0, "--max-batch-size"},
                                                 {options.workspace_size > 0, "--workspace-size"},
                                                 {options.sparse, "--sparse"},
                                                 {!options.disable_ops.empty(), "--disable-ops"}};
  for (const auto& [is_given, name] : unused) {
    if (is_given) log::warning("{} concerns engines, and has no effect on `quantize`", name);
  }
  const Precision precision = options.precision.value_or(Precision::Int8);
  if (precision != Precision::Int8 && precision != Precision::Int16) {
    throw OptionError("--precision: `quantize` writes int8 or int16");
  }
  std::error_code ignored;
  if (options.calibration.empty() && !fs::exists(options.calibration_cache, ignored)) {
    throw OptionError("`quantize` needs --calibration, or a --calibration-cache that exists");
  }
}

void check_model(const onnx::Model& model, const Scheme& scheme) {
  const int64_t opset = opset_of(model);
  if (const int64_t least = scheme.bits == 8 ? 10 : 21; opset < least) {
    throw ModelError(fmt::format(
        "it has opset {}, and {}-bit QDQ needs {}: export it again, or use onnx.version_converter",
        opset, scheme.bits, least));
  }
  if (opset < 13) log::warning("below opset 13, a weight has one scale for all its channels");
  if (std::ranges::count(model.graph.nodes, "DequantizeLinear", &onnx::Node::op_type) > 0) {
    throw ModelError("it is quantised already");
  }
}

onnx::Model with_outputs(onnx::Model model, std::span<const std::string> tensors) {
  model.graph.outputs.clear();
  for (const std::string& name : tensors)
    model.graph.outputs.push_back({name, onnx::ElementType::F32});
  return model;
}

class Quantizer {
 public:
  Quantizer(onnx::Model model, const BuildOptions& options, const Scheme& scheme,
            const std::string& vision)
      : source_(std::make_shared<onnx::Importer>(std::move(model))),
        options_(options),
        scheme_(scheme),
        placement_{.device = choose_device(options.device), .threads = options.threads} {
    check_model(source_->model(), scheme);
    std::optional<InputShapes> shapes;
    if (!options.calibration.empty()) {
      calibration_.emplace(options.calibration, options.calibration_frames,
                           describe_inputs(source_->model()), vision);
      shapes = shapes_of(calibration_->at(0));
    }
    settle_shapes(*source_, {}, shapes, settings_);
    find_floats();
    layers_ = find_layers(source_->model(), floats_, scheme_);
    apply_pins();
    if (layers_.empty()) throw ModelError("it has no float32 convolution or product to quantise");
  }

  /// With `everywhere`, also of the tensors that no layer needs.
  const Ranges& find_ranges(bool everywhere) {
    std::set<std::string> needed;
    if (everywhere) needed = floats_;
    for (const Layer& layer : layers_)
      needed.insert(layer.activations.begin(), layer.activations.end());
    const fs::path& cache = options_.calibration_cache;
    const bool is_cached = !cache.empty() && fs::exists(cache);
    if (is_cached) read_cache(cache);
    std::erase_if(needed, [&](const std::string& name) { return ranges_.contains(name); });
    if (!needed.empty() && !calibration_) {
      throw InputError(fmt::format("{} has no range for {}; give --calibration too", cache.string(),
                                   name_some(needed)));
    }
    if (!needed.empty()) calibrate({needed.begin(), needed.end()});
    if (!cache.empty() && !is_cached) write_ranges(cache, ranges_);
    return ranges_;
  }

  QuantizeReport refine() {
    if (!calibration_) {
      log::warning("without --calibration, the result is neither corrected nor checked");
      return {layers_.size()};
    }
    correct_biases();
    const double tolerance = options_.tolerance.value_or(
        default_tolerance(options_.precision.value_or(Precision::Int8)));
    const double limit = kToleranceMargin * tolerance;
    const Samples samples{calibration_->size(), [&](size_t i) { return calibration_->at(i); }};
    const Engine reference = reference_engine(source_, settings_.outputs, placement_);
    std::vector<Case> cases = hardest_cases(engine_with({}), reference, samples);
    if (cases[0].error <= limit) return {layers_.size(), {}, cases[0].error};

    log::info("the error is {:.2g}, so the layers at fault are being sought", cases[0].error);
    std::vector<std::string> names;
    for (const Layer& layer : layers_) names.push_back(layer.name);
    const auto found = search_wide_layers(names, [&](const std::set<std::string>& wide) {
      return error_within(limit, engine_with(wide), cases);
    });
    if (!found) {
      throw ModelError(fmt::format(
          "no layer can be quantised within --tolerance {}; with all, the error is {:.2g}",
          tolerance, cases[0].error));
    }
    wide_ = found->layers;
    log::warning("to meet the tolerance of {}, {} of {} layers stay in FP32: {}", tolerance,
                 wide_.size(), layers_.size(), name_some(wide_));
    return {layers_.size() - wide_.size(),
            {wide_.begin(), wide_.end()},
            hardest_cases(engine_with(wide_), reference, samples)[0].error};
  }

  onnx::Model result() const {
    onnx::Model model = model_with(wide_);
    // Other runtimes need a type and a rank, which raw detection heads were never declared with.
    for (size_t i = 0; i < model.graph.outputs.size(); ++i) {
      onnx::ValueInfo& output = model.graph.outputs[i];
      const TensorInfo& known = settings_.outputs[i];
      if (output.type != onnx::ElementType::Undefined) continue;
      output.type = onnx::element_type(known.dtype);
      if (!known.has_rank) continue;
      output.shape.emplace();
      for (const Axis& axis : known.shape) {
        output.shape->push_back(
            {axis.is_free() ? std::nullopt : std::optional(axis.extent), axis.name});
      }
    }
    return model;
  }

 private:
  onnx::Model model_with(const std::set<std::string>& wide) const {
    return insert_qdq(source_->model(), layers_, wide, ranges_, scheme_);
  }

  Engine engine_with(const std::set<std::string>& wide) const {
    return reference_engine(std::make_shared<onnx::Importer>(model_with(wide)), settings_.outputs,
                            placement_);
  }

  /// For a model whose outputs are all F32.
  Engine probe(onnx::Model model) const {
    std::vector<TensorInfo> outputs;
    for (const onnx::ValueInfo& output : model.graph.outputs) outputs.push_back({output.name});
    return reference_engine(std::make_shared<onnx::Importer>(std::move(model)), outputs,
                            placement_);
  }

  void find_floats() {
    const onnx::Model& model = source_->model();
    const std::vector<TensorInfo> inputs = describe_inputs(model);
    std::vector<std::string> tensors = computed_tensors(model);
    for (const TensorInfo& input : inputs) tensors.push_back(input.name);
    onnx::Model listing = with_outputs(model, tensors);
    for (onnx::ValueInfo& output : listing.graph.outputs) output = {output.name};
    const auto importer = std::make_shared<onnx::Importer>(std::move(listing));
    const std::vector<DType> types =
        output_types(importer, complete_shapes(inputs, {}, settings_.example_shapes));
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (types[i] == DType::F32) floats_.insert(tensors[i]);
    }
  }

  /// Where the data decides a size, only a run tells the types.
  std::vector<DType> output_types(const std::shared_ptr<const onnx::Importer>& importer,
                                  const InputShapes& shapes) const {
    std::vector<DType> types;
    if (const auto lowering = lower(*importer, describe_inputs(importer->model()), shapes)) {
      for (const ir::Value& output : lowering->graph.outputs) types.push_back(output->dtype);
      return types;
    }
    const std::vector<TensorInfo> unknown(importer->model().graph.outputs.size());
    const Engine engine = reference_engine(importer, unknown, {.threads = options_.threads});
    const auto result = engine.state()->program()->run_staged(
        *engine.state()->backend().make_stream(std::nullopt),
        calibration_ ? calibration_->at(0) : generate_inputs(importer->model(), shapes, 0));
    if (result.outputs.empty()) throw InputError("an index is out of range on the first sample");
    for (const Tensor& output : result.outputs) types.push_back(output.dtype());
    return types;
  }

  /// A layer that is pinned to any other precision stays in FP32.
  void apply_pins() {
    const std::vector<ir::Origin> all = all_layers(source_->model());
    for (const LayerPrecision& pin : options_.layer_precision) {
      check_selector(pin.selector, all, "--layer-precision");
    }
    const Precision precision = options_.precision.value_or(Precision::Int8);
    const FloatTypes types(precision, options_.layer_precision, {});
    std::erase_if(layers_, [&](const Layer& layer) {
      return types.precision_of(origin_of(source_->model().graph.nodes[layer.node])) != precision;
    });
  }

  void read_cache(const fs::path& cache) {
    ranges_ = read_ranges(cache);
    std::erase_if(ranges_, [&](const auto& entry) { return !floats_.contains(entry.first); });
    if (ranges_.empty()) {
      throw InputError(fmt::format("{} names none of the model's tensors", cache.string()));
    }
  }

  void calibrate(const std::vector<std::string>& tensors) {
    constexpr size_t kReports = 5;
    const Engine engine = probe(with_outputs(source_->model(), tensors));
    std::vector<Histogram> histograms(tensors.size());
    const size_t count = calibration_->size();
    for (size_t i = 0; i < count; ++i) {
      const std::vector<Tensor> values = engine.run(calibration_->at(i));
      parallel_for(std::ssize(values), options_.threads,
                   [&](int64_t t) { histograms[t].add(values[t].values<float>()); });
      if ((i + 1) * kReports / count > i * kReports / count)
        log::info("calibrated on {} of {} samples", i + 1, count);
    }
    for (size_t t = 0; t < tensors.size(); ++t)
      ranges_[tensors[t]] = histograms[t].best_range(scheme_);
  }

  /// The mean of each channel of each layer that has a bias.
  Means channel_means(onnx::Model model, std::span<const std::vector<Tensor>> samples) const {
    std::vector<const Layer*> biased;
    std::vector<std::string> outputs;
    for (const Layer& layer : layers_) {
      if (layer.bias.empty()) continue;
      const bool is_flat = source_->model().graph.nodes[layer.node].op_type == "Gemm";
      biased.push_back(&layer);
      outputs.push_back("ingot.mean/" + layer.name);
      model.graph.nodes.push_back(
          {is_flat ? "Identity" : "GlobalAveragePool", {layer.name}, {outputs.back()}});
    }
    const Engine engine = probe(with_outputs(std::move(model), outputs));
    Means means;
    for (const std::vector<Tensor>& sample : samples) {
      const std::vector<Tensor> results = engine.run(sample);
      for (size_t l = 0; l < biased.size(); ++l) {
        std::vector<double>& mean = means[biased[l]->name];
        mean.resize(biased[l]->bias.size());
        const std::span<const float> values = results[l].values<const float>();
        const double share =
            static_cast<double>(mean.size()) / static_cast<double>(values.size() * samples.size());
        for (size_t i = 0; i < values.size(); ++i) mean[i % mean.size()] += share * values[i];
      }
    }
    return means;
  }

  /// Rounding shifts the means of channels. Moves the biases against that while it helps.
  void correct_biases() {
    const int rounds = options_.calibration_iterations.value_or(kMostCorrections);
    if (rounds == 0 || std::ranges::all_of(layers_, [](const Layer& x) { return x.bias.empty(); }))
      return;
    std::vector<std::vector<Tensor>> samples;
    std::vector<std::vector<Tensor>> expected;
    const size_t count = std::min(calibration_->size(), kMostCorrectionSamples);
    const Engine reference = reference_engine(source_, settings_.outputs, placement_);
    for (size_t i = 0; i < count; ++i) {
      samples.push_back(calibration_->at(i * calibration_->size() / count));
      expected.push_back(reference.run(samples.back()));
    }
    const auto mean_error = [&] {
      const Engine engine = engine_with({});
      double sum = 0;
      for (size_t i = 0; i < count; ++i) {
        const std::vector<Tensor> got = engine.run(samples[i]);
        for (size_t o = 0; o < got.size(); ++o) sum += compare(got[o], expected[i][o]).error;
      }
      return sum / static_cast<double>(count);
    };

    const Means wanted = channel_means(source_->model(), samples);
    double least = mean_error();
    for (int round = 1; round <= rounds; ++round) {
      const std::vector<Layer> before = layers_;
      const Means got = channel_means(model_with({}), samples);
      for (Layer& layer : layers_) {
        for (size_t c = 0; c < layer.bias.size(); ++c) {
          layer.bias[c] += kCorrectionStep *
                           static_cast<float>(wanted.at(layer.name)[c] - got.at(layer.name)[c]);
        }
      }
      const double error = mean_error();
      log::info("bias correction {}: the mean error goes from {:.3g} to {:.3g}", round, least,
                error);
      const bool is_better = error < least;
      if (!is_better) layers_ = before;
      constexpr double kWorthwhile = 0.98;
      if (!is_better || (!options_.calibration_iterations && error > kWorthwhile * least)) return;
      least = error;
    }
  }

  std::shared_ptr<const onnx::Importer> source_;
  const BuildOptions& options_;
  Scheme scheme_;
  Placement placement_;
  Settings settings_;
  std::optional<Calibration> calibration_;
  std::set<std::string> floats_;
  std::vector<Layer> layers_;
  Ranges ranges_;
  std::set<std::string> wide_;
};

}  // namespace
}  // namespace quantization

QuantizeReport quantize(const std::filesystem::path& path, const std::filesystem::path& output,
                        const BuildOptions& options, const QuantizeOptions& scheme) {
  using namespace quantization;
  check_options(options);
  for (const auto& written : {output, scheme.tensorrt_cache}) {
    std::error_code ignored;
    if (!fs::equivalent(path, written, ignored)) continue;
    throw OptionError(fmt::format("the output {} would replace the model", written.string()));
  }
  AtomicFile file(output);
  onnx::Model model = onnx::read_model(path);
  const std::string vision = vision::resolve_settings(options.vision);
  try {
    expand_custom_ops(model);
    vision::end_at_raw_heads(model, vision);
    fix_shapes(model, options.shape);
    Quantizer quantizer(std::move(model), options,
                        {options.precision == Precision::Int16 ? 16 : 8,
                         scheme.symmetric || scheme.power_of_two, scheme.power_of_two},
                        vision);
    const Ranges& ranges = quantizer.find_ranges(!scheme.tensorrt_cache.empty());
    if (!scheme.tensorrt_cache.empty()) write_tensorrt_cache(scheme.tensorrt_cache, ranges);
    QuantizeReport report = quantizer.refine();
    file.write(onnx::serialize_model(quantizer.result()));
    file.commit();
    return report;
  } catch (const ModelError& error) {
    throw ModelError(fmt::format("{}: {}", path.string(), error.what()));
  }
}

}  // namespace ingot

#include <ingot/error.h>
#include <ingot/quantize.h>

#include <algorithm>
#include <ranges>

#include "quantize/cache.h"
#include "quantize/quantizer.h"
#include "runtime/compare.h"
#include "runtime/custom_ops.h"
#include "runtime/files.h"
#include "runtime/judge.h"
#include "runtime/layer_search.h"
#include "runtime/samples.h"
#include "runtime/shapes.h"
#include "runtime/tensors.h"
#include "support/log.h"
#include "vision/detection_head.h"
#include "vision/settings.h"

namespace ingot {
namespace quantization {
namespace {

namespace fs = std::filesystem;
using namespace runtime;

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
  if (const int64_t least = scheme.format == Format::Int8 ? 10 : 21; opset < least) {
    throw ModelError(fmt::format(
        "it has opset {}, and {}-bit QDQ needs {}: export it again, or use onnx.version_converter",
        opset, scheme.format == Format::Int8 ? 8 : 16, least));
  }
  if (opset < 13) log::warning("below opset 13, a weight has one scale for all its channels");
  if (is_quantized(model)) throw ModelError("it is quantised already");
  const auto is_half = [](const onnx::Initializer& weight) {
    return weight.type == onnx::ElementType::F16 || weight.type == onnx::ElementType::BF16;
  };
  for (const onnx::Initializer& weight : model.graph.initializers | std::views::filter(is_half)) {
    for (const onnx::Node& node : model.graph.nodes) {
      if (node.op_type != "Cast" && std::ranges::count(node.inputs, weight.name) > 0) {
        throw ModelError("it computes in 16-bit floats; export it in float32");
      }
    }
  }
}

/// Other runtimes need a type and a rank, which raw detection heads were never declared with.
void declare_outputs(onnx::Model& model, std::span<const TensorInfo> outputs) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    onnx::ValueInfo& output = model.graph.outputs[i];
    if (output.type != onnx::ElementType::Undefined) continue;
    output.type = onnx::element_type(outputs[i].dtype);
    if (!outputs[i].has_rank) continue;
    output.shape.emplace();
    for (const Axis& axis : outputs[i].shape) {
      output.shape->push_back(
          {axis.is_free() ? std::nullopt : std::optional(axis.extent), axis.name});
    }
  }
}

QuantizeReport refine(Quantizer& quantizer, const Samples& samples, std::optional<int> rounds) {
  if (samples.count == 0) {
    log::warning("without --calibration, the result is neither corrected nor checked");
    return {quantizer.layer_count()};
  }
  quantizer.choose_cases(samples);
  quantizer.correct_biases(rounds);
  const double error = quantizer.meet_tolerance();
  const double tolerance = quantizer.settings().accuracy.tolerance;
  const std::set<std::string>& wide = quantizer.wide_layers();
  if (wide.size() == quantizer.layer_count()) {
    throw ModelError(fmt::format("no layer can be quantised within --tolerance {}", tolerance));
  }
  if (!wide.empty()) {
    log::warning("to meet the tolerance of {}, {} of {} layers stay in FP32: {}", tolerance,
                 wide.size(), quantizer.layer_count(), name_some(wide));
  }
  return {quantizer.layer_count() - wide.size(), {wide.begin(), wide.end()}, error};
}

QuantizeReport quantize_model(onnx::Model& model, const BuildOptions& options,
                              const QuantizeOptions& wanted, const std::string& vision) {
  const Precision precision = options.precision.value_or(Precision::Int8);
  const Scheme scheme{.format = precision == Precision::Int16 ? Format::Int16 : Format::Int8,
                      .symmetric = wanted.symmetric || wanted.power_of_two,
                      .power_of_two = wanted.power_of_two};
  check_model(model, scheme);
  for (const LayerPrecision& pin : options.layer_precision) {
    check_selector(pin.selector, all_layers(model), "--layer-precision");
  }
  std::optional<Calibration> calibration;
  std::optional<InputShapes> shapes;
  if (!options.calibration.empty()) {
    calibration.emplace(options.calibration, options.calibration_frames, describe_inputs(model),
                        vision);
    shapes = shapes_of(calibration->at(0));
  }
  const Samples samples = samples_of(calibration);
  const auto source = std::make_shared<onnx::Importer>(std::move(model));
  Settings settings{.precision = precision, .pins = options.layer_precision};
  settings.accuracy.tolerance = options.tolerance.value_or(default_tolerance(precision));
  settings.judge = options.judge;
  settle_shapes(*source, {}, shapes, settings);
  check_judge(settings);

  Quantizer quantizer(source, scheme, precision, settings,
                      {.device = choose_device(options.device), .threads = options.threads},
                      samples);
  if (quantizer.layer_count() == 0) {
    throw ModelError("it has no float32 convolution or product to quantise");
  }
  const Ranges& ranges =
      quantizer.find_ranges(options.calibration_cache, !wanted.tensorrt_cache.empty());
  if (!wanted.tensorrt_cache.empty()) write_tensorrt_cache(wanted.tensorrt_cache, ranges);
  quantizer.round_weights(options.calibration_iterations != 0);
  QuantizeReport report = refine(quantizer, samples, options.calibration_iterations);
  model = quantizer.model();
  declare_outputs(model, settings.outputs);
  return report;
}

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
    QuantizeReport report = quantize_model(model, options, scheme, vision);
    file.write(onnx::serialize_model(model));
    file.commit();
    return report;
  } catch (const ModelError& error) {
    throw ModelError(fmt::format("{}: {}", path.string(), error.what()));
  }
}

}  // namespace ingot

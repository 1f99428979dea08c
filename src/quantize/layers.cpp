#include "quantize/layers.h"

#include <algorithm>

#include "runtime/model_edits.h"

namespace ingot::quantization {
namespace {

using namespace runtime;

/// Fewer channels leave most of an 8-bit instruction idle.
constexpr int64_t kLeastChannels = 16;
/// Smaller weights hardly add to a file.
constexpr int64_t kLeastStoredElements = 1 << 15;

// What 8 bits save on a data-centre GPU, against the kernel that they may add.
constexpr double kSavedSecondsPerFlop = 0.5 / 700e12;
constexpr double kSavedSecondsPerWeight = 1 / 2.5e12;
constexpr double kSecondsPerKernel = 2e-6;

/// From here on, a first convolution gains more than its rounded picture costs.
constexpr double kLeastStemFlops = 2e9;

bool is_convolution(const onnx::Node& node) {
  return node.op_type == "Conv" || node.op_type == "ConvTranspose";
}

std::optional<Weight> weight_of(const Survey& survey, const onnx::Node& node) {
  const bool is_lookup = node.op_type == "Gather" && attribute_or<int64_t>(node, "axis", 0) == 0;
  const Tensor* values = survey.constant(node.inputs[is_lookup ? 0 : 1]);
  if (!values || values->shape().size() < 2) return std::nullopt;
  if (is_lookup) return Weight{*values, 0, 0};
  if (is_convolution(node)) {
    Weight weight{*values, 1, node.op_type == "Conv" ? 0 : 1};
    if (attribute_or<int64_t>(node, "group", 1) == 1) weight.input_axis = 1 - weight.output_axis;
    return weight;
  }
  const int last = static_cast<int>(values->shape().size()) - 1;
  if (node.op_type == "MatMul") {
    return Weight{*values, 1, last, last == 1 ? std::optional(0) : std::nullopt};
  }
  if (node.op_type != "Gemm") return std::nullopt;
  Weight weight{*values, 1, attribute_or<int64_t>(node, "transB", 0) == 0 ? 1 : 0};
  if (attribute_or<int64_t>(node, "transA", 0) == 0) weight.input_axis = 1 - weight.output_axis;
  return weight;
}

std::optional<Bias> bias_of(const Survey& survey, const Layer& layer) {
  const onnx::Node& node = survey.node(layer.node);
  const int64_t channels = layer.weight->outputs();
  const Shape& result = survey.shape(layer.name);
  if ((layer.is_convolution ? result[1] : result.back()) != channels ||
      attribute_or(node, "alpha", 1.0F) != 1 || attribute_or(node, "beta", 1.0F) != 1) {
    return std::nullopt;
  }
  Bias bias{layer.node, 2, std::vector<float>(channels)};
  if (node.op_type == "MatMul") {
    const std::optional<size_t> next = survey.only_reader(layer.name);
    if (!next || survey.node(*next).op_type != "Add") return std::nullopt;
    bias.node = *next;
    bias.input = survey.node(*next).inputs[0] == layer.name ? 1 : 0;
  } else if (node.inputs.size() < 3 || node.inputs[2].empty()) {
    return bias;
  }
  const Tensor* values = survey.constant(survey.node(bias.node).inputs[bias.input]);
  if (!values || values->shape() != Shape{channels}) return std::nullopt;
  std::ranges::copy(values->values<const float>(), bias.values.begin());
  return bias;
}

bool is_padded(const onnx::Node& node) {
  const auto pads = attribute_or(node, "pads", std::vector<int64_t>());
  return node.op_type == "ConvTranspose" ||
         attribute_or<std::string>(node, "auto_pad", "").starts_with("SAME") ||
         std::ranges::any_of(pads, [](int64_t pad) { return pad > 0; });
}

std::optional<Layer> weighted_layer(const Survey& survey, size_t position) {
  const onnx::Node& node = survey.node(position);
  Layer layer{.name = node.outputs[0], .node = position, .weight = weight_of(survey, node)};
  if (!layer.weight) return std::nullopt;
  if (node.op_type == "Gather") return layer;
  if (!survey.is_activation(node.inputs[0])) return std::nullopt;
  layer.inputs = {node.inputs[0]};
  layer.is_convolution = is_convolution(node);
  layer.is_padded = is_padded(node);
  layer.bias = bias_of(survey, layer);
  const bool is_transposed = node.op_type == "ConvTranspose";
  const Tensor& weight = layer.weight->values;
  const auto strides = attribute_or(node, "strides", std::vector<int64_t>());
  layer.is_projection = layer.weight->input_axis && !layer.is_padded &&
                        weight.size() == weight.shape()[0] * weight.shape()[1] &&
                        element_count(strides) == 1;
  const int64_t terms =
      weight.size() / (is_transposed ? weight.shape()[0] : layer.weight->outputs());
  layer.flops =
      2 * static_cast<double>(terms) *
      static_cast<double>(element_count(survey.shape(is_transposed ? node.inputs[0] : layer.name)));
  return layer;
}

/// Whether the kernel that makes a tensor is a norm that a 16-bit product would have absorbed.
bool comes_from_norm(const Survey& survey, std::string tensor) {
  static const std::set<std::string_view> kPassing = {"Add", "Mul", "Cast", "Reshape", "Identity"};
  while (const std::optional<size_t> producer = survey.producer(tensor)) {
    const onnx::Node& node = survey.node(*producer);
    if (node.op_type.find("Normalization") != std::string::npos) {
      return node.op_type != "BatchNormalization";
    }
    if (node.op_type == "Div") return survey.is_activation(node.inputs[1]);
    const auto is_activation = [&](const std::string& name) { return survey.is_activation(name); };
    if (!kPassing.contains(node.op_type) || std::ranges::count_if(node.inputs, is_activation) != 1)
      break;
    tensor = *std::ranges::find_if(node.inputs, is_activation);
  }
  return false;
}

/// Follows what a tensor is an interpolation of. Gives whether it is one, and notes where each path
/// begins.
bool trace_upsampling(const Survey& survey, const std::string& tensor, bool is_upsampled,
                      std::set<size_t>& sources) {
  static const std::set<std::string_view> kLinear = {"Resize", "Reshape", "Transpose", "Concat"};
  const std::optional<size_t> producer = survey.producer(tensor);
  if (!producer || !survey.only_reader(tensor)) return is_upsampled;
  const onnx::Node& node = survey.node(*producer);
  const bool is_bias =
      node.op_type == "Add" && (survey.constant(node.inputs[0]) || survey.constant(node.inputs[1]));
  if (!is_bias && !kLinear.contains(node.op_type)) {
    sources.insert(*producer);
    return is_upsampled;
  }
  if (node.op_type == "Resize") {
    if (attribute_or<std::string>(node, "mode", "nearest") == "nearest") return is_upsampled;
    is_upsampled |=
        survey.is_activation(node.inputs[0]) &&
        element_count(survey.shape(node.inputs[0])) < element_count(survey.shape(tensor));
  }
  bool any = is_upsampled;
  for (const std::string& input : node.inputs) {
    if (survey.is_activation(input)) any |= trace_upsampling(survey, input, is_upsampled, sources);
  }
  return any;
}

/// Projections on either side of an interpolation. Unrounded, they merge and run before it, which
/// saves more than 8 bits do.
std::set<size_t> projections_around_upsampling(const Survey& survey,
                                               std::span<const Layer> layers) {
  std::set<size_t> found;
  for (const Layer& layer : layers) {
    std::set<size_t> around = {layer.node};
    if (!layer.inputs.empty() && layer.is_convolution && layer.is_projection &&
        trace_upsampling(survey, layer.inputs[0], false, around)) {
      found.merge(around);
    }
  }
  return found;
}

/// Leaves the layers that 8-bit arithmetic would not speed up with just their weights rounded, or
/// drops them. A layer that is pinned by name stays.
void keep_what_gains(std::vector<Layer>& layers, const Survey& survey, const Scheme& scheme,
                     const FloatTypes& types) {
  std::map<std::string, double> saved_seconds;
  for (const Layer& layer : layers) {
    if (layer.inputs.empty()) continue;
    saved_seconds[layer.inputs[0]] +=
        layer.flops * kSavedSecondsPerFlop +
        static_cast<double>(layer.weight->values.size()) * kSavedSecondsPerWeight;
  }
  const std::set<size_t> movable = projections_around_upsampling(survey, layers);
  for (Layer& layer : layers) {
    if (layer.inputs.empty() || types.is_pinned(origin_of(survey.node(layer.node)))) continue;
    const Weight& weight = *layer.weight;
    const bool fills_instructions = weight.input_axis && weight.outputs() >= kLeastChannels &&
                                    weight.values.shape()[*weight.input_axis] >= kLeastChannels;
    const bool costs_more = scheme.consumer == Consumer::Gpu && !layer.is_convolution &&
                            saved_seconds[layer.inputs[0]] < kSecondsPerKernel &&
                            comes_from_norm(survey, layer.inputs[0]);
    // A GPU rearranges a strided convolution of few channels into one of many.
    const auto strides = attribute_or(survey.node(layer.node), "strides", std::vector<int64_t>{1});
    const bool is_large_stem = scheme.consumer == Consumer::Gpu && weight.input_axis &&
                               layer.is_padded && std::ranges::count(strides, 2) == 2 &&
                               weight.outputs() >= kLeastChannels && layer.flops >= kLeastStemFlops;
    const bool moves = movable.contains(layer.node) && layer.is_projection;
    if (!(fills_instructions || is_large_stem) || costs_more || moves) layer.inputs.clear();
  }
  std::erase_if(layers, [](const Layer& layer) {
    return layer.inputs.empty() && layer.weight->values.size() < kLeastStoredElements;
  });
}

/// Integer kernels apply a clamp as they round, so the grid comes after it.
std::string rounded_result(const Survey& survey, std::string result) {
  if (const std::optional<size_t> next = survey.only_reader(result)) {
    const onnx::Node& node = survey.node(*next);
    if (node.op_type == "Relu" || node.op_type == "Clip") result = node.outputs[0];
  }
  return survey.readers(result).empty() ? "" : result;
}

/// Accelerators keep all that they can in integers: sums and products of activations too.
std::optional<Layer> portable_layer(const Survey& survey, size_t position,
                                    std::set<std::string>& results) {
  const onnx::Node& node = survey.node(position);
  std::optional<Layer> layer = weighted_layer(survey, position);
  if (survey.is_activation(node.inputs[0]) && survey.is_activation(node.inputs[1])) {
    const bool is_residual = node.op_type == "Add" &&
                             (results.contains(node.inputs[0]) || results.contains(node.inputs[1]));
    if (is_residual || node.op_type == "MatMul") layer = {node.outputs[0], position, node.inputs};
  }
  if (!layer || layer->inputs.empty()) return std::nullopt;
  // A product's result stays wide, since norms and softmax follow it and outliers abound there.
  if (node.op_type != "MatMul" && node.op_type != "Gemm") {
    layer->result = rounded_result(survey, layer->name);
    results.insert(layer->result);
  }
  return layer;
}

}  // namespace

std::vector<Layer> find_layers(const Survey& survey, const Scheme& scheme, const FloatTypes& types,
                               Precision precision) {
  std::vector<Layer> layers;
  std::set<std::string> results;
  for (const size_t i : survey.order()) {
    const onnx::Node& node = survey.node(i);
    if (!node.domain.empty() || node.inputs.size() < 2 || !survey.is_activation(node.outputs[0]) ||
        element_count(survey.shape(node.outputs[0])) == 0) {
      continue;
    }
    auto layer =
        scheme.is_for_engine() ? weighted_layer(survey, i) : portable_layer(survey, i, results);
    if (layer && types.precision_of(origin_of(node)) == precision) layers.push_back(*layer);
  }
  if (scheme.is_for_engine()) keep_what_gains(layers, survey, scheme, types);
  return layers;
}

}  // namespace ingot::quantization

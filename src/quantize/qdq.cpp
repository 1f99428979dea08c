#include "quantize/qdq.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "ir/elements.h"
#include "runtime/model_edits.h"

namespace ingot::quantization {
namespace {

using namespace runtime;

class Writer {
 public:
  Writer(const Survey& survey, const Scheme& scheme, const std::function<bool(size_t)>& is_narrow)
      : survey_(survey), scheme_(scheme), is_narrow_(is_narrow), model_(survey.model()) {}

  void round_activation(const std::string& tensor, const Site& site, const Ranges& ranges) {
    const auto own = ranges.find(tensor);
    const bool is_smoothed = own != ranges.end() && !own->second.factors.empty();
    const Grid grid = grid_of(tensor, site, ranges, scheme_);
    const std::string source = is_smoothed ? smoothed(tensor, site, own->second.factors) : tensor;
    const std::string stem = tensor + "/qdq";
    const std::string scale = add(stem + "_scale", tensor_of({&grid.scale, 1}).reshaped({}));
    const std::string zero = add_levels(stem + "_zero", grid.type, {}, grid.zero_point);
    nodes().push_back(
        {"QuantizeLinear", {source, scale, zero}, {stem + "_levels"}, {}, stem + "_quantize"});
    nodes().push_back(
        {"DequantizeLinear", {stem + "_levels", scale, zero}, {stem}, {}, stem + "_dequantize"});
    for (const size_t reader : site.readers) {
      std::vector<std::string>& inputs = nodes()[reader].inputs;
      std::ranges::replace(inputs, tensor, stem);
      // A sum is fused into what makes its last operand, and the other is stored.
      if (scheme_.is_for_engine() && nodes()[reader].op_type == "Add" && inputs[1] == stem) {
        std::swap(inputs[0], inputs[1]);
      }
    }
    scales_[tensor] = grid.scale;
  }

  void replace_weight(const Layer& layer, const RoundedWeight& weight) {
    // Layers that share a weight share its levels.
    std::string& name = weight_names_[weight.levels.tensor.data()];
    if (name.empty()) {
      name = dequantized(layer.name + "/qdq_weight", weight.levels, weight.scales, weight.axis);
    }
    nodes()[layer.node].inputs[layer.weight->input] = name;
  }

  /// Other compilers want it in 32-bit levels, at the scale of the products.
  void replace_bias(const Layer& layer, const RoundedWeight& weight) {
    const Bias& bias = *layer.bias;
    const std::string name = layer.name + "/qdq_bias";
    std::vector<std::string>& inputs = nodes()[bias.node].inputs;
    inputs.resize(std::max<size_t>(inputs.size(), bias.input + 1));
    inputs[bias.input] = name;
    if (!scheme_.is_for_engine() && bias.node == layer.node) {
      std::vector<float> scales = weight.scales;
      for (float& scale : scales) scale *= scales_.at(layer.inputs[0]);
      std::vector<double> levels;
      for (size_t c = 0; c < bias.values.size(); ++c) {
        levels.push_back(
            std::rint(static_cast<double>(bias.values[c]) / scales[c % scales.size()]));
      }
      if (std::ranges::all_of(levels, [](double x) { return std::abs(x) < 0x1p31; })) {
        dequantized(name, {"", ir::from_reals(DType::I32, {std::ssize(levels)}, levels)}, scales,
                    weight.axis ? std::optional(0) : std::nullopt);
        return;
      }
    }
    add(name, tensor_of(bias.values));
  }

  onnx::Model finish() {
    constexpr int64_t kFirstWithPlainInitializers = 4;
    model_.ir_version = std::max(model_.ir_version, kFirstWithPlainInitializers);
    tidy(model_.graph);
    return std::move(model_);
  }

 private:
  std::vector<onnx::Node>& nodes() { return model_.graph.nodes; }

  std::string add(const std::string& name, const Tensor& tensor) {
    model_.graph.initializers.push_back({name, tensor});
    return name;
  }

  std::string add_levels(const std::string& name, onnx::ElementType type, const Shape& shape,
                         int level) {
    const std::vector<int64_t> levels(element_count(shape), level);
    model_.graph.initializers.push_back(
        {name, ir::from_integers(onnx::storage_type(type), shape, levels), type});
    return name;
  }

  std::string dequantized(const std::string& name, onnx::Initializer levels,
                          std::span<const float> scales, std::optional<int> axis) {
    const Shape shape = axis ? Shape{std::ssize(scales)} : Shape();
    levels.name = name + "_levels";
    model_.graph.initializers.push_back(levels);
    onnx::Node node{"DequantizeLinear",
                    {levels.name, add(name + "_scale", tensor_of(scales).reshaped(shape)),
                     add_levels(name + "_zero", levels.type, shape, 0)},
                    {name},
                    {},
                    name + "_dequantize"};
    if (axis) node.attributes["axis"] = int64_t{*axis};
    nodes().push_back(std::move(node));
    return name;
  }

  /// A copy of the norm that makes a tensor, which also divides by the factors. Only if that leaves
  /// the original unused.
  std::optional<onnx::Node> smoothing_norm(const std::string& tensor, const Site& site,
                                           std::span<const float> factors) {
    const std::optional<size_t> producer = survey_.producer(tensor);
    if (!producer || !is_narrow_(*producer) || survey_.is_output(tensor) ||
        survey_.readers(tensor).size() != site.readers.size()) {
      return std::nullopt;
    }
    onnx::Node norm = survey_.node(*producer);
    if (norm.op_type != "LayerNormalization" || norm.outputs.size() != 1) return std::nullopt;
    for (size_t i = 1; i < norm.inputs.size() && !norm.inputs[i].empty(); ++i) {
      const Tensor* given = survey_.constant(norm.inputs[i]);
      if (!given || given->shape() != Shape{std::ssize(factors)}) return std::nullopt;
      const Tensor divided(DType::F32, given->shape());
      std::ranges::transform(given->values<const float>(), factors, divided.values<float>().begin(),
                             std::divides());
      norm.inputs[i] = add(fmt::format("{}/smoothed_{}", tensor, i), divided);
    }
    return norm;
  }

  std::string smoothed(const std::string& tensor, const Site& site,
                       std::span<const float> factors) {
    const std::string name = tensor + "/smoothed";
    const bool has_channels_first = survey_.node(*site.readers.begin()).op_type.starts_with("Conv");
    auto node = has_channels_first ? std::nullopt : smoothing_norm(tensor, site, factors);
    if (node) {
      // What is left to read it needs only its shape.
      for (onnx::Node& other : nodes()) {
        if (other.op_type == "Shape") std::ranges::replace(other.inputs, tensor, name);
      }
    } else {
      Shape shape(has_channels_first ? survey_.shape(tensor).size() - 1 : 1, 1);
      shape[0] = std::ssize(factors);
      const Tensor inverses(DType::F32, shape);
      std::ranges::transform(factors, inverses.values<float>().begin(),
                             [](float factor) { return 1 / factor; });
      node = {"Mul", {tensor, add(name + "_by", inverses)}, {}, {}, name + "_multiply"};
      // Ahead of a ReLU, it merges with the scales of the layer before.
      const std::optional<size_t> producer = survey_.producer(tensor);
      if (producer && survey_.node(*producer).op_type == "Relu" &&
          survey_.readers(tensor).size() == site.readers.size()) {
        node->inputs[0] = survey_.node(*producer).inputs[0];
        node->outputs = {name + "_linear"};
        nodes().push_back(std::exchange(*node, survey_.node(*producer)));
        node->inputs = nodes().back().outputs;
      }
    }
    node->outputs = {name};
    nodes().push_back(std::move(*node));
    return name;
  }

  const Survey& survey_;
  Scheme scheme_;
  const std::function<bool(size_t)>& is_narrow_;
  onnx::Model model_;
  std::map<std::string, float> scales_;
  std::map<const void*, std::string> weight_names_;
};

}  // namespace

onnx::Model insert_qdq(const Survey& survey, std::span<const Layer* const> layers,
                       const RoundedWeights& weights, const Sites& sites, const Ranges& ranges,
                       const Scheme& scheme, const std::function<bool(size_t)>& is_narrow) {
  Writer writer(survey, scheme, is_narrow);
  const auto has_range = [&](const std::string& tensor) { return ranges.contains(tensor); };
  for (const auto& [tensor, site] : sites) {
    // Only a shortcut can lack one, and that need not be rounded.
    if (std::ranges::all_of(*site.covered, has_range))
      writer.round_activation(tensor, site, ranges);
  }
  for (const Layer* layer : layers) {
    if (!layer->weight) continue;
    writer.replace_weight(*layer, weights.at(layer->name));
    if (layer->bias) writer.replace_bias(*layer, weights.at(layer->name));
  }
  return writer.finish();
}

}  // namespace ingot::quantization

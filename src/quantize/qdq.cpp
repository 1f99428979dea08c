#include "quantize/qdq.h"

#include <algorithm>
#include <cmath>

#include "ir/elements.h"
#include "runtime/model_edits.h"

namespace ingot::quantization {
namespace {

using namespace runtime;

constexpr int64_t kFirstOpsetWithAxes = 13;

/// The finite F32 constants, also under the names that Identity gives them.
std::map<std::string, Tensor> float_constants(const onnx::Graph& graph) {
  std::map<std::string, Tensor> constants;
  const auto add = [&](const std::string& name, const Tensor& tensor) {
    if (tensor.data() && tensor.dtype() == DType::F32 && tensor.size() > 0 &&
        std::ranges::all_of(tensor.values<float>(), [](float x) { return std::isfinite(x); })) {
      constants[name] = tensor;
    }
  };
  for (const onnx::Initializer& weight : graph.initializers) add(weight.name, weight.tensor);
  for (const size_t i : node_order(graph)) {
    const onnx::Node& node = graph.nodes[i];
    if (node.op_type == "Constant") {
      add(node.outputs[0], attribute_or(node, "value", onnx::Initializer()).tensor);
    } else if (node.op_type == "Identity" && constants.contains(node.inputs.at(0))) {
      constants[node.outputs[0]] = constants[node.inputs[0]];
    }
  }
  return constants;
}

class LayerFinder {
 public:
  LayerFinder(const onnx::Model& model, const std::set<std::string>& floats, const Scheme& scheme)
      : model_(model), floats_(floats), scheme_(scheme), constants_(float_constants(model.graph)) {
    for (const onnx::Node& node : model.graph.nodes) {
      for (std::string& name : tensors_read(node)) readers_.emplace(std::move(name), &node);
    }
  }

  std::optional<Layer> layer_at(size_t position) {
    const onnx::Node& node = model_.graph.nodes[position];
    if (!node.domain.empty() || node.inputs.size() < 2 || !floats_.contains(node.inputs[0])) {
      return std::nullopt;
    }
    Layer layer{node.outputs[0], position, {node.inputs[0]}};
    if (floats_.contains(node.inputs[1])) {
      const bool is_residual = node.op_type == "Add" && (results_.contains(node.inputs[0]) ||
                                                         results_.contains(node.inputs[1]));
      if (!is_residual && node.op_type != "MatMul") return std::nullopt;
      layer.activations.push_back(node.inputs[1]);
    } else if (!add_weight(node, layer)) {
      return std::nullopt;
    }
    // A product's result stays wide, since norms and softmax follow it and outliers abound there.
    if (node.op_type != "MatMul" && node.op_type != "Gemm") add_result(layer);
    return layer;
  }

 private:
  bool add_weight(const onnx::Node& node, Layer& layer) const {
    const auto weight = constants_.find(node.inputs[1]);
    const auto axis =
        weight == constants_.end() ? std::nullopt : channel_axis(node, weight->second.shape());
    if (!axis) return false;
    if (opset_of(model_) >= kFirstOpsetWithAxes) layer.axis = axis;
    layer.weight = round_weight(weight->second, layer.axis,
                                scheme_.bits == 8 ? DType::I8 : DType::I16, scheme_.power_of_two);
    const auto bias = node.inputs.size() > 2 ? constants_.find(node.inputs[2]) : constants_.end();
    if (bias != constants_.end() && bias->second.shape() == Shape{weight->second.shape()[*axis]} &&
        attribute_or(node, "alpha", 1.0F) == 1 && attribute_or(node, "beta", 1.0F) == 1) {
      const std::span<const float> values = bias->second.values<const float>();
      layer.bias.assign(values.begin(), values.end());
    }
    return true;
  }

  /// Integer kernels apply a clamp as they round, so the grid comes after it.
  void add_result(Layer& layer) {
    std::string result = layer.name;
    if (readers_.count(result) == 1) {
      const onnx::Node& next = *readers_.find(result)->second;
      if (next.op_type == "Relu" || next.op_type == "Clip") result = next.outputs[0];
    }
    if (!readers_.contains(result) || !floats_.contains(result)) return;
    results_.insert(result);
    layer.activations.push_back(result);
  }

  const onnx::Model& model_;
  const std::set<std::string>& floats_;
  Scheme scheme_;
  std::map<std::string, Tensor> constants_;
  std::multimap<std::string, const onnx::Node*> readers_;
  std::set<std::string> results_;
};

class Writer {
 public:
  Writer(onnx::Graph& graph, const Scheme& scheme) : graph_(graph), scheme_(scheme) {}

  /// Gives the name of the tensor once it has been on the grid.
  std::string round_activation(const std::string& tensor, Grid grid) {
    const DType dtype = scheme_.bits == 8 ? (scheme_.symmetric ? DType::I8 : DType::U8)
                                          : (scheme_.symmetric ? DType::I16 : DType::U16);
    const std::string stem = tensor + "/qdq";
    const std::string scale = add(stem + "_scale", tensor_of({&grid.scale, 1}).reshaped({}));
    const std::string zero =
        add(stem + "_zero", ir::from_integers(dtype, {}, std::array<int64_t, 1>{grid.zero_point}));
    graph_.nodes.push_back(
        {"QuantizeLinear", {tensor, scale, zero}, {stem + "_levels"}, {}, stem + "_quantize"});
    graph_.nodes.push_back(
        {"DequantizeLinear", {stem + "_levels", scale, zero}, {stem}, {}, stem + "_dequantize"});
    return stem;
  }

  void round_constants(const Layer& layer, Grid input) {
    const std::string weight = dequantized(layer.name + "/qdq_weight", layer.weight->levels,
                                           layer.weight->scales, layer.axis);
    graph_.nodes[layer.node].inputs[1] = weight;
    if (layer.bias.empty()) return;

    std::vector<float> scales = layer.weight->scales;
    for (float& scale : scales) scale *= input.scale;
    std::vector<double> levels;
    for (size_t c = 0; c < layer.bias.size(); ++c) {
      levels.push_back(std::rint(static_cast<double>(layer.bias[c]) / scales[c % scales.size()]));
    }
    const std::string name = layer.name + "/qdq_bias";
    const bool fits = std::ranges::all_of(levels, [](double x) { return std::abs(x) < 0x1p31; });
    if (fits) {
      dequantized(name, ir::from_reals(DType::I32, {std::ssize(levels)}, levels), scales,
                  layer.axis ? std::optional(0) : std::nullopt);
    } else {
      add(name, tensor_of(layer.bias));
    }
    graph_.nodes[layer.node].inputs[2] = name;
  }

 private:
  std::string add(const std::string& name, const Tensor& tensor) {
    graph_.initializers.push_back({name, tensor});
    return name;
  }

  std::string dequantized(const std::string& name, const Tensor& levels,
                          std::span<const float> scales, std::optional<int> axis) {
    Tensor zeros = ir::from_integers(levels.dtype(), {std::ssize(scales)},
                                     std::vector<int64_t>(scales.size()));
    if (!axis) zeros = zeros.reshaped({});
    onnx::Node node{"DequantizeLinear",
                    {add(name + "_levels", levels),
                     add(name + "_scale", tensor_of(scales).reshaped(zeros.shape())),
                     add(name + "_zero", zeros)},
                    {name},
                    {},
                    name + "_dequantize"};
    if (axis) node.attributes["axis"] = int64_t{*axis};
    graph_.nodes.push_back(std::move(node));
    return name;
  }

  onnx::Graph& graph_;
  Scheme scheme_;
};

/// Sorts the nodes, and drops what the outputs do not need.
void tidy(onnx::Graph& graph) {
  std::vector<onnx::Node> nodes;
  std::set<std::string> read;
  for (const onnx::ValueInfo& output : graph.outputs) read.insert(output.name);
  for (const size_t i : node_order(graph)) {
    for (std::string& name : tensors_read(graph.nodes[i])) read.insert(std::move(name));
    nodes.push_back(graph.nodes[i]);
  }
  graph.nodes = std::move(nodes);
  std::erase_if(graph.initializers,
                [&](const auto& weight) { return !read.contains(weight.name); });
}

}  // namespace

int64_t opset_of(const onnx::Model& model) {
  const auto found = model.opsets.find("");
  return found == model.opsets.end() ? 0 : found->second;
}

std::vector<Layer> find_layers(const onnx::Model& model, const std::set<std::string>& floats,
                               const Scheme& scheme) {
  LayerFinder finder(model, floats, scheme);
  std::vector<Layer> layers;
  for (const size_t i : node_order(model.graph)) {
    if (auto layer = finder.layer_at(i)) layers.push_back(std::move(*layer));
  }
  return layers;
}

onnx::Model insert_qdq(onnx::Model model, std::span<const Layer> layers,
                       const std::set<std::string>& wide, const Ranges& ranges,
                       const Scheme& scheme) {
  onnx::Graph& graph = model.graph;
  const size_t own_nodes = graph.nodes.size();
  Writer writer(graph, scheme);
  std::map<std::string, std::string> rounded;
  std::set<size_t> wide_nodes;
  for (const Layer& layer : layers) {
    if (wide.contains(layer.name)) {
      wide_nodes.insert(layer.node);
      continue;
    }
    for (const std::string& tensor : layer.activations) {
      if (rounded.contains(tensor)) continue;
      rounded[tensor] = writer.round_activation(tensor, scheme.grid(ranges.at(tensor)));
    }
    if (layer.weight) writer.round_constants(layer, scheme.grid(ranges.at(layer.activations[0])));
  }

  // Only the layers read a rounded input, but all read a rounded result, or it could not be fused.
  std::set<std::string> results;
  std::set<size_t> integer_nodes;
  for (const Layer& layer : layers) {
    if (wide_nodes.contains(layer.node)) continue;
    integer_nodes.insert(layer.node);
    const size_t operands = layer.weight ? 1 : 2;
    if (layer.activations.size() > operands) results.insert(layer.activations.back());
  }
  for (size_t i = 0; i < own_nodes; ++i) {
    for (std::string& input : graph.nodes[i].inputs) {
      const bool is_rounded =
          results.contains(input) || (integer_nodes.contains(i) && rounded.contains(input));
      if (is_rounded) input = rounded[input];
    }
  }
  tidy(graph);
  constexpr int64_t kFirstWithPlainInitializers = 4;
  model.ir_version = std::max(model.ir_version, kFirstWithPlainInitializers);
  return model;
}

}  // namespace ingot::quantization

#include "quantize/survey.h"

#include <ingot/error.h>

#include <algorithm>
#include <numeric>

#include "runtime/constants.h"
#include "runtime/model_edits.h"

namespace ingot::quantization {
namespace {

using namespace runtime;

bool is_roundable(DType dtype) {
  return dtype == DType::F32 || dtype == DType::F16 || dtype == DType::BF16;
}

onnx::Model with_outputs(onnx::Model model, std::span<const std::string> tensors) {
  model.graph.outputs.clear();
  for (const std::string& name : tensors) model.graph.outputs.push_back({name});
  tidy(model.graph);
  return model;
}

}  // namespace

Survey::Survey(std::shared_ptr<const onnx::Importer> source, const InputShapes& shapes,
               const std::function<std::vector<Tensor>()>& sample)
    : source_(std::move(source)), input_shapes_(shapes), order_(node_order(model().graph)) {
  for (const size_t i : order_) {
    for (const std::string& name : node(i).outputs) producers_[name] = i;
    if (node(i).op_type == "Shape" || node(i).op_type == "Size") continue;
    for (const std::string& name : tensors_read(node(i))) readers_[name].push_back(i);
  }
  find_activations(sample);
  find_constants();
}

void Survey::find_activations(const std::function<std::vector<Tensor>()>& sample) {
  const std::vector<TensorInfo> inputs = describe_inputs(model());
  std::vector<std::string> tensors = computed_tensors(model());
  for (const TensorInfo& input : inputs) tensors.push_back(input.name);
  const auto listing = std::make_shared<onnx::Importer>(with_outputs(model(), tensors));
  if (const auto lowering = lower(*listing, inputs, input_shapes_)) {
    for (size_t i = 0; i < tensors.size(); ++i) {
      const ir::Value& value = lowering->graph.outputs[i];
      if (!is_roundable(value->dtype)) continue;
      Shape& shape = activations_[tensors[i]];
      for (const ir::Dim& extent : value->shape) shape.push_back(extent.hint());
    }
    return;
  }
  is_staged_ = true;
  const Engine engine = reference_engine(listing, std::vector<TensorInfo>(tensors.size()), {});
  const auto result = engine.state()->program()->run_staged(
      *engine.state()->backend().make_stream(std::nullopt), sample());
  if (result.outputs.empty()) throw InputError("an index is out of range on the first sample");
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Tensor& value = result.outputs[i];
    if (is_roundable(value.dtype())) activations_[tensors[i]] = value.shape();
  }
}

void Survey::find_constants() {
  static const std::set<std::string_view> kUsers = {
      "Conv", "ConvTranspose", "MatMul", "Gemm", "Gather", "Add", "LayerNormalization"};
  std::map<std::string, Tensor> stored;
  std::set<std::string> fixed;
  for (const onnx::Initializer& weight : model().graph.initializers) {
    stored[weight.name] = weight.tensor;
    fixed.insert(weight.name);
  }
  const auto is_fixed = [&](const std::string& name) { return fixed.contains(name); };
  std::set<std::string> derived;
  for (const size_t i : order_) {
    const onnx::Node& user = node(i);
    if (std::ranges::all_of(tensors_read(user), is_fixed)) {
      fixed.insert(user.outputs.begin(), user.outputs.end());
    } else if (kUsers.contains(user.op_type)) {
      for (const std::string& name : user.inputs) {
        if (const auto found = stored.find(name); found == stored.end()) {
          if (!name.empty() && is_fixed(name)) derived.insert(name);
        } else if (is_roundable(found->second.dtype())) {
          constants_[name] = convert(found->second, DType::F32);
        }
      }
    }
  }
  const std::vector<std::string> names(derived.begin(), derived.end());
  if (names.empty()) return;
  onnx::Model listing = with_outputs(model(), names);
  listing.graph.inputs.clear();
  const auto lowering = lower(onnx::Importer(std::move(listing)), {}, {});
  for (size_t i = 0; lowering && i < names.size(); ++i) {
    const ir::Value& value = lowering->graph.outputs[i];
    if (value->is_constant && is_roundable(value->dtype)) {
      constants_[names[i]] = convert(evaluate_constant(value), DType::F32);
    }
  }
}

const Tensor* Survey::constant(const std::string& tensor) const {
  const auto found = constants_.find(tensor);
  return found == constants_.end() || found->second.size() == 0 ? nullptr : &found->second;
}

std::optional<size_t> Survey::producer(const std::string& tensor) const {
  const auto found = producers_.find(tensor);
  return found == producers_.end() ? std::nullopt : std::optional(found->second);
}

std::span<const size_t> Survey::readers(const std::string& tensor) const {
  const auto found = readers_.find(tensor);
  return found == readers_.end() ? std::span<const size_t>() : found->second;
}

bool Survey::is_output(const std::string& tensor) const {
  return std::ranges::count(model().graph.outputs, tensor, &onnx::ValueInfo::name) > 0;
}

std::optional<size_t> Survey::only_reader(const std::string& tensor) const {
  const std::span<const size_t> all = readers(tensor);
  return all.size() == 1 && !is_output(tensor) ? std::optional(all[0]) : std::nullopt;
}

int64_t element_count(const Shape& shape) {
  return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

int64_t opset_of(const onnx::Model& model) {
  const auto found = model.opsets.find("");
  return found == model.opsets.end() ? 0 : found->second;
}

bool is_quantized(const onnx::Model& model) {
  return std::ranges::any_of(model.graph.nodes, [](const onnx::Node& node) {
    const std::string& type = node.op_type;
    return type.find("Quantize") != type.npos || type.find("Integer") != type.npos ||
           type.starts_with("QLinear") || type == "QGemm";
  });
}

bool has_quantized_weights(const onnx::Model& model) {
  return std::ranges::any_of(model.graph.nodes, [](const onnx::Node& node) {
    return node.op_type == "DequantizeLinear" || node.op_type == "MatMulNBits";
  });
}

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

}  // namespace ingot::quantization

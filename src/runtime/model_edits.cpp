#include "runtime/model_edits.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

namespace ingot::runtime {

std::vector<std::string> tensors_read(const onnx::Node& node) {
  std::vector<std::string> names = node.inputs;
  std::erase(names, "");
  for (const auto& attribute : node.attributes) {
    const auto* body = std::get_if<std::shared_ptr<const onnx::Graph>>(&attribute.second);
    if (!body) continue;
    const onnx::Graph& graph = **body;
    std::set<std::string> captured;
    for (const onnx::ValueInfo& output : graph.outputs) captured.insert(output.name);
    for (const onnx::Node& inner : graph.nodes) {
      for (std::string& name : tensors_read(inner)) captured.insert(std::move(name));
    }
    for (const onnx::Node& inner : graph.nodes) {
      for (const std::string& name : inner.outputs) captured.erase(name);
    }
    for (const onnx::ValueInfo& input : graph.inputs) captured.erase(input.name);
    for (const onnx::Initializer& weight : graph.initializers) captured.erase(weight.name);
    names.insert(names.end(), captured.begin(), captured.end());
  }
  return names;
}

std::vector<size_t> node_order(const onnx::Graph& graph) {
  std::unordered_map<std::string, size_t> producers;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    for (const std::string& name : graph.nodes[i].outputs) producers[name] = i;
  }
  enum State : uint8_t { kUnseen, kOpen, kDone };
  std::vector<State> states(graph.nodes.size(), kUnseen);
  std::vector<size_t> order;
  std::vector<size_t> stack;
  const auto visit = [&](const std::string& name) {
    const auto found = producers.find(name);
    if (found != producers.end() && states[found->second] == kUnseen)
      stack.push_back(found->second);
  };
  for (const onnx::ValueInfo& output : graph.outputs) visit(output.name);
  std::ranges::reverse(stack);
  while (!stack.empty()) {
    const size_t node = stack.back();
    if (states[node] == kUnseen) {
      states[node] = kOpen;
      const std::vector<std::string> names = tensors_read(graph.nodes[node]);
      std::for_each(names.rbegin(), names.rend(), visit);
      continue;
    }
    stack.pop_back();
    if (std::exchange(states[node], kDone) == kOpen) order.push_back(node);
  }
  return order;
}

std::vector<std::string> computed_tensors(const onnx::Model& model) {
  const onnx::Graph& graph = model.graph;
  const std::vector<size_t> order = node_order(graph);
  std::unordered_set<std::string> used;
  for (const onnx::ValueInfo& output : graph.outputs) used.insert(output.name);
  for (const size_t i : order) {
    for (std::string& name : tensors_read(graph.nodes[i])) used.insert(std::move(name));
  }
  std::unordered_set<std::string> varying;
  for (const onnx::ValueInfo& input : graph.inputs) varying.insert(input.name);
  std::vector<std::string> tensors;
  for (const size_t i : order) {
    const onnx::Node& node = graph.nodes[i];
    const auto varies = [&](const std::string& name) { return varying.contains(name); };
    if (node.op_type == "Shape" || std::ranges::none_of(tensors_read(node), varies)) continue;
    varying.insert(node.outputs.begin(), node.outputs.end());
    const bool may_give_list =
        node.op_type.find("Sequence") != std::string::npos || node.op_type.starts_with("Optional");
    for (const std::string& name : node.outputs) {
      if (used.contains(name) && !may_give_list) tensors.push_back(name);
    }
  }
  return tensors;
}

onnx::Node float_cast(std::string input, std::string output) {
  return {"Cast",
          {std::move(input)},
          {std::move(output)},
          {{"to", static_cast<int64_t>(onnx::ElementType::F32)}}};
}

Tensor tensor_of(std::span<const float> values) {
  const Tensor tensor(DType::F32, {std::ssize(values)});
  std::ranges::copy(values, tensor.values<float>().begin());
  return tensor;
}

}  // namespace ingot::runtime

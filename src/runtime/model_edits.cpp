#include "runtime/model_edits.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "runtime/constants.h"

namespace ingot::runtime {
namespace {

constexpr int64_t kLeastNarrowedElements = 1024;

using Readers = std::unordered_multimap<std::string, const onnx::Node*>;

/// The type in which the layers that multiply by a tensor, or look up rows in it, all run. F32 if
/// they differ, or if anything else reads it.
DType type_in_use(const std::string& tensor, const Readers& readers, const FloatTypes& types) {
  static const std::set<std::string_view> kViews = {"Identity", "Transpose", "Reshape"};
  static const std::set<std::string_view> kUsers = {"Conv",   "ConvTranspose", "MatMul", "Gemm",
                                                    "Einsum", "Gather",        "LSTM",   "GRU"};
  std::set<DType> found;
  for (auto [entry, end] = readers.equal_range(tensor); entry != end; ++entry) {
    const onnx::Node& node = *entry->second;
    if (kViews.contains(node.op_type) && !node.outputs.empty()) {
      found.insert(type_in_use(node.outputs[0], readers, types));
    } else {
      found.insert(kUsers.contains(node.op_type) ? types.of(origin_of(node)) : DType::F32);
    }
  }
  return found.size() == 1 ? *found.begin() : DType::F32;
}

/// Whether nothing overflows, and the values are not so small that most would lose digits.
bool fits_fp16(const Tensor& weight) {
  constexpr float kLargest = 65504;
  constexpr float kLeastNormal = 0x1p-14F;
  int64_t outside = 0;
  int64_t ample = 0;
  for (const float value : weight.values<float>()) {
    outside += !(std::abs(value) <= kLargest);
    ample += std::abs(value) >= 16 * kLeastNormal;
  }
  return outside == 0 && ample > 0;
}

}  // namespace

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

onnx::Model narrow_weights(onnx::Model model, const FloatTypes& types, int threads) {
  onnx::Graph& graph = model.graph;
  Readers readers;
  for (const onnx::Node& node : graph.nodes) {
    for (std::string& name : tensors_read(node)) readers.emplace(std::move(name), &node);
  }
  std::vector<onnx::Node> casts;
  for (onnx::Initializer& weight : graph.initializers) {
    const Tensor& tensor = weight.tensor;
    if (tensor.dtype() != DType::F32 || tensor.size() < kLeastNarrowedElements ||
        tensor.shape().size() < 2 ||
        std::ranges::count(graph.outputs, weight.name, &onnx::ValueInfo::name) > 0) {
      continue;
    }
    const DType dtype = type_in_use(weight.name, readers, types);
    if (dtype == DType::F32 || (dtype == DType::F16 && !fits_fp16(tensor))) continue;
    const std::string stored = "ingot.stored/" + weight.name;
    casts.push_back(float_cast(stored, weight.name));
    weight = {stored, convert(tensor, dtype, threads)};
  }
  graph.nodes.insert(graph.nodes.begin(), casts.begin(), casts.end());
  return model;
}

}  // namespace ingot::runtime

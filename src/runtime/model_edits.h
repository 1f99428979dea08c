#pragma once

#include "onnx/model.h"
#include "runtime/selectors.h"

/// Questions about an ONNX model's main graph, and parts for changing it.
namespace ingot::runtime {

/// The tensors that a node reads, those that its subgraphs capture included.
std::vector<std::string> tensors_read(const onnx::Node& node);

/// The positions of the nodes that the outputs need, each after those that it reads.
std::vector<size_t> node_order(const onnx::Graph& graph);

/// The tensors that the outputs need and that depend on an input, in the order of `node_order`.
std::vector<std::string> computed_tensors(const onnx::Model& model);

/// A node that converts a tensor to F32.
onnx::Node float_cast(std::string input, std::string output);

Tensor tensor_of(std::span<const float> values);

template <class T>
T attribute_or(const onnx::Node& node, std::string_view name, T otherwise) {
  const auto found = node.attributes.find(name);
  const T* value = found == node.attributes.end() ? nullptr : std::get_if<T>(&found->second);
  return value ? *value : otherwise;
}

}  // namespace ingot::runtime

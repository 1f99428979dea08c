#pragma once

#include "onnx/model.h"
#include "runtime/selectors.h"

/// Questions about an ONNX model's main graph, and the builder's changes to it.
namespace ingot::runtime {

/// The tensors that a node reads, those that its subgraphs capture included.
std::vector<std::string> tensors_read(const onnx::Node& node);

/// The positions of the nodes that the outputs need, each after those that it reads.
std::vector<size_t> node_order(const onnx::Graph& graph);

/// The tensors that the outputs need and that depend on an input, in the order of `node_order`.
std::vector<std::string> computed_tensors(const onnx::Model& model);

/// A node that converts a tensor to F32.
onnx::Node float_cast(std::string input, std::string output);

/// Stores each large F32 weight in the 16-bit type that all its layers use, if its values fit.
onnx::Model narrow_weights(onnx::Model model, const FloatTypes& types, int threads);

}  // namespace ingot::runtime

#pragma once

#include "quantize/ranges.h"
#include "runtime/weights.h"

namespace ingot::quantization {

/// A node that can run on integers: a convolution, a matrix product or a residual sum.
struct Layer {
  std::string name;  // Its first output.
  size_t node = 0;
  /// The activations that must be on a grid: its inputs, and what a convolution or a sum gives.
  std::vector<std::string> activations;
  std::optional<runtime::IntegerWeight> weight;
  std::optional<int> axis;
  std::vector<float> bias;  // Empty unless it is a constant for each channel.
};

/// In running order. `floats` are the F32 tensors that depend on an input.
std::vector<Layer> find_layers(const onnx::Model& model, const std::set<std::string>& floats,
                               const Scheme& scheme);

/// Puts QuantizeLinear and DequantizeLinear around the layers that are not `wide`.
onnx::Model insert_qdq(onnx::Model model, std::span<const Layer> layers,
                       const std::set<std::string>& wide, const Ranges& ranges,
                       const Scheme& scheme);

/// The version of the standard operators that a model uses.
int64_t opset_of(const onnx::Model& model);

}  // namespace ingot::quantization

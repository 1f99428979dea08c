#pragma once

#include "runtime/selectors.h"

/// Weights in fewer bits.
namespace ingot::runtime {

/// The axis of output channels in the weight that is a node's second input, if it has one.
std::optional<int> channel_axis(const onnx::Node& node, const Shape& weight);

/// A weight is `levels * scales`, in which the scales repeat along all axes but one.
struct IntegerWeight {
  Tensor levels;
  std::vector<float> scales;
};

/// The least power of two that is no smaller.
float round_up_to_power_of_two(float scale);

/// Rounds a finite F32 weight symmetrically to I8 or I16. Without an axis there is one scale.
IntegerWeight round_weight(const Tensor& weight, std::optional<int> axis, DType dtype,
                           bool power_of_two = false);

/// Stores each large F32 weight at the precision that all its layers have, if its values fit.
onnx::Model narrow_weights(onnx::Model model, const FloatTypes& types, int threads);

}  // namespace ingot::runtime

#pragma once

#include "quantize/layers.h"

namespace ingot::quantization {

/// A weight is `levels * scales`, in which the scales repeat along all axes but one.
struct RoundedWeight {
  onnx::Initializer levels;
  std::vector<float> scales;
  std::optional<int> axis;  // Without it there is one scale.
  /// What the rounding takes from the mean of each output channel, if that is known.
  std::vector<float> lost_means;
};

bool is_same(const RoundedWeight& a, const RoundedWeight& b);

struct WeightRounding {
  onnx::ElementType type = onnx::ElementType::I8;
  bool per_channel = true;
  bool power_of_two = false;
  // Each of these may be empty.
  std::span<const float> factors;  // Of the input's channels, by which the weight is multiplied.
  std::span<const float> means;    // Of the input's channels.
  std::vector<float> scales;       // To use in place of the least that fit.
};

/// Rounds symmetrically. Gives nothing for a weight that is not finite.
std::optional<RoundedWeight> round_weight(const Weight& weight, const WeightRounding& how);

}  // namespace ingot::quantization

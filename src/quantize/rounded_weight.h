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

/// Rounds symmetrically, after multiplying by the `factors` of the layer's input. `means` are those
/// of the input's channels. Either may be empty. Gives nothing for a weight that is not finite.
std::optional<RoundedWeight> round_weight(const Weight& weight, onnx::ElementType type,
                                          bool per_channel, bool power_of_two,
                                          std::span<const float> factors,
                                          std::span<const float> means);

}  // namespace ingot::quantization

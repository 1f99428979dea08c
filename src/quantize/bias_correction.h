#pragma once

#include "quantize/layers.h"

namespace ingot::quantization {

/// Rounding shifts the means of channels. Moves the layers' biases against that, in rounds, while
/// the error falls. `quantized` gives the model with the biases as they stand.
void correct_biases(const Survey& survey, std::span<Layer> layers,
                    std::span<const runtime::Case> cases, std::optional<int> most_rounds,
                    const runtime::Settings& settings, const runtime::Placement& placement,
                    const std::function<onnx::Model()>& quantized);

}  // namespace ingot::quantization

#pragma once

#include "quantize/rounded_weight.h"
#include "quantize/sites.h"

namespace ingot::quantization {

/// By the name of the layer.
using RoundedWeights = std::map<std::string, RoundedWeight>;

/// The surveyed model with QuantizeLinear and DequantizeLinear at the sites, and with the layers'
/// weights and biases replaced.
onnx::Model insert_qdq(const Survey& survey, std::span<const Layer* const> layers,
                       const RoundedWeights& weights, const Sites& sites, const Ranges& ranges,
                       const Scheme& scheme, const std::function<bool(size_t)>& is_narrow);

}  // namespace ingot::quantization

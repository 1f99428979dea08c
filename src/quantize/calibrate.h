#pragma once

#include "quantize/sites.h"

namespace ingot::quantization {

/// At most `most` of the samples, evenly spread.
runtime::Samples spread(const runtime::Samples& samples, size_t most);

/// Runs the model in FP32 on all samples, and finds the range of each tensor. Memory does not grow
/// with their number.
Ranges calibrate(const Survey& survey, std::span<const Layer> layers, const Sites& sites,
                 const std::set<std::string>& tensors, const runtime::Samples& samples,
                 const Scheme& scheme, const runtime::Placement& placement);

}  // namespace ingot::quantization

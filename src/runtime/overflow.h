#pragma once

#include <set>

#include "onnx/model.h"

namespace ingot::runtime {

/// Runs a model in FP32 on the CPU, and gives the layers that make or read a value near or beyond
/// the range of FP16. Gives none if the model cannot be examined so.
std::set<std::string> layers_beyond_fp16(const onnx::Model& model, std::span<const Tensor> inputs,
                                         int threads);

}  // namespace ingot::runtime

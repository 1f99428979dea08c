#pragma once

#include "onnx/model.h"
#include "runtime/settings.h"

/// Telling inputs for which an 8-bit engine's grids were not made.
namespace ingot::runtime {

/// Widens `ranges` to cover the sample's float32 inputs.
void note_ranges(std::span<const Tensor> sample, std::vector<InputRange>& ranges);

/// Drops the ranges that are not finite, and those of inputs whose size no rounded tensor follows.
void keep_ranges_that_matter(const onnx::Model& quantized, std::vector<InputRange>& ranges);

/// The first range whose input is far beyond it or far too small, or null. Sees only host tensors,
/// and of a large one only a few thousand values.
const InputRange* find_stray_input(std::span<const InputRange> ranges,
                                   std::span<const Tensor> inputs);

/// Shifts and scales generated inputs that would be strays into their ranges.
void fit_to_ranges(std::span<const InputRange> ranges, std::span<const Tensor> inputs);

/// The model with its activations neither rounded nor clipped. Its weights stay as they are.
onnx::Model without_rounding(onnx::Model quantized);

}  // namespace ingot::runtime

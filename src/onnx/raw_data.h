#pragma once

#include "onnx/model.h"

/// Tensors as the bytes of a file, in which types of under 8 bits are packed.
namespace ingot::onnx {

/// The number of elements. Throws ModelError for a negative extent or more than 2^40 elements.
int64_t checked_count(std::span<const int64_t> shape);

/// Shares the memory where it can. Throws ModelError if its size does not fit the shape.
Tensor from_raw_data(ElementType type, std::vector<int64_t> shape, const SharedBytes& raw);

SharedBytes to_raw_data(const Initializer& initializer);

}  // namespace ingot::onnx

#pragma once

#include "ir/node.h"

namespace ingot::runtime {

/// The value of a constant expression of any size, from the CPU back end.
Tensor evaluate_constant(const ir::Value& value, int threads = 0);

/// A host tensor's values in another type. May share its memory.
Tensor convert(const Tensor& tensor, DType dtype, int threads = 0);

}  // namespace ingot::runtime

#pragma once

#include "ir/node.h"

namespace ingot::onnx {

/// Contracts the operands from left to right, by matrix products wherever an axis is shared.
ir::Value einsum(std::string equation, const std::vector<ir::Value>& operands);

}  // namespace ingot::onnx

#pragma once

#include "onnx/model.h"

namespace ingot::runtime {

/// Turns each node of a registered operator into the call of a new function of the model.
void expand_custom_ops(onnx::Model& model);

}  // namespace ingot::runtime

#pragma once

#include "runtime/selectors.h"

namespace ingot::runtime {

/// Stores each large F32 weight in the 16-bit type that all its layers have, if its values fit.
onnx::Model narrow_weights(onnx::Model model, const FloatTypes& types, int threads);

}  // namespace ingot::runtime

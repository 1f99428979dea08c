#pragma once

#include "onnx/op.h"

namespace ingot::onnx {

/// By the node's attributes. x and w are in ONNX's layout, as is the result.
Value convolve(const Op& op, const Value& x, const Value& w);
ir::prim::Conv conv_attributes(const Op& op, const Value& x, const Value& w);

/// `bias` may be null.
Value plus_channel_bias(const Value& x, const Value& bias);

}  // namespace ingot::onnx

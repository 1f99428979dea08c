#pragma once

#include "ir/node.h"

/// The activations that both stand alone and appear inside other operators.
namespace ingot::onnx {

ir::Value leaky_relu(const ir::Value& x, const ir::Value& slope);
ir::Value thresholded_relu(const ir::Value& x, double threshold);
ir::Value hard_sigmoid(const ir::Value& x, double alpha, double beta);
ir::Value elu(const ir::Value& x, double alpha);
ir::Value softsign(const ir::Value& x);
ir::Value softplus(const ir::Value& x);
ir::Value swish(const ir::Value& x, double alpha);

}  // namespace ingot::onnx

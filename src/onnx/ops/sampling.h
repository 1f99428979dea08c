#pragma once

#include "onnx/ops/tools.h"

/// Interpolation kernels: the weight of a sample at some distance, which is not negative.
namespace ingot::onnx {

inline Value linear_weight(const Value& distance) { return relu(like(1, distance) - distance); }

inline Value cubic_weight(const Value& distance, double a) {
  const Value& d = distance;
  const Value near = (d * (a + 2) - (a + 3)) * d * d + 1;
  const Value far = (d - 1) * (d - 2) * (d - 2) * a;
  return select(at_most(d, like(1, d)), near, select(less(d, like(2, d)), far, like(0, d)));
}

}  // namespace ingot::onnx

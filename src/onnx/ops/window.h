#pragma once

#include "onnx/ops/tools.h"

namespace ingot::onnx {

/// How a convolution's or a pool's window moves along one spatial axis.
struct WindowAxis {
  int64_t size = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t before = 0;
  int64_t after = 0;

  int64_t span() const { return (size - 1) * dilation + 1; }
};

/// From the attributes strides, dilations and pads.
std::vector<WindowAxis> explicit_window(const Op& op, const std::vector<int64_t>& kernel);
/// Also follows auto_pad, for an input x [n, c, spatial..].
std::vector<WindowAxis> sliding_window(const Op& op, const Value& x,
                                       const std::vector<int64_t>& kernel);

/// As `sliding_window`. But where auto_pad's amounts would change with the shapes, the input that
/// it gives is padded already, so that one plan serves all sizes.
std::pair<Value, std::vector<WindowAxis>> padded_window(const Op& op, const Value& x,
                                                        const std::vector<int64_t>& kernel,
                                                        double fill);

/// Pads x [n, c, spatial..] and gives [n, c, result.., kernel..].
Value windows_of(const Value& x, const std::vector<WindowAxis>& window, double fill);

}  // namespace ingot::onnx

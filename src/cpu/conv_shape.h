#pragma once

#include <array>

#include "cpu/step.h"

namespace ingot::cpu {

/// A convolution's sizes, with leading spatial axes of extent 1 added to make three.
struct ConvShape {
  struct Axis {
    int64_t input = 1;
    int64_t output = 1;
    int64_t kernel = 1;
    int64_t stride = 1;
    int64_t dilation = 1;
    int64_t pad = 0;
    int64_t pitch = 0;  // Elements between neighbours in the input.

    /// The input position that a tap reads for an output position. It may lie in the padding.
    int64_t source(int64_t position, int64_t tap) const {
      return position * stride + tap * dilation - pad;
    }
    bool holds(int64_t position) const { return position >= 0 && position < input; }
  };

  ConvShape(const Binding& binding, const plan::Conv& conv, int64_t merged_groups = 1);

  int64_t taps() const { return z.kernel * y.kernel * x.kernel; }
  int64_t pixels() const { return batch * z.output * y.output * x.output; }

  Strided input;
  int64_t batch;
  int64_t groups;
  int64_t channels;  // Of one group, as are the filters.
  int64_t filters;
  bool transposed;
  Axis z;
  Axis y;
  Axis x;
};

}  // namespace ingot::cpu

#pragma once

#include <ingot/tensor.h>

namespace ingot::vision {

/// Where the centre of one of the picture's pixels falls between two of a map's.
struct Sample {
  int low = 0, high = 0;
  float fraction = 0;
  bool seen = false;

  float blend(float at_low, float at_high) const { return at_low + fraction * (at_high - at_low); }
};

/// Planes of rows in host memory, whichever their layout.
struct Logits {
  const float* values;
  int64_t channels, height, width;
  int64_t channel_step, pixel_step;

  const float* at(int64_t y, int64_t x) const { return values + (y * width + x) * pixel_step; }
};

/// Each pixel's class, or -1 where it was not seen. Unlike a graph, this can skip the classes that
/// cannot win, which the CPU needs.
Tensor best_class_by_contenders(const Logits& logits, std::span<const Sample> rows,
                                std::span<const Sample> columns, int threads);

}  // namespace ingot::vision

#pragma once

#include <ingot/image.h>

namespace ingot::vision {

enum class Interpolation : uint8_t { Bilinear, Bicubic, Nearest };

struct Filter {
  Interpolation interpolation = Interpolation::Bilinear;
  /// True gives Pillow's result. False gives OpenCV's, to within rounding.
  bool antialias = true;
};

/// The part of one axis that is wanted: `count` pixels from `first`, once it is `scaled` long.
struct Extract {
  int64_t scaled;
  int64_t first;
  int count;
};

/// Scales a picture and cuts a window from it, without computing the rest.
Image resample(const Image& image, Extract columns, Extract rows, Filter filter, int threads);

}  // namespace ingot::vision

#pragma once

#include <ingot/image.h>

namespace ingot::vision {

enum class Interpolation : uint8_t { Bilinear, Bicubic, Nearest };

struct Filter {
  Interpolation interpolation = Interpolation::Bilinear;
  /// True gives Pillow's result. False gives OpenCV's, to within rounding.
  bool antialias = true;
};

/// How many pixels a filter blends where it is not widened.
constexpr int plain_taps(Interpolation interpolation) {
  return interpolation == Interpolation::Nearest    ? 1
         : interpolation == Interpolation::Bilinear ? 2
                                                    : 4;
}

/// Of a pixel at that distance, for a bilinear or bicubic filter.
double weight_at(double distance, Filter filter);

/// The part of one axis that is wanted: `count` pixels from `first`, once it is `scaled` long.
struct Extract {
  int64_t scaled;
  int64_t first;
  int count;
};

/// Pillow's fixed point.
constexpr int kFractionBits = 22;

/// The source pixels that make one target pixel.
struct Taps {
  int first;
  std::vector<int32_t> weights;
};

/// For each wanted pixel along an axis of `extent` pixels. They define the filters on every device.
std::vector<Taps> taps_along(int extent, Extract extract, Filter filter);

/// Scales a picture and cuts a window from it, without computing the rest.
Image resample(const Image& image, Extract columns, Extract rows, Filter filter, int threads);

}  // namespace ingot::vision

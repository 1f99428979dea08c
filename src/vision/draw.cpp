#include <fmt/ranges.h>
#include <ingot/error.h>
#include <ingot/vision.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>

#include "vision/font.h"

namespace ingot {
namespace {

using Colour = std::array<uint8_t, 3>;

constexpr Colour kBlack{0, 0, 0}, kWhite{255, 255, 255};

/// The index's bits are dealt to the channels in turn, from the top.
Colour class_colour(int32_t index) {
  if (index < 0) return kWhite;
  Colour colour{};
  for (int bit = 0; bit < 24 && index >> bit != 0; ++bit)
    colour[bit % 3] |= (index >> bit & 1) << (7 - bit / 3);
  return colour;
}

/// Grows steadily lighter, so that it reads in grey as well.
Colour ramp(float position) {
  constexpr std::array<Colour, 5> kStops{
      {{16, 16, 72}, {104, 32, 136}, {200, 64, 104}, {248, 144, 48}, {252, 248, 144}}};
  const float scaled = position * (kStops.size() - 1);
  const size_t low = std::min(static_cast<size_t>(scaled), kStops.size() - 2);
  Colour colour;
  for (size_t c = 0; c < 3; ++c) {
    colour[c] = static_cast<uint8_t>(kStops[low][c] +
                                     (scaled - low) * (kStops[low + 1][c] - kStops[low][c]));
  }
  return colour;
}

template <class T>
std::span<T> map_values(const Tensor& map, DType dtype) {
  if (map.dtype() != dtype || map.shape().size() != 2 || map.device().kind != Device::Kind::Cpu) {
    throw InputError(
        fmt::format("the map must be {} of height x width in host memory, not {} of {}",
                    name_of(dtype), name_of(map.dtype()), fmt::join(map.shape(), "x")));
  }
  return map.values<T>();
}

template <class T, class ColourOf>
Image paint(const Tensor& map, std::span<T> values, const ColourOf& colour_of) {
  Image image(map.shape()[1], map.shape()[0]);
  uint8_t* pixel = image.row(0);
  for (const T value : values) pixel = std::ranges::copy(colour_of(value), pixel).out;
  return image;
}

void fill(const Image& image, int left, int top, int width, int height, Colour colour) {
  for (int y = std::max(top, 0); y < std::min(top + height, image.height()); ++y) {
    for (ptrdiff_t x = std::max(left, 0); x < std::min(left + width, image.width()); ++x) {
      std::ranges::copy(colour, image.row(y) + 3 * x);
    }
  }
}

/// Writes on a coloured plate that stands on `bottom`, moved into the picture if need be.
void caption(const Image& image, std::string text, int left, int bottom, int dot, Colour plate) {
  // One question mark, and not one a byte, for each character outside ASCII.
  std::erase_if(text, [](uint8_t byte) { return (byte & 0xC0) == 0x80; });
  const int advance = (vision::kGlyphWidth + 1) * dot, height = (vision::kGlyphHeight + 2) * dot;
  const int width = static_cast<int>(text.size()) * advance + dot,
            top = std::max(bottom - height, 0);
  left = std::max(std::min(left, image.width() - width), 0);
  fill(image, left, top, width, height, plate);
  const Colour ink = 3 * plate[0] + 6 * plate[1] + plate[2] > 1400 ? kBlack : kWhite;
  for (const char character : text) {
    for (int y = 0; y < vision::kGlyphHeight; ++y) {
      for (int x = 0; x < vision::kGlyphWidth; ++x) {
        if (vision::glyph_covers(character, x, y))
          fill(image, left + (x + 1) * dot, top + (y + 1) * dot, dot, dot, ink);
      }
    }
    left += advance;
  }
}

}  // namespace

Image draw_segmentation(const Tensor& classes) {
  return paint(classes, map_values<int32_t>(classes, DType::I32), class_colour);
}

Image draw_overlay(const Image& picture, const Tensor& classes) {
  Image overlay = draw_segmentation(classes);
  if (overlay.pixels().shape() != picture.pixels().shape())
    throw InputError("the map and the picture differ in size");
  const uint8_t* source = picture.row(0);
  uint8_t* target = overlay.row(0);
  for (const int32_t index : classes.values<int32_t>()) {
    for (int c = 0; c < 3; ++c, ++source, ++target)
      *target = index > 0 ? (*source + *target) / 2 : *source;
  }
  return overlay;
}

Image draw_depth(const Tensor& depth) {
  const std::span<float> values = map_values<float>(depth, DType::F32);
  double lowest = std::numeric_limits<double>::infinity(), highest = -lowest;
  for (const double value : values) {
    if (!std::isfinite(value)) continue;
    lowest = std::min(lowest, value);
    highest = std::max(highest, value);
  }
  const double unit = highest > lowest ? 1 / (highest - lowest) : 0;
  return paint(depth, values, [&](float value) {
    return std::isfinite(value) ? ramp(static_cast<float>((value - lowest) * unit)) : kBlack;
  });
}

Image draw_detections(const Image& picture, std::span<const Detection> detections) {
  Image image = picture.clone();
  const int dot = 1 + std::max(image.width(), image.height()) / 640, line = dot + 1;
  for (const Detection& detection : std::views::reverse(detections)) {
    const Colour colour = class_colour(detection.class_index + 1);
    const auto edge = [&](size_t i) {
      return static_cast<int>(std::lround(
          std::fmin(std::fmax(detection.box[i], 0), i % 2 == 0 ? image.width() : image.height())));
    };
    const int left = edge(0), top = edge(1), width = edge(2) - left, height = edge(3) - top;
    for (const int y : {top, top + height - line}) fill(image, left, y, width, line, colour);
    for (const int x : {left, left + width - line}) fill(image, x, top, line, height, colour);
    const std::string name =
        detection.label.empty() ? std::to_string(detection.class_index) : detection.label;
    caption(image, fmt::format("{} {:.2f}", name, detection.score), left, top, dot, colour);
  }
  return image;
}

}  // namespace ingot

#include <fmt/ranges.h>
#include <ingot/error.h>
#include <ingot/vision.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <ranges>

#include "vision/font.h"

namespace ingot {
namespace {

using Colour = std::array<uint8_t, 3>;

constexpr Colour kBlack{0, 0, 0}, kWhite{255, 255, 255};

/// The index's bits are dealt to the channels in turn, from the top.
constexpr Colour class_colour(int32_t index) {
  if (index < 0) return kWhite;
  Colour colour{};
  for (int bit = 0; bit < 24 && index >> bit != 0; ++bit)
    colour[bit % 3] |= (index >> bit & 1) << (7 - bit / 3);
  return colour;
}

/// Grows steadily lighter, so that it reads in grey as well.
constexpr Colour ramp(float position) {
  constexpr std::array<Colour, 5> kStops{
      {{16, 16, 72}, {104, 32, 136}, {200, 64, 104}, {248, 144, 48}, {252, 248, 144}}};
  const float scaled = position * (kStops.size() - 1);
  const size_t low = std::min(static_cast<size_t>(scaled), kStops.size() - 2);
  Colour colour{};
  for (size_t c = 0; c < 3; ++c) {
    colour[c] = static_cast<uint8_t>(kStops[low][c] +
                                     (scaled - low) * (kStops[low + 1][c] - kStops[low][c]));
  }
  return colour;
}

template <size_t kSize, class ColourAt>
constexpr std::array<Colour, kSize> palette(ColourAt colour_at) {
  std::array<Colour, kSize> colours{};
  for (size_t i = 0; i < kSize; ++i) colours[i] = colour_at(static_cast<int32_t>(i));
  return colours;
}

constexpr auto kClassColours = palette<256>(class_colour);
constexpr int kRampSteps = 1024;
/// Ends in the colour of hidden pixels.
constexpr auto kRamp = palette<kRampSteps + 2>([](int step) {
  return step > kRampSteps ? kBlack : ramp(static_cast<float>(step) / kRampSteps);
});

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
  for (const T value : values) {
    std::memcpy(pixel, colour_of(value).data(), sizeof(Colour));
    pixel += sizeof(Colour);
  }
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
  Colour rare{};
  return paint(classes, map_values<int32_t>(classes, DType::I32),
               [&](int32_t index) -> const Colour& {
                 if (index >= 0 && index < std::ssize(kClassColours)) return kClassColours[index];
                 return rare = class_colour(index);
               });
}

Image draw_overlay(const Image& picture, const Tensor& classes) {
  Image overlay = draw_segmentation(classes);
  if (overlay.pixels().shape() != picture.pixels().shape())
    throw InputError("the map and the picture differ in size");
  const uint8_t* source = picture.row(0);
  uint8_t* target = overlay.row(0);
  for (const int32_t index : classes.values<int32_t>()) {
    if (index > 0) {
      for (int c = 0; c < 3; ++c) target[c] = (source[c] + target[c]) / 2;
    } else {
      std::memcpy(target, source, 3);
    }
    source += 3;
    target += 3;
  }
  return overlay;
}

Image draw_depth(const Tensor& depth) {
  const std::span<float> values = map_values<float>(depth, DType::F32);
  float lowest = std::numeric_limits<float>::infinity(), highest = -lowest;
  for (const float value : values) {
    if ((value >= lowest && value <= highest) || !std::isfinite(value)) continue;
    lowest = std::min(lowest, value);
    highest = std::max(highest, value);
  }
  // Interpolation leaves a flat map with errors in its last bits, which are no relief.
  const double range = double{highest} - lowest;
  const double unit = range > 1e-6 * std::abs(highest) ? kRampSteps / range : 0;
  return paint(depth, values, [=](float value) -> const Colour& {
    return std::isfinite(value) ? kRamp[static_cast<int>((double{value} - lowest) * unit)]
                                : kRamp.back();
  });
}

Image draw_detections(const Image& picture, std::span<const Detection> detections) {
  Image image = picture.clone();
  const int dot = 1 + std::max(image.width(), image.height()) / 640, line = dot + 1;
  const auto edges_of = [&](const Detection& detection) {
    std::array<int, 4> edges{};
    for (size_t i = 0; i < 4; ++i) {
      edges[i] = static_cast<int>(std::lround(
          std::fmin(std::fmax(detection.box[i], 0), i % 2 == 0 ? image.width() : image.height())));
    }
    return edges;
  };
  for (const Detection& detection : std::views::reverse(detections)) {
    const Colour colour = class_colour(detection.class_index + 1);
    const auto [left, top, right, bottom] = edges_of(detection);
    for (const int y : {top, bottom - line}) fill(image, left, y, right - left, line, colour);
    for (const int x : {left, right - line}) fill(image, x, top, line, bottom - top, colour);
  }
  // Afterwards, so that no line crosses a caption.
  for (const Detection& detection : std::views::reverse(detections)) {
    const std::array<int, 4> edges = edges_of(detection);
    const std::string name =
        detection.label.empty() ? std::to_string(detection.class_index) : detection.label;
    caption(image, fmt::format("{} {:.2f}", name, detection.score), edges[0], edges[1], dot,
            class_colour(detection.class_index + 1));
  }
  return image;
}

}  // namespace ingot

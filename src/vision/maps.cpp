// Brings a model's class or depth map to the size of the picture.

#include <ingot/vision.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "vision/outputs.h"

namespace ingot {
namespace {

/// An output as planes of rows, whichever its layout.
struct Map {
  Tensor floats;
  bool holds_labels = false;
  int64_t channels = 1, height = 0, width = 0;
  int64_t channel_step = 0, pixel_step = 1;

  const float* at(int64_t y, int64_t x) const {
    return static_cast<float*>(floats.data()) + (y * width + x) * pixel_step;
  }
};

/// The first output that has a height and a width.
std::optional<Map> find_map(const vision::Outputs& outputs) {
  for (const Tensor& tensor : outputs.tensors) {
    const Shape& shape = tensor.shape();
    if ((shape.size() != 2 && shape.size() != 3) || tensor.size() == 0) continue;
    Map map{vision::as_floats(tensor), !is_float(tensor.dtype())};
    const bool channels_last = shape.size() == 3 && outputs.input->channels_last() && shape[0] != 1;
    const size_t rows = shape.size() == 3 && !channels_last ? 1 : 0;
    map.height = shape[rows];
    map.width = shape[rows + 1];
    map.channels = tensor.size() / (map.height * map.width);
    map.channel_step = channels_last ? 1 : map.height * map.width;
    map.pixel_step = channels_last ? map.channels : 1;
    return map;
  }
  return std::nullopt;
}

/// Where the centre of one of the picture's pixels falls between two of the map's.
struct Sample {
  int low = 0, high = 0;
  float fraction = 0;
  bool seen = false;

  int nearest() const { return fraction < 0.5F ? low : high; }
  float blend(float at_low, float at_high) const { return at_low + fraction * (at_high - at_low); }
};

std::vector<Sample> samples_along(const vision::AxisPlacement& axis, int64_t extent) {
  const auto input = static_cast<double>(axis.input), cells = static_cast<double>(extent);
  std::vector<Sample> samples(axis.picture);
  for (int i = 0; i < axis.picture; ++i) {
    const double in_input = axis.to_input(i + 0.5);
    const double position = std::clamp(in_input * cells / input - 0.5, 0.0, cells - 1);
    const int low = static_cast<int>(position);
    samples[i] = {low, std::min(low + 1, static_cast<int>(extent) - 1),
                  static_cast<float>(position - low), in_input >= 0 && in_input <= input};
  }
  return samples;
}

float interpolate(const Map& map, const Sample& y, const Sample& x, int64_t channel = 0) {
  const auto along = [&](int row) {
    return x.blend(map.at(row, x.low)[channel * map.channel_step],
                   map.at(row, x.high)[channel * map.channel_step]);
  };
  return y.blend(along(y.low), along(y.high));
}

/// Calls `value` with the place in `map` of each pixel of the picture that the model saw.
template <class T, class Value>
Tensor for_each_pixel(DType dtype, const Map& map, const vision::Placement& placement, T hidden,
                      const Value& value) {
  Tensor result(dtype, {placement.y.picture, placement.x.picture});
  const std::vector<Sample> columns = samples_along(placement.x, map.width);
  T* target = result.values<T>().data();
  for (const Sample& y : samples_along(placement.y, map.height)) {
    for (const Sample& x : columns) *target++ = y.seen && x.seen ? value(y, x) : hidden;
  }
  return result;
}

std::vector<int32_t> best_classes(const Map& map) {
  std::vector<int32_t> best(map.height * map.width);
  std::vector<float> highest(best.size(), -std::numeric_limits<float>::infinity());
  for (int32_t channel = 0; channel < map.channels; ++channel) {
    const float* plane = map.at(0, 0) + channel * map.channel_step;
    for (int64_t i = 0; i < std::ssize(best); ++i) {
      if (plane[i * map.pixel_step] > highest[i]) {
        highest[i] = plane[i * map.pixel_step];
        best[i] = channel;
      }
    }
  }
  return best;
}

}  // namespace

Tensor Prediction::segmentation() const {
  const std::optional<Map> map = find_map(*outputs_);
  if (!map || (map->holds_labels && map->channels != 1)) {
    outputs_->refuse("segment", "logits of N x classes x H x W, or integer labels of N x H x W");
  }
  const auto classes = [&](const auto& value) {
    return for_each_pixel<int32_t>(DType::I32, *map, outputs_->placement, -1, value);
  };
  if (map->holds_labels) {
    return classes([&](const Sample& y, const Sample& x) {
      return static_cast<int32_t>(*map->at(y.nearest(), x.nearest()));
    });
  }
  if (map->channels == 1) {
    const auto [lowest, highest] = std::ranges::minmax(map->floats.values<float>());
    const float threshold = lowest >= 0 && highest <= 1 ? 0.5F : 0;
    return classes([&](const Sample& y, const Sample& x) {
      return interpolate(*map, y, x) > threshold ? 1 : 0;
    });
  }
  const std::vector<int32_t> best = best_classes(*map);
  return classes([&](const Sample& y, const Sample& x) {
    // A class that wins at all four corners wins between them, so few pixels need the logits.
    const int32_t *above = &best[y.low * map->width], *below = &best[y.high * map->width];
    int32_t winner = above[x.low];
    if (winner == above[x.high] && winner == below[x.low] && winner == below[x.high]) return winner;
    float highest = -std::numeric_limits<float>::infinity();
    for (int32_t channel = 0; channel < map->channels; ++channel) {
      if (const float logit = interpolate(*map, y, x, channel); logit > highest) {
        highest = logit;
        winner = channel;
      }
    }
    return winner;
  });
}

Tensor Prediction::depth() const {
  const std::optional<Map> map = find_map(*outputs_);
  if (!map || map->holds_labels || map->channels != 1)
    outputs_->refuse("depth", "a float output of N x H x W or N x 1 x H x W");
  return for_each_pixel(DType::F32, *map, outputs_->placement,
                        std::numeric_limits<float>::quiet_NaN(),
                        [&](const Sample& y, const Sample& x) { return interpolate(*map, y, x); });
}

}  // namespace ingot

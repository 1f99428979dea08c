// Brings a model's class or depth map to the size of the picture.

#include <ingot/vision.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "vision/bands.h"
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

/// Interpolates one plane, a row of the picture at a time.
class Interpolator {
 public:
  explicit Interpolator(const Map& map) : map_(map), row_(map.width) {}

  void start_row(const Sample& y) {
    const float *above = map_.at(y.low, 0), *below = map_.at(y.high, 0);
    for (int64_t x = 0; x < map_.width; ++x) row_[x] = y.blend(above[x], below[x]);
  }
  float operator()(const Sample& x) const { return x.blend(row_[x.low], row_[x.high]); }

 private:
  const Map& map_;
  std::vector<float> row_;
};

struct Foreground : Interpolator {
  float threshold;

  int32_t operator()(const Sample& x) const {
    return Interpolator::operator()(x) > threshold ? 1 : 0;
  }
};

struct NearestLabel {
  const Map& map;
  const float* row = nullptr;

  void start_row(const Sample& y) { row = map.at(y.nearest(), 0); }
  int32_t operator()(const Sample& x) const { return static_cast<int32_t>(row[x.nearest()]); }
};

/// The class whose interpolated logit is highest. Between four of the map's pixels, only a class
/// that no other beats at all four can win, and those are few.
class BestClass {
 public:
  BestClass(const Map& map, std::span<const int32_t> best)
      : map_(map), best_(best), cells_(map.width) {}

  void start_row(const Sample& y) { y_ = y; }

  int32_t operator()(const Sample& x) {
    Cell& cell = cells_[x.low];
    if (cell.row != y_.low) find_contenders(cell, x);
    int32_t winner = cell.contenders[0].index;
    if (cell.contenders.size() == 1) return winner;
    float highest = -std::numeric_limits<float>::infinity();
    for (const auto& [index, at] : cell.contenders) {
      if (const float logit = y_.blend(x.blend(at[0], at[1]), x.blend(at[2], at[3]));
          logit > highest) {
        highest = logit;
        winner = index;
      }
    }
    return winner;
  }

 private:
  struct Contender {
    int32_t index;
    std::array<float, 4> corners;
  };
  struct Cell {
    int row = -1;
    std::vector<Contender> contenders;
  };

  void find_contenders(Cell& cell, const Sample& x) const {
    const int64_t above = y_.low * map_.width, below = y_.high * map_.width;
    const std::array places{above + x.low, above + x.high, below + x.low, below + x.high};
    cell.row = y_.low;
    cell.contenders.clear();
    if (std::ranges::all_of(places, [&](int64_t at) { return best_[at] == best_[places[0]]; })) {
      cell.contenders.push_back({best_[places[0]]});
      return;
    }
    const auto logits = [&](int32_t index) {
      const float* plane = map_.at(0, 0) + index * map_.channel_step;
      std::array<float, 4> corners;
      std::ranges::transform(places, corners.begin(),
                             [&](int64_t at) { return plane[at * map_.pixel_step]; });
      return corners;
    };
    std::array<std::array<float, 4>, 4> winners;
    std::ranges::transform(places, winners.begin(), [&](int64_t at) { return logits(best_[at]); });
    for (int32_t index = 0; index < map_.channels; ++index) {
      const std::array<float, 4> corners = logits(index);
      const auto beats = [&](const auto& winner) {
        return std::ranges::equal(winner, corners, std::greater());
      };
      if (std::ranges::none_of(winners, beats)) cell.contenders.push_back({index, corners});
    }
  }

  const Map& map_;
  std::span<const int32_t> best_;
  std::vector<Cell> cells_;
  Sample y_;
};

/// The picture's map, with the value that a copy of `reader` gives each pixel that the model saw.
template <class T, class Reader>
Tensor for_each_pixel(DType dtype, const Map& map, const vision::Outputs& outputs, T hidden,
                      const Reader& reader) {
  const std::vector<Sample> rows = samples_along(outputs.placement.y, map.height);
  const std::vector<Sample> columns = samples_along(outputs.placement.x, map.width);
  Tensor result(dtype, {std::ssize(rows), std::ssize(columns)});
  vision::for_each_band(outputs.placement.y.picture, outputs.threads, [&](int first, int end) {
    Reader read = reader;
    T* target = result.values<T>().data() + first * columns.size();
    for (const Sample y : std::span(rows).subspan(first, end - first)) {
      read.start_row(y);
      for (const Sample& x : columns) *target++ = y.seen && x.seen ? read(x) : hidden;
    }
  });
  return result;
}

std::vector<int32_t> best_classes(const Map& map, int threads) {
  std::vector<int32_t> best(map.height * map.width);
  vision::for_each_band(static_cast<int>(map.height), threads, [&](int first, int end) {
    const int64_t width = map.width, step = map.pixel_step;
    std::vector<float> highest(width);
    for (int y = first; y < end; ++y) {
      std::ranges::fill(highest, -std::numeric_limits<float>::infinity());
      int32_t* winners = &best[y * width];
      for (int32_t channel = 0; channel < map.channels; ++channel) {
        const float* row = map.at(y, 0) + channel * map.channel_step;
        for (int64_t x = 0; x < width; ++x) {
          const float logit = row[x * step];
          winners[x] = logit > highest[x] ? channel : winners[x];
          highest[x] = std::max(highest[x], logit);
        }
      }
    }
  });
  return best;
}

}  // namespace

Tensor Prediction::segmentation() const {
  const std::optional<Map> map = find_map(*outputs_);
  if (!map || (map->holds_labels && map->channels != 1)) {
    outputs_->refuse("segment", "logits of N x classes x H x W, or integer labels of N x H x W");
  }
  const auto classes = [&](const auto& reader) {
    return for_each_pixel<int32_t>(DType::I32, *map, *outputs_, -1, reader);
  };
  if (map->holds_labels) return classes(NearestLabel{*map});
  if (map->channels > 1) return classes(BestClass(*map, best_classes(*map, outputs_->threads)));
  const auto [lowest, highest] = std::ranges::minmax(map->floats.values<float>());
  return classes(Foreground{Interpolator(*map), lowest >= 0 && highest <= 1 ? 0.5F : 0});
}

Tensor Prediction::depth() const {
  const std::optional<Map> map = find_map(*outputs_);
  if (!map || map->holds_labels || map->channels != 1)
    outputs_->refuse("depth", "a float output of N x H x W or N x 1 x H x W");
  return for_each_pixel(DType::F32, *map, *outputs_, std::numeric_limits<float>::quiet_NaN(),
                        Interpolator(*map));
}

}  // namespace ingot

#include "vision/best_class.h"

#include <algorithm>
#include <limits>

#include "vision/bands.h"

namespace ingot::vision {
namespace {

/// The class whose interpolated logit is highest. Between four of the map's pixels, only a class
/// that no other beats at all four can win, and those are few.
class BestClass {
 public:
  BestClass(const Logits& map, std::span<const int32_t> best)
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

  const Logits& map_;
  std::span<const int32_t> best_;
  std::vector<Cell> cells_;
  Sample y_;
};

std::vector<int32_t> best_classes(const Logits& map, int threads) {
  std::vector<int32_t> best(map.height * map.width);
  for_each_band(static_cast<int>(map.height), threads, [&](int first, int end) {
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

Tensor best_class_by_contenders(const Logits& logits, std::span<const Sample> rows,
                                std::span<const Sample> columns, int threads) {
  const std::vector<int32_t> best = best_classes(logits, threads);
  Tensor result(DType::I32, {std::ssize(rows), std::ssize(columns)});
  for_each_band(static_cast<int>(rows.size()), threads, [&](int first, int end) {
    BestClass read(logits, best);
    int32_t* target = result.values<int32_t>().data() + first * columns.size();
    for (const Sample y : rows.subspan(first, end - first)) {
      read.start_row(y);
      for (const Sample& x : columns) *target++ = y.seen && x.seen ? read(x) : -1;
    }
  });
  return result;
}

}  // namespace ingot::vision

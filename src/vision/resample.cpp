#include "vision/resample.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "vision/bands.h"

namespace ingot::vision {
namespace {

Taps taps_for(int64_t position, double step, int extent, Filter filter) {
  const double centre = (static_cast<double>(position) + 0.5) * step;
  if (filter.interpolation == Interpolation::Nearest) {
    const double source = filter.antialias ? centre : static_cast<double>(position) * step;
    return {std::min(static_cast<int>(source), extent - 1), {1 << kFractionBits}};
  }
  const double width = filter.antialias ? std::max(step, 1.0) : 1.0;
  const double reach = width * (filter.interpolation == Interpolation::Bicubic ? 2 : 1);
  const int begin = static_cast<int>(std::floor(centre - reach + 0.5));
  const int end = static_cast<int>(std::floor(centre + reach + 0.5));
  const int first = std::max(begin, 0), last = std::min(end, extent) - 1;
  std::vector<double> weights(last - first + 1);
  for (int i = begin; i < end; ++i) {
    // Beyond the edge, Pillow leaves pixels out and OpenCV repeats the last one.
    const int source = std::clamp(i, first, last);
    if (source == i || !filter.antialias)
      weights[source - first] += weight_at((i + 0.5 - centre) / width, filter);
  }
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  Taps taps{first, std::vector<int32_t>(weights.size())};
  std::ranges::transform(weights, taps.weights.begin(), [&](double weight) {
    return static_cast<int32_t>(std::lround(weight / total * (1 << kFractionBits)));
  });
  return taps;
}

/// What lies between the two passes. Pillow rounds to levels there. OpenCV keeps fractions and a
/// cubic's overshoot.
struct Between {
  int fraction_bits;
  int lowest;
  int highest;
};

/// Works on four samples a pixel, so `wide` and `sums` are each one longer than their row.
[[gnu::target_clones("avx2", "default")]] void resample_row(
    const uint8_t* __restrict source, std::span<const Taps> columns, Between between,
    std::span<int32_t> wide, std::span<int32_t> sums, int16_t* __restrict target) {
  using Lanes [[gnu::vector_size(16)]] = int32_t;
  const int shift = kFractionBits - between.fraction_bits;
  std::copy_n(source, wide.size() - 1, wide.begin());
  int32_t* next = sums.data();
  for (const Taps& taps : columns) {
    const int32_t* pixel = &wide[size_t{3} * taps.first];
    Lanes sum = Lanes{} + (1 << (shift - 1));
    for (const int32_t weight : taps.weights) {
      Lanes samples;
      std::memcpy(&samples, pixel, sizeof samples);
      sum += weight * samples;
      pixel += 3;
    }
    std::memcpy(next, &sum, sizeof sum);
    next += 3;
  }
  std::transform(sums.data(), next, target, [=](int32_t sum) {
    return std::min(std::max(sum >> shift, between.lowest), between.highest);
  });
}

[[gnu::target_clones("avx2", "default")]] void blend_rows(const int16_t* __restrict source,
                                                          std::span<const int32_t> weights,
                                                          int fraction_bits,
                                                          std::span<int32_t> sums,
                                                          uint8_t* __restrict target) {
  std::ranges::fill(sums, 1 << (kFractionBits - 1));
  for (const int32_t weight : weights) {
    for (int32_t& sum : sums) sum += (weight >> fraction_bits) * *source++;
  }
  std::ranges::transform(sums, target,
                         [](int32_t sum) { return std::clamp(sum >> kFractionBits, 0, 255); });
}

/// Writes one row of the result for each of `down`. Columns go first, as in Pillow.
void resample_band(const Image& image, std::span<const Taps> across, std::span<const Taps> down,
                   Between between, uint8_t* target) {
  const size_t samples = 3 * across.size();
  const int top = down.front().first;
  const size_t rows = down.back().first + down.back().weights.size() - top;
  const auto narrowed = std::make_unique_for_overwrite<int16_t[]>(rows * samples);
  const auto narrowed_row = [&](int row) { return &narrowed[(row - top) * samples]; };
  std::vector<int32_t> wide(size_t{3} * image.width() + 1), sums(samples + 1);
  int next = top;
  for (const Taps& taps : down) {
    // Without antialiasing, most rows of a large picture are never read.
    for (next = std::max(next, taps.first); next < taps.first + std::ssize(taps.weights); ++next) {
      resample_row(image.row(next), across, between, wide, sums, narrowed_row(next));
    }
    blend_rows(narrowed_row(taps.first), taps.weights, between.fraction_bits,
               std::span(sums).first(samples), target);
    target += samples;
  }
}

}  // namespace

double weight_at(double distance, Filter filter) {
  const double x = std::abs(distance);
  if (filter.interpolation == Interpolation::Bilinear) return std::max(1 - x, 0.0);
  const double a = filter.antialias ? -0.5 : -0.75;
  if (x < 1) return ((a + 2) * x - (a + 3)) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * a : 0;
}

std::vector<Taps> taps_along(int extent, Extract extract, Filter filter) {
  const double step = extent / static_cast<double>(extract.scaled);
  if (extract.scaled == extent) filter.interpolation = Interpolation::Nearest;
  std::vector<Taps> taps(extract.count);
  for (int i = 0; i < extract.count; ++i)
    taps[i] = taps_for(extract.first + i, step, extent, filter);
  return taps;
}

Image resample(const Image& image, Extract columns, Extract rows, Filter filter, int threads) {
  const auto keeps = [](Extract extract, int extent) {
    return extract.scaled == extent && extract.count == extent;
  };
  if (keeps(columns, image.width()) && keeps(rows, image.height())) return image;

  const std::vector<Taps> across = taps_along(image.width(), columns, filter);
  const std::vector<Taps> down = taps_along(image.height(), rows, filter);
  const Between between = filter.antialias ? Between{0, 0, 255} : Between{6, INT16_MIN, INT16_MAX};
  Image result(columns.count, rows.count);
  for_each_band(rows.count, threads, [&](int first, int end) {
    resample_band(image, across, std::span(down).subspan(first, end - first), between,
                  result.row(first));
  });
  return result;
}

}  // namespace ingot::vision

#include "quantize/histogram.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace ingot::quantization {
namespace {

constexpr float kLeastReach = 0x1p-60F;
constexpr float kLargest = 0x1p100F;
constexpr int kShrinkSteps = 32;
constexpr float kShrinkStep = 0.93F;

/// Clipped values all err in one direction, so their errors add up where rounding errors cancel.
constexpr double kClipCost = 4;

Range ends_of(const Grid& grid) {
  const auto zero = static_cast<float>(grid.zero_point);
  return {(lowest_level(grid.type) - zero) * grid.scale,
          (highest_level(grid.type) - zero) * grid.scale};
}

/// The range of the least cost among ever smaller ones. A symmetric range stays so.
template <class Cost>
Range shrink(Range whole, const Cost& cost) {
  Range best = whole;
  double least = cost(best);
  const auto try_steps = [&](float low_step, float high_step) {
    Range range = best;
    for (int step = 0; step < kShrinkSteps; ++step) {
      range = {range.low * low_step, range.high * high_step};
      if (const double found = cost(range); found < least) {
        best = range;
        least = found;
      }
    }
  };
  if (whole.is_symmetric()) {
    try_steps(kShrinkStep, kShrinkStep);
  } else {
    if (whole.high > 0) try_steps(1, kShrinkStep);
    if (whole.low < 0) try_steps(kShrinkStep, 1);
  }
  return best;
}

}  // namespace

void Histogram::reach_out(float magnitude) {
  if (reach_ == 0) reach_ = round_up_to_power_of_two(magnitude);
  for (; reach_ <= magnitude; reach_ *= 2) {
    for (std::vector<double>* bins : {&counts_, &influence_}) {
      std::vector<double> merged(kBins);
      for (int bin = 0; bin < kBins; ++bin) merged[kBins / 4 + bin / 2] += (*bins)[bin];
      *bins = std::move(merged);
    }
  }
}

void Histogram::add(std::span<const float> values, std::span<const double> gains, double count) {
  Range seen = seen_;
  for (const float value : values) {
    const float usable = std::abs(value) < kLargest ? value : 0;
    seen = {std::min(seen.low, usable), std::max(seen.high, usable)};
  }
  seen_ = seen;
  reach_out(std::max(seen.reach(), kLeastReach));
  const float reach = reach_;
  const float bins_per_unit = kBins / (2 * reach);
  for (size_t row = 0; row < values.size(); row += gains.size()) {
    for (size_t channel = 0; channel < gains.size(); ++channel) {
      const float value = values[row + channel];
      // Every grid holds zero exactly, so zeros tell nothing.
      if (value == 0 || !(std::abs(value) < reach)) continue;
      const int bin = std::min(static_cast<int>((value + reach) * bins_per_unit), kBins - 1);
      counts_[bin] += count;
      influence_[bin] += count * gains[channel];
    }
  }
}

double Histogram::squared_error(std::span<const double> weights, const Grid& grid,
                                double clip_cost) const {
  const Range ends = ends_of(grid);
  const double rounding = static_cast<double>(grid.scale) * grid.scale / 12;
  double error = 0;
  for (int bin = 0; bin < kBins; ++bin) {
    if (weights[bin] == 0) continue;
    const double value = value_at(bin);
    const double clipped = value - std::clamp<double>(value, ends.low, ends.high);
    error += weights[bin] * (std::min(rounding, value * value) + clip_cost * clipped * clipped);
  }
  return error;
}

Range Histogram::percentile_range(double share_outside) const {
  const double allowed = share_outside * std::reduce(counts_.begin(), counts_.end());
  const auto edge = [&](int bin, int step) {
    for (double outside = counts_[bin]; outside <= allowed && bin != kBins / 2;
         outside += counts_[bin]) {
      bin += step;
    }
    return static_cast<float>(value_at(bin - step));
  };
  return {std::clamp(edge(0, 1), seen_.low, 0.0F),
          std::clamp(edge(kBins - 1, -1), 0.0F, seen_.high)};
}

/// Kullback-Leibler, from the clipped distribution to what the levels keep of the unclipped one.
double Histogram::divergence(const Grid& grid) const {
  struct Level {
    double count = 0;
    double bins = 0;
  };
  const Range ends = ends_of(grid);
  const auto bin_of = [&](float value) {
    return static_cast<int>(std::clamp((value / reach_ + 1) * kBins / 2, 0.0F, kBins - 1.0F));
  };
  const int first = bin_of(ends.low);
  const int last = bin_of(ends.high);
  std::vector<double> clipped(counts_.begin() + first, counts_.begin() + last + 1);
  const double inside = std::reduce(clipped.begin(), clipped.end());
  clipped.front() += std::reduce(counts_.begin(), counts_.begin() + first);
  clipped.back() += std::reduce(counts_.begin() + last + 1, counts_.end());
  const double total = std::reduce(clipped.begin(), clipped.end());

  constexpr int kLevels = 256;
  std::vector<Level> levels(kLevels);
  const auto level_of = [&](int bin) -> Level& {
    return levels[(bin - first) * kLevels / (last + 1 - first)];
  };
  for (int bin = first; bin <= last; ++bin) {
    level_of(bin).count += counts_[bin];
    level_of(bin).bins += clipped[bin - first] > 0 ? 1 : 0;
  }
  double sum = 0;
  for (int bin = first; bin <= last; ++bin) {
    const double wanted = clipped[bin - first] / total;
    if (!(wanted > 0)) continue;
    const double kept = std::max(level_of(bin).count, 1.0) / level_of(bin).bins / (inside + 1);
    sum += wanted * std::log(wanted / kept);
  }
  return sum;
}

Range Histogram::entropy_range(const Scheme& scheme, Range whole) const {
  return shrink(whole, [&](Range range) { return divergence(scheme.grid(range)); });
}

Range Histogram::least_squares_range(const Scheme& scheme, Range whole, double clip_cost) const {
  return shrink(whole,
                [&](Range range) { return squared_error(counts_, scheme.grid(range), clip_cost); });
}

Choice Histogram::best_range(const Scheme& scheme, bool symmetric) const {
  const auto shaped = [&](Range range) { return symmetric ? range.symmetric() : range; };
  const Range whole = shaped(seen_);
  // Sixteen bits, or an exponent, leave little to gain by clipping.
  if (scheme.format != Format::Int8 || whole.reach() == 0) return {whole, "min-max"};
  std::vector<Choice> choices = {{whole, "min-max"},
                                 {shaped(percentile_range(1e-5)), "percentile"},
                                 {shaped(percentile_range(1e-4)), "percentile"},
                                 {entropy_range(scheme, whole), "entropy"},
                                 {least_squares_range(scheme, whole, kClipCost), "least squares"}};
  for (Choice& choice : choices) {
    choice.error = squared_error(influence_, scheme.grid(choice.range), kClipCost);
  }
  return std::ranges::min(choices, {}, &Choice::error);
}

}  // namespace ingot::quantization

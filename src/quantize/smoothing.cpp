#include "quantize/smoothing.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace ingot::quantization {
namespace {

constexpr double kLevels = 127;

float factor_at(std::span<const float> factors, size_t channel) {
  return factors.empty() ? 1 : factors[channel];
}

float finite_or_zero(float value) { return std::isfinite(value) ? value : 0; }

/// Of rounding to the levels that span `reach`.
double squared_error_within(double reach) { return reach * reach / (kLevels * kLevels * 12); }

}  // namespace

void ChannelStatistics::add(const Glimpse& glimpse) {
  const size_t channels = glimpse.channels();
  reaches_.resize(channels);
  sums_.resize(channels);
  squares_.resize(channels);
  const std::span<const float> extremes = glimpse.extremes();
  for (size_t i = 0; i < extremes.size(); ++i) {
    float& reach = reaches_[i % channels];
    reach = std::max(reach, std::abs(finite_or_zero(extremes[i])));
  }
  const std::span<const float> rows = glimpse.rows();
  for (size_t row = 0; row < rows.size(); row += channels) {
    for (size_t c = 0; c < channels; ++c) {
      const double value = finite_or_zero(rows[row + c]);
      squares_[c] += glimpse.count * value * value;
      sums_[c] += glimpse.count * finite_or_zero(glimpse.means()[c]);
    }
    ++drawn_rows_;
    all_rows_ += glimpse.count;
  }
}

std::vector<float> ChannelStatistics::means() const {
  std::vector<float> means;
  for (const double sum : sums_) means.push_back(static_cast<float>(sum / all_rows_));
  return means;
}

std::vector<double> ChannelStatistics::variances() const {
  std::vector<double> variances;
  for (size_t c = 0; c < sums_.size(); ++c) {
    variances.push_back(std::max(squares_[c] - sums_[c] * sums_[c] / all_rows_, 0.0) / all_rows_);
  }
  return variances;
}

void WeightSketch::add(const Weight& weight) {
  constexpr int64_t kMostOutputs = 128;
  const Shape& shape = weight.values.shape();
  const int64_t taps = element_count({shape.begin() + 2, shape.end()});
  const int64_t output_stride = weight.output_axis == 0 ? shape[1] * taps : taps;
  const int64_t channel_stride = weight.output_axis == 0 ? taps : shape[1] * taps;
  const int64_t count = std::min(weight.outputs(), kMostOutputs);
  const double share = static_cast<double>(weight.outputs()) / static_cast<double>(count);
  const float* values = weight.values.values<const float>().data();
  for (int64_t i = 0; i < count; ++i) {
    Output& output = outputs_.emplace_back(
        Output{std::vector<float>(gains_.size()), share * static_cast<double>(taps)});
    const float* next = values + i * weight.outputs() / count * output_stride;
    for (int64_t c = 0; c < std::ssize(gains_); ++c) {
      for (const float value : std::span(next + c * channel_stride, taps)) {
        output.peaks[c] = std::max(output.peaks[c], std::abs(value));
        gains_[c] += share * value * value;
      }
    }
  }
}

std::vector<double> WeightSketch::gains(std::span<const float> factors) const {
  std::vector<double> gains = gains_;
  if (outputs_.empty()) std::ranges::fill(gains, 1);
  for (size_t c = 0; c < factors.size(); ++c) gains[c] *= factors[c] * factors[c];
  return gains;
}

double WeightSketch::rounding_error(std::span<const double> variances,
                                    std::span<const float> factors) const {
  double energy = 0;
  for (size_t c = 0; c < variances.size(); ++c) {
    energy += variances[c] / (factor_at(factors, c) * factor_at(factors, c));
  }
  double error = 0;
  for (const Output& output : outputs_) {
    float reach = 0;
    for (size_t c = 0; c < output.peaks.size(); ++c) {
      reach = std::max(reach, output.peaks[c] * factor_at(factors, c));
    }
    error += output.terms * squared_error_within(reach);
  }
  return energy * error;
}

std::vector<float> propose_factors(const ChannelStatistics& statistics,
                                   const WeightSketch& weights) {
  const std::span<const float> reaches = statistics.reaches();
  const std::vector<double> variances = statistics.variances();
  const auto error_with = [&](std::span<const float> factors) {
    float reach = 0;
    for (size_t c = 0; c < reaches.size(); ++c) {
      reach = std::max(reach, reaches[c] / factor_at(factors, c));
    }
    const std::vector<double> gains = weights.gains(factors);
    return squared_error_within(reach) * std::reduce(gains.begin(), gains.end()) +
           weights.rounding_error(variances, factors);
  };
  // No channel is enlarged: one that was quiet in these samples need not be so in others.
  std::vector<float> sorted(reaches.begin(), reaches.end());
  std::erase(sorted, 0.0F);
  if (sorted.empty()) return {};
  std::ranges::sort(sorted);
  const float usual = sorted[sorted.size() / 2];

  constexpr double kWorthwhile = 0.7;
  std::vector<float> best;
  double least = kWorthwhile * error_with({});
  for (const float strength : {0.25F, 0.5F, 0.75F, 1.0F}) {
    std::vector<float> factors;
    for (const float reach : reaches) {
      factors.push_back(std::pow(std::max(reach / usual, 1.0F), strength));
    }
    if (const double error = error_with(factors); error < least) {
      least = error;
      best = std::move(factors);
    }
  }
  return best;
}

}  // namespace ingot::quantization

#pragma once

#include "quantize/layers.h"
#include "quantize/observer.h"

/// Moving the size of an activation's outlier channels into the weights that meet them.
namespace ingot::quantization {

/// The statistics of each channel of an activation. Ignores values that are not finite.
class ChannelStatistics {
 public:
  void add(const Glimpse& glimpse);

  size_t drawn_rows() const { return drawn_rows_; }
  /// The rows of the tensor that the drawn ones stand for.
  double all_rows() const { return all_rows_; }
  std::span<const float> reaches() const { return reaches_; }
  std::vector<float> means() const;
  std::vector<double> variances() const;

 private:
  std::vector<float> reaches_;
  std::vector<double> sums_;
  std::vector<double> squares_;  // Estimated from the drawn rows.
  size_t drawn_rows_ = 0;
  double all_rows_ = 0;
};

/// Some output channels of the weights that read one activation: enough to tell how errors in
/// either operand reach the results. `factors` are as in `Calibrated`, and may be empty.
class WeightSketch {
 public:
  explicit WeightSketch(size_t channels) : gains_(channels) {}

  void add(const Weight& weight);
  /// For each channel: the sum of its squared weights.
  std::vector<double> gains(std::span<const float> factors) const;
  /// The squared error that rounding the weights adds to one row of results.
  double rounding_error(std::span<const double> variances, std::span<const float> factors) const;

 private:
  struct Output {
    std::vector<float> peaks;  // For each channel.
    double terms = 0;          // Of each channel, times the outputs that this one stands for.
  };
  std::vector<Output> outputs_;
  std::vector<double> gains_;
};

/// The factors that promise the least error, or none if they promise little.
std::vector<float> propose_factors(const ChannelStatistics& statistics,
                                   const WeightSketch& weights);

}  // namespace ingot::quantization

#pragma once

#include "quantize/ranges.h"

namespace ingot::quantization {

/// A range, the method that proposed it, and the error that its grid makes.
struct Choice {
  Range range;
  std::string_view method;
  double error = 0;
};

/// Takes any number of values in fixed memory. Ignores those that are not finite.
class Histogram {
 public:
  /// `values` are rows of channels, of which each stands for `count` rows. An error in a channel
  /// reaches the readers' results `gains[channel]` times as large, in the square.
  void add(std::span<const float> values, std::span<const double> gains, double count);

  Range seen() const { return seen_; }
  /// Of the ranges that min-max, a percentile, entropy and least squares propose, the one that
  /// adds the least error to the readers' results.
  Choice best_range(const Scheme& scheme, bool symmetric) const;

 private:
  static constexpr int kBins = 8192;

  void reach_out(float magnitude);
  double value_at(int bin) const { return (2 * (bin + 0.5) / kBins - 1) * reach_; }
  double squared_error(std::span<const double> weights, const Grid& grid, double clip_cost) const;
  Range percentile_range(double share_outside) const;
  Range entropy_range(const Scheme& scheme, Range whole) const;
  double divergence(const Grid& grid) const;
  Range least_squares_range(const Scheme& scheme, Range whole, double clip_cost) const;

  Range seen_;
  float reach_ = 0;  // The bins divide [-reach_, reach_), and it doubles as needed.
  std::vector<double> counts_ = std::vector<double>(kBins);
  std::vector<double> influence_ = std::vector<double>(kBins);  // Counts times gains.
};

}  // namespace ingot::quantization

#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

/// The values that activations take, and the grids of integers that stand for them.
namespace ingot::quantization {

/// Always includes zero.
struct Range {
  float low = 0;
  float high = 0;
};

using Ranges = std::map<std::string, Range>;

/// A value is `(level - zero_point) * scale`.
struct Grid {
  float scale = 1;
  int zero_point = 0;
};

struct Scheme {
  int bits = 8;
  bool symmetric = false;
  bool power_of_two = false;

  int lowest() const { return symmetric ? -(1 << (bits - 1)) : 0; }
  int highest() const { return lowest() + (1 << bits) - 1; }
  Grid grid(Range range) const;
};

/// Takes any number of values in fixed memory. Ignores those that are not finite.
class Histogram {
 public:
  void add(std::span<const float> values);
  /// The range whose grid has the least squared error: the whole one, or one that clips outliers.
  Range best_range(const Scheme& scheme) const;

 private:
  double squared_error(const Scheme& scheme, Range range) const;

  static constexpr int kBins = 8192;
  Range seen_;
  float reach_ = 0;  // The bins divide [-reach_, reach_), and it doubles as needed.
  std::vector<double> counts_ = std::vector<double>(kBins);
};

/// Reads Ingot's calibration cache or TensorRT's. Throws InputError, naming the line.
Ranges read_ranges(const std::filesystem::path& file);
void write_ranges(const std::filesystem::path& file, const Ranges& ranges);
void write_tensorrt_cache(const std::filesystem::path& file, const Ranges& ranges);

}  // namespace ingot::quantization

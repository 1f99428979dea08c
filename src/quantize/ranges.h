#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "onnx/element_type.h"

/// The values that activations take, and the grids of levels that stand for them.
namespace ingot::quantization {

/// Always includes zero.
struct Range {
  float low = 0;
  float high = 0;

  float reach() const { return std::max(-low, high); }
  Range symmetric() const { return {-reach(), reach()}; }
  bool is_symmetric() const { return low < 0 && low == -high; }
};

/// A value is `(level - zero_point) * scale`.
struct Grid {
  onnx::ElementType type = onnx::ElementType::U8;
  float scale = 1;
  int zero_point = 0;
};

enum class Format : uint8_t { Int8, Int16, Fp8 };

/// What runs the quantised model.
enum class Consumer : uint8_t { Cpu, Gpu, OtherCompiler };

struct Scheme {
  Format format = Format::Int8;
  Consumer consumer = Consumer::OtherCompiler;
  bool symmetric = false;
  bool power_of_two = false;

  bool is_for_engine() const { return consumer != Consumer::OtherCompiler; }
  onnx::ElementType weight_type() const;
  /// In an engine, a symmetric range gets signed levels, and any other unsigned ones.
  Grid grid(Range range) const;
};

float lowest_level(onnx::ElementType type);
float highest_level(onnx::ElementType type);

/// The least power of two that is no smaller.
float round_up_to_power_of_two(float scale);

/// What calibration found out about one activation.
struct Calibrated {
  Range range;
  /// If there are any, each channel is divided by its factor before it is rounded, and the weights
  /// that meet it are multiplied by that.
  std::vector<float> factors;
  Range smoothed_range;

  // TensorRT's caches hold neither of these.
  std::vector<float> channel_means;
  /// The squared error that rounding adds to its readers' results, as a share of their energy.
  float noise = 0;
};

using Ranges = std::map<std::string, Calibrated>;

}  // namespace ingot::quantization

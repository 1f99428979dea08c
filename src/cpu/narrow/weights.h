#pragma once

#include "cpu/conv_shape.h"
#include "cpu/narrow/loops.h"
#include "cpu/narrow/multiplier.h"
#include "cpu/narrow/narrow.h"

namespace ingot::cpu::narrow {

/// Columns that are multiplied and finished at once.
constexpr int64_t kBlockColumns = 64;

struct Weights {
  /// Null for a depthwise convolution, whose data is F32 [tap][padded channel].
  const Multiplier* multiplier = nullptr;
  /// With it, the data has each block of columns' panels for every point. Without, each group's.
  const IntegerWinograd* winograd = nullptr;
  int64_t steps = 0;
  std::shared_ptr<const std::byte> data;
  /// For each group's padded columns: what takes back the 128 that signed levels gain, or 0.
  std::vector<int32_t> starts;
  std::vector<int32_t> sums;  // Of each of those columns' integer weights.
  bool are_small = false;

  int64_t column_bytes() const { return steps * multiplier->terms() * multiplier->weight_bytes(); }
  int64_t padded(int64_t columns) const {
    return round_up(columns, multiplier ? multiplier->lanes : kBlockColumns);
  }
};

/// A MatMul counts as a convolution along its rows, with one tap.
ConvShape shape_of(const Binding& binding);

/// The first operand in memory.
struct Input {
  Input(const Binding& binding, const ConvShape& shape);

  const std::byte* data(const Frame& frame) const {
    return static_cast<const std::byte*>(frame.buffers[buffer]) + offset;
  }
  const std::byte* end(const Frame& frame) const {
    return static_cast<const std::byte*>(frame.buffers[buffer]) + buffer_bytes;
  }

  int buffer;
  int64_t element_bytes;
  int64_t offset;
  int64_t buffer_bytes;
};

int64_t winograd_tiles(const ConvShape::Axis& axis, const IntegerWinograd& scheme);

std::unique_ptr<Step> make_gemm_step(const Binding& binding, const Weights& weights);
std::unique_ptr<Step> make_winograd_step(const Binding& binding, const Weights& weights);
std::unique_ptr<Step> make_depthwise_step(const Binding& binding, const Weights& weights);

}  // namespace ingot::cpu::narrow

#pragma once

#include "ir/node.h"

/// The forms that QuantizeLinear and DequantizeLinear take in a graph.
namespace ingot::passes {

/// So many products of centred 8-bit integers add up without overflow in I32.
constexpr int64_t kMostTerms = 32768;

inline bool holds_levels(DType dtype) { return size_of(dtype) == 1 && dtype != DType::Bool; }

/// `(cast(levels) - zero) * scale`. All three have one shape, and the last two are F32.
struct Dequantized {
  ir::Value levels;
  ir::Value zero;
  ir::Value scale;

  explicit operator bool() const { return levels != nullptr; }
};

/// Also sees through views, and through padding with zeros. The zero is a whole level.
Dequantized match_dequantized(const ir::Value& node);

/// `cast(round(x / scale) + zero)` with one positive scale. F8 has neither the round nor a zero.
struct Quantized {
  ir::Value x;
  DType dtype = DType::U8;
  double scale = 1;
  double zero = 0;

  explicit operator bool() const { return x != nullptr; }
  /// The same on another value.
  ir::Value of(const ir::Value& other) const;
};

Quantized match_quantized(const ir::Value& node);

/// Whether a node is a step from levels to their real values by constants, at any stage of the
/// rewriting. It costs less to repeat than to store.
bool is_dequantizing(const ir::Node& node);

}  // namespace ingot::passes

#pragma once

#include <optional>

#include "cpu/simd/simd.h"

namespace ingot::cpu {

/// Matrices of weights, whose rows become the columns of products.
struct Stack {
  int64_t count;
  int64_t columns;
  int64_t depth;
};

/// Panels of weights for a processor whose adders would idle beside its multipliers. Of every four
/// terms, two take one multiplication, by Winograd's identity
///
///     a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1,
///
/// whose last two products belong to a row or a column alone. It is accurate only if a and b have
/// like sizes, so each term, column and row gets a scale. Those of the weights follow the panels.
/// Rows that a few terms dominate, or that are not finite, are multiplied plainly.
class PairedPanels {
 public:
  /// INGOT_CPU_PAIRS, 0 or 1, overrules this.
  static bool may_pay(const Stack& stack, int64_t rows, int threads, bool for_winograd);

  explicit PairedPanels(const Stack& stack);

  int64_t extra_floats() const;
  /// Converts plain panels in place, unless their values do not suit.
  void convert(float* panels, int threads) const;
  /// Empty if `convert` left them plain.
  std::optional<PairedPanels> found_in(const float* panels) const;

  /// Each product must take so many terms, or all that remain.
  int64_t block_depth() const { return block_depth_; }
  /// `scratch` is as for `simd::Pairing`.
  void multiply(simd::Product product, int64_t matrix, int64_t column, float* scratch) const;

 private:
  // Offsets from the first panel.
  int64_t term_scales(int64_t matrix) const;
  int64_t column_scales(int64_t matrix) const;
  int64_t column_sums(int64_t matrix, int64_t block) const;
  int64_t verdict() const { return term_scales(stack_.count); }

  Stack stack_;
  int64_t block_depth_;
  int64_t padded_columns_;
  int64_t padded_depth_;
  int64_t blocks_;
  const simd::Pairs* simd_ = &simd::pairs();
  const float* panels_ = nullptr;
};

}  // namespace ingot::cpu

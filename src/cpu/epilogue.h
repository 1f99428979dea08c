#pragma once

#include <optional>

#include "cpu/program.h"

namespace ingot::cpu {

/// A contraction's result as a matrix with a row for each pixel.
Tiling matrix_tiling(const Binding& binding, int64_t block_columns);

/// What becomes of a contraction's sums, seen as a matrix with a row for each pixel. The kernel
/// adds a bias and a residual and clamps while the sums are in registers, and if nothing else
/// remains it writes the result directly. Otherwise a Program finishes each block.
class Epilogue {
 public:
  /// No block may have more than `block_columns` columns.
  Epilogue(const Binding& binding, int64_t block_columns, ScratchLayout& scratch);

  /// These start at the given element, and their data is null where the group has no such thing.
  simd::Matrix<const float> bias(const Frame& frame, int64_t column) const;
  simd::Matrix<const float> residual(Frame& frame, int64_t row, int64_t column) const;
  simd::Matrix<float> destination(const Frame& frame, int64_t row, int64_t column) const;
  const simd::Bounds* bounds() const { return bounds_ ? &*bounds_ : nullptr; }

  /// Adds what the epilogue reads and writes for a block, as `lines` copies of it that start
  /// `line_stride` rows apart.
  void look_ahead(simd::Lookahead& lookahead, const Frame& frame, const Tile& block,
                  int64_t lines = 1, int64_t line_stride = 0) const;

  bool is_direct() const { return !program_; }
  /// How many rows are best finished at once.
  int64_t tile_rows() const { return program_ ? program_->tiling().tile_rows : 1; }
  /// Unless direct: runs the rest on a dense block.
  void finish(Frame& frame, std::byte* scratch, const Tile& block, float* values) const;

 private:
  plan::ExprId absorb(const Binding& binding, const Tiling& tiling);

  std::span<const plan::Expr> exprs_;
  std::optional<Address> bias_;
  std::optional<Address> residual_;
  plan::ExprId residual_shift_ = plan::kNoExpr;
  std::optional<simd::Bounds> bounds_;
  std::optional<Address> destination_;
  std::optional<Program> program_;
  std::vector<Address> streams_;  // The matrices among its accesses, if they exceed the cache.
};

/// An epilogue for kernels that make a few scattered pixels at a time.
class PixelEpilogue {
 public:
  static constexpr int64_t kMaxPixels = 16;
  static constexpr int64_t kMaxColumns = 1024;
  static constexpr int64_t kNoPixel = -1;

  PixelEpilogue(const Binding& binding, int64_t block_columns, ScratchLayout& scratch);

  const Epilogue& blocks() const { return epilogue_; }

  /// One task's use of the epilogue, for a range of the columns.
  class Writer {
   public:
    Writer(const PixelEpilogue& owner, Frame& frame, std::byte* scratch, int64_t column,
           int64_t columns);
    /// Where the kernel is to put these rows, before the next call. Some may be kNoPixel.
    const simd::Pixels& next(std::span<const int64_t> rows);
    /// Must follow the last pixel.
    void flush();

   private:
    const PixelEpilogue& owner_;
    Frame& frame_;
    std::byte* scratch_;
    Tile pending_;
    simd::Matrix<float> destination_;
    simd::Matrix<const float> residual_;
    std::array<float*, kMaxPixels> results_;
    std::array<const float*, kMaxPixels> residuals_;
    simd::Pixels pixels_;
  };

  /// kMaxColumns zeros, which stand for padding.
  static const float* zeros();

 private:
  Epilogue epilogue_;
  int64_t capacity_;
  size_t values_;
  size_t rows_;
  size_t discarded_;
};

}  // namespace ingot::cpu

#pragma once

#include "cpu/narrow/weights.h"

namespace ingot::cpu::narrow {

/// A convolution's input as a matrix in the multiplier's type, with a row for each output pixel.
///
/// Tiles can also read each tap from a padded copy of the input, or with a stride from one of its
/// phases. The rows then run on through the padding, and those that lie in it have no pixel.
class Gatherer {
 public:
  Gatherer(const Binding& binding, const ConvShape& shape, const Weights& weights);

  int64_t rows() const { return rows_; }
  /// The scratch memory for so many rows.
  int64_t bytes_for(int64_t rows) const;
  /// What one more row adds to that.
  int64_t bytes_a_row() const { return phases_ * row_bytes_; }
  bool is_shifted() const { return line_rows_ > 0; }

  /// How many of the rows before this one have a pixel.
  int64_t pixels_before(int64_t row) const;

  /// Calls `use(row, pixel, count)` for the runs of pixels among some rows.
  template <class Use>
  void for_each_run(int64_t row, int64_t rows, const Use& use) const {
    if (!is_shifted()) return use(row, row, rows);
    for (const int64_t end = row + rows; row < end;) {
      const int64_t next = std::min(end, row - row % line_rows_ + line_rows_);
      const int64_t pixel = pixels_before(row);
      if (const int64_t count = pixels_before(next) - pixel; count > 0) use(row, pixel, count);
      row = next;
    }
  }

  /// For `Product::a_offsets`, where a task has at most `most_rows`.
  std::vector<int64_t> tile_offsets(int64_t most_rows) const;

  /// Sets the product's `a` and `a_bytes`, to a copy in `to` unless the input serves as it lies.
  void provide(const Frame& frame, int64_t group, int64_t row, int64_t rows, int64_t most_rows,
               std::byte* to, Product& product) const;

  /// About what some rows read beyond those before them, if that is one stretch of memory.
  std::span<const std::byte> fresh_input(const Frame& frame, int64_t row, int64_t rows) const;

 private:
  void shift_if_it_pays();
  int64_t halo() const;
  void gather(const Frame& frame, int64_t group, int64_t row, int64_t rows, std::byte* to) const;
  void copy_phase(const Frame& frame, int64_t phase, int64_t row, int64_t rows,
                  std::byte* to) const;
  /// Some taps of neighbouring pixels, of which the first reads the line from `source` on.
  void gather_line(const Frame& frame, int64_t line, int64_t source, int64_t count,
                   std::byte* to) const;
  void fill(std::byte* to, int64_t rows, int64_t length) const;
  void copy(const Frame& frame, int64_t offset, std::byte* to, int64_t rows, int64_t taps) const;

  ConvShape shape_;
  Input input_;
  int64_t term_bytes_;
  int64_t depth_;
  int64_t excess_;
  int64_t row_bytes_;
  int64_t taps_at_once_;
  int64_t rows_;
  ConvertFunction convert_;
  std::vector<std::byte> zeros_;
  bool reads_in_place_ = false;
  // Of the padded copy, if there is one.
  int64_t phases_ = 1;
  int64_t line_rows_ = 0;
  int64_t image_lines_ = 0;
};

}  // namespace ingot::cpu::narrow

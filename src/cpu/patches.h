#pragma once

#include "cpu/conv_shape.h"
#include "cpu/simd/simd.h"

namespace ingot::cpu {

/// A convolution's input as a matrix with a row for each output pixel, and a column for each tap
/// and channel of one group. Only the blocks that are asked for ever exist.
class Patches {
 public:
  explicit Patches(ConvShape shape);

  const ConvShape& shape() const { return shape_; }
  /// The stride of the rows, if the input already is that matrix.
  std::optional<int64_t> stride_in_place() const;
  /// `input` starts at the group's first channel.
  void gather(const float* input, int64_t row, int64_t rows, int64_t column, int64_t columns,
              simd::Matrix<float> block) const;

  /// Whether the patches along a line overlap so that `copy_lines` can serve them all.
  bool overlap_along_lines() const;
  /// What `count` neighbouring patches cover of one input line, in floats.
  int64_t span_of(int64_t count) const;
  /// Copies that much of each line that these patches of one output line cover, with its padding.
  void copy_lines(const float* input, int64_t row, int64_t count, simd::Matrix<float> lines) const;

 private:
  /// Columns that are neighbours in the input too: some channels of a tap, or of several along x.
  struct Stretch {
    int64_t tap;      // Along x, of the first column.
    int64_t channel;  // Likewise.
    int64_t length;
  };

  void gather_line(const float* line, int64_t first, int64_t count, Stretch stretch,
                   int64_t last_tap, simd::Matrix<float> block) const;
  void gather_pixel(const float* line, int64_t position, Stretch stretch, float* to) const;
  /// The input position that a tap reads for an output position, or -1.
  int64_t source(const ConvShape::Axis& axis, int64_t position, int64_t tap) const;

  ConvShape shape_;
  bool taps_adjoin_;
  const simd::Elementwise& simd_ = simd::elementwise();
};

}  // namespace ingot::cpu

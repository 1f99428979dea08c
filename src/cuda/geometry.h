#pragma once

#include "cuda/source.h"

namespace ingot::cuda {

/// A matmul or a convolution, seen as `slices` separate 3-D convolutions: the matrices of a batch,
/// or the groups. A matmul's rows run along x. Strides count elements.
struct Geometry {
  struct Axis {
    Dim in = 1;
    Dim out = 1;
    Dim taps = 1;
    int64_t stride = 1;
    int64_t dilation = 1;
    int64_t pad = 0;
    int64_t pad_after = 0;
    Dim a_stride;
    Dim b_stride;

    /// From the first tap to the last.
    int64_t reach() const { return (taps.hint() - 1) * dilation; }
  };

  explicit Geometry(const plan::Group& group);

  const plan::Operand* a = nullptr;
  const plan::Operand* b = nullptr;
  bool is_conv = false;
  bool is_transposed = false;
  Dim slices = 1;
  Dim images = 1;
  Dim channels;  // Of one slice, as are the columns.
  Dim columns;
  std::array<Axis, 3> axes;  // z, y, x
  Dim a_slice_stride;
  Dim a_image_stride;
  Dim b_slice_stride;
  Dim b_row_stride;

  bool is_grouped() const { return is_conv && !slices.is(1); }
  bool is_volume() const { return !(axes[0].in * axes[0].out * axes[0].taps).is(1); }
  Dim rows() const { return images * axes[0].out * axes[1].out * axes[2].out; }
  Dim taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  /// The constant b as [slices, columns, taps, channels].
  ir::Value weights() const;
};

}  // namespace ingot::cuda

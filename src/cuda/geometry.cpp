#include "cuda/geometry.h"

#include "ir/ops.h"

namespace ingot::cuda {

Geometry::Geometry(const plan::Group& group)
    : a(operands_of(group)[0]), b(operands_of(group)[1]), channels(b->shape.back()) {
  const auto b_stride = [&](size_t axis) { return b->constant ? 0 : b->access.strides[axis]; };
  const auto* conv = group.as<plan::Conv>();
  if (conv == nullptr) {
    slices = a->shape[0];
    columns = b->shape[1];
    axes[2].in = axes[2].out = a->shape[1];
    axes[2].a_stride = a->access.strides[1];
    a_slice_stride = a->access.strides[0];
    b_slice_stride = b_stride(0);
    b_row_stride = b_stride(1);
    return;
  }
  const ir::prim::Conv& attributes = conv->attributes;
  is_conv = true;
  is_transposed = attributes.transposed;
  slices = attributes.groups;
  images = a->shape[0];
  columns = b->shape[0] / slices;
  const size_t spatial = attributes.strides.size();
  for (size_t i = 0; i < spatial; ++i) {
    axes[3 - spatial + i] = {
        a->shape[i + 1],          conv->result[i + 1],      b->shape[i + 1],
        attributes.strides[i],    attributes.dilations[i],  attributes.pads_before[i],
        attributes.pads_after[i], a->access.strides[i + 1], b_stride(i + 1)};
  }
  a_slice_stride = slices.is(1) ? 0 : channels;
  a_image_stride = a->access.strides[0];
  b_row_stride = b_stride(0);
  b_slice_stride = b_row_stride * columns;
}

ir::Value Geometry::weights() const {
  return ir::reshape(b->constant,
                     ir::to_shape(ir::specialize({slices, columns, taps(), channels})));
}

}  // namespace ingot::cuda

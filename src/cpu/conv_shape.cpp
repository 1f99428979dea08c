#include "cpu/conv_shape.h"

namespace ingot::cpu {

ConvShape::ConvShape(const Binding& binding, const plan::Conv& conv, int64_t merged_groups)
    : input(binding, conv.x),
      batch(input.shape[0]),
      groups(conv.attributes.groups / merged_groups),
      channels(input.shape.back() / groups),
      filters(binding(conv.w.shape[0]) / groups),
      transposed(conv.attributes.transposed) {
  const ir::prim::Conv& attributes = conv.attributes;
  const std::array axes = {&z, &y, &x};
  const size_t spatial = input.shape.size() - 2;
  for (size_t i = 0; i < spatial; ++i) {
    *axes[axes.size() - spatial + i] = {input.shape[i + 1],           binding(conv.result[i + 1]),
                                        binding(conv.w.shape[i + 1]), attributes.strides[i],
                                        attributes.dilations[i],      attributes.pads_before[i],
                                        input.strides[i + 1]};
  }
}

}  // namespace ingot::cpu

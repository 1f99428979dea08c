#pragma once

#include <algorithm>

#include "plan/schedule.h"

namespace ingot::test {

/// Asks of its operands what tensor cores do, and pays for each kernel as a GPU does.
inline plan::Target demanding_target(DType float_type = DType::F32) {
  plan::Target target;
  target.float_type = [float_type](const ir::Node&) { return float_type; };
  target.accepts = [](const ir::Node& anchor, int position, const plan::Operand& operand) {
    const std::vector<ir::Dim>& strides = operand.access.strides;
    const int multiple = anchor.is_8_bit_anchor() ? 16 : 8;
    const auto is_aligned = [&](const ir::Dim& dim) { return is_multiple(dim, multiple); };
    return position == 3 || (strides.back().is(1) && is_aligned(operand.access.offset) &&
                             std::all_of(strides.begin(), strides.end() - 1, is_aligned));
  };
  target.multiplies_8_bits = [](const ir::Node&) { return true; };
  target.attention_stores_8_bits = true;
  target.row_alignment = 8;
  target.byte_row_alignment = 16;
  target.conv_channel_multiple = 16;
  target.matmul_row_moments = true;
  target.flops_per_launch = 4e8;
  target.parallel_rows = 256;
  return target;
}

}  // namespace ingot::test

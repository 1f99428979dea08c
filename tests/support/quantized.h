#pragma once

#include "ir/ops.h"

/// Quantised tensors, as the importer writes them. With scales that are powers of two the
/// arithmetic is exact, so no rewrite can tip a rounding.
namespace ingot::test {

struct Grid {
  DType dtype = DType::U8;
  double scale = 1.0 / 32;
  double zero = 0;
};

ir::Value quantize(const ir::Value& x, const Grid& grid);
ir::Value dequantize(const ir::Value& levels, const Grid& grid);
inline ir::Value on_grid(const ir::Value& x, const Grid& grid) {
  return dequantize(quantize(x, grid), grid);
}

/// Random levels over the type's whole range.
ir::Value random_levels(const std::vector<int64_t>& shape, DType dtype, uint64_t seed);
/// Dequantised, with a scale for each position of the first axis, and if `skewed` a zero as well.
/// Their product with values of order 1 is of that order too.
ir::Value quantized_weights(const std::vector<int64_t>& shape, uint64_t seed,
                            DType dtype = DType::I8, bool skewed = false);
/// Random multiples of 1/16, up to `scale`.
ir::Value coarse_constant(const std::vector<int64_t>& shape, uint64_t seed, double scale = 1);

}  // namespace ingot::test

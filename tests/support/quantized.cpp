#include "support/quantized.h"

#include <cmath>

#include "ir/axes.h"
#include "ir/elements.h"
#include "support/tensors.h"

namespace ingot::test {

using namespace ir;

namespace {

/// From -1 to 1, each through `shape_value`.
template <class Function>
Value random_values(const std::vector<int64_t>& shape, DType dtype, uint64_t seed,
                    Function shape_value) {
  std::vector<double> values = to_reals(random_tensor(DType::F32, shape, seed));
  for (double& value : values) value = shape_value(value);
  return constant(from_reals(dtype, shape, values));
}

}  // namespace

Value quantize(const Value& x, const Grid& grid) {
  const Value steps = x / grid.scale;
  return cast(is_float(grid.dtype) ? steps : unary(ScalarOp::Round, steps) + grid.zero, grid.dtype);
}

Value dequantize(const Value& levels, const Grid& grid) {
  return (cast(levels, DType::F32) - grid.zero) * grid.scale;
}

Value random_levels(const std::vector<int64_t>& shape, DType dtype, uint64_t seed) {
  const double middle = dtype == DType::U8 ? 128 : 0;
  return random_values(shape, dtype, seed, [&](double x) { return std::floor(128 * x) + middle; });
}

Value quantized_weights(const std::vector<int64_t>& shape, uint64_t seed, DType dtype,
                        bool skewed) {
  std::vector<int64_t> each(shape.size(), 1);
  each[0] = shape[0];
  const Value levels = random_levels(shape, dtype, seed);
  const double step = std::exp2(-7 - std::ilogb(levels->size().hint() / shape[0]) / 2);
  const double middle = dtype == DType::U8 ? 128 : 0;
  const Value zeros = random_values(each, DType::F32, seed + 1, [&](double x) {
    return middle + (skewed ? std::round(20 * x) : 0);
  });
  const Value scales =
      random_values(each, DType::F32, seed + 2, [&](double x) { return x < 0 ? step : 2 * step; });
  return (cast(levels, DType::F32) - zeros) * scales;
}

Value coarse_constant(const std::vector<int64_t>& shape, uint64_t seed, double scale) {
  return random_values(shape, DType::F32, seed,
                       [&](double x) { return std::round(16 * scale * x) / 16; });
}

}  // namespace ingot::test

#include "quantize/ranges.h"

#include <cmath>

namespace ingot::quantization {

using onnx::ElementType;

float highest_level(ElementType type) {
  constexpr float kLargestFp8 = 448;
  if (type == ElementType::F8E4M3FN) return kLargestFp8;
  const bool is_signed = type == ElementType::I8 || type == ElementType::I16;
  return std::ldexp(1.0F, onnx::bit_width(type) - (is_signed ? 1 : 0)) - 1;
}

float lowest_level(ElementType type) {
  if (type == ElementType::U8 || type == ElementType::U16) return 0;
  return -highest_level(type) - (type == ElementType::F8E4M3FN ? 0.0F : 1.0F);
}

float round_up_to_power_of_two(float scale) { return std::exp2(std::ceil(std::log2(scale))); }

ElementType Scheme::weight_type() const {
  if (format == Format::Fp8) return ElementType::F8E4M3FN;
  return format == Format::Int8 ? ElementType::I8 : ElementType::I16;
}

Grid Scheme::grid(Range range) const {
  constexpr float kLeastSpan = 0x1p-60F;
  const bool is_signed =
      symmetric || format == Format::Fp8 || (is_for_engine() && range.is_symmetric());
  Grid grid{weight_type()};
  if (!is_signed) grid.type = format == Format::Int8 ? ElementType::U8 : ElementType::U16;
  const float span = is_signed ? range.reach() : range.high - range.low;
  if (span > kLeastSpan) grid.scale = span / highest_level(grid.type);
  if (power_of_two) grid.scale = round_up_to_power_of_two(grid.scale);
  if (!is_signed) grid.zero_point = static_cast<int>(std::lround(-range.low / grid.scale));
  return grid;
}

}  // namespace ingot::quantization

#pragma once

#include "ir/ops.h"
#include "onnx/program.h"

/// Conversions between all of ONNX's numeric types.
namespace ingot::onnx {

/// The type of an item's tensor: `storage_type`, but F32 for the 16-bit floats.
DType working_type(ElementType type);
/// The item for a value of `storage_type`.
Item widened(const ir::Value& stored, ElementType type);

Item constant_item(const Initializer& initializer);
/// The value of a Constant node.
Item constant_item(const Attributes& attributes);

/// What the item's elements mean. Differs from its tensor only for floats of 8 bits or fewer.
ir::Value numbers_of(const Item& item);

struct Rounding {
  /// Whether a float of 8 bits or fewer takes its largest value in place of infinity or NaN.
  bool saturate = true;
  /// For float8_e8m0fnu: "up", "down" or "nearest".
  std::string_view mode = "up";
};

/// As Cast does.
Item convert(const ir::Value& numbers, ElementType type, Rounding rounding = {});

/// As QuantizeLinear does, once the division is done. `zero_point` is F32, or null.
Item quantize(const ir::Value& scaled, const ir::Value& zero_point, ElementType type,
              bool saturate = true);

struct Quantized {
  ir::Value levels;
  ir::Value scale;
  ir::Value zero_point;
};

/// To U8, as DynamicQuantizeLinear does.
Quantized quantize_to_own_range(const ir::Value& x);

}  // namespace ingot::onnx

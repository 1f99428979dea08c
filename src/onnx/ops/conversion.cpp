#include "onnx/ops/convert.h"
#include "onnx/ops/tools.h"

namespace ingot::onnx {
namespace {

Outputs cast_to(const Op& op, ElementType type) {
  if (type == op.type(0)) return op.item(0);
  return convert(numbers_of(op.item(0)), type,
                 {op.flag("saturate", true), op.choice("round_mode", {"up", "down", "nearest"})});
}

Outputs bit_cast(Op& op) {
  const auto type = static_cast<ElementType>(op.integer("to"));
  if (bit_width(type) != bit_width(op.type(0)) || bit_width(type) < 8) {
    fail("cannot reinterpret {} as {}", name_of(op.type(0)), name_of(type));
  }
  return widened(bitcast(cast(op[0], storage_type(op.type(0))), storage_type(type)), type);
}

/// A scale or zero point as F32, shaped to broadcast against the first input. Null if it is absent.
Value quantization_parameter(const Op& op, size_t input) {
  if (!op.has(input)) return nullptr;
  const Value& x = op[0];
  const Value parameter = cast(numbers_of(op.item(input)), DType::F32);
  if (parameter->size().is(1)) return reshape(parameter, {});
  const int axis = op.axis(1);
  const int64_t block_size = op.integer("block_size", 0);
  if (block_size == 0) return along(parameter, axis, x->rank());
  return slice(repeat_each(with_rank(parameter, x->rank()), axis, block_size), axis, 0,
               x->shape[axis]);
}

Outputs quantize_linear(Op& op) {
  if (!op.has(1)) fail("it lacks the scale");
  const ElementType type = op.has(2) ? op.type(2) : op.type("output_dtype", ElementType::U8);
  Value scaled = cast(op[0], DType::F32) / quantization_parameter(op, 1);
  if (const ElementType precision = op.type("precision", op.type(1));
      precision == ElementType::F16 || precision == ElementType::BF16) {
    scaled = convert(scaled, precision).tensor;
  }
  return quantize(scaled, quantization_parameter(op, 2), type, op.flag("saturate", true));
}

Outputs dequantize_linear(Op& op) {
  Value level = cast(numbers_of(op.item(0)), DType::F32);
  if (op.has(2)) level = level - quantization_parameter(op, 2);
  const ElementType type =
      op.type("output_dtype", is_float(op[1]->dtype) ? op.type(1) : ElementType::F32);
  return Item(cast(level * quantization_parameter(op, 1), working_type(type)), type);
}

Outputs dynamic_quantize_linear(Op& op) {
  const auto [levels, scale, zero_point] = quantize_to_own_range(op[0]);
  return {levels, scale, zero_point};
}

constexpr Operator kOperators[] = {
    {"BitCast", bit_cast},
    {"Cast", [](Op& op) { return cast_to(op, static_cast<ElementType>(op.integer("to"))); },
     "Not to or from strings."},
    {"CastLike", [](Op& op) { return cast_to(op, op.type(1)); }},
    {"Constant", [](Op& op) -> Outputs { return constant_item(op.step().attributes); },
     "Not sparse tensors or strings."},
    {"DequantizeLinear", dequantize_linear},
    {"DynamicQuantizeLinear", dynamic_quantize_linear},
    {"QuantizeLinear", quantize_linear},
    {"com.microsoft.DequantizeLinear", dequantize_linear},
    {"com.microsoft.QuantizeLinear", quantize_linear},
};

}  // namespace

Operators conversion_operators() { return kOperators; }

}  // namespace ingot::onnx

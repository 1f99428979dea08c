#include "onnx/ops/convert.h"

#include <cmath>

#include "ir/elements.h"
#include "onnx/ops/tools.h"

namespace ingot::onnx {
namespace {

/// A float of 8 bits or fewer with a sign, an exponent and a mantissa.
struct SmallFloat {
  int bits;
  int mantissa_bits;
  int bias;
  int largest;  // The code of the largest finite value.
  std::optional<int> nan;
  std::optional<int> infinity;

  int sign() const { return 1 << (bits - 1); }

  double decode(int code) const {
    const int magnitude = code & (sign() - 1);
    const double direction = (code & sign()) != 0 ? -1 : 1;
    if (magnitude == infinity) return direction * kInfinity;
    if (magnitude > largest || code == nan) return std::copysign(NAN, direction);
    const int exponent = std::max(magnitude >> mantissa_bits, 1);
    const int steps = magnitude - ((exponent - 1) << mantissa_bits);
    return direction * std::ldexp(steps, exponent - bias - mantissa_bits);
  }
};

std::optional<SmallFloat> small_float(ElementType type) {
  switch (type) {
    case ElementType::F8E4M3FN:
      return SmallFloat{8, 3, 7, 0x7e, 0x7f};
    case ElementType::F8E4M3FNUZ:
      return SmallFloat{8, 3, 8, 0x7f, 0x80};
    case ElementType::F8E5M2:
      return SmallFloat{8, 2, 15, 0x7b, 0x7e, 0x7c};
    case ElementType::F8E5M2FNUZ:
      return SmallFloat{8, 2, 16, 0x7f, 0x80};
    case ElementType::F6E2M3:
      return SmallFloat{6, 3, 1, 0x1f};
    case ElementType::F6E3M2:
      return SmallFloat{6, 2, 3, 0x1f};
    case ElementType::F4E2M1:
      return SmallFloat{4, 1, 1, 0x7};
    default:
      return std::nullopt;
  }
}

constexpr int kF32MantissaBits = 23;
constexpr int kF32Bias = 127;

Value shift_right(const Value& x, int bits) {
  return map(ScalarOp::ShiftRight, {x, like(bits, x)});
}

Value encode(const Value& x, const SmallFloat& format, bool saturate) {
  const auto code_of = [](int code) { return ir::scalar(code, DType::I32); };
  // Twice the largest value is as good as any that overflows, and keeps the arithmetic finite.
  const Value magnitude = minimum(abs(x), like(2 * format.decode(format.largest), x));
  const int lowest = kF32Bias + 1 - format.bias;
  const Value exponent =
      maximum(shift_right(bitcast(magnitude, DType::I32), kF32MantissaBits), code_of(lowest));
  const Value step =
      bitcast((exponent - format.mantissa_bits) * (1 << kF32MantissaBits), DType::F32);
  const Value steps = cast(unary(ScalarOp::Round, magnitude / step), DType::I32);
  Value code = (exponent - lowest) * (1 << format.mantissa_bits) + steps;

  const int beyond =
      saturate || !format.nan ? format.largest : format.infinity.value_or(*format.nan);
  code = select(less(code_of(format.largest), code), code_of(beyond), code);
  Value is_negative = less(bitcast(x, DType::I32), code_of(0));
  const Value is_nan = unary(ScalarOp::IsNan, x);
  if (format.nan == format.sign()) {
    is_negative = both(is_negative, less(code_of(0), code));
  } else if (!format.nan) {
    is_negative = map(ScalarOp::Xor, {is_negative, is_nan});
  }
  code = select(is_nan, code_of(format.nan.value_or(0)), code);
  return cast(either(code, cast(is_negative, DType::I32) * format.sign()), DType::U8);
}

/// float8_e8m0fnu is the exponent of an F32 alone, and its last code is NaN.
Value encode_exponent(const Value& x, Rounding rounding) {
  constexpr int kOne = 1 << kF32MantissaBits;
  const int carry = rounding.mode == "up" ? kOne - 1 : rounding.mode == "nearest" ? kOne / 2 : 0;
  const Value bits = cast(bitcast(abs(x), DType::I32), DType::I64);
  const Value nan = number(255);
  Value code = shift_right(bits + carry, kF32MantissaBits);
  // The smallest value is subnormal in F32, where it has half the first normal one's bits.
  code = select(at_most(bits, number(kOne / 2)), number(0), code);
  code = rounding.saturate ? minimum(code, number(254))
                           : select(less(bits, number(kOne / 2)), nan, minimum(code, nan));
  return cast(select(unary(ScalarOp::IsNan, x), nan, code), DType::U8);
}

/// An integer keeps its low bits. A float out of range, which ONNX leaves undefined, gives zero.
Value narrow_integer(const Value& x, ElementType type) {
  const int modulus = 1 << bit_width(type);
  const int offset = storage_type(type) == DType::I8 ? modulus / 2 : 0;
  const Value whole = cast(x, DType::I64);
  const Value wrapped = both(whole + offset, number(modulus - 1)) - offset;
  return cast(is_float(x->dtype) ? select(equal(wrapped, whole), whole, number(0)) : wrapped,
              storage_type(type));
}

template <class T>
Item list_item(const std::vector<T>& values, DType dtype, std::vector<int64_t> shape) {
  Tensor tensor(dtype, std::move(shape));
  std::ranges::copy(values, tensor.values<T>().begin());
  return constant_item(Initializer{"", tensor});
}

}  // namespace

DType working_type(ElementType type) {
  const DType stored = storage_type(type);
  return stored == DType::F16 || stored == DType::BF16 ? DType::F32 : stored;
}

Item widened(const Value& stored, ElementType type) {
  return {cast(stored, working_type(type)), type};
}

Item constant_item(const Initializer& initializer) {
  return widened(ir::constant(initializer.tensor), initializer.type);
}

Item constant_item(const Attributes& attributes) {
  if (attributes.size() != 1) fail("a constant needs exactly one attribute");
  const Attribute& value = attributes.begin()->second;
  if (const auto* tensor = std::get_if<Initializer>(&value)) return constant_item(*tensor);
  if (const auto* one = std::get_if<int64_t>(&value))
    return list_item<int64_t>({*one}, DType::I64, {});
  if (const auto* one = std::get_if<float>(&value)) return list_item<float>({*one}, DType::F32, {});
  if (const auto* list = std::get_if<std::vector<int64_t>>(&value)) {
    return list_item(*list, DType::I64, {std::ssize(*list)});
  }
  if (const auto* list = std::get_if<std::vector<float>>(&value)) {
    return list_item(*list, DType::F32, {std::ssize(*list)});
  }
  fail("'{}' is not supported", attributes.begin()->first);
}

Value numbers_of(const Item& item) {
  if (!item.tensor) fail("it lacks an input");
  if (item.type == ElementType::F8E4M3FN) return cast(bitcast(item.tensor, DType::F8), DType::F32);
  const std::optional<SmallFloat> format = small_float(item.type);
  if (!format && item.type != ElementType::F8E8M0) return item.tensor;
  std::vector<double> table(256, NAN);
  for (int code = 0; code < (format ? 256 : 255); ++code) {
    table[code] = format ? format->decode(code) : std::ldexp(1.0, code - kF32Bias);
  }
  return take(ir::constant(ir::from_reals(DType::F32, {256}, table)), cast(item.tensor, DType::I64),
              0);
}

Item convert(const Value& numbers, ElementType type, Rounding rounding) {
  if (type == ElementType::F8E4M3FN && rounding.saturate) {
    return {bitcast(cast(cast(numbers, DType::F32), DType::F8), DType::U8), type};
  }
  if (const auto format = small_float(type)) {
    return {encode(cast(numbers, DType::F32), *format, rounding.saturate), type};
  }
  if (type == ElementType::F8E8M0)
    return {encode_exponent(cast(numbers, DType::F32), rounding), type};
  if (bit_width(type) < 8) return {narrow_integer(numbers, type), type};
  // ONNX leaves a float out of range undefined. Other runtimes keep the low bits.
  const bool wraps =
      is_float(numbers->dtype) && (type == ElementType::U8 || type == ElementType::I8);
  return widened(cast(wraps ? cast(numbers, DType::I32) : numbers, storage_type(type)), type);
}

Item quantize(const Value& scaled, const Value& zero_point, ElementType type, bool saturate) {
  if (small_float(type)) return convert(plus_optional(scaled, zero_point), type, {saturate});
  const DType stored = storage_type(type);
  if (is_float(stored) || stored == DType::Bool) fail("cannot quantise to {}", name_of(type));
  const double levels = std::ldexp(1.0, bit_width(type));
  const double lowest = ir::is_signed_integer(stored) ? -levels / 2 : 0;
  const Value level = plus_optional(unary(ScalarOp::Round, scaled), zero_point);
  const bool cast_saturates = bit_width(type) == 8;
  return {cast(cast_saturates ? level : clamp(level, lowest, lowest + levels - 1), stored), type};
}

Quantized quantize_to_own_range(const Value& x) {
  const auto extreme = [&](ReduceOp which) {
    return reshape(reduce(which, x, axes_from(0, x->rank())), {});
  };
  const Value low = minimum(extreme(ReduceOp::Min), like(0, x));
  const Value range = relu(extreme(ReduceOp::Max)) - low;
  const Value scale = select(equal(range, like(0, x)), like(1, x), range / 255);
  const Value zero_point = quantize(abs(low) / scale, nullptr, ElementType::U8).tensor;
  return {quantize(x / scale, cast(zero_point, DType::F32), ElementType::U8).tensor, scale,
          zero_point};
}

}  // namespace ingot::onnx

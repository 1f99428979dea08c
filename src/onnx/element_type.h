#pragma once

#include <ingot/tensor.h>

#include <optional>
#include <string_view>

namespace ingot::onnx {

/// ONNX's element types, by its own numbers.
enum class ElementType : int32_t {
  Undefined,
  F32,
  U8,
  I8,
  U16,
  I16,
  I32,
  I64,
  String,
  Bool,
  F16,
  F64,
  U32,
  U64,
  Complex64,
  Complex128,
  BF16,
  F8E4M3FN,
  F8E4M3FNUZ,
  F8E5M2,
  F8E5M2FNUZ,
  U4,
  I4,
  F4E2M1,
  F8E8M0,
  U2,
  I2,
  F6E2M3,
  F6E3M2,
};

/// The type of a Tensor that holds such elements, one to an element. Floats of 8 bits or fewer are
/// their bit patterns in a U8, and narrow integers their values in a U8 or I8. Throws ModelError
/// for strings, complex numbers and unknown types.
DType storage_type(ElementType type);
ElementType element_type(DType dtype);
/// The bits that an element takes in a file.
int bit_width(ElementType type);
/// Such as "float32" or "int4".
std::string_view name_of(ElementType type);

}  // namespace ingot::onnx

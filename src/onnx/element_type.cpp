#include "onnx/element_type.h"

#include <algorithm>
#include <array>

#include "onnx/fail.h"

namespace ingot::onnx {
namespace {

struct Description {
  std::string_view name;
  int bits = 0;
  std::optional<DType> storage;
};

// By number. The first row with a given storage is that type itself.
constexpr auto kTypes = std::to_array<Description>({
    {"undefined"},
    {"float32", 32, DType::F32},
    {"uint8", 8, DType::U8},
    {"int8", 8, DType::I8},
    {"uint16", 16, DType::U16},
    {"int16", 16, DType::I16},
    {"int32", 32, DType::I32},
    {"int64", 64, DType::I64},
    {"string"},
    {"bool", 8, DType::Bool},
    {"float16", 16, DType::F16},
    {"float64", 64, DType::F64},
    {"uint32", 32, DType::U32},
    {"uint64", 64, DType::U64},
    {"complex64"},
    {"complex128"},
    {"bfloat16", 16, DType::BF16},
    {"float8_e4m3fn", 8, DType::U8},
    {"float8_e4m3fnuz", 8, DType::U8},
    {"float8_e5m2", 8, DType::U8},
    {"float8_e5m2fnuz", 8, DType::U8},
    {"uint4", 4, DType::U8},
    {"int4", 4, DType::I8},
    {"float4_e2m1fn", 4, DType::U8},
    {"float8_e8m0fnu", 8, DType::U8},
    {"uint2", 2, DType::U8},
    {"int2", 2, DType::I8},
    {"float6_e2m3fn", 6, DType::U8},
    {"float6_e3m2fn", 6, DType::U8},
});

Description describe(ElementType type) {
  const auto number = static_cast<size_t>(type);
  return number < kTypes.size() ? kTypes[number] : Description{"unknown"};
}

}  // namespace

DType storage_type(ElementType type) {
  const Description description = describe(type);
  if (!description.storage) fail("tensors of {} type are not supported", description.name);
  return *description.storage;
}

ElementType element_type(DType dtype) {
  const auto* row = std::ranges::find(kTypes, dtype, &Description::storage);
  return static_cast<ElementType>(row - kTypes.begin());
}

int bit_width(ElementType type) { return describe(type).bits; }

std::string_view name_of(ElementType type) { return describe(type).name; }

}  // namespace ingot::onnx

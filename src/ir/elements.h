#pragma once

#include <ingot/tensor.h>

/// Host tensors of any type, as wide numbers. Plain and slow.
namespace ingot::ir {

constexpr bool is_signed_integer(DType dtype) {
  return dtype == DType::I8 || dtype == DType::I16 || dtype == DType::I32 || dtype == DType::I64;
}

std::vector<double> to_reals(const Tensor& tensor);
/// Floats truncate toward zero, and U64 keeps its bits.
std::vector<int64_t> to_integers(const Tensor& tensor);

/// Rounds to a float type. Truncates toward zero and saturates to an integer type.
Tensor from_reals(DType dtype, std::vector<int64_t> shape, std::span<const double> values);
/// Wraps to an integer type.
Tensor from_integers(DType dtype, std::vector<int64_t> shape, std::span<const int64_t> values);

}  // namespace ingot::ir

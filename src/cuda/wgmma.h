#pragma once

#include <ingot/tensor.h>

#include <string>

namespace ingot::cuda {

/// The definition of `name(sums, a, b, accumulate)`: one warpgroup product of 64 rows, `columns`
/// columns and 32 bytes of depth. `b` describes shared memory. So does `a`, unless
/// `a_in_registers`; then `a` points at four words, and `b` has its columns contiguous.
std::string wgmma_function(std::string_view name, DType dtype, int columns, bool a_in_registers);

}  // namespace ingot::cuda

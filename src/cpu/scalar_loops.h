#pragma once

#include "cpu/simd/simd.h"

/// Loops over tiles for the operations and types that have no vector form.
namespace ingot::cpu {

/// `from` is the last operand's type.
void scalar_map(ir::ScalarOp op, DType from, DType to, const simd::View* operands,
                const simd::View& result, int64_t rows, int64_t columns);

/// The running results of a reduction. Only ArgMin and ArgMax use `positions`.
struct Running {
  void* values;
  int64_t* positions;
};

void start_fold(ir::ReduceOp op, DType dtype, Running running, int64_t count);

/// `position` is where the tile starts on the reduced axis.
void scalar_fold(ir::ReduceOp op, DType dtype, simd::Fold how, const simd::View& x, Running running,
                 int64_t rows, int64_t columns, int64_t position);

}  // namespace ingot::cpu

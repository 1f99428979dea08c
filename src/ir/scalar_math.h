#pragma once

#include <ingot/tensor.h>

#include "ir/scalar_op.h"

/// The meaning of the scalar operations, but for Cast, Bitcast and Select. Results are not yet
/// narrowed to the type, and Bool ones are 0 or 1. An operation of one operand ignores `b`.
namespace ingot::ir {

double apply(ScalarOp op, DType dtype, double a, double b);
/// Throws InputError where CheckIndex fails.
int64_t apply(ScalarOp op, DType dtype, int64_t a, int64_t b);

/// What Sum, Prod, Min or Max does with two elements.
ScalarOp combiner_of(ReduceOp op);

}  // namespace ingot::ir

// Facts about a group's expressions, by which `Site` picks cheaper instructions.
#pragma once

#include "cuda/source.h"

namespace ingot::cuda {

inline bool is_map(const plan::Expr& expr, ir::ScalarOp op) {
  return expr.kind == plan::Expr::Kind::Map && expr.op == op;
}

inline bool is_level(DType dtype) { return size_of(dtype) == 1 && dtype != DType::Bool; }

/// Whether an integer is known to be a multiple at every position.
bool is_multiple(const plan::Group& group, plan::ExprId id, int factor);

bool is_rectifier(const plan::Group& group, const plan::Expr& expr);

/// Whether it casts FP32 to 8 bits.
bool quantizes(const plan::Group& group, const plan::Expr& expr);

/// Whether a literal may have come from calibration.
bool is_scale(const plan::Group& group, const plan::Expr& literal);

/// Whether all that uses an expression is a saturating cast to 8 bits, perhaps after rounding,
/// adding a zero point or enforcing a range.
bool only_becomes_level(const plan::Group& group, plan::ExprId id);

/// Whether a product might decide a coordinate, which must then round as it does on the CPU.
bool rounds_coordinates(const plan::Group& group);

/// Whether the rounding of the results exceeds the error of an operation's fast form.
bool may_approximate(const Problem& problem, ir::ScalarOp op);

}  // namespace ingot::cuda

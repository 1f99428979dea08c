#pragma once

#include <ingot/tensor.h>

#include <functional>

#include "ir/dim.h"
#include "ir/scalar_op.h"

/// Numbers that follow from dims in a way that no dim can: through rounded floats, mostly.
namespace ingot::ir {

/// Holds every 64-bit integer, and products of them do not wrap.
using Wide = long double;

struct Bounds {
  Wide low = 0;
  Wide high = 0;  // Included.
};

struct Formula;
using FormulaPtr = std::shared_ptr<const Formula>;

/// An operation, or without operands an integer `dim` or a float `real`.
struct Formula {
  DType dtype = DType::I64;
  ScalarOp op = ScalarOp::Cast;
  std::vector<FormulaPtr> operands;
  Dim dim;
  double real = 0;
  uint64_t hash = 0;
  int size = 1;
};

FormulaPtr formula_of(const Dim& dim, DType dtype = DType::I64);
FormulaPtr formula_of(double real, DType dtype);
/// Of one or two operands. Null if one is null, or if the result would be slow to evaluate.
FormulaPtr formula_of(ScalarOp op, std::vector<FormulaPtr> operands, DType dtype);

/// The same formula of other dims.
FormulaPtr with_dims(const FormulaPtr& formula, const std::function<Dim(const Dim&)>& replace);
void for_each_dim(const Formula& formula, const std::function<void(const Dim&)>& visit);

/// Encloses the formula's values, given the same for its dims. Exact where each dim has one value.
Bounds bounds_of(const Formula& formula, const std::function<Bounds(const Dim&)>& bounds_of_dim);

}  // namespace ingot::ir

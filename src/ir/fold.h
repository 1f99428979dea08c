#pragma once

#include "ir/derivations.h"
#include "ir/node.h"

namespace ingot::ir {

/// A Constant or Dims that can stand for a newly built node, or else the node itself. Folds small
/// nodes whose operands are Constants, and integer arithmetic and indexing on Dims.
Value fold(const Value& node);

/// The elements of an integer or Bool tensor, if they depend on shapes and constants alone. Stays
/// symbolic where it can, and otherwise specialises the symbols involved.
std::optional<std::vector<Dim>> known_dims(const Value& x);

/// The same, but with derived symbols where that one specialises. Also gives nothing if x depends
/// on a tensor whose size changes, or on an index that does.
std::optional<std::vector<Dim>> derived_dims(const Value& x, Derivations& derivations);

/// A tensor that depends on shapes and constants alone.
struct ShapeArithmetic {
  Tensor value;               // For the shapes at hand.
  std::vector<bool> changes;  // For each element, whether it does with the shapes.
};

/// Gives nothing where `derived_dims` does.
std::optional<ShapeArithmetic> shape_arithmetic(const Value& x, Derivations& derivations);

/// Whether some input's content, and not just its shape, goes into x.
bool depends_on_data(const Value& x);

/// The value of a tensor that depends on shapes and constants alone. Specialises those symbols.
std::optional<Tensor> known_tensor(const Value& x);

}  // namespace ingot::ir

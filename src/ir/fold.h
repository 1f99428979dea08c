#pragma once

#include "ir/node.h"

namespace ingot::ir {

/// A Constant or Dims that can stand for a newly built node, or else the node itself. Folds small
/// nodes whose operands are Constants, and integer arithmetic and indexing on Dims.
Value fold(const Value& node);

/// The elements of an integer or Bool tensor, if they depend on shapes and constants alone. Stays
/// symbolic where it can, and otherwise specialises the symbols involved.
std::optional<std::vector<Dim>> known_dims(const Value& x);

/// As `known_dims`, but gives nothing where that would specialise a symbol. May guard comparisons.
std::optional<std::vector<Dim>> symbolic_dims(const Value& x);

/// Whether some input's content, and not just its shape, goes into x.
bool depends_on_data(const Value& x);

/// The value of a tensor that depends on shapes and constants alone. Specialises those symbols.
std::optional<Tensor> known_tensor(const Value& x);

}  // namespace ingot::ir

#pragma once

#include <optional>

#include "ir/derivations.h"
#include "ir/node.h"

/// Scalar operations on numbers that depend on shapes.
namespace ingot::ir {

/// An integer, a Bool, or a float that is a ratio of two dims.
struct SymbolicNumber {
  Dim numerator;
  Dim denominator = 1;  // Positive.
  /// The float is only the nearest one to the ratio, so nothing but its whole part is known.
  bool is_rounded = false;
  /// In place of all that, for a float that no ratio describes.
  std::shared_ptr<const Formula> formula;
};

/// Nothing unless the float is a small multiple of a small power of two.
std::optional<SymbolicNumber> symbolic_float(double value);

/// The result, of type `dtype`, if it has such a form for all shapes that the guards admit. Records
/// guards only if `may_guard`, and never specialises a symbol. `derivations` may be null.
std::optional<SymbolicNumber> symbolic_map(ScalarOp op, std::span<const SymbolicNumber> operands,
                                           DType dtype, bool may_guard, Derivations* derivations);

}  // namespace ingot::ir

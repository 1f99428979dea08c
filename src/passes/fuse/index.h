#pragma once

#include "ir/node.h"

/// Positions in tensors, as polynomials over the axes of a loop.
namespace ingot::passes::fusion {

using ir::Dim;
using ir::Shape;
using Index = std::vector<Dim>;

/// Coordinate a is loop axis a.
Index identity_index(const Shape& shape);
/// The same element under another shape.
Index reshape_index(const Index& index, const Shape& from, const Shape& to);
/// The element of a strided view's operand that the view holds at `index`.
Index operand_index(const ir::Node& view, const Index& index);
/// The inverse of that, for a Reshape or a Transpose.
Index result_index(const ir::Node& view, const Index& index);
/// Replaces loop axis a by `axes[a]`.
Index substitute(const Index& index, const Index& axes);

/// Row-major, with the last axis padded to a multiple of `alignment`.
std::vector<Dim> dense_strides(const Shape& shape, int64_t alignment = 1);

/// An offset, split into what strides can express and what they cannot.
struct Affine {
  Dim offset;
  std::vector<Dim> strides;
  Dim rest;
};
Affine split_affine(const Dim& offset, size_t axes);

}  // namespace ingot::passes::fusion

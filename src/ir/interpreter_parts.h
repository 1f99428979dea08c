#pragma once

#include "ir/interpreter.h"

/// What the files of the interpreter share.
namespace ingot::ir::reference {

using Extents = std::vector<int64_t>;

/// One node to evaluate.
struct Call {
  const Node& node;
  std::span<const Tensor> operands;
  Bindings bindings;
  Extents shape;
};

int64_t count_of(std::span<const int64_t> extents);
Extents row_major_strides(const Extents& extents);
/// `start + sum of i[a] * strides[a]` for every position i, in row-major order.
std::vector<int64_t> offsets_of(const Extents& extents, const Extents& strides, int64_t start = 0);

/// A shape seen as [outer, length, inner] around one axis.
struct AroundAxis {
  AroundAxis(const Extents& extents, int axis);
  /// The offset of the element that lies at `position` on this axis, and elsewhere as element `i`
  /// of `other` does. Throws InputError if the position is out of range.
  int64_t offset(const AroundAxis& other, int64_t i, int64_t position) const;

  int64_t length;
  int64_t inner;
};

/// The primitives that do arithmetic.
Tensor compute(const Call& call);
Tensor attention(const Call& call);
Tensor suppress(const Call& call);

}  // namespace ingot::ir::reference

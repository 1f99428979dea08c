#pragma once

#include "ir/node.h"

/// Products of quantised integers, built from 8-bit anchors and exact corrections.
namespace ingot::ir {

/// The integers `values - zero`.
struct Levels {
  Value values;  // U8 or I8.
  Value zero;    // I32, and broadcasts to the values. Null stands for 0.
};

/// The same integers with values of type I8, and without a zero that is plainly 0.
Levels as_signed(const Levels& x);

/// As `matmul`, in I32. Each zero is the same along the last axis.
Value centred_matmul(const Levels& a, const Levels& b);
/// As `conv`, in I32, and not transposed. x has one zero, for which padding stands, and w has at
/// most one for each filter.
Value centred_conv(const Levels& x, const Levels& w, prim::Conv attributes);

/// x with a convolution's padding written out, and the attributes without it.
Value pad_for(prim::Conv& attributes, const Value& x, const Value& fill);

/// Whether a node picks the rows of a small constant table by position, as the correction of a
/// convolution's borders does. It is best left for its reader to look up.
bool is_table_lookup(const Node& node);

}  // namespace ingot::ir

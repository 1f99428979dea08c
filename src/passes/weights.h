#pragma once

#include "passes/rewriter.h"

namespace ingot::passes {

/// Whether an anchor's weights keep their precision when they take in a scale for each channel.
bool can_absorb(const ir::Value& anchor, const ir::Value& scale, const plan::Target& target);

/// Whether a node is a MatMul whose kernel can also sum the rows of its left operand, and their
/// squares.
bool can_sum_rows(const ir::Value& node, const plan::Target& target);

/// Whether the kernel that computes an operand can write it beside another in the first place.
bool can_lie_in_concat(const ir::Value& x, const Rewriter& context);

}  // namespace ingot::passes

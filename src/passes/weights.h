#pragma once

#include "plan/schedule.h"

namespace ingot::passes {

/// Whether an anchor's weights keep their precision when they take in a scale for each channel.
bool can_absorb(const ir::Value& anchor, const ir::Value& scale, const plan::Target& target);

/// Whether a node is a MatMul whose kernel can also sum the rows of its left operand, and their
/// squares.
bool can_sum_rows(const ir::Value& node, const plan::Target& target);

}  // namespace ingot::passes

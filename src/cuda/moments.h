#pragma once

#include "plan/schedule.h"

namespace ingot::cuda {

/// Gives every group that has RowSum or RowSquares its `moments_read`. They are written by the
/// contraction that makes its operand, where that is possible, and otherwise by a new group.
void route_moments(plan::Schedule& schedule);

}  // namespace ingot::cuda

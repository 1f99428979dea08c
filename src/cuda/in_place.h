#pragma once

#include "plan/schedule.h"

namespace ingot::cuda {

/// For each buffer, the last group that reads it, or 0 if none does.
std::vector<size_t> last_readers(const plan::Schedule& schedule);

/// Lets each contraction store its result over a residual that nothing reads afterwards. The pair
/// then takes half as much of L2, and the dead residual is not written back to memory.
///
/// Such a group reads and writes one buffer, each element in the same thread.
void overwrite_residuals(plan::Schedule& schedule);

}  // namespace ingot::cuda

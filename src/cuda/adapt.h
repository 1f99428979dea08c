#pragma once

#include "plan/schedule.h"

namespace ingot::cuda {

/// Turns what fusion gives into the schedule that this back end's kernels run.
void adapt(plan::Schedule& schedule);

}  // namespace ingot::cuda

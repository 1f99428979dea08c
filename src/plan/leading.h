#pragma once

#include "plan/schedule.h"

namespace ingot::plan {

/// How many leading elements of each row of `length` the schedule reads from a buffer, as far as is
/// plain. It may exceed `length`. A sort need not order the others. Records no guard.
Dim leading_elements_read(const Schedule& schedule, int buffer, const Dim& length);

}  // namespace ingot::plan

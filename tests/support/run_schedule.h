#pragma once

#include "plan/schedule.h"

namespace ingot::test {

/// The plain definition of a schedule: gives the elements of each output, as a vector. Throws if a
/// group reaches out of bounds, reads what nothing wrote, writes an element twice or gets an
/// operand of the wrong type, and if an output is left incomplete.
std::vector<Tensor> run_schedule(const plan::Schedule& schedule, std::span<const Tensor> inputs,
                                 ir::Bindings bindings = {});

}  // namespace ingot::test

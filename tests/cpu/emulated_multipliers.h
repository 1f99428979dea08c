#pragma once

#include "cpu/narrow/multiplier.h"

namespace ingot::test {

/// The VNNI, AVX512-BF16 and AMX kernels on plain stand-ins for their instructions, so that their
/// logic is tested on any processor.
std::vector<const cpu::narrow::Multiplier*> emulated_multipliers(DType operands);

}  // namespace ingot::test

#pragma once

#include "plan/schedule.h"

namespace ingot::cpu {

/// Whether the kernels can use an anchor's operand where it lies, were it F32. `position` is as for
/// `plan::Target::accepts`.
bool has_usable_strides(const ir::Primitive& anchor, int position, const plan::Operand& operand);

struct NormalizedSchedule {
  plan::Schedule schedule;
  std::vector<int> sources;  // For each group, the one that it came from.
};

/// Leaves the kernels only anchors whose operands are F32 with usable strides, or constant F32
/// weights, and those that have a narrow kernel. Others get copies, and integer or F64 contractions
/// become Opaque groups. A Scan whose group has three extents runs along the middle one.
NormalizedSchedule normalize_anchors(const plan::Schedule& schedule);

}  // namespace ingot::cpu

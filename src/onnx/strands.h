#pragma once

#include "onnx/program.h"

/// Keeping the cases of a stage few.
///
/// A count from data, such as NonZero's, may be 0, and a stage is compiled for one answer. So a
/// stage that takes the counts of 80 classes would have 2^80 cases. A strand is all that follows
/// from one count, or from one meeting of strands. A stage takes on only a few, so their cases add
/// up.
namespace ingot::onnx {

/// Fills in the strands of a block whose steps are sorted, and splits each Concat of many strands.
void trace_strands(Block& block, Program& program);

}  // namespace ingot::onnx

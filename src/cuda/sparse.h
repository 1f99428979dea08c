#pragma once

#include "plan/backend.h"

/// Weights with at most two non-zeros in every four along the depth.
namespace ingot::cuda {

/// Whether the group is a contraction with such weights.
bool has_sparse_weights(const plan::Group& group, const plan::ConstantEvaluator& evaluate);

/// The columns of one warpgroup.
constexpr int kSparseColumns = 128;

struct SparseWeights {
  ir::Value kept;       // [1, n, taps, channels / 2]
  ir::Value positions;  // [steps of 128 bytes, n / kSparseColumns, thread], as `Positions`.
};

/// From `pack_weights` for 8 lanes, with whole steps of channels. Pads n to whole tiles.
SparseWeights compress_weights(const ir::Value& packed, int tile_columns);

}  // namespace ingot::cuda

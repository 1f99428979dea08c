#pragma once

#include "cuda/source.h"

namespace ingot::cuda {

/// The expressions of a contraction, as the struct `Epilogue` that its kernels call with a row and
/// the first of `lanes` columns: `fetch` issues the loads, and `finish` computes and stores. With
/// `stages_constants`, the kernel gets those of single columns from `fetch_constants` instead.
std::string write_epilogue(Source& source, int lanes, bool stages_constants = false);
/// Stores the sums to scratch memory, as halves or bytes.
std::string write_probe_epilogue(Source& source, int lanes);

/// What an epilogue loads for each vector.
struct EpilogueLoads {
  int column_constants = 0;  // Such as a scale and a bias.
  int other_registers = 0;
};

EpilogueLoads epilogue_loads(const Problem& problem, int lanes);

/// The widest vector of columns, up to `most`, that never straddles two rows of an access.
int epilogue_lanes(const plan::Group& group, int most);

/// The widest vector, from 2 up to `most`, at which each store along the columns is aligned.
int aligned_lanes(const Problem& problem, int most);

/// Weights [slices, n, taps, channels] in the order that `Fragment` expects for `lanes`, with n
/// padded to whole vectors and the channels to a multiple of `channel_multiple`.
ir::Value pack_weights(const ir::Value& weights, DType dtype, int lanes, int64_t channel_multiple);

}  // namespace ingot::cuda

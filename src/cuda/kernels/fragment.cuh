// Hands a thread's accumulators to the generated `Epilogue`, in vectors of `kLanes` columns.
//
// Tensor cores give each thread pairs of columns, 8 apart. Constant weights are packed with their
// rows permuted so that those pairs are neighbours in the result, which makes the epilogue's loads
// and stores 16 bytes wide without a trip through shared memory.
#pragma once

#include "types.cuh"

/// `kBlocks` blocks of two rows each, in a tile of `kColumns`. The epilogue's loads run `kAhead`
/// vectors ahead of its stores, and the first ones are issued before the main loop.
template <class Sum, int kBlocks, int kColumns>
class Fragment {
 public:
  static constexpr int kVectors = 2 * kBlocks * kColumns / (4 * kLanes);

  Sum sums[kBlocks][kColumns / 2];
  Index rows[2 * kBlocks];  // Negative outside the result.

  DEVICE void prepare(const Params& p, Index first_column, Index column_limit) {
    first_column_ = first_column;
    column_limit_ = column_limit;
    FOR(vector, kDepth) fetch(p, vector);
    FOR(i, 2 * kBlocks) moments_[i] = {};
  }

  /// The four threads that share row `i` each pass a quarter of its left operand.
  DEVICE void add_moments(int i, const u8* address) {
    if constexpr (kMoments) {
      const auto run = load_pack<16 / sizeof(Operand)>(reinterpret_cast<const Operand*>(address));
      FOR(lane, 16 / sizeof(Operand)) {
        const f32 x = convert<f32>(run.get(lane));
        moments_[i].sum += x;
        moments_[i].squares += x * x;
      }
    }
  }

  DEVICE Sum& sum(int vector, int lane) {
    const int element = vector / (2 * kBlocks) * kLanes + lane;
    return sums[vector / 2 % kBlocks][element / 2 * 4 + vector % 2 * 2 + element % 2];
  }

  template <class Predicate>
  DEVICE void finish(const Params& p, Writer& writer, Predicate is_wanted) {
    FOR(i, kMoments ? 2 * kBlocks : 0) FOR(bit, 2) {
      moments_[i].sum += __shfl_xor_sync(~0u, moments_[i].sum, 1 << bit);
      moments_[i].squares += __shfl_xor_sync(~0u, moments_[i].squares, 1 << bit);
    }
    FOR(vector, kVectors) {
      const Index row = rows[vector % (2 * kBlocks)];
      Lanes<Sum, kLanes> values;
      FOR(lane, kLanes) values.v[lane] = sum(vector, lane);
      if (row >= 0 && column(vector) < column_limit_ && is_wanted(vector)) {
        Epilogue::finish(p, row, column(vector), values, moments_[vector % (2 * kBlocks)],
                         loaded_[vector % kDepth], writer);
      }
      if (vector + kDepth < kVectors) fetch(p, vector + kDepth);
    }
  }

 private:
  static constexpr int kDepth = kAhead < kVectors ? kAhead : kVectors;

  DEVICE Index column(int vector) const {
    const int quad = threadIdx.x % 4;
    const int chunk = vector / (2 * kBlocks);
    return first_column_ +
           (kLanes == 1 ? chunk / 2 * 8 + quad * 2 + chunk % 2 : (chunk * 4 + quad) * kLanes);
  }

  /// Outside the result it loads from somewhere inside, which saves a branch.
  DEVICE void fetch(const Params& p, int vector) {
    const Index row = rows[vector % (2 * kBlocks)];
    loaded_[vector % kDepth] =
        Epilogue::fetch(p, row < 0 ? 0 : row, column(vector) < column_limit_ ? column(vector) : 0);
  }

  Moments moments_[2 * kBlocks];
  Index first_column_;
  Index column_limit_;
  Epilogue::Loaded loaded_[kDepth];
};

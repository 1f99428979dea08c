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
  }

  DEVICE Sum& sum(int vector, int lane) {
    const int element = vector / (2 * kBlocks) * kLanes + lane;
    return sums[vector / 2 % kBlocks][element / 2 * 4 + vector % 2 * 2 + element % 2];
  }

  template <class Predicate>
  DEVICE void finish(const Params& p, Writer& writer, Predicate is_wanted) {
    FOR(vector, kVectors) {
      const Index row = rows[vector % (2 * kBlocks)];
      Lanes<Sum, kLanes> values;
      FOR(lane, kLanes) values.v[lane] = sum(vector, lane);
      if (row >= 0 && column(vector) < column_limit_ && is_wanted(vector)) {
        Epilogue::finish(p, row, column(vector), values, loaded_[vector % kDepth], writer);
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

  Index first_column_;
  Index column_limit_;
  Epilogue::Loaded loaded_[kDepth];
};

// Hands a thread's accumulators to the generated `Epilogue`, in vectors of `kLanes` columns.
//
// Tensor cores give each thread pairs of columns, 8 apart. Constant weights are packed with their
// rows permuted so that those pairs are neighbours in the result, which makes the epilogue's loads
// and stores 16 bytes wide without a trip through shared memory.
#pragma once

#include "types.cuh"

/// The four threads of a row share its parts.
DEVICE Moments read_moments(const Params& p, Index row) {
  Moments total = {};
#ifdef READS_MOMENTS
  FOR(i, (Params::parts_read + 3) / 4) {
    const int part = 4 * i + threadIdx.x % 4;
    Pack<f32, 2> pair = {};
    if (part < p.parts_read)
      pair = load_pack<2>(p.moments_read + row * p.moments_stride + 2 * part);
    total = {total.sum + pair.v[0], total.squares + pair.v[1]};
  }
  FOR(bit, 2) {
    total.sum += __shfl_xor_sync(~0u, total.sum, 1 << bit);
    total.squares += __shfl_xor_sync(~0u, total.squares, 1 << bit);
  }
#endif
  return total;
}

/// A part is the 32 columns that four threads have. One of them stores the sum, one the squares.
DEVICE void write_moments(const Params& p, Index row, Index column, Moments own) {
#ifdef WRITES_MOMENTS
  const int quad = threadIdx.x % 4;
  f32 total = quad % 2 ? own.squares : own.sum;
  total += __shfl_xor_sync(~0u, quad % 2 ? own.sum : own.squares, 1);
  total += __shfl_xor_sync(~0u, total, 2);
  if (row >= 0 && quad < 2 && column / 32 < p.parts_written) {
    p.moments_written[(row * p.parts_written + column / 32) * 2 + quad] = total;
  }
#endif
}

/// `kBlocks` blocks of two rows each, in a tile of `kColumns`. The epilogue's loads run `kAhead`
/// vectors ahead of its stores, and the first ones are issued before the main loop. Where registers
/// are short, the `kStaged` constants of each column wait in shared memory instead.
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
    FOR(i, 2 * kBlocks) moments_[i] = read_moments(p, rows[i] < 0 ? 0 : rows[i]);
  }

  DEVICE Sum& sum(int vector, int lane) {
    const int element = vector / (2 * kBlocks) * kLanes + lane;
    return sums[vector / 2 % kBlocks][element / 2 * 4 + vector % 2 * 2 + element % 2];
  }

  /// Where a column's first staged constant lies. The vectors of four threads are interleaved, so
  /// that they fall in different banks.
  DEVICE static int staged_position(int column) {
    const int lane = column % kLanes;
    return column / (4 * kLanes) * 4 * kLanes + lane / 4 * 16 + column / kLanes % 4 * 4 + lane % 4;
  }

  /// `is_wanted` must be the same for a whole warp.
  template <class Predicate>
  DEVICE void finish(const Params& p, Writer& writer, const f32* staged, Predicate is_wanted) {
    Lanes<f32, kLanes> constants[Epilogue::kStaged + 1];
    FOR(vector, kVectors) {
      FOR(i, vector % (2 * kBlocks) == 0 ? Epilogue::kStaged : 0) FOR(part, kLanes / 4) {
        const auto four = load_pack<4>(staged + i * kColumns + vector / (2 * kBlocks) * 4 * kLanes +
                                       part * 16 + threadIdx.x % 4 * 4);
        FOR(lane, 4) constants[i].v[4 * part + lane] = four.v[lane];
      }
      const Index row = rows[vector % (2 * kBlocks)];
      Lanes<Sum, kLanes> values;
      FOR(lane, kLanes) values.v[lane] = sum(vector, lane);
      if (is_wanted(vector)) {
        const bool is_inside = row >= 0 && column(vector) < column_limit_;
        const Moments made = Epilogue::finish(p, row, column(vector), is_inside, values,
                                              moments_[vector % (2 * kBlocks)],
                                              loaded_[vector % kDepth], constants, writer);
        write_moments(p, row, column(vector), is_inside ? made : Moments{});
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

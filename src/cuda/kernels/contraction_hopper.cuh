// Matmul and convolution on Hopper: a persistent, warp-specialised implicit GEMM.
//
// One warp feeds a ring of A tiles and another a ring of B tiles, which for weights starts before
// the previous kernel has ended. `kConsumers` warpgroups each multiply `kBlocks` blocks of 64 rows.
// They share a tile, or with `kTakeTurns` have one each, so that one's epilogue overlaps the
// other's main loop. A cluster either splits the depth `kSplits` ways or, with `kPaired`, shares B.
//
// A comes as matrix rows, as im2col pixels, or as a patch 8 output pixels wide with its halo, which
// is loaded once and read at a different offset for each filter tap. With `kResident`, all of a
// block's B stays in shared memory. With `kSparse`, the warpgroups share the rows and not the
// columns.
#pragma once

#include "fragment.cuh"
#include "hopper.cuh"
#ifdef SPARSE
#include "sparse.cuh"
#endif

constexpr int kTaps = kPatchTapsY * kPatchTapsX;
constexpr int kSharers = kTakeTurns ? 1 : kConsumers;
constexpr int kTileM = 64 * kBlocks * (kSparse ? 1 : kSharers);
constexpr int kTileK = kRowBytes / sizeof(Operand);
constexpr int kRowBytesB = kSparse ? kRowBytes / 2 : kRowBytes;
constexpr int kValueBytesB = kTileN * kRowBytesB;
constexpr int kPositionBytes = kSparse ? kTileN * kTileK / 8 : 0;
constexpr int kStageBytesB = kValueBytesB + kPositionBytes;
constexpr int kGroupBytes = (kPatches ? kPatchWidth : 8) * kRowBytes;  // Of 8 rows of A.
constexpr int kStagedFloats = Epilogue::kStaged * kTileN;              // For each warpgroup.
constexpr int kCluster = kPaired ? 2 : kSplits;

constexpr int kSignals = kTakeTurns ? 2 : kSplits > 1 ? 4 * kConsumers : 0;

using Result = Fragment<Sum, kSparse ? 4 * kBlocks : kBlocks, kSparse ? 32 : kTileN>;

/// Stages in shared memory, each with a barrier for "full" and one for "empty".
struct Ring {
  u32 barriers;
  int stages;
  int stage = 0;
  u32 phase = 0;

  DEVICE u32 full() const { return barriers + 16 * stage; }
  DEVICE u32 empty() const { return full() + 8; }
  DEVICE void advance() {
    if (++stage == stages) {
      stage = 0;
      phase ^= 1;
    }
  }
  DEVICE void skip(u32 count) {
    phase ^= (stage + count) / stages & 1;
    stage = (stage + count) % stages;
  }
};

struct Tile {
  int batch;  // For patches, the image.
  int m;      // For patches, the top row of pixels.
  int x;      // The patch's left column.
  int n;      // Within the group.
  int group = 0;
  bool is_spare = false;  // Only there to complete a pair.
};

class Block {
 public:
  DEVICE explicit Block(const Params& p)
      : p(p),
        rank_(blockIdx.x % kCluster),
        first_step_(kSplits > 1 ? p.steps * rank_ / kSplits : 0),
        steps_(kSplits > 1 ? p.steps * (rank_ + 1) / kSplits - first_step_ : p.steps),
        a_(shared_address(shared_memory)),
        b_(a_ + p.stages_a * kStageBytesA),
        inbox_(b_ + p.stages_b * kStageBytesB),
        staged_(inbox_ + kInboxBytes),
        ring_a_{staged_ + 4 * kConsumers * kStagedFloats, static_cast<int>(p.stages_a)},
        ring_b_{ring_a_.barriers + 16 * ring_a_.stages,
                kResident ? 1 : static_cast<int>(p.stages_b)},
        signals_(ring_b_.barriers + 16 * ring_b_.stages) {}

  DEVICE void set_up() const {
    const int in_rings = 2 * (ring_a_.stages + ring_b_.stages);
    init_barriers(ring_a_.barriers, in_rings + kSignals, [&](int i) {
      if (i >= in_rings) return kTakeTurns ? 4 : 1;
      return i % 2 ? 4 * kSharers * (kPaired && i >= 2 * ring_a_.stages ? 2 : 1) : 1;
    });
    __syncthreads();
    if constexpr (kCluster > 1) sync_cluster();
  }

  DEVICE void produce_a() {
    prefetch_map(p.a);

    Tile tile = tile_at(first_tile());
    await_previous_kernels();
    for (u32 index = first_tile(); index < p.tiles; tile = tile_at(index += tile_stride())) {
      const u32 line = u32(tile.m) / u32(p.out_width);
      const u32 plane = line / u32(p.out_height);
      const int image = kVolume ? plane / u32(p.out_depth) : plane;
      const Place first = {int(tile.m - line * p.out_width) * p.stride_x - p.pad_x,
                           int(line - plane * p.out_height) * p.stride_y - p.pad_y,
                           int(plane - image * p.out_depth) * p.stride_z - p.pad_z};
      int chunk = first_step_ % p.chunks;
      const int tap_line = first_step_ / p.chunks / p.taps_x;
      Place tap = {first_step_ / p.chunks % p.taps_x, kVolume ? tap_line % p.taps_y : tap_line,
                   tap_line / p.taps_y};
      _Pragma("unroll 1") for (int step = 0; step < steps_; ++step, ring_a_.advance()) {
        wait(ring_a_.empty(), ring_a_.phase ^ 1);
        const u32 to = a_ + ring_a_.stage * kStageBytesA;
        const u32 full = ring_a_.full();
        const int k = tile.group * p.channels + chunk * kTileK;
        arrive_expecting(full, kCopyBytesA);
        if constexpr (kPatches) {
          copy_tile(to, p.a, full, {k, tile.x - p.pad_x, tile.m - p.pad_y, tile.batch},
                    p.drops_input);
        } else if constexpr (kPixels) {
          copy_pixels<kVolume>(to, p.a, full, k, first, image,
                               {tap.x * p.dilation_x, tap.y * p.dilation_y, tap.z * p.dilation_z});
        } else {
          copy_tile(to, p.a, full, {k, tile.m, tile.batch * p.a_has_batch}, p.drops_input);
        }
        if (++chunk < p.chunks) continue;
        chunk = 0;
        if (++tap.x < p.taps_x) continue;
        tap.x = 0;
        if (++tap.y == p.taps_y && kVolume) tap = {0, 0, tap.z + 1};
      }
      if constexpr (!kPersistent) break;
    }
  }

  DEVICE void produce_b() {
    if constexpr (!kConstantB) await_previous_kernels();
    if constexpr (kResident) arrive_expecting(ring_b_.full(), steps_ * kTaps * kStageBytesB);
    for (u32 index = first_tile(); index < p.tiles; index += tile_stride()) {
      const Tile tile = tile_at(index);
      const int batch = kGrouped ? tile.group : tile.batch * p.b_has_batch;
      _Pragma("unroll 1") for (int part = 0; part < steps_ * kTaps; ++part) {
        const int chunk = part % kTaps * p.chunks + first_step_ + part / kTaps;
        const int k = chunk * (kRowBytesB / sizeof(Operand));
        if constexpr (kResident) {
          copy_tile(b_ + part * kStageBytesB, p.b, ring_b_.full(), {k, tile.n, batch});
          continue;
        }
        wait(ring_b_.empty(), ring_b_.phase ^ 1);
        const u32 to = b_ + ring_b_.stage * kStageBytesB;
        arrive_expecting(ring_b_.full(), kStageBytesB);
        if constexpr (kPaired) {
          copy_tile_to_pair(to + rank_ * (kValueBytesB / 2), p.b, ring_b_.full(), k,
                            tile.n + rank_ * (kTileN / 2), batch);
        } else {
          copy_tile(to, p.b, ring_b_.full(), {k, tile.n, batch});
        }
#ifdef SPARSE
        copy_bytes(to + kValueBytesB,
                   p.positions + (chunk * p.tiles_n + tile.n / kTileN) * kPositionBytes,
                   kPositionBytes, ring_b_.full());
#endif
        ring_b_.advance();
      }
      if constexpr (kResident || !kPersistent) break;
    }
  }

  DEVICE void consume(int warp) {
    const int consumer = warp / 4;
    const int first_block = kTakeTurns ? 0 : consumer * kBlocks;
    Writer writer;
    Result result;
    u32 turn = consumer == 0;
    u32 index = first_tile();
    if (kTakeTurns && consumer == 1) skip_tile(index);
    if constexpr (kPersistent) await_inputs(p);
    for (; !kPersistent || index < p.tiles; index += tile_stride()) {
      const Tile tile = tile_at(index);
      FOR(i, kSparse ? kTileM / 8 : 2 * kBlocks) {
        result.rows[i] =
            row_of(tile, kSparse ? i : (first_block + i / 2) * 8 + warp % 4 * 2 + i % 2);
      }
      const Index first_column = tile.group * p.columns + tile.n;
      const Index column_limit = (tile.group + 1) * p.columns;
      Constants constants;
      fetch_constants(constants, first_column, column_limit);
      if constexpr (!kPersistent) await_inputs(p);
      result.prepare(p, first_column + (kSparse ? 32 * warp : 0), column_limit);
      if constexpr (kTakeTurns) wait(signals_ + 8 * consumer, turn);
#ifdef SPARSE
      multiply_sparse(result, consumer);
#else
      multiply(result, first_block, signals_ + 8 * (1 - consumer));
#endif
      if constexpr (kSplits > 1) add_other_splits(result, warp);
      result.finish(p, writer, stage_constants(constants, consumer),
                    [&](int vector) { return is_mine(vector, warp); });
      if constexpr (kTakeTurns) skip_tile(index);
      if constexpr (!kPersistent) break;
      turn ^= 1;
    }
    writer.report(p.faults);
  }

 private:
  /// Those of the columns that this thread stages.
  using Constants = f32[(kTileN + 127) / 128][Epilogue::kStaged + 1];

  DEVICE void fetch_constants(Constants& constants, Index first_column, Index limit) const {
    FOR(i, (kTileN + 127) / 128) {
      const Index column = first_column + 128 * i + threadIdx.x % 128;
      Epilogue::fetch_constants(p, least(column, limit - 1), constants[i]);
    }
  }

  DEVICE const f32* stage_constants(const Constants& constants, int consumer) const {
    f32* staged = reinterpret_cast<f32*>(shared_memory + (staged_ - a_)) + consumer * kStagedFloats;
    if constexpr (Epilogue::kStaged > 0) {
      if constexpr (kPersistent) sync_threads(1 + consumer, 128);
      FOR(i, (kTileN + 127) / 128) FOR(which, Epilogue::kStaged) {
        const int column = 128 * i + threadIdx.x % 128;
        if (column < kTileN)
          staged[which * kTileN + Result::staged_position(column)] = constants[i][which];
      }
      sync_threads(1 + consumer, 128);
    }
    return staged;
  }

  DEVICE static u32 first_tile() { return blockIdx.x / kCluster; }
  DEVICE static u32 tile_stride() { return gridDim.x / kCluster; }

  /// Columns go fastest, so that blocks which run together share their rows of A.
  DEVICE Tile tile_at(u32 index) const {
    if (p.is_reversed) index = p.tiles - 1 - index;
    Tile tile;
    const u32 in_group = kGrouped ? (p.columns + kTileN - 1) / kTileN : p.tiles_n;
    tile.n = index % in_group * kTileN;
    if constexpr (kGrouped) tile.group = index % u32(p.tiles_n) / in_group;
    index /= u32(p.tiles_n);
    if constexpr (kPaired) {
      index = 2 * index + rank_;
      tile.is_spare = index >= p.row_tiles;
      index -= tile.is_spare;
    }
    if constexpr (kPatches) {
      tile.x = index % u32(p.tiles_x) * 8;
      index /= u32(p.tiles_x);
    }
    tile.m = index % u32(p.tiles_m) * (kPatches ? kTileM / 8 : kTileM);
    tile.batch = index / u32(p.tiles_m);
    return tile;
  }

  /// This thread's row in the tile's given group of 8.
  DEVICE Index row_of(const Tile& tile, int group) const {
    const int within = threadIdx.x % 32 / 4;
    if (tile.is_spare) return -1;
    if constexpr (kPatches) {
      const int y = tile.m + group;
      const int x = tile.x + within;
      if (y >= p.out_height || x >= p.out_width) return -1;
      return (Index{tile.batch} * p.out_height + y) * p.out_width + x;
    }
    const int m = tile.m + 8 * group + within;
    return m < p.rows ? Index{tile.batch} * p.rows + m : -1;
  }

  DEVICE void skip_tile(u32& index) {
    index += tile_stride();
    ring_a_.skip(steps_);
    if constexpr (!kResident) ring_b_.skip(steps_ * kTaps);
  }

  DEVICE void release(u32 empty_a, u32 empty_b) const {
    const int lane = threadIdx.x % 32;
    if (empty_a != 0 && lane == 0) arrive(empty_a);
    if (kResident || empty_b == 0) return;
    if constexpr (kPaired) {
      if (lane < 2) arrive_in_block(empty_b, lane);
    } else if (lane == 0) {
      arrive(empty_b);
    }
  }

  /// Where a filter tap's rows start within a patch.
  DEVICE static int shift_of(int tap) {
    return tap / kPatchTapsX * kPatchDilationY * kGroupBytes +
           tap % kPatchTapsX * kPatchDilationX * kRowBytes;
  }

#ifdef SPARSE
  DEVICE void multiply_sparse(Result& result, int consumer) {
    const u64 all_a = matrix_at<kRowBytes>(a_, kGroupBytes);
    const u64 all_b = matrix_at<kRowBytesB>(b_ + consumer * 128 * kRowBytesB);
    Sum sums[2][kTileM / 2];
    _Pragma("unroll 1") for (int step = 0; step < steps_; ++step, ring_a_.advance()) {
      wait(ring_a_.full(), ring_a_.phase);
      FOR(tap, kTaps) {
        wait(ring_b_.full(), ring_b_.phase);
        const u64 a = advanced(all_a, ring_a_.stage * kStageBytesA + shift_of(tap));
        const u64 b = advanced(all_b, ring_b_.stage * kStageBytesB);
        const Positions positions = reinterpret_cast<const Positions*>(
            shared_memory + (b_ - a_) + ring_b_.stage * kStageBytesB + kValueBytesB)[threadIdx.x];
        begin_multiplies();
        FOR(block, 2) {
          multiply_tiles<0>(sums[block], advanced(b, block * 64 * kRowBytesB), a,
                            step > 0 || tap > 0, positions.words[block][0]);
        }
        FOR(block, 2) {
          multiply_tiles<sizeof(Operand) - 1>(
              sums[block], advanced(b, block * 64 * kRowBytesB + 32), advanced(a, 64), true,
              positions.words[block][2 - sizeof(Operand)]);
        }
        commit_multiplies();
        // The positions' registers are in use until now. The other warpgroup fills the gap.
        await_multiplies<0>();
        release(tap + 1 == kTaps ? ring_a_.empty() : 0, ring_b_.empty());
        ring_b_.advance();
      }
    }
    FOR(block, 2) pin(sums[block]);
    transpose_sums(result.sums, sums);
  }
#else
  DEVICE void multiply(Result& result, int first_block, u32 next_turn) {
    const u64 all_a = matrix_at<kRowBytes>(a_ + first_block * 8 * kGroupBytes, kGroupBytes);
    const u64 all_b = matrix_at<kRowBytes>(b_);
    // Stages are released one round late, so that the tensor cores always have work queued.
    u32 held_a = 0;
    u32 held_b = 0;
    Sum earlier[kBlocks][kTileN / 2] = {};
    if constexpr (kResident) wait(ring_b_.full(), 0);
    _Pragma("unroll 1") for (int step = 0; step < steps_; ++step, ring_a_.advance()) {
      // Tensor cores keep only 14 bits of a sum of FP8 products, so long sums go in pieces.
      const bool is_first = (kStepsPerPiece > 0 ? step % kStepsPerPiece : step) == 0;
      if (kStepsPerPiece > 0 && is_first && step > 0) {
        await_multiplies<0>();
        FOR(block, kBlocks) pin(result.sums[block]);
        FOR(block, kBlocks) FOR(i, kTileN / 2) earlier[block][i] += result.sums[block][i];
      }
      const u64 a = advanced(all_a, ring_a_.stage * kStageBytesA);
      wait(ring_a_.full(), ring_a_.phase);
      FOR(tap, kTaps) {
        if constexpr (!kResident) wait(ring_b_.full(), ring_b_.phase);
        const u64 b =
            advanced(all_b, (kResident ? step * kTaps + tap : ring_b_.stage) * kStageBytesB);
        const int shift = shift_of(tap);
        if (!kResident || tap == 0) begin_multiplies();
        FOR(k, kRowBytes / 32) FOR(block, kBlocks) {
          multiply_tiles(result.sums[block], advanced(a, shift + block * 8 * kGroupBytes + 32 * k),
                         advanced(b, 32 * k), !is_first || tap > 0 || k > 0);
        }
        if (kResident && tap + 1 < kTaps) continue;
        commit_multiplies();
        await_multiplies<1>();
        release(held_a, held_b);
        held_a = tap + 1 == kTaps ? ring_a_.empty() : 0;
        if constexpr (!kResident) {
          held_b = ring_b_.empty();
          ring_b_.advance();
        }
      }
    }
    if (kTakeTurns && threadIdx.x % 32 == 0) arrive(next_turn);
    await_multiplies<0>();
    FOR(block, kBlocks) pin(result.sums[block]);
    if constexpr (kPersistent) release(held_a, held_b);
    FOR(block, kStepsPerPiece > 0 ? kBlocks : 0) {
      FOR(i, kTileN / 2) result.sums[block][i] += earlier[block][i];
    }
  }
#endif

  DEVICE bool is_mine(int vector, int warp) const {
    return kSplits == 1 || (vector + warp) % kSplits == rank_;
  }

  /// Each vector has one owner in the cluster, who adds up the parts in a fixed order.
  DEVICE void add_other_splits(Result& result, int warp) const {
    constexpr int kPartBytes = 32 * kLanes * sizeof(f32);
    const u32 barrier = signals_ + 8 * warp;
    const auto slot = [&](int vector, int part, int half) {
      return inbox_ +
             ((vector / kSplits * 4 * kConsumers + warp) * (kSplits - 1) + part) * kPartBytes +
             (half * 32 + threadIdx.x % 32) * 16;
    };
    int mine = 0;
    FOR(vector, Result::kVectors) {
      const int owner = (vector + warp) % kSplits;
      mine += owner == rank_;
      FOR(half, kLanes / 4) {
        u32 values[4];
        FOR(i, 4) values[i] = bitcast<u32>(result.sum(vector, 4 * half + i));
        if (owner != rank_)
          send(slot(vector, rank_ - (rank_ > owner), half), values, barrier, owner);
      }
    }
    if (threadIdx.x % 32 == 0) arrive_expecting(barrier, mine * (kSplits - 1) * kPartBytes);
    wait(barrier, 0);
    FOR(vector, Result::kVectors) {
      if (!is_mine(vector, warp)) continue;
      FOR(part, kSplits - 1) FOR(half, kLanes / 4) {
        const auto values =
            load_pack<4>(reinterpret_cast<Sum*>(shared_memory + (slot(vector, part, half) - a_)));
        FOR(i, 4) result.sum(vector, 4 * half + i) += values.v[i];
      }
    }
  }

  const Params& p;
  const int rank_;
  const int first_step_;
  const int steps_;
  const u32 a_;
  const u32 b_;
  const u32 inbox_;
  const u32 staged_;
  Ring ring_a_;
  Ring ring_b_;
  const u32 signals_;  // Whose turn it is, or each warp's inbox.
};

KERNEL {
  Block block(p);
  block.set_up();
  const int warp = warp_index();
  if (warp < 4 * kConsumers) {
    if constexpr (kConsumerRegisters > 0) take_registers<kConsumerRegisters>();
    block.consume(warp);
  } else {
    if constexpr (kConsumerRegisters > 0) give_up_registers<40>();
    if (warp == 4 * kConsumers) {
      if (is_elected()) block.produce_a();
    } else if (warp == 4 * kConsumers + 1) {
      if (is_elected()) block.produce_b();
      __syncwarp();
      prefetch_weights(p);
    }
  }
  // The other block of a pair still arrives on this one's barriers.
  if constexpr (kPaired) sync_cluster();
}

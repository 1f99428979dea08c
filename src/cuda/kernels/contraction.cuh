// Any matmul or convolution as an implicit GEMM, on any supported GPU.
//
// Everything is a 3-D convolution here: a matmul has one tap, and its rows run along the last
// spatial axis. A "slice" is one matrix of a batch or one group of a convolution. Bytes, halves and
// TF32 go to the tensor cores; other types use plain arithmetic with the same layout of sums.
#pragma once

#include "ampere.cuh"
#include "fragment.cuh"

constexpr int kDepthBytes = 64;
constexpr int kPitch = kDepthBytes + 16;  // Spreads the rows over the banks.
constexpr int kTileK = kDepthBytes / sizeof(Operand);
constexpr int kTileM = 16 * kBlocks * kWarpsM;
constexpr int kTileN = kWarpColumns * kWarpsN;
constexpr int kStageBytes = (kTileM + kTileN) * kPitch;
constexpr int kCopiesPerRow = kTileK / kVector;
constexpr int kRowsPerRound = kThreads / kCopiesPerRow;
constexpr int kRoundsA = (kTileM + kRowsPerRound - 1) / kRowsPerRound;
constexpr int kRoundsB = (kTileN + kRowsPerRound - 1) / kRowsPerRound;

using Result = Fragment<Sum, kBlocks, kWarpColumns>;

struct Point {
  Index z, y, x;
};

DEVICE Point unflatten(Unsigned index, Unsigned height, Unsigned width) {
  return {Index(index / width / height), Index(index / width % height), Index(index % width)};
}

/// The input coordinate that an output coordinate meets at a tap, or -1.
DEVICE Index source_of(Index out, Index tap, Index stride, Index dilation, Index pad,
                       Index extent) {
  Index in = out * stride + tap * dilation - pad;
  if constexpr (kTransposed) {
    const Index spread = out + pad - tap * dilation;
    in = spread >= 0 && spread % stride == 0 ? spread / stride : -1;
  }
  return in < extent ? in : -1;
}

template <bool kThroughL1, class T>
DEVICE void copy(u8* to, const T* base, Index offset, int count) {
  if constexpr (kVector > 1) {
    copy_async<kThroughL1>(to, base + (count > 0 ? offset : 0), count * sizeof(Operand));
  } else {
    *reinterpret_cast<T*>(to) = count > 0 ? base[offset] : T{};
  }
}

DEVICE void load_stage(const Params& p, u8* stage, Index slice, Index m, Index n, Index step) {
  const int first_row = threadIdx.x / kCopiesPerRow;
  const int within = threadIdx.x % kCopiesPerRow * kVector;
  const Unsigned k = step * kTileK + within;
  const Unsigned padded_channels = (p.channels + kVector - 1) / kVector * kVector;
  const Index channel = k % padded_channels;
  const Point tap = unflatten(k / padded_channels, p.taps_y, p.taps_x);
  const int count = tap.z < p.taps_z ? least<Index>(kVector, p.channels - channel) : 0;
  u8* to = stage + first_row * kPitch + within * sizeof(Operand);

  FOR(round, kRoundsA) {
    const int row = first_row + round * kRowsPerRound;
    if (row >= kTileM) break;
    const Point out = unflatten(m + row, p.out_y, p.out_x);
    const Index image = Unsigned(out.z) / Unsigned(p.out_z);
    const Index z =
        source_of(out.z - image * p.out_z, tap.z, p.stride_z, p.dilation_z, p.pad_z, p.in_z);
    const Index y = source_of(out.y, tap.y, p.stride_y, p.dilation_y, p.pad_y, p.in_y);
    const Index x = source_of(out.x, tap.x, p.stride_x, p.dilation_x, p.pad_x, p.in_x);
    copy<kRereadsA>(
        to + round * kRowsPerRound * kPitch, p.a,
        slice * p.a_slice + image * p.a_row + z * p.a_z + y * p.a_y + x * p.a_x + channel,
        m + row < p.rows && (z | y | x) >= 0 ? count : 0);
  }
  FOR(round, kRoundsB) {
    const int row = first_row + round * kRowsPerRound;
    if (row >= kTileN) break;
    copy<false>(to + (kTileM + round * kRowsPerRound) * kPitch, p.b,
                slice * p.b_slice + (n + row) * p.b_row + tap.z * p.b_z + tap.y * p.b_y +
                    tap.x * p.b_x + channel,
                n + row < p.b_rows ? count : 0);
  }
}

template <class T, class S>
DEVICE void multiply(S (&sums)[kBlocks][kWarpColumns / 2], const u8* a, const u8* b) {
  if constexpr (kTensorCores) {
    FOR(k, kDepthBytes / 32) {
      u32 left[kBlocks][4];
      FOR(block, kBlocks) load_rows(left[block], a + 16 * block * kPitch + 32 * k, kPitch);
      FOR(pair, kWarpColumns / 16) {
        u32 right[4];
        load_columns(right, b + 16 * pair * kPitch + 32 * k, kPitch);
        FOR(block, kBlocks) multiply_pair<T>(sums[block] + 8 * pair, left[block], right);
      }
    }
  } else {
    constexpr int kRun = 16 / sizeof(T);
    const int lane = threadIdx.x % 32;
    const auto run_at = [](const u8* row, int k) {
      return load_pack<kRun>(reinterpret_cast<const T*>(row) + k);
    };
    _Pragma("unroll 1") for (int k = 0; k < kTileK; k += kRun) {
      Pack<T, kRun> left[2 * kBlocks];
      FOR(row, 2 * kBlocks) left[row] = run_at(a + (8 * row + lane / 4) * kPitch, k);
      FOR(column, kWarpColumns / 4) {
        const auto right = run_at(b + (column / 2 * 8 + lane % 4 * 2 + column % 2) * kPitch, k);
        FOR(row, 2 * kBlocks) FOR(i, kRun) {
          sums[row / 2][column / 2 * 4 + row % 2 * 2 + column % 2] += left[row].v[i] * right.v[i];
        }
      }
    }
  }
}

KERNEL {
  const Point tile = unflatten(block_index(p), p.tiles_m, p.tiles_n);
  const Index slice = tile.z;
  const Index m = tile.y * kTileM;
  const Index n = tile.x * kTileN;
  const int warp_m = threadIdx.x / 32 / kWarpsN * 16 * kBlocks;
  const int warp_n = threadIdx.x / 32 % kWarpsN * kWarpColumns;
  const auto stage = [](Index step) { return shared_memory + step % kStages * kStageBytes; };

  Result result;
  FOR(block, kBlocks) FOR(i, kWarpColumns / 2) result.sums[block][i] = 0;
  FOR(i, 2 * kBlocks) {
    const Index row = m + warp_m + 8 * i + threadIdx.x % 32 / 4;
    result.rows[i] = row < p.rows ? slice * p.slice_rows + row : -1;
  }
  if (threadIdx.x < 32) prefetch_weights(p);
  await_inputs(p);
  result.prepare(p, slice * p.slice_columns + n + warp_n, slice * p.slice_columns + p.columns);

  _Pragma("unroll 1") for (Index step = 1 - kStages; step < p.steps; ++step) {
    await_copies<kStages - 2>();
    __syncthreads();
    if (const Index next = step + kStages - 1; next < p.steps) {
      load_stage(p, stage(next), slice, m, n, next);
    }
    commit_copies();
    if (step < 0) continue;
    multiply<Operand>(result.sums, stage(step) + warp_m * kPitch,
                      stage(step) + (kTileM + warp_n) * kPitch);
  }
  Writer writer;
  result.finish(p, writer, nullptr, [](int) { return true; });
  writer.report(p.faults);
}

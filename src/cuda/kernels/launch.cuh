// Programmatic dependent launch. A kernel starts while the one before it still runs, and may touch
// nothing but constants until `await_inputs` returns.
#pragma once

#include "types.cuh"

DEVICE void await_previous_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void release_next_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

/// Starting where the previous kernel ended finds more of a large tensor still in L2.
template <class Params>
DEVICE u32 block_index(const Params& p) {
  return p.is_reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
}

/// Thread 0 of every block must call this, and so must any thread that touches activations.
template <class Params>
DEVICE void await_inputs(const Params& p) {
  if (p.release == 0) release_next_kernels();
  await_previous_kernels();
  if (p.release == 1) release_next_kernels();
  if (p.start_time != nullptr && (blockIdx.x | threadIdx.x) == 0) *p.start_time = nanoseconds();
}

/// Brings this block's share of a later kernel's weights into L2. One warp calls it.
template <class Params>
DEVICE void prefetch_weights(const Params& p) {
#if __CUDA_ARCH__ >= 900
  constexpr u32 kPiece = 4096;
  for (u32 at = (threadIdx.x % 32 * gridDim.x + blockIdx.x) * kPiece; at < p.prefetch_bytes;
       at += 32 * gridDim.x * kPiece) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(p.prefetch + at),
                 "r"(least(kPiece, p.prefetch_bytes - at)));
  }
#endif
}

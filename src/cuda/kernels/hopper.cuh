// Hopper's barriers, tensor copies and warpgroup multiplication. Shared memory goes by address.
#pragma once

#include "launch.cuh"
#include "shared_memory.cuh"

DEVICE void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

DEVICE void wait(u32 barrier, u32 phase) {
  asm volatile(
      "{.reg .pred done; .reg .u64 began, now;\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@done bra DONE;\n"
#ifdef BOUNDED_WAITS
      "mov.u64 began, %%globaltimer;\n"
#endif
      "AGAIN:\n"
#ifdef BOUNDED_WAITS
      "mov.u64 now, %%globaltimer; sub.u64 now, now, began;\n"
      "setp.gt.u64 done, now, 2000000000; @done trap;\n"
#endif
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra AGAIN;\n"
      "DONE:}" ::"r"(barrier),
      "r"(phase)
      : "memory");
}

DEVICE void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void signal_threads(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// The same for all lanes, and known to the compiler to be so.
DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

/// Sets up consecutive barriers. It takes a warp as long for each lane's, so the warps share them.
template <class Arrivals>
DEVICE void init_barriers(u32 first, int count, Arrivals arrivals) {
  const int warp = warp_index();
  if (!is_elected()) return;
  _Pragma("unroll 1") for (int i = warp; i < count; i += kThreads / 32) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(first + 8 * i), "r"(arrivals(i)));
  }
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

template <int kRegisters>
DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Clusters.

DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

DEVICE u32 in_block(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

DEVICE void arrive_in_block(u32 barrier, u32 rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, rank))
               : "memory");
}

/// Four words to another block, counted by its barrier.
DEVICE void send(u32 address, const u32* values, u32 barrier, u32 rank) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(in_block(address, rank)),
      "r"(values[0]), "r"(values[1]), "r"(values[2]), "r"(values[3]), "r"(in_block(barrier, rank))
      : "memory");
}

// Tensor copies. Coordinates go from the innermost axis out.

#define TENSOR_COPY(rank, mode) \
  "cp.async.bulk.tensor." rank ".shared::cluster.global" mode ".mbarrier::complete_tx::bytes"

// With any cache hint, even the normal one, blocks that read the same tile together are slower.
#define TENSOR_COPY_FOR(evicts_first, rank, mode, places, ...)                                \
  if (evicts_first) {                                                                         \
    asm volatile(                                                                             \
        "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;" TENSOR_COPY( \
            rank, mode) ".L2::cache_hint " places ", policy;}" ::__VA_ARGS__                  \
        : "memory");                                                                          \
  } else {                                                                                    \
    asm volatile(TENSOR_COPY(rank, mode) " " places ";" ::__VA_ARGS__ : "memory");            \
  }

DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

DEVICE void copy_tile(u32 to, const TensorMap& map, u32 barrier, const int (&at)[3],
                      bool evicts_first = false){
    TENSOR_COPY_FOR(evicts_first, "3d", "", "[%0], [%1, {%3, %4, %5}], [%2]", "r"(to), "l"(&map),
                    "r"(barrier), "r"(at[0]), "r"(at[1]), "r"(at[2]))}

DEVICE void copy_tile(u32 to, const TensorMap& map, u32 barrier, const int (&at)[4],
                      bool evicts_first = false){
    TENSOR_COPY_FOR(evicts_first, "4d", "", "[%0], [%1, {%3, %4, %5, %6}], [%2]", "r"(to),
                    "l"(&map), "r"(barrier), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]))}

DEVICE void copy_tile_to_pair(u32 to, const TensorMap& map, u32 barrier, int x, int y, int z) {
  asm volatile(
      TENSOR_COPY("3d", "") ".multicast::cluster [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "h"(u16{3})
      : "memory");
}

DEVICE void copy_bytes(u32 to, const void* from, u32 bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

struct Place {
  int x, y, z;
};

/// Consecutive output pixels' inputs for the filter tap at an offset.
template <bool kHasDepth>
DEVICE void copy_pixels(u32 to, const TensorMap& map, u32 barrier, int channel, Place first,
                        int image, Place tap) {
  if constexpr (kHasDepth) {
    asm volatile(
        TENSOR_COPY("5d",
                    ".im2col") " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};" ::"r"(to),
        "l"(&map), "r"(barrier), "r"(channel), "r"(first.x), "r"(first.y), "r"(first.z), "r"(image),
        "h"(u16(tap.x)), "h"(u16(tap.y)), "h"(u16(tap.z))
        : "memory");
  } else {
    asm volatile(
        TENSOR_COPY("4d", ".im2col") " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(to),
        "l"(&map), "r"(barrier), "r"(channel), "r"(first.x), "r"(first.y), "r"(image),
        "h"(u16(tap.x)), "h"(u16(tap.y))
        : "memory");
  }
}

// Warpgroup multiplication. The instructions themselves are generated, one for each width.

/// A matrix of swizzled rows of `kRowBytes`, whose groups of 8 rows are `group_stride` apart.
/// `box_stride` leads to further columns of a transposed matrix.
template <int kRowBytes>
DEVICE u64 matrix_at(u32 address, u32 group_stride = 8 * kRowBytes, u32 box_stride = 16) {
  constexpr u64 kSwizzle = kRowBytes == 128 ? 1 : kRowBytes == 64 ? 2 : 3;
  return kSwizzle << 62 | u64{group_stride >> 4} << 32 | box_stride >> 4 << 16 |
         (address & 0x3ffff) >> 4;
}

/// The same matrix, `bytes` further on. Only the low word changes.
DEVICE u64 advanced(u64 matrix, u32 bytes) {
  return matrix >> 32 << 32 | (static_cast<u32>(matrix) + (bytes >> 4));
}

DEVICE void begin_multiplies() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_multiplies() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
DEVICE void await_multiplies() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving uses of an accumulator across this point.
template <int N>
DEVICE void pin(f32 (&registers)[N]) {
  FOR(i, N) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int N>
DEVICE void pin(i32 (&registers)[N]) {
  FOR(i, N) asm volatile("" : "+r"(registers[i])::"memory");
}

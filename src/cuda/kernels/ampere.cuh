// Asynchronous copies and warp-wide multiplication, which every supported GPU has.
#pragma once

#include "launch.cuh"
#include "shared_memory.cuh"

/// Copies the first `bytes` of 16, and fills the rest with zeros.
template <bool kThroughL1 = false>
DEVICE void copy_async(void* to, const void* from, int bytes) {
#define COPY(cache)                                                                              \
  asm volatile("cp.async." cache ".shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), \
               "l"(from), "r"(bytes)                                                             \
               : "memory")
  if constexpr (kThroughL1) {
    COPY("ca");
  } else {
    COPY("cg");
  }
#undef COPY
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// Four matrices of 8 rows of 16 bytes. Lane i points at row i % 8 of matrix i / 8.
DEVICE void load_matrices(u32 (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

DEVICE void load_transposed_matrices(u32 (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

/// Adds a 16 x 8 product over 32 bytes of depth to the four at `sums`. `T` is the left operand's
/// type, where f32 stands for TF32.
template <class T, class Sum>
DEVICE void warp_multiply(Sum* sums, const u32* a, const u32* b) {
#define MMA(shape, types, sum)                                           \
  asm("mma.sync.aligned." shape ".row.col." types                        \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(sums[0]), sum(sums[1]), sum(sums[2]), sum(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kSame<T, f16>) {
    MMA("m16n8k16", "f32.f16.f16.f32", "+f");
  } else if constexpr (kSame<T, bf16>) {
    MMA("m16n8k16", "f32.bf16.bf16.f32", "+f");
  } else if constexpr (kSame<T, u8>) {
    MMA("m16n8k32", "s32.u8.s8.s32", "+r");
  } else if constexpr (kSame<T, i8>) {
    MMA("m16n8k32", "s32.s8.s8.s32", "+r");
  } else if constexpr (kSame<T, f8>) {
    MMA("m16n8k32", "f32.e4m3.e4m3.f32", "+f");
  } else {
    MMA("m16n8k8", "f32.tf32.tf32.f32", "+f");
  }
#undef MMA
}

/// Adds a 16 x 16 product to eight sums.
template <class T, class Sum>
DEVICE void multiply_pair(Sum* sums, const u32* a, const u32 (&b)[4]) {
  warp_multiply<T>(sums, a, b);
  warp_multiply<T>(sums + 4, a, b + 2);
}

/// The right operand for 16 columns of the product, which lie in rows, and 32 bytes of depth.
DEVICE void load_columns(u32 (&b)[4], const u8* rows, int pitch) {
  const int lane = threadIdx.x % 32;
  load_matrices(b, rows + (lane / 16 * 8 + lane % 8) * pitch + lane / 8 % 2 * 16);
}

/// The left operand for 16 rows and 32 bytes of depth.
DEVICE void load_rows(u32 (&a)[4], const u8* rows, int pitch) {
  const int lane = threadIdx.x % 32;
  load_matrices(a, rows + lane % 16 * pitch + lane / 16 * 16);
}

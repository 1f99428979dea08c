// Sparse tensor cores take only their left operand in 2:4 form. So the weights go on the left, and
// the product comes out transposed: a warp has 32 columns of the result, for all rows of the tile.
#pragma once

#include "hopper.cuh"

/// Says where the kept weights were. Each thread reads its own words for one step.
struct alignas(16 / sizeof(Operand)) Positions {
  u32 words[2][2 / sizeof(Operand)];  // By block of 64 columns.
};

/// Transposes an 8 x 8 matrix of words, of which each thread has a pair.
template <class Sum>
DEVICE void transpose_words(Sum* to, const Sum* from) {
  const u32 first = bitcast<u32>(from[0]);
  const u32 second = bitcast<u32>(from[1]);
  u32 halves[2] = {__byte_perm(first, second, 0x5410), __byte_perm(first, second, 0x7632)};
  FOR(i, 2) asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(halves[i]));
  to[0] = bitcast<Sum>(__byte_perm(halves[0], halves[1], 0x5410));
  to[1] = bitcast<Sum>(__byte_perm(halves[0], halves[1], 0x7632));
}

/// Into the order that a dense product of blocks of 16 rows and 32 columns would have.
template <class Sum, int kRowBlocks>
DEVICE void transpose_sums(Sum (&to)[kRowBlocks][16], const Sum (&from)[2][8 * kRowBlocks]) {
  FOR(rows, 2 * kRowBlocks) FOR(columns, 4) {
    transpose_words(to[rows / 2] + 4 * columns + rows % 2 * 2,
                    from[columns / 2] + 4 * rows + columns % 2 * 2);
  }
}

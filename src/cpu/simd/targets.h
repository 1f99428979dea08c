#pragma once

// Comes before any Highway header. Besides the baseline, only AVX2 and AVX-512 are compiled. Arrays
// of vectors rule out the instruction sets whose vectors have no fixed size.
#define HWY_DISABLED_TARGETS                                                                       \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2 | HWY_ALL_SVE | \
   HWY_RVV)

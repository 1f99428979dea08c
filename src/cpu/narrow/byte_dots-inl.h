// The ways in which AVX2 can multiply bytes whose weights lie as for VNNI.

// Included once for each instruction set.
#if defined(INGOT_CPU_NARROW_BYTE_DOTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef INGOT_CPU_NARROW_BYTE_DOTS_INL_H
#undef INGOT_CPU_NARROW_BYTE_DOTS_INL_H
#else
#define INGOT_CPU_NARROW_BYTE_DOTS_INL_H
#endif

#include <bit>

#include "cpu/narrow/dots-inl.h"

#if HWY_TARGET == HWY_AVX2
HWY_BEFORE_NAMESPACE();
namespace ingot::cpu::narrow::HWY_NAMESPACE {

HWY_INLINE __m256i load_bytes(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}
HWY_INLINE void store_bytes(__m256i x, void* to) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), x);
}
HWY_INLINE __m256i recentred(__m256i x) { return _mm256_xor_si256(x, _mm256_set1_epi8(-128)); }

/// Adds the products of two or four levels in 16 bits. If centred, the levels have lost 128 and are
/// the signed operand, and the weights gain 128.
template <int kTerms, bool kIsCentred>
struct SmallLevels : Lanes {
  static constexpr bool kCentred = kIsCentred;
  static constexpr bool kByFours = kTerms == 4;
  /// For each turn and vector of sums.
  static constexpr double kCycles = (kByFours ? 1.7 : 2.1) + (kCentred ? 0.17 : 0);
  static constexpr Multiplier::Kind kKind = Multiplier::Kind::U8ByI8;
  static constexpr int kMostRows = 4;
  static constexpr int kTurnSteps = 2;
  static constexpr int kTurnBytes = 8;
  /// What the positive levels of a sum may come to, and the negative ones.
  static constexpr int kLimit = kCentred ? 128 : 256;

  static HWY_INLINE __m256i weights_at(const std::byte* b) {
    return kCentred ? recentred(load_bytes(b)) : load_bytes(b);
  }
  static HWY_INLINE __m256i pairs(__m256i a, __m256i b) {
    __m256i sums;
    asm volatile("vpmaddubsw %2, %1, %0"
                 : "=x"(sums)
                 : "x"(kCentred ? b : a), "x"(kCentred ? a : b));
    return sums;
  }
  static HWY_INLINE __m256i widened(__m256i x) {
    alignas(32) static constexpr std::array<int16_t, 16> kOnes = {1, 1, 1, 1, 1, 1, 1, 1,
                                                                  1, 1, 1, 1, 1, 1, 1, 1};
    if constexpr (kByFours) {  // No register is left.
      asm volatile("vpmaddwd %1, %0, %0" : "+x"(x) : "m"(kOnes));
    } else {
      asm volatile("vpmaddwd %1, %0, %0" : "+x"(x) : "x"(_mm256_set1_epi16(1)));
    }
    return x;
  }

  template <int kVectors>
  static HWY_INLINE void add_parts(Vector (&sums)[kVectors], __m256i (&parts)[kVectors]) {
    INGOT_UNROLL
    for (int v = 0; v < kVectors; ++v) parts[v] = widened(parts[v]);
    INGOT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      asm volatile("vpaddd %1, %0, %0" : "+x"(sums[v].raw) : "x"(parts[v]));
    }
  }

  template <int kRows, int kVectors>
  static HWY_INLINE void turn(Vector (&sums)[kRows][kVectors], const RowsOfA& a,
                              const std::byte* b) {
    __m256i weights[2][kVectors];
    INGOT_UNROLL
    for (int i = 0; i < 2 * kVectors; ++i)
      weights[i / kVectors][i % kVectors] = weights_at(b + 32 * i);
    INGOT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      __m256i parts[kVectors];
      const __m256i first = repeat(a[r]).raw;
      INGOT_UNROLL
      for (int v = 0; v < kVectors; ++v) parts[v] = pairs(first, weights[0][v]);
      if (!kByFours) add_parts(sums[r], parts);
      const __m256i second = repeat(a[r] + 4).raw;
      INGOT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const __m256i more = pairs(second, weights[1][v]);
        if (kByFours) asm volatile("vpaddw %1, %0, %0" : "+x"(parts[v]) : "x"(more));
        if (!kByFours) parts[v] = more;
      }
      add_parts(sums[r], parts);
    }
  }

  /// A bit for each turn in 32 bytes of levels, set if their sums could overflow.
  static HWY_INLINE uint64_t find_large(__m256i levels) {
    const auto exceeds = [](__m256i magnitudes) HWY_ATTR {
      const __m256i twos = _mm256_maddubs_epi16(magnitudes, _mm256_set1_epi8(1));
      const __m256i later = _mm256_srli_epi64(twos, 32);
      return _mm256_cmpgt_epi16(
          kByFours ? _mm256_add_epi16(twos, later) : _mm256_max_epi16(twos, later),
          _mm256_set1_epi16(kLimit));
    };
    const __m256i middle = _mm256_set1_epi8(-128);
    const __m256i found = kCentred ? _mm256_or_si256(exceeds(_mm256_subs_epu8(levels, middle)),
                                                     exceeds(_mm256_subs_epu8(middle, levels)))
                                   : exceeds(levels);
    const __m256i either =
        _mm256_or_si256(_mm256_slli_epi64(found, 48), _mm256_slli_epi64(found, 32));
    return _mm256_movemask_pd(_mm256_castsi256_pd(either));
  }

  /// Whether one step alone could saturate.
  static bool has_large_pair(uint32_t terms) {
    using Level = std::conditional_t<kCentred, int8_t, uint8_t>;
    const auto level = std::bit_cast<std::array<Level, 4>>(terms);
    return std::max(std::abs(level[0] + level[1]), std::abs(level[2] + level[3])) > kLimit;
  }
};

/// A step's even levels and then its odd ones, as words.
struct WideLevels : Words {
  static constexpr Multiplier::Kind kKind = Multiplier::Kind::U8ByI8;
  static constexpr int kTurnSteps = 1;
  static constexpr int kTurnBytes = 8;

  template <int kRows, int kVectors>
  static HWY_INLINE void turn(Vector (&sums)[kRows][kVectors], const RowsOfA& a,
                              const std::byte* b) {
    INGOT_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      Vector weights[kVectors];
      INGOT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        // Loading them anew saves registers.
        asm volatile("vmovdqu %1, %0"
                     : "=x"(weights[v].raw)
                     : "m"(*reinterpret_cast<const __m256i_u*>(b + 32 * v)));
        const __m256i high = odd != 0 ? weights[v].raw : _mm256_slli_epi16(weights[v].raw, 8);
        weights[v].raw = _mm256_srai_epi16(high, 8);
      }
      INGOT_UNROLL
      for (int r = 0; r < kRows; ++r) add_row<WideLevels>(sums[r], repeat(a[r] + 4 * odd), weights);
    }
  }

  static void widen(std::byte* row, int64_t steps) {
    const __m256i order = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15));
    for (int64_t step = (steps - 1) / 4 * 4; step >= 0; step -= 4) {
      const __m128i levels = _mm_loadu_si128(reinterpret_cast<const __m128i*>(row + 4 * step));
      store_bytes(_mm256_shuffle_epi8(_mm256_cvtepu8_epi16(levels), order), row + 8 * step);
    }
  }
};

}  // namespace ingot::cpu::narrow::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif

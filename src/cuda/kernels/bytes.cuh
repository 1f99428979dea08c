// Vectors of 8-bit levels. Converting one at a time runs at an eighth of the rate of arithmetic,
// so these use the instructions that take two or four.
#pragma once

#include "types.cuh"

/// Adding this to a float below 2^22 leaves its nearest integer in the low bits.
constexpr f32 kRoundingBias = 0x1.8p23f;

/// Exact for all that does not saturate in 8 bits anyway.
DEVICE f32 round_level(f32 x) { return __fadd_rn(__fadd_rn(x, kRoundingBias), -kRoundingBias); }

/// A quotient without the slow path of a division, which zeros would take. One correction makes it
/// as exact, for all that does not saturate in 8 bits anyway.
DEVICE f32 divide_to_level(f32 x, f32 scale, f32 reciprocal) {
  const f32 rough = __fmul_rn(x, reciprocal);
  return fabsf(rough) < 1024 ? fmaf(fmaf(-rough, scale, x), reciprocal, rough) : rough;
}

template <class T, int N>
DEVICE f32 level_at(const Pack<T, N>& pack, int lane) {
  const u32 word = pack.words[lane / 4];
  if constexpr (kSame<T, f8>) {
#if __CUDA_ARCH__ >= 890
    Pack<f16, 2> pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair.words[0]) : "h"(u16(word >> lane / 2 % 2 * 16)));
    return convert<f32>(pair.get(lane % 2));
#else
    return convert<f32>(pack.get(lane));
#endif
  } else {
    u32 biased = bitcast<u32>(kRoundingBias);
    if constexpr (kSame<T, u8>) {
      asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(biased) : "r"(word), "r"(1 << lane % 4 * 8));
    } else {
      asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(biased) : "r"(word), "r"(1 << lane % 4 * 8));
    }
    return __fadd_rn(bitcast<f32>(biased), -kRoundingBias);
  }
}

/// Two more levels below those of `above`. Integers are rounded to the nearest, or else truncated.
template <class T, bool kToNearest>
DEVICE u32 push_levels(f32 low, f32 high, u32 above) {
  if constexpr (kSame<T, f8>) {
#if __CUDA_ARCH__ >= 890
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return above << 16 | pair;
#else
    return above << 16 | convert<f8>(high).bits << 8 | convert<f8>(low).bits;
#endif
  } else {
    const i32 a = kToNearest ? __float2int_rn(high) : __float2int_rz(high);
    const i32 b = kToNearest ? __float2int_rn(low) : __float2int_rz(low);
    if constexpr (kSame<T, u8>) {
      asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(above) : "r"(a), "r"(b));
    } else {
      asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(above) : "r"(a), "r"(b));
    }
    return above;
  }
}

template <class T, bool kToNearest, int N>
DEVICE Pack<T, N> pack_levels(const Lanes<f32, N>& values) {
  Pack<T, N> pack = {};
  FOR(i, N / 2) {
    const int pair = N / 2 - 1 - i;
    pack.words[pair / 2] = push_levels<T, kToNearest>(values.v[2 * pair], values.v[2 * pair + 1],
                                                      pack.words[pair / 2]);
  }
  return pack;
}

template <class T, int N>
DEVICE Pack<T, N> levels_or(bool condition, Pack<T, N> pack, T otherwise) {
  FOR(i, (N + 3) / 4)
  pack.words[i] = condition ? pack.words[i] : bitcast<u8>(otherwise) * 0x1010101u;
  return pack;
}

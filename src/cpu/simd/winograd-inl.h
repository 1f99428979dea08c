// Included once for each instruction set.
#if defined(INGOT_CPU_SIMD_WINOGRAD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef INGOT_CPU_SIMD_WINOGRAD_INL_H
#undef INGOT_CPU_SIMD_WINOGRAD_INL_H
#else
#define INGOT_CPU_SIMD_WINOGRAD_INL_H
#endif

#include "cpu/simd/math-inl.h"

// Winograd's transforms along one axis.

HWY_BEFORE_NAMESPACE();
namespace ingot::cpu::simd::HWY_NAMESPACE {

/// Interpolates at 0, 1, -1 and infinity.
struct TwoByTwo {
  static constexpr int kStride = 1;
  static constexpr int kOutputs = 2;
  static constexpr int kWeights = 4;
  static constexpr int kInterpolated = 4;

  static HWY_INLINE void filter(const Vector* g, Vector* u) {
    u[0] = g[0];
    u[1] = (g[0] + g[2] + g[1]) * splat(0.5F);
    u[2] = (g[0] + g[2] - g[1]) * splat(0.5F);
    u[3] = g[2];
  }
  static HWY_INLINE void input(const Vector* d, Vector* v) {
    v[0] = d[0] - d[2];
    v[1] = d[2] + d[1];
    v[2] = d[2] - d[1];
    v[3] = d[3] - d[1];
  }
  static HWY_INLINE void output(const Vector* m, Vector* y) {
    y[0] = m[0] + m[1] + m[2];
    y[1] = m[1] - m[2] + m[3];
  }
};

/// Interpolates at 0, a, -a, b, -b and infinity. These a and b lose fewer bits than 1 and 2, and
/// their powers are exact.
struct FourByFour {
  static constexpr int kStride = 1;
  static constexpr int kOutputs = 4;
  static constexpr int kWeights = 6;
  static constexpr int kInterpolated = 6;
  static constexpr float kA = 0.625F;
  static constexpr float kB = 1.5F;
  static constexpr float kAA = kA * kA;
  static constexpr float kBB = kB * kB;

  static HWY_INLINE void filter(const Vector* g, Vector* u) {
    const Vector even_a = hn::MulAdd(splat(kAA), g[2], g[0]);
    const Vector even_b = hn::MulAdd(splat(kBB), g[2], g[0]);
    const Vector scale_a = splat(1 / (2 * kAA * (kAA - kBB)));
    const Vector scale_b = splat(1 / (2 * kBB * (kBB - kAA)));
    u[0] = g[0] * splat(1 / (kAA * kBB));
    u[1] = hn::MulAdd(splat(kA), g[1], even_a) * scale_a;
    u[2] = hn::NegMulAdd(splat(kA), g[1], even_a) * scale_a;
    u[3] = hn::MulAdd(splat(kB), g[1], even_b) * scale_b;
    u[4] = hn::NegMulAdd(splat(kB), g[1], even_b) * scale_b;
    u[5] = g[2];
  }
  static HWY_INLINE void input(const Vector* d, Vector* v) {
    const Vector even_a = hn::NegMulAdd(splat(kBB), d[2], d[4]);
    const Vector odd_a = hn::NegMulAdd(splat(kBB), d[1], d[3]);
    const Vector even_b = hn::NegMulAdd(splat(kAA), d[2], d[4]);
    const Vector odd_b = hn::NegMulAdd(splat(kAA), d[1], d[3]);
    v[0] = hn::MulAdd(splat(kAA * kBB), d[0], hn::NegMulAdd(splat(kAA + kBB), d[2], d[4]));
    v[1] = hn::MulAdd(splat(kA), odd_a, even_a);
    v[2] = hn::NegMulAdd(splat(kA), odd_a, even_a);
    v[3] = hn::MulAdd(splat(kB), odd_b, even_b);
    v[4] = hn::NegMulAdd(splat(kB), odd_b, even_b);
    v[5] = hn::MulAdd(splat(kAA * kBB), d[1], hn::NegMulAdd(splat(kAA + kBB), d[3], d[5]));
  }
  static HWY_INLINE void output(const Vector* m, Vector* y) {
    const Vector sum_a = m[1] + m[2];
    const Vector sum_b = m[3] + m[4];
    const Vector gap_a = m[1] - m[2];
    const Vector gap_b = m[3] - m[4];
    y[0] = m[0] + sum_a + sum_b;
    y[1] = hn::MulAdd(splat(kA), gap_a, splat(kB) * gap_b);
    y[2] = hn::MulAdd(splat(kAA), sum_a, splat(kBB) * sum_b);
    y[3] = hn::MulAdd(splat(kAA * kA), gap_a, hn::MulAdd(splat(kBB * kB), gap_b, m[5]));
  }
};

/// With a stride of 2 the outer taps see only even inputs. They make a filter of two, interpolated
/// at 0, 1, -1, 1/2 and infinity. The middle tap meets each odd input as it is.
struct StridedFourByFour {
  static constexpr int kStride = 2;
  static constexpr int kOutputs = 4;
  static constexpr int kWeights = 6;
  static constexpr int kInterpolated = 5;

  static HWY_INLINE void filter(const Vector* g, Vector* u) {
    u[0] = g[0] * splat(2);
    u[1] = g[0] + g[2];
    u[2] = (g[2] - g[0]) * splat(1.0F / 3);
    u[3] = hn::MulAdd(splat(0.5F), g[2], g[0]) * splat(-8.0F / 3);
    u[4] = g[2];
    u[5] = g[1];
  }
  static HWY_INLINE void input(const Vector* d, Vector* v) {
    const Vector half = splat(0.5F);
    const Vector gap = d[4] - d[2];
    v[3] = d[6] - d[2];
    v[0] = hn::MulAdd(half, d[0] - d[4], v[3]);
    v[1] = hn::MulAdd(half, gap, d[6]);
    v[2] = hn::NegMulAdd(half, gap, d[6] - d[4]);
    v[4] = hn::NegMulAdd(half, v[3], d[8] - d[4]);
    INGOT_UNROLL
    for (int i = 0; i < kOutputs; ++i) v[5 + i] = d[2 * i + 1];
  }
  static HWY_INLINE void output(const Vector* m, Vector* y) {
    const Vector sum = m[1] + m[2];
    const Vector gap = m[1] - m[2];
    y[0] = (m[0] + m[3]) + (sum + m[5]);
    y[1] = hn::MulAdd(splat(0.5F), m[3], gap + m[6]);
    y[2] = hn::MulAdd(splat(0.25F), m[3], sum + m[7]);
    y[3] = hn::MulAdd(splat(0.125F), m[3], gap + (m[4] + m[8]));
  }
};

}  // namespace ingot::cpu::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

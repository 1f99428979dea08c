// Included once for each instruction set.
#if defined(INGOT_CPU_SIMD_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef INGOT_CPU_SIMD_MATH_INL_H
#undef INGOT_CPU_SIMD_MATH_INL_H
#else
#define INGOT_CPU_SIMD_MATH_INL_H
#endif

#include <hwy/highway.h>

#include <limits>

#define INGOT_UNROLL _Pragma("GCC unroll 16")

HWY_BEFORE_NAMESPACE();
namespace ingot::cpu::simd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr hn::RebindToSigned<Floats> kInts;
constexpr int64_t kLanes = HWY_MAX_LANES_D(Floats);
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2E = 1.44269504F;

HWY_INLINE Vector splat(float x) { return hn::Set(kFloats, x); }
HWY_INLINE Vector load(const float* from) { return hn::LoadU(kFloats, from); }
HWY_INLINE void store(Vector x, float* to) { hn::StoreU(x, kFloats, to); }

/// sum += a * b, here and in place. Left to itself, the compiler reorders unrolled sums and moves
/// them between registers until they spill.
HWY_INLINE void accumulate(Vector& sum, Vector a, Vector b) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
#else
  sum = hn::MulAdd(a, b, sum);
#endif
}

// These keep a NaN in x. The x86 instructions do so by giving their second operand.
#if HWY_ARCH_X86
HWY_INLINE Vector at_least(Vector x, Vector low) { return hn::Max(low, x); }
HWY_INLINE Vector at_most(Vector x, Vector high) { return hn::Min(high, x); }
#else
HWY_INLINE Vector at_least(Vector x, Vector low) { return hn::IfThenElse(x < low, low, x); }
HWY_INLINE Vector at_most(Vector x, Vector high) { return hn::IfThenElse(x > high, high, x); }
#endif
HWY_INLINE Vector clamp(Vector x, Vector low, Vector high) {
  return at_most(at_least(x, low), high);
}

/// NaN if either operand is.
template <class V>
HWY_INLINE V unless_nan(V a, V b, V result) {
  if constexpr (hwy::IsFloat<hn::TFromV<V>>()) {
    return hn::Or(result, hn::VecFromMask(hn::DFromV<V>(), hn::IsEitherNaN(a, b)));
  }
  return result;
}
template <class V>
HWY_INLINE V minimum(V a, V b) {
  return unless_nan(a, b, hn::Min(a, b));
}
template <class V>
HWY_INLINE V maximum(V a, V b) {
  return unless_nan(a, b, hn::Max(a, b));
}

/// The coefficients start at the highest power. Those below are weighted minimax fits.
template <class... Rest>
HWY_INLINE Vector polynomial(Vector x, float first, Rest... rest) {
  Vector sum = splat(first);
  ((sum = hn::MulAdd(sum, x, splat(rest))), ...);
  return sum;
}

/// 2^x for x in [-0.5, 0.5], within 1e-7.
HWY_INLINE Vector exp2_fraction(Vector x) {
  return polynomial(x, 0.00132647246F, 0.00967151361F, 0.0555073376F, 0.240222421F, 0.693146978F,
                    1.0F);
}

/// Adding this leaves the biased exponent of the nearest power of two in the lowest bits.
constexpr float kShifter = 0x1.8p23F + 127;

HWY_INLINE Vector power_of_two(Vector shifted) {
  return hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kInts, shifted)));
}

/// 2^x for x in [-127, 128], whose ends give zero and infinity.
HWY_INLINE Vector exp2_bounded(Vector x) {
  const Vector shifted = x + splat(kShifter);
  return exp2_fraction(x - (shifted - splat(kShifter))) * power_of_two(shifted);
}

/// e^(score - maximum), or zero where that would be subnormal.
HWY_INLINE Vector softmax_weight(Vector score, Vector maximum) {
  return exp2_bounded(at_least((score - maximum) * splat(kLog2E), splat(-127)));
}

/// 2^x within 2e-4, which is a twentieth of BF16's rounding.
HWY_INLINE Vector rough_exp2(Vector x) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  const Vector fraction{_mm512_reduce_ps(x.raw, _MM_FROUND_TO_NEG_INF)};
  const Vector power = polynomial(fraction, 0.0780245F, 0.2260672F, 0.6958335F, 0.9999252F);
  return Vector{_mm512_scalef_ps(power.raw, x.raw)};
#else
  return exp2_bounded(clamp(x, splat(-127), splat(128)));
#endif
}

/// e^x / 2^whole, where that is about 1.
HWY_INLINE Vector exp_fraction(Vector x, Vector whole) {
#if HWY_NATIVE_FMA
  x = hn::NegMulAdd(whole, splat(0.693147182F), x);
#else
  // ln 2 in two parts, of which the first multiplies exactly.
  x = hn::NegMulAdd(whole, splat(0.693359375F), x);
  x = hn::NegMulAdd(whole, splat(-2.12194440e-4F), x);
#endif
  return polynomial(x, 0.00829031309F, 0.0418979335F, 0.166676362F, 0.499991496F, 0.999999708F,
                    1.0F);
}

HWY_INLINE auto is_moderate_power(Vector x) { return hn::Abs(x) < splat(86); }

HWY_INLINE Vector moderate_exp(Vector x) {
  const Vector unbiased = splat(kShifter - 127);
  const Vector shifted = hn::MulAdd(x, splat(kLog2E), unbiased);
  return hn::BitCast(kFloats, hn::BitCast(kInts, exp_fraction(x, shifted - unbiased)) +
                                  hn::ShiftLeft<23>(hn::BitCast(kInts, shifted)));
}

HWY_INLINE Vector exp(Vector x) {
  if (HWY_LIKELY(hn::AllTrue(kFloats, is_moderate_power(x)))) return moderate_exp(x);
  x = clamp(x, splat(-104), splat(89));
  const Vector whole = hn::Round(x * splat(kLog2E));
  // The power of two comes as two factors, which reach the largest and the subnormal results.
  const auto exponent = hn::ConvertInRangeTo(kInts, whole);
  const auto half = hn::ShiftRight<1>(exponent);
  const auto bias = hn::Set(kInts, 127);
  return exp_fraction(x, whole) * hn::BitCast(kFloats, hn::ShiftLeft<23>(half + bias)) *
         hn::BitCast(kFloats, hn::ShiftLeft<23>(exponent - half + bias));
}

/// 1 + e^-x.
HWY_INLINE Vector sigmoid_divisor(Vector x) {
  return splat(1) + exp2_bounded(clamp(x * splat(-kLog2E), splat(-64), splat(128)));
}

/// From e^2x - 1, whose form here stays accurate near zero.
HWY_INLINE Vector tanh(Vector x) {
  const Vector y = clamp(x * splat(2 * kLog2E), splat(-30), splat(30));
  const Vector shifted = y + splat(kShifter);
  const Vector rest = y - (shifted - splat(kShifter));
  const Vector power = power_of_two(shifted);
  const Vector slope = polynomial(rest, 0.000154035124F, 0.00133907355F, 0.0096182375F,
                                  0.0555035743F, 0.240226498F, 0.693147188F);
  const Vector less_one = hn::MulAdd(power * rest, slope, power - splat(1));
  return less_one / (less_one + splat(2));
}

/// The share of a standard normal distribution above t, for t in [0, 6].
HWY_INLINE Vector normal_tail(Vector t) {
  return exp2_bounded(polynomial(t, 2.38769857e-05F, -0.000689442488F, 0.00782373971F,
                                 -0.0530279001F, -0.459041422F, -1.15112186F, -1.0F));
}

HWY_INLINE Vector erf(Vector x) {
  const Vector square = x * x;
  const Vector near_zero = x * polynomial(square, -0.000676109555F, 0.00511598182F, -0.0268354347F,
                                          0.11283393F, -0.376126199F, 1.12837917F);
  const Vector tail = normal_tail(at_most(hn::Abs(x) * splat(1.41421356F), splat(6)));
  const Vector far = hn::NegMulAdd(splat(2), tail, splat(1));
  return hn::IfThenElse(square < splat(0.5625F), near_zero, hn::CopySignToAbs(far, x));
}

HWY_INLINE Vector gelu(Vector x) {
  const Vector t = at_most(hn::Abs(x), splat(6));
  return hn::NegMulAdd(t, normal_tail(t), at_least(x, splat(0)));
}

}  // namespace ingot::cpu::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

#include "cpu/simd/targets.h"

#include <algorithm>
#include <cmath>

#include "cpu/simd/simd.h"
#include "ir/element_types.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/maps.cpp"
#include <hwy/foreach_target.h>

#include <hwy/contrib/math/math-inl.h>

#include "cpu/simd/map_loop-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ingot::cpu::simd::HWY_NAMESPACE {
namespace {

using ir::ScalarOp;
using F32 = Plain<float>;
using Bool = Bytes<uint8_t>;
using Ints = hn::Vec<decltype(kInts)>;
using Longs = hn::Vec<hn::ScalableTag<int64_t>>;

/// Where Highway has to emulate F16, it knows neither infinity nor NaN.
struct EmulatedHalf {
  using Element = _Float16;
  static constexpr Floats kTag{};
  static HWY_INLINE Vector read(const Element* from) {
    float wide[kLanes];
    std::copy_n(from, kLanes, wide);
    return load(wide);
  }
  static HWY_INLINE void write(Vector x, Element* to) {
    float wide[kLanes];
    store(x, wide);
    for (int i = 0; i < kLanes; ++i) to[i] = static_cast<Element>(wide[i]);
  }
};
using F16 = std::conditional_t<HWY_TARGET <= HWY_AVX2, Widened<hwy::float16_t>, EmulatedHalf>;
using BF16 = Widened<hwy::bfloat16_t>;

/// What all types of lanes have in common.
template <class T>
struct Common {
  using V = hn::Vec<hn::ScalableTag<T>>;

  static HWY_INLINE auto truth(hn::Mask<hn::ScalableTag<T>> mask) {
    const hn::RebindToSigned<hn::ScalableTag<T>> integers;
    return hn::IfThenElseZero(hn::RebindMask(integers, mask), hn::Set(integers, 1));
  }
  static HWY_INLINE V add(V a, V b) { return a + b; }
  static HWY_INLINE V subtract(V a, V b) { return a - b; }
  static HWY_INLINE V multiply(V a, V b) { return a * b; }
  static HWY_INLINE auto equal(V a, V b) { return truth(a == b); }
  static HWY_INLINE auto less(V a, V b) { return truth(a < b); }
  static HWY_INLINE auto less_equal(V a, V b) { return truth(hn::Le(a, b)); }

  static MapFunction find(ScalarOp op) {
    if (op == ScalarOp::Add) return kBinary<add, Plain<T>>;
    if (op == ScalarOp::Sub) return kBinary<subtract, Plain<T>>;
    if (op == ScalarOp::Mul) return kBinary<multiply, Plain<T>>;
    if (op == ScalarOp::Min) return kBinary<minimum<V>, Plain<T>>;
    if (op == ScalarOp::Max) return kBinary<maximum<V>, Plain<T>>;
    if (op == ScalarOp::Equal) return kBinary<equal, Plain<T>, Bool>;
    if (op == ScalarOp::Less) return kBinary<less, Plain<T>, Bool>;
    return op == ScalarOp::LessEqual ? kBinary<less_equal, Plain<T>, Bool> : nullptr;
  }
};

using Flags = hn::Vec<hn::ScalableTag<uint8_t>>;
/// These take any byte but zero as true, and give 0 or 1.
HWY_INLINE Flags holds(Flags a) { return hn::Min(a, hn::Set(hn::DFromV<Flags>(), 1)); }
HWY_INLINE Flags both(Flags a, Flags b) { return holds(hn::Min(a, b)); }
HWY_INLINE Flags either(Flags a, Flags b) { return holds(hn::Or(a, b)); }
HWY_INLINE Flags differ(Flags a, Flags b) { return hn::Xor(holds(a), holds(b)); }
HWY_INLINE Flags opposite(Flags a) { return hn::SaturatedSub(hn::Set(hn::DFromV<Flags>(), 1), a); }

MapFunction find_logical(ScalarOp op) {
  if (op == ScalarOp::And) return kBinary<both, Plain<uint8_t>>;
  if (op == ScalarOp::Or) return kBinary<either, Plain<uint8_t>>;
  if (op == ScalarOp::Xor) return kBinary<differ, Plain<uint8_t>>;
  return op == ScalarOp::Not ? kUnary<opposite, Plain<uint8_t>> : nullptr;
}

HWY_INLINE Vector same(Vector a) { return a; }
template <class V>
HWY_INLINE V same_lanes(V a) {
  return a;
}
HWY_INLINE Vector to_float(Ints a) { return hn::ConvertTo(kFloats, a); }
template <class Byte>
HWY_INLINE Ints to_byte(Vector a) {
  using Limits = std::numeric_limits<Byte>;
  const Vector number = hn::IfThenZeroElse(hn::IsNaN(a), a);
  return hn::ConvertInRangeTo(kInts, hn::Clamp(number, splat(Limits::min()), splat(Limits::max())));
}

// An F8 that is normal has the top bits of an F32, with another bias.
constexpr int kF8Shift = 20;
constexpr int kF8Rebias = (127 - 7) << 3;

HWY_INLINE Ints to_f8(Vector a) {
  const Vector magnitude = hn::Min(hn::Abs(a), splat(ir::Float8::kLargest));
  const Ints bits = hn::BitCast(kInts, magnitude);
  const Ints to_even = hn::And(hn::ShiftRight<kF8Shift>(bits), hn::Set(kInts, 1)) +
                       hn::Set(kInts, (1 << (kF8Shift - 1)) - 1);
  Ints code = hn::IfThenElse(hn::RebindMask(kInts, magnitude < splat(0x1p-6F)),
                             hn::NearestInt(magnitude * splat(0x1p9F)),
                             hn::ShiftRight<kF8Shift>(bits + to_even) - hn::Set(kInts, kF8Rebias));
  code = hn::IfThenElse(hn::RebindMask(kInts, hn::IsNaN(a)), hn::Set(kInts, 0x7f), code);
  return hn::OrAnd(code, hn::ShiftRight<24>(hn::BitCast(kInts, a)), hn::Set(kInts, 0x80));
}

HWY_INLINE Vector from_f8(Ints a) {
  const Ints code = hn::And(a, hn::Set(kInts, 0x7f));
  const Vector steps = to_float(code);
  const Vector normal =
      hn::BitCast(kFloats, hn::ShiftLeft<kF8Shift>(code + hn::Set(kInts, kF8Rebias)));
  const Vector magnitude = hn::IfThenElse(steps < splat(8), steps * splat(0x1p-9F), normal);
  return hn::CopySignToAbs(hn::IfThenElse(steps == splat(0x7f), splat(NAN), magnitude),
                           hn::BitCast(kFloats, hn::ShiftLeft<24>(a)));
}

HWY_INLINE Ints to_int(Vector a) {
  if (HWY_LIKELY(hn::AllTrue(kFloats, hn::Abs(a) < splat(0x1p31F)))) {
    return hn::ConvertInRangeTo(kInts, a);
  }
  float reals[kLanes];
  int32_t integers[kLanes];
  store(a, reals);
  for (int i = 0; i < kLanes; ++i)
    integers[i] = static_cast<int32_t>(ir::convert<int64_t>(reals[i]));
  return hn::LoadU(kInts, integers);
}
/// I64, from lanes of F32.
struct TruncatedLongs {
  using Element = int64_t;
  static HWY_INLINE void write(Vector x, int64_t* to) {
    const hn::ScalableTag<int64_t> longs;
    if constexpr (kLanes > 1) {
      if (HWY_LIKELY(hn::AllTrue(kFloats, hn::Abs(x) < splat(0x1p31F)))) {
        const Ints whole = hn::ConvertInRangeTo(kInts, x);
        hn::StoreU(hn::PromoteLowerTo(longs, whole), longs, to);
        return hn::StoreU(hn::PromoteUpperTo(longs, whole), longs, to + kLanes / 2);
      }
    }
    float reals[kLanes];
    store(x, reals);
    for (int i = 0; i < kLanes; ++i) to[i] = ir::convert<int64_t>(reals[i]);
  }
};

/// Unsigned bytes, in lanes of I64.
struct LongBytes {
  using Element = uint8_t;
  static constexpr hn::ScalableTag<int64_t> kTag{};
  static HWY_INLINE Longs read(const uint8_t* from) {
    return hn::PromoteTo(kTag, hn::LoadU(hn::Rebind<uint8_t, decltype(kTag)>(), from));
  }
};

HWY_INLINE Ints is_true(Vector a) { return Common<float>::truth(hn::Not(a == splat(0))); }

constexpr float kBeyondHalf = 65520;

bool narrow_to_half(const View* operands, const View& result, int64_t rows, int64_t columns) {
  bool overflowed = false;
  for (int64_t r = 0; r < rows; ++r) {
    const auto* x = operands->row<const float>(r);
    auto* out = result.row<F16::Element>(r);
    auto largest = hn::Zero(kInts);
    const auto convert = [&](Vector value, F16::Element* to) HWY_ATTR {
      largest = hn::Max(largest, hn::BitCast(kInts, hn::Abs(value)));
      F16::write(value, to);
    };
    int64_t c = 0;
#pragma GCC unroll 2
    for (; c + kLanes <= columns; c += kLanes) convert(load(x + c), out + c);
    if (c < columns) {
      F16::Element padded[kLanes];
      convert(hn::LoadN(kFloats, x + c, columns - c), padded);
      std::copy_n(padded, columns - c, out + c);
    }
    if (hn::AllTrue(kFloats, hn::BitCast(kFloats, largest) < splat(kBeyondHalf))) continue;
    for (c = 0; c < columns; c += kLanes) {
      const Vector size = hn::Abs(hn::LoadN(kFloats, x + c, columns - c));
      overflowed |=
          !hn::AllFalse(kFloats, hn::And(size >= splat(kBeyondHalf), size < splat(kInfinity)));
    }
  }
  return overflowed;
}

MapFunction find_cast(DType from, DType to) {
  if (to == DType::F32) {
    if (from == DType::F16) return kUnary<same, F16, F32>;
    if (from == DType::BF16) return kUnary<same, BF16, F32>;
    if (from == DType::U8 || from == DType::Bool) return kUnary<to_float, Bytes<uint8_t>, F32>;
    if (from == DType::F8) return kUnary<from_f8, Bytes<uint8_t>, F32>;
    if (from == DType::I8) return kUnary<to_float, Bytes<int8_t>, F32>;
    if (from == DType::I32) return kUnary<to_float, Plain<int32_t>, F32>;
  } else if (from == DType::F32) {
    if (to == DType::Bool) return kUnary<is_true, F32, Bool>;
    if (to == DType::I32) return kUnary<to_int, F32, Plain<int32_t>>;
    if (to == DType::I64) return kUnary<same, F32, TruncatedLongs>;
    if (to == DType::F16) return narrow_to_half;
    if (to == DType::BF16) return kUnary<same, F32, BF16>;
    if (to == DType::F8) return kUnary<to_f8, F32, Bytes<uint8_t>>;
    if (to == DType::U8) return kUnary<to_byte<uint8_t>, F32, Bytes<uint8_t>>;
    if (to == DType::I8) return kUnary<to_byte<int8_t>, F32, Bytes<int8_t>>;
  } else if (to == DType::Bool && (from == DType::Bool || from == DType::U8 || from == DType::I8)) {
    return kUnary<holds, Plain<uint8_t>>;
  } else if (to == DType::I32) {
    if (from == DType::I8) return kUnary<same_lanes<Ints>, Bytes<int8_t>, Plain<int32_t>>;
    if (from == DType::U8 || from == DType::Bool) {
      return kUnary<same_lanes<Ints>, Bytes<uint8_t>, Plain<int32_t>>;
    }
  } else if (to == DType::I64 && (from == DType::U8 || from == DType::Bool)) {
    return kUnary<same_lanes<Longs>, LongBytes, Plain<int64_t>>;
  } else if (to == DType::U8 || to == DType::I8) {
    if (from == DType::I32) return kUnary<same_lanes<Ints>, Plain<int32_t>, Bytes<uint8_t>>;
    if (from == DType::I64) return kUnary<same_lanes<Longs>, Plain<int64_t>, Bytes<uint8_t>>;
    if (from == DType::U8 || from == DType::I8) return kUnary<same_lanes<Flags>, Plain<uint8_t>>;
  }
  return nullptr;
}

/// Highway's functions serve a limited range. The C library takes the lanes outside it.
HWY_NOINLINE Vector mend(Vector y, Vector x, hn::Mask<Floats> is_served, float (*exact)(float)) {
  float lanes[kLanes];
  store(x, lanes);
  std::transform(lanes, lanes + kLanes, lanes, exact);
  return hn::IfThenElse(is_served, y, load(lanes));
}

HWY_INLINE Vector within(Vector y, Vector x, float low, float high, float (*exact)(float)) {
  const auto is_served = hn::And(x >= splat(low), x <= splat(high));
  return hn::AllTrue(kFloats, is_served) ? y : mend(y, x, is_served, exact);
}

HWY_INLINE Vector log(Vector a) { return within(hn::Log(kFloats, a), a, 1e-37F, 3e38F, logf); }
HWY_INLINE Vector sin(Vector a) { return within(hn::Sin(kFloats, a), a, -3e4F, 3e4F, sinf); }
HWY_INLINE Vector cos(Vector a) { return within(hn::Cos(kFloats, a), a, -3e4F, 3e4F, cosf); }
HWY_INLINE Vector atan(Vector a) { return within(hn::Atan(kFloats, a), a, -3e38F, 3e38F, atanf); }
HWY_INLINE Vector negate(Vector a) { return hn::Neg(a); }
HWY_INLINE Vector absolute(Vector a) { return hn::Abs(a); }
HWY_INLINE Vector sign(Vector a) {
  return hn::IfThenElse(hn::Abs(a) > splat(0), hn::CopySignToAbs(splat(1), a), a);
}
HWY_INLINE Vector round_down(Vector a) { return hn::Floor(a); }
HWY_INLINE Vector round_up(Vector a) { return hn::Ceil(a); }
HWY_INLINE Vector round_nearest(Vector a) { return hn::Round(a); }
HWY_INLINE Vector root(Vector a) { return hn::Sqrt(a); }
HWY_INLINE Vector inverse_root(Vector a) { return splat(1) / hn::Sqrt(a); }
HWY_INLINE Vector sigmoid(Vector a) { return splat(1) / sigmoid_divisor(a); }
HWY_INLINE Ints is_nan(Vector a) { return Common<float>::truth(hn::IsNaN(a)); }
HWY_INLINE Vector divide(Vector a, Vector b) { return a / b; }
HWY_INLINE Vector choose(Ints condition, Vector yes, Vector no) {
  return hn::IfThenElse(hn::RebindMask(kFloats, condition == hn::Zero(kInts)), no, yes);
}

/// A condition that holds for whole rows leaves one of the two unread.
bool select_floats(const View* operands, const View& result, int64_t rows, int64_t columns) {
  if (!operands[0].splat || operands[1].splat || operands[2].splat || columns < 8 * kLanes) {
    return MapAny<choose, F32>::run<Bool, F32, F32>(operands, result, rows, columns);
  }
  for (int64_t r = 0; r < rows; ++r) {
    const View& chosen = operands[*operands[0].row<const uint8_t>(r) != 0 ? 1 : 2];
    map_row<same, F32>(result.row<float>(r), columns, Dense<F32>(chosen, r));
  }
  return false;
}

MapFunction find_real(ScalarOp op) {
  // clang-format off
  switch (op) {
    case ScalarOp::Neg: return kUnary<negate>;
    case ScalarOp::Abs: return kUnary<absolute>;
    case ScalarOp::Sign: return kUnary<sign>;
    case ScalarOp::Floor: return kUnary<round_down>;
    case ScalarOp::Ceil: return kUnary<round_up>;
    case ScalarOp::Round: return kUnary<round_nearest>;
    case ScalarOp::Sqrt: return kUnary<root>;
    case ScalarOp::Rsqrt: return kUnary<inverse_root>;
    case ScalarOp::Exp: return kUnary<exp>;
    case ScalarOp::Log: return kUnary<log>;
    case ScalarOp::Sin: return kUnary<sin>;
    case ScalarOp::Cos: return kUnary<cos>;
    case ScalarOp::Atan: return kUnary<atan>;
    case ScalarOp::Tanh: return kUnary<tanh>;
    case ScalarOp::Erf: return kUnary<erf>;
    case ScalarOp::Sigmoid: return kUnary<sigmoid>;
    case ScalarOp::Gelu: return kUnary<gelu>;
    case ScalarOp::IsNan: return kUnary<is_nan, F32, Bool>;
    case ScalarOp::Div: return kBinary<divide>;
    case ScalarOp::Select: return select_floats;
    default: return Common<float>::find(op);
  }
  // clang-format on
}

template <class T>
MapFunction find_extreme(ScalarOp op) {
  using V = hn::Vec<hn::ScalableTag<T>>;
  if (op == ScalarOp::Min) return kBinary<minimum<V>, Plain<T>>;
  return op == ScalarOp::Max ? kBinary<maximum<V>, Plain<T>> : nullptr;
}

/// Negative indices count from the end, and those out of range become 0.
bool check_indices(const View* operands, const View& result, int64_t rows, int64_t columns) {
  const hn::ScalableTag<int64_t> longs;
  constexpr int64_t kWidth = HWY_MAX_LANES_D(hn::ScalableTag<int64_t>);
  const int64_t steps[] = {!operands[0].splat, !operands[1].splat};
  bool failed = false;
  for (int64_t r = 0; r < rows; ++r) {
    const auto* indices = operands[0].row<const int64_t>(r);
    const auto* extents = operands[1].row<const int64_t>(r);
    auto* out = result.row<int64_t>(r);
    int64_t c = 0;
    if (operands[1].splat && !operands[0].splat) {
      // Usually all are in range as they are, and then no sign bit shows.
      const Longs last = hn::Set(longs, *extents - 1);
      Longs signs = hn::Zero(longs);
      for (; c + 2 * kWidth <= columns; c += 2 * kWidth) {
        __builtin_prefetch(indices + c + 256);
        INGOT_UNROLL
        for (int64_t i = c; i < c + 2 * kWidth; i += kWidth) {
          const Longs index = hn::LoadU(longs, indices + i);
          signs = hn::Or3(signs, index, last - index);
          hn::StoreU(index, longs, out + i);
        }
      }
      if (!hn::AllFalse(longs, signs < hn::Zero(longs))) c = 0;
    }
    for (; c < columns; ++c) {
      const int64_t extent = extents[c * steps[1]];
      const int64_t index = indices[c * steps[0]] + (indices[c * steps[0]] < 0 ? extent : 0);
      const bool is_inside = static_cast<uint64_t>(index) < static_cast<uint64_t>(extent);
      out[c] = is_inside ? index : 0;
      failed |= !is_inside;
    }
  }
  return failed;
}

MapFunction map_for_target(ScalarOp op, DType from, DType to) {
  if (op == ScalarOp::CheckIndex) return check_indices;
  if (op == ScalarOp::Cast) return find_cast(from, to);
  if (from == DType::F32) return find_real(op);
  if (from == DType::I32) return Common<int32_t>::find(op);
  if (from == DType::I64) return Common<int64_t>::find(op);
  if (from == DType::U8) return find_extreme<uint8_t>(op);
  if (from == DType::I8) return find_extreme<int8_t>(op);
  return from == DType::Bool ? find_logical(op) : nullptr;
}

HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return hn::MulAdd(a, b, c); }
HWY_INLINE Vector silu(Vector a) { return a / sigmoid_divisor(a); }
HWY_INLINE Vector hard_swish(Vector a, Vector b, Vector c) {
  return a * clamp(hn::MulAdd(a, b, c), splat(0), splat(1));
}
HWY_INLINE Vector leaky(Vector a, Vector b) { return hn::IfThenElse(a < splat(0), a * b, a); }
HWY_INLINE Vector subtract_multiply(Vector a, Vector b, Vector c) { return (a - b) * c; }
HWY_INLINE Vector subtract_both(Vector a, Vector b, Vector c) { return a - b - c; }
/// Passes exp(x - centre) to `use(column, vector)` for pairs of vectors, as far as they fit and
/// need no slower form, and gives that column. A softmax has the time to fetch the next tile's rows
/// of x and of its destination.
template <class Use>
HWY_INLINE int64_t for_moderate_exps(const View* operands, int64_t r, int64_t rows, int64_t columns,
                                     const Use& use) {
  const auto* x = operands[0].row<const float>(r);
  const Vector centre = splat(*operands[1].row<const float>(r));
  const int64_t ahead = std::min<int64_t>(rows * columns, 4096);
  const float* next = x + ahead;
  const float* destination = operands[2].row<const float>(r) + ahead;
  int64_t c = 0;
  for (; c + 2 * kLanes <= columns; c += 2 * kLanes) {
    const Vector first = load(x + c) - centre;
    const Vector second = load(x + c + kLanes) - centre;
    INGOT_UNROLL
    for (int64_t i = 0; i < 2 * kLanes; i += 16) {
      __builtin_prefetch(next + c + i, 0, 2);
      __builtin_prefetch(destination + c + i, 0, 2);
    }
    if (HWY_UNLIKELY(
            !hn::AllTrue(kFloats, hn::And(is_moderate_power(first), is_moderate_power(second)))))
      break;
    use(c, moderate_exp(first));
    use(c + kLanes, moderate_exp(second));
  }
  return c;
}

HWY_INLINE Vector subtract_exp(Vector a, Vector b) { return exp(a - b); }

bool subtract_exp_rows(const View* operands, const View& result, int64_t rows, int64_t columns) {
  for (int64_t r = 0; r < rows; ++r) {
    auto* out = result.row<float>(r);
    int64_t c =
        for_moderate_exps(operands, r, rows, columns,
                          [out](int64_t at, Vector power) HWY_ATTR { store(power, out + at); });
    if (c == columns) continue;
    c = std::max<int64_t>(0, std::min(c, columns - kLanes));
    map_row<subtract_exp, F32>(out + c, columns - c, Dense<F32>({operands[0].row<float>(r) + c}, 0),
                               Splat<F32>(operands[1], r));
  }
  return false;
}

void sum_exps(const View* operands, float* results, int64_t rows, int64_t columns) {
  for (int64_t r = 0; r < rows; ++r) {
    Vector sum = splat(0);
    int64_t c = for_moderate_exps(operands, r, rows, columns,
                                  [&](int64_t, Vector power) HWY_ATTR { sum = sum + power; });
    for (const Splat<F32> centre(operands[1], r); c < columns; c += kLanes) {
      const Vector x = hn::LoadN(kFloats, operands[0].row<const float>(r) + c, columns - c);
      sum = sum + hn::IfThenElseZero(hn::FirstN(kFloats, std::min(kLanes, columns - c)),
                                     exp(x - centre.value));
    }
    results[r] += hn::ReduceSum(kFloats, sum);
  }
}

FoldFunction sum_exps_for_target() { return sum_exps; }

HWY_INLINE Vector blend2(Vector a, Vector b, Vector c, Vector d) { return hn::MulAdd(a, b, c * d); }
HWY_INLINE Vector blend4(Vector a, Vector b, Vector c, Vector d, Vector e, Vector f, Vector g,
                         Vector h) {
  return blend2(a, b, c, d) + blend2(e, f, g, h);
}

MapFunction fused_for_target(Fused op) {
  using X = Dense<F32>;
  using S = Splat<F32>;
  // clang-format off
  switch (op) {
    case Fused::MulAdd: return MapAny<multiply_add, F32>::run<F32, F32, F32>;
    case Fused::Clamp: return map_known<clamp, F32, X, S, S>;
    case Fused::Silu: return kUnary<silu>;
    case Fused::HardSwish: return map_known<hard_swish, F32, X, S, S>;
    case Fused::Leaky: return MapAny<leaky, F32, X>::run<F32>;
    case Fused::SubMul: return map_known<subtract_multiply, F32, X, S, S>;
    case Fused::SubSub: return map_known<subtract_both, F32, X, S, S>;
    case Fused::SubExp: return subtract_exp_rows;
    case Fused::Blend2: return map_known<blend2, F32, X, S, X, S>;
    case Fused::Blend4: return map_known<blend4, F32, X, S, X, S, X, S, X, S>;
  }
  // clang-format on
  return nullptr;
}

HWY_INLINE Vector dequantize(Ints a, Vector b, Vector c, Vector d) {
  return hn::MulAdd(to_float(a) - b, c, d);
}

template <class In>
constexpr MapFunction kDequantize = MapAny<dequantize, F32, Dense<In>>::template run<F32, F32, F32>;

MapFunction dequantize_for_target(DType from) {
  if (from == DType::U8) return kDequantize<Bytes<uint8_t>>;
  if (from == DType::I8) return kDequantize<Bytes<int8_t>>;
  return from == DType::I32 ? kDequantize<Plain<int32_t>> : nullptr;
}

/// Whatever integer a processor makes of NaN, its low byte is 0, as a Cast's is.
template <bool kDivides>
HWY_INLINE Ints quantize(Vector a, Vector b, Vector c, Vector d, Vector e) {
  return hn::ConvertInRangeTo(kInts, clamp(hn::Round(kDivides ? a / b : a * b) + c, d, e));
}

template <bool kDivides>
constexpr MapFunction kQuantize =
    MapAny<quantize<kDivides>, Bytes<uint8_t>, Dense<F32>>::template run<F32, F32, Splat<F32>,
                                                                         Splat<F32>>;

MapFunction quantize_for_target(bool divides) {
  return divides ? kQuantize<true> : kQuantize<false>;
}

}  // namespace
}  // namespace ingot::cpu::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ingot::cpu::simd {

HWY_EXPORT(map_for_target);
MapFunction find_map(ir::ScalarOp op, DType from, DType to) {
  return HWY_DYNAMIC_DISPATCH(map_for_target)(op, from, to);
}

HWY_EXPORT(fused_for_target);
MapFunction find_map(Fused op) { return HWY_DYNAMIC_DISPATCH(fused_for_target)(op); }

HWY_EXPORT(sum_exps_for_target);
FoldFunction find_sum_of_exps() { return HWY_DYNAMIC_DISPATCH(sum_exps_for_target)(); }

HWY_EXPORT(dequantize_for_target);
MapFunction find_dequantize(DType from) {
  return HWY_DYNAMIC_DISPATCH(dequantize_for_target)(from);
}

HWY_EXPORT(quantize_for_target);
MapFunction find_quantize(bool divides) {
  return HWY_DYNAMIC_DISPATCH(quantize_for_target)(divides);
}

}  // namespace ingot::cpu::simd
#endif

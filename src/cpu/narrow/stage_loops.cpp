// An epilogue's stages. Each is a function that ends by jumping to the next with eight vectors as
// its arguments, so that they never leave their registers.

#include "cpu/simd/targets.h"

#include <algorithm>

#include "cpu/narrow/loops.h"
#include "cpu/narrow/multiplier.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/narrow/stage_loops.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/math-inl.h"

#define INGOT_EACH_VECTOR INGOT_UNROLL for (int i = 0; i < 8; ++i)

HWY_BEFORE_NAMESPACE();
namespace ingot::cpu::narrow::HWY_NAMESPACE {
namespace {

using namespace simd::HWY_NAMESPACE;
constexpr hn::ScalableTag<int16_t> kWords;
constexpr hn::ScalableTag<uint8_t> kBytes;
using Bytes = hn::Vec<decltype(kBytes)>;
using Ints = hn::Vec<decltype(kInts)>;
template <class T>
using Narrow = hn::Rebind<T, Floats>;

/// Floats, or in the first two the bits of all the levels.
using Vectors = Vector[8];

template <class V>
HWY_INLINE Vector widen(V x) {
  if constexpr (std::is_same_v<hn::TFromV<V>, float>) {
    return x;
  } else if constexpr (std::is_integral_v<hn::TFromV<V>>) {
    return hn::ConvertTo(kFloats, hn::PromoteTo(kInts, x));
  } else {
    return hn::PromoteTo(kFloats, x);
  }
}

template <class T>
HWY_NOINLINE hn::Vec<Narrow<T>> read_part(const T* from, int64_t count) {
  return hn::LoadN(Narrow<T>(), from, count);
}

template <class T>
HWY_NOINLINE void write_part(hn::Vec<Narrow<T>> x, T* to, int64_t count) {
  hn::StoreN(x, Narrow<T>(), to, count);
}

/// Where the vectors lie in a block: 2 rows of 4, or 8 rows of one, which may be partial.
enum Shape : uint8_t { kWide, kTall, kPartial };

template <Shape kShape>
struct Strip {
  static constexpr int kAcross = kShape == kWide ? 4 : 1;
  static constexpr int kRows = 8 / kAcross;

  const Sums& block;
  int64_t row;
  int64_t column;

  bool has_row(int r) const { return r == 0 || HWY_LIKELY(row + r < block.rows); }

  int32_t* sums(int i) const {
    return block.data + (row + i / kAcross) * block.stride + column + i % kAcross * kLanes;
  }

  template <class T>
  T* columns_of(int place) const {
    return static_cast<T*>(block.places[place].data) + block.column + column;
  }

  template <class T>
  HWY_INLINE std::array<T*, kRows> rows_of(int place) const {
    const int64_t* offsets = block.places[place].rows + block.row + row;
    T* data = columns_of<T>(place);
    std::array<T*, kRows> rows;
    INGOT_UNROLL
    for (int r = 0; r < kRows; ++r) rows[r] = data + offsets[r];
    return rows;
  }

  /// Vector i of the strip, from its row.
  template <class T>
  HWY_INLINE Vector read(const T* from, int i) const {
    if constexpr (kShape == kPartial) return widen(read_part(from, block.columns - column));
    return widen(hn::LoadU(Narrow<T>(), from + i % kAcross * kLanes));
  }

  template <class T>
  HWY_INLINE void write(hn::Vec<Narrow<T>> x, T* to, int i) const {
    if constexpr (kShape == kPartial) return write_part(x, to, block.columns - column);
    hn::StoreU(x, Narrow<T>(), to + i % kAcross * kLanes);
  }
};

struct MulAdd {
  template <class S>
  static HWY_INLINE void apply(const Stage& stage, const S& strip, Vectors& x) {
    const auto read_row = [&](int place, float number, Vector* row) HWY_ATTR {
      INGOT_UNROLL
      for (int i = 0; i < S::kAcross; ++i) {
        row[i] = place < 0 ? splat(number) : strip.read(strip.template columns_of<float>(place), i);
      }
    };
    Vector factors[S::kAcross];
    Vector terms[S::kAcross];
    read_row(stage.operand, stage.a, factors);
    read_row(stage.second, stage.b, terms);
    INGOT_EACH_VECTOR x[i] = hn::MulAdd(x[i], factors[i % S::kAcross], terms[i % S::kAcross]);
  }
};

template <class T, bool kHasZero>
struct Add {
  template <class S>
  static HWY_INLINE void apply(const Stage& stage, const S& strip, Vectors& x) {
    const auto rows = strip.template rows_of<const T>(stage.operand);
    INGOT_EACH_VECTOR {
      const Vector term = strip.read(rows[i / S::kAcross], i);
      x[i] = hn::MulAdd(kHasZero ? term - splat(stage.a) : term, splat(stage.b), x[i]);
    }
  }
};

HWY_INLINE Vector snap(Vector x, Vector low, Vector high) {
  const Vector rounder = splat(0x1.8p23F);  // Adding it leaves no fraction.
  return clamp(x, low, high) + rounder - rounder;
}
HWY_INLINE Vector silu(Vector x, Vector /*a*/, Vector /*b*/) { return x / sigmoid_divisor(x); }
HWY_INLINE Vector rough_silu(Vector x, Vector /*a*/, Vector /*b*/) {
  return x * hn::ApproximateReciprocal(splat(1) + rough_exp2(x * splat(-kLog2E)));
}
HWY_INLINE Vector hard_swish(Vector x, Vector slope, Vector offset) {
  return x * clamp(hn::MulAdd(x, slope, offset), splat(0), splat(1));
}
HWY_INLINE Vector plain_gelu(Vector x, Vector /*a*/, Vector /*b*/) { return gelu(x); }

template <Vector (*function)(Vector, Vector, Vector)>
struct Each {
  template <class S>
  static HWY_INLINE void apply(const Stage& stage, const S& /*strip*/, Vectors& x) {
    INGOT_EACH_VECTOR x[i] = function(x[i], splat(stage.a), splat(stage.b));
  }
};

HWY_INLINE Bytes levels_in(Vector x) { return hn::BitCast(kBytes, x); }

HWY_INLINE void set_levels(Vectors& x, Bytes first, Bytes second) {
  INGOT_EACH_VECTOR x[i] = hn::Zero(kFloats);
  x[0] = hn::BitCast(kFloats, first);
  x[1] = hn::BitCast(kFloats, second);
}

struct Quantize {
  /// Exact where a level can lie, and beyond that at least on the right side.
  static HWY_INLINE Ints nearest(Vector x) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
    Ints whole;
    asm("vcvtps2dq %1, %0" : "=v"(whole.raw) : "v"(at_most(x, splat(1024)).raw));
    return whole;
#else
    return hn::NearestInt(x);
#endif
  }

  static HWY_INLINE Bytes levels_of(const Vector* x, float zero) {
    const auto offset = hn::Set(kWords, static_cast<int16_t>(zero));
    const auto first = hn::OrderedDemote2To(kWords, nearest(x[0]), nearest(x[1]));
    const auto second = hn::OrderedDemote2To(kWords, nearest(x[2]), nearest(x[3]));
    return hn::OrderedDemote2To(kBytes, hn::SaturatedAdd(first, offset),
                                hn::SaturatedAdd(second, offset));
  }

  template <class S>
  static HWY_INLINE void apply(const Stage& stage, const S& /*strip*/, Vectors& x) {
    set_levels(x, levels_of(x, stage.a), levels_of(x + 4, stage.a));
  }
};

HWY_INLINE Bytes by_half(Bytes q, Bytes low, Bytes high) {
  return hn::IfThenElse(hn::TestBit(q, hn::Set(kBytes, 0x80)), high, low);
}

struct LookUp {
  /// A shuffle gives 0 once its index has gone below 0, so the differences add up to a level's row.
  template <class S>
  static HWY_INLINE void apply(const Stage& stage, const S& /*strip*/, Vectors& x) {
    const Bytes q[] = {levels_in(x[0]), levels_in(x[1])};
    Bytes index[2];
    Bytes sums[2][2];
    for (int i = 0; i < 2; ++i) {
      index[i] = hn::And(q[i], hn::Set(kBytes, 0x7f));
      sums[i][0] = sums[i][1] = hn::Zero(kBytes);
    }
    const uint8_t* rows = stage.table->differences.data();
#pragma GCC unroll 1
    for (const uint8_t* row = rows; row < rows + 128; row += 16) {
      INGOT_UNROLL
      for (int i = 0; i < 2; ++i) {
        constexpr bool kWraps = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2;
        const Bytes lane = kWraps ? index[i] : hn::And(index[i], hn::Set(kBytes, 0x8f));
        INGOT_UNROLL
        for (int half = 0; half < 2; ++half) {
          const Bytes table = hn::LoadDup128(kBytes, row + 128 * half);
          sums[i][half] = hn::Xor(sums[i][half], hn::TableLookupBytesOr0(table, lane));
        }
        index[i] = index[i] - hn::Set(kBytes, 16);
      }
    }
    set_levels(x, by_half(q[0], sums[0][0], sums[0][1]), by_half(q[1], sums[1][0], sums[1][1]));
  }
};

#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX3
struct LookUpByVbmi {
  static HWY_INLINE Bytes in_half(const uint8_t* half, Bytes q) {
    asm("vpermi2b %2, %1, %0"
        : "+v"(q.raw)
        : "v"(hn::LoadU(kBytes, half).raw), "v"(hn::LoadU(kBytes, half + 64).raw));
    return q;
  }

  template <class S>
  static HWY_INLINE void apply(const Stage& stage, const S& /*strip*/, Vectors& x) {
    const uint8_t* table = stage.table->values.data();
    const auto value = [&](Bytes q) HWY_ATTR {
      return by_half(q, in_half(table, q), in_half(table + 128, q));
    };
    set_levels(x, value(levels_in(x[0])), value(levels_in(x[1])));
  }
};

HWY_INLINE hn::Vec<Narrow<hwy::bfloat16_t>> to_bf16_natively(Vector x) {
  hn::Vec<Narrow<uint16_t>> bits;
  asm("vcvtneps2bf16 %1, %0" : "=v"(bits.raw) : "v"(x.raw));
  return hn::BitCast(Narrow<hwy::bfloat16_t>(), bits);
}
#endif

/// The levels that stand for one of the eight vectors.
HWY_INLINE hn::Vec<Narrow<uint8_t>> quarter(const Bytes (&q)[2], int i) {
  const hn::Half<decltype(kBytes)> halves;
  const auto half = i % 4 < 2 ? hn::LowerHalf(halves, q[i / 4]) : hn::UpperHalf(halves, q[i / 4]);
  return i % 2 == 0 ? hn::LowerHalf(Narrow<uint8_t>(), half)
                    : hn::UpperHalf(Narrow<uint8_t>(), half);
}

struct Dequantize {
  template <class S>
  static HWY_INLINE void apply(const Stage& stage, const S& /*strip*/, Vectors& x) {
    const Bytes q[] = {levels_in(x[0]), levels_in(x[1])};
    INGOT_EACH_VECTOR x[i] = widen(quarter(q, i)) - splat(stage.a);
  }
};

template <uint8_t kFlipped>
struct StoreLevels {
  template <class S>
  static HWY_INLINE void apply(const Stage& stage, const S& strip, Vectors& x) {
    const auto rows = strip.template rows_of<uint8_t>(stage.operand);
    const Bytes flip = hn::Set(kBytes, kFlipped);
    const Bytes q[] = {hn::Xor(levels_in(x[0]), flip), hn::Xor(levels_in(x[1]), flip)};
    set_levels(x, levels_in(x[0]), levels_in(x[1]));
    if constexpr (S::kRows == 2) {
      hn::StoreU(q[0], kBytes, rows[0]);
      if (strip.has_row(1)) hn::StoreU(q[1], kBytes, rows[1]);
    } else {
      INGOT_EACH_VECTOR {
        if (strip.has_row(i)) strip.write(quarter(q, i), rows[i], i);
      }
    }
  }
};

HWY_INLINE Vector to_f32(Vector x) { return x; }
HWY_INLINE hn::Vec<Narrow<hwy::bfloat16_t>> to_bf16(Vector x) {
  return hn::DemoteTo(Narrow<hwy::bfloat16_t>(), x);
}

template <class T, hn::Vec<Narrow<T>> (*convert)(Vector)>
struct StoreFloats {
  template <class S>
  static HWY_INLINE void apply(const Stage& stage, const S& strip, Vectors& x) {
    const auto rows = strip.template rows_of<T>(stage.operand);
    INGOT_EACH_VECTOR {
      if (strip.has_row(i / S::kAcross)) strip.write(convert(x[i]), rows[i / S::kAcross], i);
    }
  }
};

struct Keep {
  template <class S>
  static HWY_INLINE void apply(const Stage& /*stage*/, const S& strip, Vectors& x) {
    INGOT_EACH_VECTOR {
      if (strip.has_row(i / S::kAcross)) hn::StoreU(hn::BitCast(kInts, x[i]), kInts, strip.sums(i));
    }
  }
};

using StageFunction = void (*)(const Stage*, const Sums&, int64_t, int64_t, Vector, Vector, Vector,
                               Vector, Vector, Vector, Vector, Vector);

/// The same vector. Copied as a whole, it would pass through memory.
HWY_INLINE Vector plain(const Vector& x) { return hn::BitCast(kFloats, hn::BitCast(kInts, x)); }

template <Shape kShape>
HWY_INLINE void go_on(const Stage* stage, const Sums& block, int64_t row, int64_t column,
                      const Vectors& x) {
  reinterpret_cast<StageFunction>(stage->code[kShape])(
      stage, block, row, column, plain(x[0]), plain(x[1]), plain(x[2]), plain(x[3]), plain(x[4]),
      plain(x[5]), plain(x[6]), plain(x[7]));
}

template <class Work, Shape kShape>
HWY_FLATTEN void run_stage(const Stage* stage, const Sums& block, int64_t row, int64_t column,
                           Vector x0, Vector x1, Vector x2, Vector x3, Vector x4, Vector x5,
                           Vector x6, Vector x7) {
  Vectors x = {x0, x1, x2, x3, x4, x5, x6, x7};
  Work::apply(*stage, Strip<kShape>{block, row, column}, x);
  if (!stage->is_last) go_on<kShape>(stage + 1, block, row, column, x);
}

template <class Work>
Stage::Code code_of() {
  const auto erased = [](StageFunction function) { return reinterpret_cast<void (*)()>(function); };
  return {erased(run_stage<Work, kWide>), erased(run_stage<Work, kTall>),
          erased(run_stage<Work, kPartial>)};
}

template <class Level>
Stage::Code code_to_add(const Stage& stage) {
  return stage.a == 0 ? code_of<Add<Level, false>>() : code_of<Add<Level, true>>();
}

Stage::Code find_code(const Stage& stage) {
  using Bf16 = hwy::bfloat16_t;
  const DType dtype = stage.dtype;
  switch (stage.kind) {
    case Stage::Kind::MulAdd:
      return code_of<MulAdd>();
    case Stage::Kind::Add:
      if (dtype == DType::U8) return code_to_add<uint8_t>(stage);
      if (dtype == DType::I8) return code_to_add<int8_t>(stage);
      return dtype == DType::F32 ? code_of<Add<float, false>>() : code_of<Add<Bf16, false>>();
    case Stage::Kind::Clamp:
      return code_of<Each<clamp>>();
    case Stage::Kind::Snap:
      return code_of<Each<snap>>();
    case Stage::Kind::Silu:
      return code_of<Each<silu>>();
    case Stage::Kind::RoughSilu:
      return code_of<Each<rough_silu>>();
    case Stage::Kind::HardSwish:
      return code_of<Each<hard_swish>>();
    case Stage::Kind::Gelu:
      return code_of<Each<plain_gelu>>();
    case Stage::Kind::Quantize:
      return code_of<Quantize>();
    case Stage::Kind::LookUp:
#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX3
      if (extensions().avx512_vbmi) return code_of<LookUpByVbmi>();
#endif
      return code_of<LookUp>();
    case Stage::Kind::Dequantize:
      return code_of<Dequantize>();
    case Stage::Kind::Store:
      if (dtype == DType::U8) return code_of<StoreLevels<0>>();
      if (dtype == DType::I8) return code_of<StoreLevels<0x80>>();
      if (dtype == DType::F32) return code_of<StoreFloats<float, to_f32>>();
#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX3
      if (extensions().avx512_bf16) return code_of<StoreFloats<Bf16, to_bf16_natively>>();
#endif
      return code_of<StoreFloats<Bf16, to_bf16>>();
    case Stage::Kind::Keep:
      break;
  }
  return code_of<Keep>();
}

/// Gives the column at which such strips no longer fit.
template <Shape kShape>
HWY_INLINE int64_t run_strips(const Stage* stages, const Sums& block, int64_t first) {
  constexpr int64_t kWidth = Strip<kShape>::kAcross * kLanes;
  const int64_t end =
      kShape == kPartial ? block.columns : first + (block.columns - first) / kWidth * kWidth;
  for (int64_t row = 0; row < block.rows && first < end; row += Strip<kShape>::kRows) {
    for (int64_t column = first; column < end; column += kWidth) {
      const Strip<kShape> strip{block, row, column};
      Vectors x;
      if (block.are_integers) {
        INGOT_EACH_VECTOR x[i] = hn::ConvertTo(kFloats, hn::LoadU(kInts, strip.sums(i)));
      } else {
        INGOT_EACH_VECTOR x[i] = hn::BitCast(kFloats, hn::LoadU(kInts, strip.sums(i)));
      }
      go_on<kShape>(stages, block, row, column, x);
    }
  }
  return end;
}

void run_block(const Stage* stages, const Sums& block) {
  run_strips<kPartial>(stages, block,
                       run_strips<kTall>(stages, block, run_strips<kWide>(stages, block, 0)));
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  // The compiler leaves this out after calls that take vectors, and the caller's SSE code would
  // stall.
  _mm256_zeroupper();
#endif
}

StagesFunction link(std::span<Stage> stages) {
  for (Stage& stage : stages) stage.code = find_code(stage);
  stages.back().is_last = true;
  return run_block;
}

}  // namespace
}  // namespace ingot::cpu::narrow::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ingot::cpu::narrow {

HWY_EXPORT(link);
StagesFunction link_stages(std::span<Stage> stages) { return HWY_DYNAMIC_DISPATCH(link)(stages); }

}  // namespace ingot::cpu::narrow
#endif

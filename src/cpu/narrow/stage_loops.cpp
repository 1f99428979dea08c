// Runs an epilogue's stages.

#include "cpu/simd/targets.h"

#include <algorithm>
#include <cstring>

#include "cpu/narrow/loops.h"
#include "cpu/narrow/multiplier.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/narrow/stage_loops.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/math-inl.h"

#define INGOT_EACH_ROW INGOT_UNROLL for (int r = 0; r < kStripRows; ++r)

HWY_BEFORE_NAMESPACE();
namespace ingot::cpu::narrow::HWY_NAMESPACE {
namespace {

using namespace simd::HWY_NAMESPACE;
constexpr hn::ScalableTag<int16_t> kWords;
constexpr hn::ScalableTag<uint8_t> kBytes;
using Bytes = hn::Vec<decltype(kBytes)>;
using Ints = hn::Vec<decltype(kInts)>;
constexpr int64_t kVectorBytes = 4 * kLanes;

/// Adding this leaves no fraction.
constexpr float kRounder = 0x1.8p23F;

/// Exact where a level can lie, and beyond that at least on the right side.
HWY_INLINE Ints nearest(Vector x) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  Ints whole;
  asm("vcvtps2dq %1, %0" : "=v"(whole.raw) : "v"(at_most(x, splat(1024)).raw));
  return whole;
#else
  return hn::NearestInt(x);
#endif
}

HWY_INLINE Bytes shuffle(const uint8_t* row, Bytes index) {
  return hn::TableLookupBytesOr0(hn::LoadDup128(kBytes, row), index);
}

HWY_INLINE Bytes look_up(const ByteTable& table, Bytes q, [[maybe_unused]] const Extensions& has) {
  const auto is_high = hn::TestBit(q, hn::Set(kBytes, 0x80));
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  if (has.avx512_vbmi) {
    Bytes halves[2] = {q, q};
    for (int i = 0; i < 2; ++i) {
      const uint8_t* half = &table.values[128 * i];
      asm volatile("vpermi2b %2, %1, %0"
                   : "+v"(halves[i].raw)
                   : "v"(hn::LoadU(kBytes, half).raw), "v"(hn::LoadU(kBytes, half + 64).raw));
    }
    return hn::IfThenElse(is_high, halves[1], halves[0]);
  }
#endif
  // A shuffle gives 0 once its index has gone below 0, so the differences add up to q's own row.
  Bytes index = hn::And(q, hn::Set(kBytes, 0x7f));
  Bytes low = hn::Zero(kBytes);
  Bytes high = low;
  INGOT_UNROLL
  for (int row = 0; row < 8; ++row) {
    const Bytes lane =
        HWY_TARGET <= HWY_AVX2 && HWY_ARCH_X86 ? index : hn::And(index, hn::Set(kBytes, 0x8f));
    low = hn::Xor(low, shuffle(&table.differences[16 * row], lane));
    high = hn::Xor(high, shuffle(&table.differences[128 + 16 * row], lane));
    index = index - hn::Set(kBytes, 16);
  }
  return hn::IfThenElse(is_high, high, low);
}

/// kStripRows rows of one vector, which may be partial.
template <bool kIsWhole>
class Strip {
 public:
  HWY_INLINE Strip(const Place* places, const Sums& sums, int64_t row, int64_t column)
      : places_(places),
        sums_(sums.data + row * sums.stride + column),
        stride_(sums.stride),
        row_(sums.row + row),
        rows_(sums.rows - row),
        column_(sums.column + column),
        columns_(sums.columns - column) {}

  HWY_INLINE void run(std::span<const Stage> stages, bool are_integers,
                      const Extensions& has) const {
    Vector x[kStripRows];
    HWY_ALIGN uint8_t q[kStripRows * kLanes];
    if (are_integers) {
      INGOT_EACH_ROW x[r] = hn::ConvertTo(kFloats, hn::LoadU(kInts, sums_ + r * stride_));
    } else {
      INGOT_EACH_ROW x[r] = hn::BitCast(kFloats, hn::LoadU(kInts, sums_ + r * stride_));
    }
    for (const Stage& stage : stages) {
      const Vector a = splat(stage.a);
      const Vector b = splat(stage.b);
      switch (stage.kind) {
        case Stage::Kind::MulAdd: {
          const Vector factor = stage.operand < 0 ? a : read(start<float>(stage.operand));
          const Vector term = stage.second < 0 ? b : read(start<float>(stage.second));
          INGOT_EACH_ROW x[r] = hn::MulAdd(x[r], factor, term);
          break;
        }
        case Stage::Kind::Add:
          if (stage.dtype == DType::U8) add<uint8_t>(stage, x);
          if (stage.dtype == DType::I8) add<int8_t>(stage, x);
          if (stage.dtype == DType::BF16) add<hwy::bfloat16_t>(stage, x);
          if (stage.dtype == DType::F32) add<float>(stage, x);
          break;
        case Stage::Kind::Clamp:
          INGOT_EACH_ROW x[r] = clamp(x[r], a, b);
          break;
        case Stage::Kind::Snap:
          INGOT_EACH_ROW x[r] = clamp(x[r], a, b) + splat(kRounder) - splat(kRounder);
          break;
        case Stage::Kind::Silu:
          INGOT_EACH_ROW x[r] = x[r] / sigmoid_divisor(x[r]);
          break;
        case Stage::Kind::HardSwish:
          INGOT_EACH_ROW x[r] = x[r] * clamp(hn::MulAdd(x[r], a, b), splat(0), splat(1));
          break;
        case Stage::Kind::Gelu:
          INGOT_EACH_ROW x[r] = gelu(x[r]);
          break;
        case Stage::Kind::Quantize:
          quantize(x, stage.a, q);
          quantize(x + 4, stage.a, q + kVectorBytes);
          break;
        case Stage::Kind::LookUp:
          for (uint8_t* half : {q, q + kVectorBytes}) {
            hn::Store(look_up(*stage.table, hn::Load(kBytes, half), has), kBytes, half);
          }
          break;
        case Stage::Kind::Dequantize:
          INGOT_EACH_ROW x[r] = widen(hn::LoadU(Narrow<uint8_t>(), q + r * kLanes)) - a;
          break;
        case Stage::Kind::Store:
          if (is_level(stage.dtype)) {
            store_levels(stage, q);
          } else if (stage.dtype == DType::BF16) {
            store_rows<hwy::bfloat16_t>(stage, [&](int r) HWY_ATTR { return to_bf16(x[r], has); });
          } else {
            store_rows<float>(stage, [&](int r) HWY_ATTR { return x[r]; });
          }
          break;
        case Stage::Kind::Keep:
          INGOT_EACH_ROW hn::StoreU(hn::BitCast(kInts, x[r]), kInts, sums_ + r * stride_);
          break;
      }
    }
  }

 private:
  template <class T>
  using Narrow = hn::Rebind<T, Floats>;

  static constexpr bool is_level(DType dtype) { return dtype == DType::U8 || dtype == DType::I8; }

  template <class T>
  HWY_INLINE T* start(int place) const {
    return static_cast<T*>(places_[place].data) + column_;
  }

  template <class V>
  static HWY_INLINE Vector widen(V x) {
    if constexpr (std::is_same_v<hn::TFromV<V>, float>) {
      return x;
    } else if constexpr (std::is_integral_v<hn::TFromV<V>>) {
      return hn::ConvertTo(kFloats, hn::PromoteTo(kInts, x));
    } else {
      return hn::PromoteTo(kFloats, x);
    }
  }

  template <class T>
  HWY_INLINE Vector read(const T* from) const {
    if constexpr (kIsWhole) return widen(hn::LoadU(Narrow<T>(), from));
    return widen(read_part(from, columns_));
  }

  template <class T>
  static HWY_NOINLINE hn::Vec<Narrow<T>> read_part(const T* from, int64_t count) {
    return hn::LoadN(Narrow<T>(), from, count);
  }

  template <class T>
  static HWY_NOINLINE void write_part(hn::Vec<Narrow<T>> x, T* to, int64_t count) {
    hn::StoreN(x, Narrow<T>(), to, count);
  }

  template <class T>
  HWY_INLINE void add(const Stage& stage, Vector* x) const {
    const T* data = start<T>(stage.operand);
    const int64_t* rows = places_[stage.operand].rows + row_;
    const Vector factor = splat(stage.b);
    if (!std::is_integral_v<T> || stage.a == 0) {
      INGOT_EACH_ROW x[r] = hn::MulAdd(read(data + rows[r]), factor, x[r]);
    } else {
      INGOT_EACH_ROW x[r] = hn::MulAdd(read(data + rows[r]) - splat(stage.a), factor, x[r]);
    }
  }

  static HWY_INLINE void quantize(const Vector* x, float zero, uint8_t* q) {
    const auto offset = hn::Set(kWords, static_cast<int16_t>(zero));
    const auto first = hn::OrderedDemote2To(kWords, nearest(x[0]), nearest(x[1]));
    const auto second = hn::OrderedDemote2To(kWords, nearest(x[2]), nearest(x[3]));
    hn::Store(hn::OrderedDemote2To(kBytes, hn::SaturatedAdd(first, offset),
                                   hn::SaturatedAdd(second, offset)),
              kBytes, q);
  }

  static HWY_INLINE hn::Vec<Narrow<hwy::bfloat16_t>> to_bf16(
      Vector x, [[maybe_unused]] const Extensions& has) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
    if (has.avx512_bf16) {
      hn::Vec<Narrow<uint16_t>> bits;
      asm volatile("vcvtneps2bf16 %1, %0" : "=v"(bits.raw) : "v"(x.raw));
      return hn::BitCast(Narrow<hwy::bfloat16_t>(), bits);
    }
#endif
    return hn::DemoteTo(Narrow<hwy::bfloat16_t>(), x);
  }

  template <class T, class Row>
  HWY_INLINE void store_rows(const Stage& stage, const Row& row) const {
    T* data = start<T>(stage.operand);
    const int64_t* rows = places_[stage.operand].rows + row_;
    INGOT_EACH_ROW {
      if (HWY_UNLIKELY(r >= rows_)) break;
      if constexpr (kIsWhole) {
        hn::StoreU(row(r), Narrow<T>(), data + rows[r]);
      } else {
        write_part<T>(row(r), data + rows[r], columns_);
      }
    }
  }

  HWY_INLINE void store_levels(const Stage& stage, const uint8_t* q) const {
    const Narrow<uint8_t> levels;
    if (stage.dtype == DType::U8) {
      store_rows<uint8_t>(stage, [&](int r) HWY_ATTR { return hn::LoadU(levels, q + r * kLanes); });
    } else {
      store_rows<uint8_t>(stage, [&](int r) HWY_ATTR {
        return hn::Xor(hn::LoadU(levels, q + r * kLanes), hn::Set(levels, 0x80));
      });
    }
  }

  const Place* places_;
  int32_t* sums_;
  int64_t stride_;
  int64_t row_;
  int64_t rows_;
  int64_t column_;
  int64_t columns_;
};

template <bool kIsWhole>
HWY_NOINLINE void run_columns(std::span<const Stage> stages, const Place* places, const Sums sums,
                              int64_t first, int64_t end) {
  const Extensions has = extensions();
  for (int64_t row = 0; row < sums.rows; row += kStripRows) {
    for (int64_t column = first; column < end; column += kLanes) {
      Strip<kIsWhole>(places, sums, row, column).run(stages, sums.are_integers, has);
    }
  }
}

void run_block(std::span<const Stage> stages, const Place* places, const Sums& sums) {
  const int64_t whole = sums.columns / kLanes * kLanes;
  if (whole > 0) run_columns<true>(stages, places, sums, 0, whole);
  if (whole < sums.columns) run_columns<false>(stages, places, sums, whole, sums.columns);
}

}  // namespace
}  // namespace ingot::cpu::narrow::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ingot::cpu::narrow {

HWY_EXPORT(run_block);

void run_stages(std::span<const Stage> stages, const Place* places, const Sums& sums) {
  HWY_DYNAMIC_DISPATCH(run_block)(stages, places, sums);
}

}  // namespace ingot::cpu::narrow
#endif

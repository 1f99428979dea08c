// Conversions, depthwise sums, attention's weights and Winograd's transforms.

#include "cpu/simd/targets.h"

#include <cstring>

#include "cpu/narrow/loops.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/narrow/operand_loops.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ingot::cpu::narrow::HWY_NAMESPACE {
namespace {

using namespace simd::HWY_NAMESPACE;
constexpr hn::ScalableTag<int16_t> kWords;

template <class From, class To>
HWY_INLINE void convert_vector(const std::byte* from, std::byte* to) {
  const hn::ScalableTag<To> wide;
  const hn::Rebind<From, decltype(wide)> narrow;
  const auto x = hn::LoadU(narrow, reinterpret_cast<const From*>(from));
  auto* out = reinterpret_cast<To*>(to);
  if constexpr (std::is_same_v<From, To>) {
    hn::StoreU(x, wide, out);
  } else if constexpr (std::is_same_v<From, hwy::bfloat16_t>) {
    store(hn::PromoteTo(kFloats, x), out);
  } else if constexpr (std::is_same_v<To, float>) {
    store(hn::ConvertTo(kFloats, hn::PromoteTo(kInts, x)), out);
  } else {
    auto bytes = hn::BitCast(hn::RebindToUnsigned<decltype(narrow)>(), x);
    if constexpr (std::is_signed_v<From>) {
      bytes = hn::Xor(bytes, hn::Set(hn::DFromV<decltype(bytes)>(), 0x80));
    }
    if constexpr (sizeof(To) == 1) {
      hn::StoreU(bytes, wide, out);
    } else {
      hn::StoreU(hn::PromoteTo(wide, bytes), wide, out);
    }
  }
}

template <class From, class To>
void convert(const Runs& given) {
  constexpr int64_t kElements = HWY_MAX_LANES_D(hn::ScalableTag<To>);
  constexpr int64_t kRead = kElements * sizeof(From);
  constexpr int64_t kWritten = kElements * sizeof(To);
  Runs runs = given;
  const int64_t vectors = (runs.length + kElements - 1) / kElements;
  for (; runs.count > 0; --runs.count, runs.from += runs.from_stride, runs.to += runs.to_stride) {
    const bool overruns = runs.end - runs.from < vectors * kRead;
    const int64_t whole = vectors - overruns;
    for (int64_t v = 0; v < whole; ++v) {
      convert_vector<From, To>(runs.from + v * kRead, runs.to + v * kWritten);
    }
    if (HWY_LIKELY(!overruns)) continue;
    alignas(64) std::byte last[kRead] = {};
    std::memcpy(last, runs.from + whole * kRead, (runs.length - whole * kElements) * sizeof(From));
    convert_vector<From, To>(last, runs.to + whole * kWritten);
  }
}

ConvertFunction conversion(DType from, DType to) {
  if (from == DType::BF16) {
    return to == DType::F32 ? convert<hwy::bfloat16_t, float> : convert<uint16_t, uint16_t>;
  }
  const bool is_signed = from == DType::I8;
  if (to == DType::F32) return is_signed ? convert<int8_t, float> : convert<uint8_t, float>;
  if (to == DType::I16) return is_signed ? convert<int8_t, int16_t> : convert<uint8_t, int16_t>;
  return is_signed ? convert<int8_t, uint8_t> : convert<uint8_t, uint8_t>;
}

void sum_stencil(const Stencil& given) {
  const Stencil stencil = given;
  for (int64_t pixel = 0; pixel < std::ssize(stencil.pixels); pixel += kStripRows) {
    int64_t offsets[kStripRows];
    INGOT_UNROLL
    for (int r = 0; r < kStripRows; ++r) offsets[r] = stencil.pixels.data()[pixel + r];
    for (int64_t c = 0; c < stencil.channels; c += kLanes) {
      Vector sums[kStripRows];
      INGOT_UNROLL
      for (Vector& sum : sums) sum = hn::Zero(kFloats);
      const float* weights = stencil.weights + c;
      for (const int32_t tap : stencil.taps) {
        const Vector weight = load(weights);
        const float* input = stencil.input + c + tap;
        INGOT_UNROLL
        for (int r = 0; r < kStripRows; ++r) {
          sums[r] = hn::MulAdd(load(input + offsets[r]), weight, sums[r]);
        }
        weights += stencil.weights_stride;
      }
      int32_t* out = stencil.sums + pixel * stencil.sums_stride + c;
      INGOT_UNROLL
      for (int r = 0; r < kStripRows; ++r, out += stencil.sums_stride) {
        hn::StoreU(
            stencil.is_integer ? hn::ConvertInRangeTo(kInts, sums[r]) : hn::BitCast(kInts, sums[r]),
            kInts, out);
      }
    }
  }
}

void interleave_rows(const RowPairs& given) {
  const RowPairs pairs = given;
  const hn::RebindToUnsigned<Floats> lanes;
  const hn::Rebind<uint16_t, Floats> halves;
  for (int64_t r = 0; r < pairs.rows; r += 2) {
    const uint16_t* even = pairs.from + r * pairs.from_stride;
    uint32_t* to = pairs.to + r / 2 * pairs.to_stride;
    const bool has_odd = r + 1 < pairs.rows;
    int64_t c = 0;
    for (; has_odd && c + kLanes <= pairs.columns; c += kLanes) {
      const auto odd = hn::PromoteTo(lanes, hn::LoadU(halves, even + pairs.from_stride + c));
      hn::StoreU(hn::Or(hn::PromoteTo(lanes, hn::LoadU(halves, even + c)), hn::ShiftLeft<16>(odd)),
                 lanes, to + c);
    }
    for (; c < pairs.columns; ++c) {
      to[c] = even[c] | (has_odd ? uint32_t{even[pairs.from_stride + c]} << 16 : 0);
    }
  }
}

/// A NaN score may miss the maximum, but reaches the total.
void weigh_rows(const Scores& given) {
  const Scores block = given;
  const int64_t whole = block.keys / kLanes * kLanes;
  const int64_t end = (block.padded_keys + 2 * kLanes - 1) / (2 * kLanes) * 2 * kLanes;
  for (int64_t r = 0; r < block.rows; ++r) {
    float* row = block.scores + r * block.stride;
    const float* bias = block.bias ? block.bias + r * block.bias_stride : nullptr;
    // A finite floor keeps a row that is masked free of infinity minus infinity.
    Vector largest = splat(std::numeric_limits<float>::lowest());
    int64_t c = 0;
    for (; c < whole; c += kLanes) {
      const Vector score =
          hn::MulAdd(load(row + c), splat(block.scale), bias ? load(bias + c) : splat(0));
      store(score, row + c);
      largest = hn::Max(score, largest);
    }
    for (; c < end; c += kLanes) {
      const int64_t count = std::max<int64_t>(block.keys - c, 0);
      const Vector added = bias && count > 0 ? hn::LoadN(kFloats, bias + c, count) : splat(0);
      const Vector score =
          hn::IfThenElse(hn::FirstN(kFloats, count),
                         hn::MulAdd(load(row + c), splat(block.scale), added), splat(-kInfinity));
      store(score, row + c);
      largest = hn::Max(score, largest);
    }
    block.totals[r] = hn::ReduceMax(kFloats, largest);
  }
  const hn::Repartition<uint16_t, Floats> halves;
  for (int64_t r = 0; r < block.rows; ++r) {
    const float* row = block.scores + r * block.stride;
    const Vector largest = splat(block.totals[r]);
    Vector total = splat(0);
    const auto weight_at = [&](int64_t c) HWY_ATTR {
      const Vector weight = rough_exp2((load(row + c) - largest) * splat(kLog2E));
      total = total + weight;
      return hn::BitCast(halves, hn::BitCast(kInts, weight) + hn::Set(kInts, 0x8000));
    };
    for (int64_t c = 0; c < end; c += 2 * kLanes) {
      const auto low = weight_at(c);
      hn::StoreU(hn::ConcatOdd(halves, weight_at(c + kLanes), low), halves,
                 block.weights + r * block.weights_stride + c);
    }
    block.totals[r] = hn::ReduceSum(kFloats, total);
  }
}

using Words = hn::Vec<decltype(kWords)>;
using Ints = hn::Vec<decltype(kInts)>;

/// Its points are 4 times the usual ones.
struct TwoByTwo {
  static constexpr int kOutputs = 2;
  static constexpr int kPoints = 4;
  static constexpr int kSpareBits = 2;
  static constexpr std::array<std::array<int, 3>, 6> kFilter = {
      {{2, 0, 0}, {1, 1, 1}, {1, -1, 1}, {0, 0, 2}}};

  static HWY_INLINE void input(const Words* d, Words* v) {
    v[0] = d[0] - d[2];
    v[1] = d[1] + d[2];
    v[2] = d[2] - d[1];
    v[3] = d[1] - d[3];
  }
  static HWY_INLINE void output(const Ints* m, Ints* y) {
    y[0] = m[0] + m[1] + m[2];
    y[1] = m[1] - m[2] - m[3];
  }
  static HWY_INLINE Ints unscaled(Ints y) { return hn::ShiftRight<kSpareBits>(y); }
};

/// Its points are 24 * 24 times the usual ones. The last keeps a factor of 4 for the output.
struct FourByFour {
  static constexpr int kOutputs = 4;
  static constexpr int kPoints = 6;
  static constexpr int kSpareBits = 6;
  static constexpr std::array<std::array<int, 3>, 6> kFilter = {
      {{6, 0, 0}, {-4, -4, -4}, {-4, 4, -4}, {1, 2, 4}, {1, -2, 4}, {0, 0, 6}}};

  static HWY_INLINE void input(const Words* d, Words* v) {
    const Words even = d[4] - d[2];
    const Words odd = d[3] - d[1];
    const Words outer_even = d[4] - hn::ShiftLeft<2>(d[2]);
    const Words outer_odd = d[3] - hn::ShiftLeft<2>(d[1]);
    v[0] = hn::ShiftLeft<2>(d[0] - d[2]) + even;
    v[1] = outer_even + outer_odd;
    v[2] = outer_even - outer_odd;
    v[3] = even + (odd + odd);
    v[4] = even - (odd + odd);
    v[5] = d[5] - d[3] - hn::ShiftLeft<2>(odd);
  }
  static HWY_INLINE void output(const Ints* m, Ints* y) {
    const Ints near_sum = m[1] + m[2];
    const Ints near_difference = m[1] - m[2];
    const Ints far_sum = m[3] + m[4];
    const Ints far_difference = hn::ShiftLeft<1>(m[3] - m[4]);
    y[0] = m[0] + near_sum + far_sum;
    y[1] = near_difference + far_difference;
    y[2] = near_sum + hn::ShiftLeft<2>(far_sum);
    y[3] = near_difference + hn::ShiftLeft<2>(far_difference + m[5]);
  }
  static HWY_INLINE Ints unscaled(Ints y) {
    constexpr int32_t kInverseOfNine = 0x38e38e39;  // Modulo 2^32.
    return hn::ShiftRight<kSpareBits>(y * hn::Set(kInts, kInverseOfNine));
  }
};

template <class Scheme>
struct Winograd {
  static constexpr int kPoints = Scheme::kPoints;
  static constexpr int kOutputs = Scheme::kOutputs;

  /// Transforms the columns of a square, and then its rows.
  template <class V, int kResults, auto transform, class Read, class Write>
  static HWY_INLINE void both_axes(const Read& read, const Write& write) {
    V halfway[kResults][kPoints];
    V line[kPoints];
    V result[kResults];
    for (int column = 0; column < kPoints; ++column) {
      INGOT_UNROLL
      for (int row = 0; row < kPoints; ++row) line[row] = read(row * kPoints + column);
      transform(line, result);
      INGOT_UNROLL
      for (int row = 0; row < kResults; ++row) halfway[row][column] = result[row];
    }
    for (int row = 0; row < kResults; ++row) {
      transform(halfway[row], result);
      INGOT_UNROLL
      for (int column = 0; column < kResults; ++column)
        write(row * kResults + column, result[column]);
    }
  }

  template <class Level>
  HWY_FLATTEN static void input_of(const uint8_t* const* pixels, int16_t* points, int64_t stride,
                                   int64_t channels) {
    const hn::Rebind<Level, decltype(kWords)> levels;
    for (int64_t channel = 0; channel < channels; channel += 2 * kLanes) {
      const int64_t c = std::min(channel, channels - 2 * kLanes);
      both_axes<Words, kPoints, Scheme::input>(
          [&](int i) HWY_ATTR {
            return hn::PromoteTo(kWords,
                                 hn::LoadU(levels, reinterpret_cast<const Level*>(pixels[i] + c)));
          },
          [&](int i, Words x) HWY_ATTR { hn::StoreU(x, kWords, points + i * stride + c); });
    }
  }

  static void input(const uint8_t* const* pixels, bool is_signed, int16_t* points, int64_t stride,
                    int64_t channels) {
    (is_signed ? input_of<int8_t> : input_of<uint8_t>)(pixels, points, stride, channels);
  }

  HWY_FLATTEN static void output(const int32_t* points, int64_t stride, int32_t* const* pixels,
                                 int64_t channels) {
    for (int64_t c = 0; c < channels; c += kLanes) {
      both_axes<Ints, kOutputs, Scheme::output>(
          [&](int i) HWY_ATTR { return hn::LoadU(kInts, points + i * stride + c); },
          [&](int i, Ints y) HWY_ATTR { hn::StoreU(Scheme::unscaled(y), kInts, pixels[i] + c); });
    }
  }

  static constexpr IntegerWinograd kScheme{
      kOutputs, kPoints, INT32_MAX >> Scheme::kSpareBits, Scheme::kFilter, input, output};
};

std::span<const IntegerWinograd> schemes() {
  static constexpr std::array kSchemes = {Winograd<FourByFour>::kScheme,
                                          Winograd<TwoByTwo>::kScheme};
  return kSchemes;
}

}  // namespace
}  // namespace ingot::cpu::narrow::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ingot::cpu::narrow {

HWY_EXPORT(conversion);
HWY_EXPORT(sum_stencil);
HWY_EXPORT(interleave_rows);
HWY_EXPORT(weigh_rows);
HWY_EXPORT(schemes);

ConvertFunction find_conversion(DType from, DType to) {
  return HWY_DYNAMIC_DISPATCH(conversion)(from, to);
}
void apply_stencil(const Stencil& stencil) { HWY_DYNAMIC_DISPATCH(sum_stencil)(stencil); }
void pair_rows(const RowPairs& pairs) { HWY_DYNAMIC_DISPATCH(interleave_rows)(pairs); }
void weigh_scores(const Scores& scores) { HWY_DYNAMIC_DISPATCH(weigh_rows)(scores); }
std::span<const IntegerWinograd> winograd_schemes() { return HWY_DYNAMIC_DISPATCH(schemes)(); }

}  // namespace ingot::cpu::narrow
#endif

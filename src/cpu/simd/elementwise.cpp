#include "cpu/simd/targets.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "cpu/simd/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/elementwise.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/moves-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ingot::cpu::simd::HWY_NAMESPACE {
namespace {

using ir::ReduceOp;

/// What a Sum adds up.
enum class Terms : uint8_t { Plain, Squares, CentredSquares };

template <ReduceOp kOp, Terms kTerms = Terms::Plain>
struct Folder {
  static constexpr float kIdentity = kOp == ReduceOp::Sum   ? 0
                                     : kOp == ReduceOp::Max ? -kInfinity
                                                            : kInfinity;

  template <class V>
  static HWY_INLINE V combine(V a, V b) {
    if constexpr (kOp == ReduceOp::Sum) return a + b;
    return kOp == ReduceOp::Max ? maximum(a, b) : minimum(a, b);
  }

  static HWY_INLINE Vector take(Vector so_far, Vector x) {
    return kTerms == Terms::Plain ? combine(so_far, x) : hn::MulAdd(x, x, so_far);
  }

  static HWY_INLINE Vector load_some(const float* from, int64_t count) {
    return hn::LoadNOr(splat(kIdentity), kFloats, from, count);
  }

  static HWY_INLINE float across(Vector x) {
    if constexpr (kOp == ReduceOp::Sum) return hn::ReduceSum(kFloats, x);
    if (!hn::AllFalse(kFloats, hn::IsNaN(x))) return std::numeric_limits<float>::quiet_NaN();
    return kOp == ReduceOp::Max ? hn::ReduceMax(kFloats, x) : hn::ReduceMin(kFloats, x);
  }

  static HWY_INLINE Vector along(const float* x, int64_t columns, float centre = 0) {
    const auto term = [&](Vector value) HWY_ATTR {
      return kTerms == Terms::CentredSquares ? value - splat(centre) : value;
    };
    Vector total = splat(kIdentity);
    int64_t c = 0;
    if (columns >= 4 * kLanes) {
      Vector parts[4] = {total, total, total, total};
      auto saw_nan = hn::MaskFalse(kFloats);
      for (; c + 4 * kLanes <= columns; c += 4 * kLanes) {
        Vector next[4];
        INGOT_UNROLL
        for (int i = 0; i < 4; ++i) {
          next[i] = term(load(x + c + i * kLanes));
          if constexpr (kOp == ReduceOp::Sum) {
            parts[i] = take(parts[i], next[i]);
          } else {
            parts[i] =
                kOp == ReduceOp::Max ? hn::Max(parts[i], next[i]) : hn::Min(parts[i], next[i]);
            if (i % 2 == 1) saw_nan = hn::Or(saw_nan, hn::IsEitherNaN(next[i - 1], next[i]));
          }
        }
      }
      if (kOp != ReduceOp::Sum) parts[0] = hn::Or(parts[0], hn::VecFromMask(kFloats, saw_nan));
      total = combine(combine(parts[0], parts[1]), combine(parts[2], parts[3]));
    }
    for (; c + kLanes <= columns; c += kLanes) total = take(total, term(load(x + c)));
    if (c == columns) return total;
    const Vector rest = term(hn::LoadN(kFloats, x + c, columns - c));
    return take(total, hn::IfThenElse(hn::FirstN(kFloats, columns - c), rest, splat(kIdentity)));
  }

  template <class V>
  static HWY_INLINE auto four_lanes(V x) {
    if constexpr (HWY_MAX_LANES_V(V) <= 4) {
      return x;
    } else {
      const hn::Half<hn::DFromV<V>> half;
      return four_lanes(combine(hn::LowerHalf(half, x), hn::UpperHalf(half, x)));
    }
  }

  static void each_row(const View* operands, float* results, int64_t rows, int64_t columns) {
    const View x = operands[0];
    const View centres = operands[kTerms == Terms::CentredSquares];
    const auto lanes_of = [&](int64_t r) HWY_ATTR __attribute__((always_inline)) {
      return along(x.row<const float>(r), columns, *centres.row<const float>(r));
    };
    int64_t r = 0;
#if HWY_TARGET != HWY_SCALAR
    // Four rows share the shuffles that sum across lanes.
    const hn::Full128<float> four;
    for (; r + 4 <= rows; r += 4) {
      hn::Vec128<float> pairs[2];
      INGOT_UNROLL
      for (int i = 0; i < 2; ++i) {
        const auto a = four_lanes(lanes_of(r + 2 * i));
        const auto b = four_lanes(lanes_of(r + 2 * i + 1));
        pairs[i] = combine(hn::InterleaveLower(four, a, b), hn::InterleaveUpper(four, a, b));
      }
      const auto all = combine(hn::ConcatLowerLower(four, pairs[1], pairs[0]),
                               hn::ConcatUpperUpper(four, pairs[1], pairs[0]));
      hn::StoreU(combine(hn::LoadU(four, results + r), all), four, results + r);
    }
#endif
    for (; r < rows; ++r) {
      results[r] = hn::GetLane(combine(splat(results[r]), splat(across(lanes_of(r)))));
    }
  }

  // The next two combine the identity into up to a vector beyond the results.

  static void each_column(const View* operands, float* results, int64_t rows, int64_t columns) {
    const View x = *operands;
    int64_t c = 0;
    for (; c + 4 * kLanes <= columns; c += 4 * kLanes) {
      Vector parts[4] = {splat(kIdentity), splat(kIdentity), splat(kIdentity), splat(kIdentity)};
      for (int64_t r = 0; r < rows; ++r) {
        const float* from = x.row<const float>(r) + c;
        INGOT_UNROLL
        for (int i = 0; i < 4; ++i) parts[i] = take(parts[i], load(from + i * kLanes));
      }
      INGOT_UNROLL
      for (int i = 0; i < 4; ++i) {
        store(combine(load(results + c + i * kLanes), parts[i]), results + c + i * kLanes);
      }
    }
    for (; c < columns; c += kLanes) {
      Vector part = splat(kIdentity);
      for (int64_t r = 0; r < rows; ++r) {
        const float* from = x.row<const float>(r) + c;
        part = take(part, c + kLanes <= columns ? load(from) : load_some(from, columns - c));
      }
      store(combine(load(results + c), part), results + c);
    }
  }

  static void each_element(const View* operands, float* results, int64_t rows, int64_t columns) {
    const View x = *operands;
    for (int64_t r = 0; r < rows; ++r, results += columns) {
      const auto* from = x.row<const float>(r);
      int64_t c = 0;
      for (; c + kLanes <= columns; c += kLanes) {
        store(take(load(results + c), load(from + c)), results + c);
      }
      if (c < columns)
        store(take(load(results + c), load_some(from + c, columns - c)), results + c);
    }
  }

  static FoldFunction find(Fold how) {
    if (how == Fold::EachRow) return each_row;
    return how == Fold::EachColumn ? each_column : each_element;
  }
};

FoldFunction find_fold(ReduceOp op, Fold how) {
  if (op == ReduceOp::Sum) return Folder<ReduceOp::Sum>::find(how);
  if (op == ReduceOp::Max) return Folder<ReduceOp::Max>::find(how);
  return op == ReduceOp::Min ? Folder<ReduceOp::Min>::find(how) : nullptr;
}

/// With a step of 2, folds at every position and then drops the odd ones.
template <ReduceOp kOp, int kStep, class T>
struct WindowFolder {
  using Fold = Folder<kOp>;

  static HWY_INLINE Vector read(const T* from) {
    if constexpr (std::is_same_v<T, float>) {
      return load(from);
    } else {
      return hn::PromoteTo(kFloats, hn::LoadU(hn::Rebind<T, Floats>(), from));
    }
  }

  template <int kRows, int kVectors, bool kAtEdge>
  static HWY_INLINE void fold(const Windows& windows, const T* row, int64_t column,
                              float* results) {
    Vector parts[kRows][kVectors * kStep];
    INGOT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      INGOT_UNROLL
      for (Vector& part : parts[r]) part = splat(Fold::kIdentity);
    }
    for (const Tap& tap : windows.taps) {
      INGOT_UNROLL
      for (int i = 0; i < kVectors * kStep; ++i) {
        const int64_t at = column * kStep + i * kLanes;
        const auto columns = hn::ShiftRight<kStep - 1>(hn::Iota(kInts, static_cast<int32_t>(at)));
        const auto is_inside = hn::RebindMask(
            kFloats,
            hn::AndNot(columns < hn::Set(kInts, tap.begin), columns < hn::Set(kInts, tap.end)));
        INGOT_UNROLL
        for (int r = 0; r < kRows; ++r) {
          Vector x = read(row + (tap.offset + at + r * windows.row_stride));
          if constexpr (kAtEdge) x = hn::IfThenElse(is_inside, x, splat(Fold::kIdentity));
          parts[r][i] = Fold::combine(parts[r][i], x);
        }
      }
    }
    INGOT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      INGOT_UNROLL
      for (int i = 0; i < kVectors; ++i) {
#if HWY_TARGET != HWY_SCALAR
        if constexpr (kStep == 2)
          parts[r][2 * i] = hn::ConcatEven(kFloats, parts[r][2 * i + 1], parts[r][2 * i]);
#endif
        store(parts[r][i * kStep], results + r * windows.result_stride + i * kLanes);
      }
    }
  }

  /// No tap is padding in the columns [inner_begin, inner_end). Rows share the work at the edges.
  template <int kRows>
  static HWY_INLINE void fold_rows(const Windows& windows, const T* row, int64_t inner_begin,
                                   int64_t inner_end, float* results) {
    constexpr int kAtOnce = 4 / kStep;
    const int64_t first = windows.column;
    const int64_t end = first + windows.columns;
    for (int64_t c = first; c < end; c += kLanes) {
      if (c >= inner_begin && c + kAtOnce * kLanes <= inner_end) {
        const int64_t start = c;
        for (int r = 0; r < kRows; ++r) {
          for (c = start; c + kAtOnce * kLanes <= inner_end; c += kAtOnce * kLanes) {
            fold<1, kAtOnce, false>(windows, row + r * windows.row_stride, c,
                                    results + r * windows.result_stride + c - first);
          }
        }
      }
      if (c == end) break;
      c = std::min(c, end - kLanes);
      if (c >= inner_begin && c + kLanes <= inner_end) {
        fold<kRows, 1, false>(windows, row, c, results + c - first);
      } else {
        fold<kRows, 1, true>(windows, row, c, results + c - first);
      }
    }
  }

  static void fold_exactly(const Windows& windows, int64_t offset, float* results) {
    for (int64_t c = windows.column; c < windows.column + windows.columns; ++c) {
      Vector total = splat(Fold::kIdentity);
      for (const Tap& tap : windows.taps) {
        if (c < tap.begin || c >= tap.end) continue;
        total = Fold::combine(total, splat(hwy::ConvertScalarTo<float>(static_cast<const T*>(
                                         windows.input)[offset + tap.offset + c * kStep])));
      }
      *results++ = hn::GetLane(total);
    }
  }

  static void run(const Windows& given, float* results) {
    constexpr int kRows = 4;
    const Windows windows = given;
    const int64_t first = windows.column;
    const int64_t end = first + windows.columns;
    int64_t inner_begin = first;
    int64_t inner_end = end;
    int64_t nearest = windows.taps.empty() ? 0 : windows.taps[0].offset;
    int64_t furthest = nearest;
    for (const Tap& tap : windows.taps) {
      inner_begin = std::max<int64_t>(inner_begin, tap.begin);
      inner_end = std::min<int64_t>(inner_end, tap.end);
      nearest = std::min(nearest, tap.offset);
      furthest = std::max(furthest, tap.offset);
    }
    // Vectors read the padding's places too, which at the very ends do not exist.
    const auto is_readable = [&](int64_t r) {
      const int64_t offset = windows.offset + r * windows.row_stride;
      return r < windows.rows && offset + nearest + first * kStep >= 0 &&
             offset + furthest + end * kStep <= windows.size;
    };
    const bool is_short = windows.columns < 8 * kLanes;
    for (int64_t r = 0; r < windows.rows; ++r) {
      const int64_t offset = windows.offset + r * windows.row_stride;
      float* out = results + r * windows.result_stride;
      if (!is_readable(r)) {
        fold_exactly(windows, offset, out);
      } else if (is_short && is_readable(r + kRows - 1)) {
        fold_rows<kRows>(windows, static_cast<const T*>(windows.input) + offset, inner_begin,
                         inner_end, out);
        r += kRows - 1;
      } else {
        fold_rows<1>(windows, static_cast<const T*>(windows.input) + offset, inner_begin, inner_end,
                     out);
      }
    }
  }
};

template <int kStep, class T = float>
WindowFunction find_window_fold_by(ReduceOp op) {
  if (op == ReduceOp::Sum) return WindowFolder<ReduceOp::Sum, kStep, T>::run;
  return op == ReduceOp::Max ? WindowFolder<ReduceOp::Max, kStep, T>::run : nullptr;
}

WindowFunction find_window_fold(ReduceOp op, DType dtype, int64_t step) {
  if (dtype == DType::BF16 && step == 1) return find_window_fold_by<1, hwy::bfloat16_t>(op);
  if (dtype != DType::F32) return nullptr;
  if (step == 1) return find_window_fold_by<1>(op);
  return step == 2 ? find_window_fold_by<2>(op) : nullptr;
}

FoldFunction find_sum_squares(Fold how, bool centred) {
  if (!centred) return Folder<ReduceOp::Sum, Terms::Squares>::find(how);
  return how == Fold::EachRow ? Folder<ReduceOp::Sum, Terms::CentredSquares>::each_row : nullptr;
}

template <ReduceOp kOp>
int64_t position_of_best(const float* x, int64_t count) {
  const float best = Folder<kOp>::across(Folder<kOp>::along(x, count));
  for (int64_t c = 0;; c += kLanes) {
    const Vector part = c + kLanes <= count ? load(x + c) : hn::LoadN(kFloats, x + c, count - c);
    const intptr_t lane = hn::FindFirstTrue(kFloats, hn::Or(part == splat(best), hn::IsNaN(part)));
    if (lane >= 0) return c + lane;
  }
}

int64_t find_best(bool largest, const float* x, int64_t count) {
  return largest ? position_of_best<ReduceOp::Max>(x, count)
                 : position_of_best<ReduceOp::Min>(x, count);
}

template <bool kLargest>
HWY_INLINE void keep_vector(Vector x, hn::Mask<Floats> is_present, int64_t position, float* best,
                            int64_t* positions) {
  const hn::ScalableTag<int64_t> longs;
  const Vector so_far = load(best);
  const auto loses = hn::Or(kLargest ? x <= so_far : x >= so_far, hn::IsNaN(so_far));
  const auto wins = hn::AndNot(loses, is_present);
  store(hn::IfThenElse(wins, x, so_far), best);
  const auto flags = hn::BitCast(kInts, hn::VecFromMask(kFloats, wins));
  const auto note = [&](auto half, int64_t* to) HWY_ATTR {
    hn::StoreU(hn::IfVecThenElse(half, hn::Set(longs, position), hn::LoadU(longs, to)), longs, to);
  };
  note(hn::PromoteLowerTo(longs, flags), positions);
#if HWY_TARGET != HWY_SCALAR
  note(hn::PromoteUpperTo(longs, flags), positions + kLanes / 2);
#endif
}

template <bool kLargest>
void keep_best_of(const float* x, int64_t count, int64_t position, float* best,
                  int64_t* positions) {
  int64_t c = 0;
  for (; c + kLanes <= count; c += kLanes) {
    keep_vector<kLargest>(load(x + c), hn::FirstN(kFloats, kLanes), position, best + c,
                          positions + c);
  }
  if (c == count) return;
  keep_vector<kLargest>(hn::LoadN(kFloats, x + c, count - c), hn::FirstN(kFloats, count - c),
                        position, best + c, positions + c);
}

void keep_best(bool largest, const float* x, int64_t count, int64_t position, float* best,
               int64_t* positions) {
  (largest ? keep_best_of<true> : keep_best_of<false>)(x, count, position, best, positions);
}

template <bool kLargest>
int64_t first_beyond(const float* x, int64_t count, float limit) {
  const auto passes = [&](int64_t c) HWY_ATTR {
    return kLargest ? hn::Not(load(x + c) <= splat(limit)) : hn::Not(load(x + c) >= splat(limit));
  };
  int64_t c = 0;
  while (c + 2 * kLanes <= count && hn::AllFalse(kFloats, hn::Or(passes(c), passes(c + kLanes)))) {
    c += 2 * kLanes;
  }
  for (; c + kLanes <= count; c += kLanes) {
    if (const intptr_t lane = hn::FindFirstTrue(kFloats, passes(c)); lane >= 0) return c + lane;
  }
  return c;
}

int64_t skip_beaten(bool largest, const float* x, int64_t count, float limit) {
  return largest ? first_beyond<true>(x, count, limit) : first_beyond<false>(x, count, limit);
}

int64_t find_flags(bool value, const uint8_t* flags, int64_t count, int64_t* positions,
                   int64_t most) {
  constexpr int64_t kAtOnce = 64;
  const hn::CappedTag<uint8_t, kAtOnce> bytes;
  int64_t found = 0;
  int64_t i = 0;
  for (; i + kAtOnce <= count && found < most; i += kAtOnce) {
    uint64_t zeros = 0;
    INGOT_UNROLL
    for (size_t at = 0; at < kAtOnce; at += hn::MaxLanes(bytes)) {
      zeros |= hn::BitsFromMask(bytes, hn::LoadU(bytes, flags + i + at) == hn::Zero(bytes)) << at;
    }
    for (uint64_t bits = value ? ~zeros : zeros; bits != 0 && found < most; bits &= bits - 1) {
      positions[found++] = i + std::countr_zero(bits);
    }
  }
  for (; i < count && found < most; ++i) {
    if ((flags[i] != 0) == value) positions[found++] = i;
  }
  return found;
}

bool overlaps_any(const float* box, const float* others, int64_t stride, int64_t count,
                  float threshold) {
  const Vector area = splat((box[2] - box[0]) * (box[3] - box[1]));
  for (int64_t i = 0; i < count; i += kLanes) {
    const auto side = [&](int which) HWY_ATTR { return load(others + which * stride + i); };
    const Vector height = at_most(splat(box[2]), side(2)) - at_least(splat(box[0]), side(0));
    const Vector width = at_most(splat(box[3]), side(3)) - at_least(splat(box[1]), side(1));
    const Vector shared = hn::IfThenZeroElse(hn::Or(height <= splat(0), width <= splat(0)),
                                             height * width / (area + side(4) - height * width));
    if (!hn::AllFalse(kFloats,
                      hn::And(shared > splat(threshold), hn::FirstN(kFloats, count - i)))) {
      return true;
    }
  }
  return false;
}

/// Rows must have room for whole vectors. A NaN score may miss the maximum, but reaches the sum.
void softmax(float* scores, int64_t stride, int64_t rows, int64_t columns, float* maxima,
             float* sums, float* factors) {
  const int64_t padded = (columns + kLanes - 1) / kLanes * kLanes;
  const auto in_last = hn::FirstN(kFloats, columns - padded + kLanes);
  for (int64_t r = 0; r < rows; ++r) {
    float* row = scores + r * stride;
    Vector even = splat(maxima[r]);
    Vector odd = hn::IfThenElse(in_last, load(row + padded - kLanes), splat(-kInfinity));
    store(odd, row + padded - kLanes);
    for (int64_t c = 0; c + kLanes < padded; c += 2 * kLanes) {
      even = hn::Max(even, load(row + c));
      odd = hn::Max(odd, load(row + c + kLanes));
    }
    // A finite floor keeps a row that is masked so far free of infinity minus infinity.
    const Vector maximum = at_least(hn::MaxOfLanes(kFloats, hn::Max(even, odd)),
                                    splat(std::numeric_limits<float>::lowest()));
    factors[r] = maxima[r] - hn::GetLane(maximum);
    maxima[r] = hn::GetLane(maximum);
  }
  for (int64_t r = 0; r < rows; r += kLanes) {
    const Vector drop = hn::LoadN(kFloats, factors + r, rows - r);
    hn::StoreN(softmax_weight(drop, splat(0)), kFloats, factors + r, rows - r);
  }
  for (int64_t r = 0; r < rows; ++r) {
    float* row = scores + r * stride;
    const Vector maximum = splat(maxima[r]);
    Vector sum = splat(0);
    for (int64_t c = 0; c < padded; c += kLanes) {
      const Vector weight = softmax_weight(load(row + c), maximum);
      store(weight, row + c);
      sum = sum + weight;
    }
    sums[r] = sums[r] * factors[r] + hn::ReduceSum(kFloats, sum);
  }
}

const Elementwise* elementwise_table() {
  static constexpr Elementwise kTable{find_fold,
                                      find_sum_squares,
                                      find_window_fold,
                                      find_best,
                                      keep_best,
                                      skip_beaten,
                                      find_flags,
                                      overlaps_any,
                                      transpose<float>,
                                      transpose<uint8_t>,
                                      copy<>,
                                      pick,
                                      Shuffling<int8_t>::kShuffler,
                                      Shuffling<int32_t>::kShuffler,
                                      softmax};
  return &kTable;
}

}  // namespace
}  // namespace ingot::cpu::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ingot::cpu::simd {

HWY_EXPORT(elementwise_table);
const Elementwise& elementwise() { return *HWY_DYNAMIC_DISPATCH(elementwise_table)(); }

}  // namespace ingot::cpu::simd
#endif

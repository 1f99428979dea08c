#include "cpu/simd/targets.h"

#include <algorithm>
#include <cstring>

#include "cpu/simd/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/elementwise.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ingot::cpu::simd::HWY_NAMESPACE {
namespace {

using ir::ReduceOp;

/// `kSquares` makes a Sum one of squares.
template <ReduceOp kOp, bool kSquares = false>
struct Folder {
  static constexpr float kIdentity = kOp == ReduceOp::Sum   ? 0
                                     : kOp == ReduceOp::Max ? -kInfinity
                                                            : kInfinity;

  static HWY_INLINE Vector combine(Vector a, Vector b) {
    if constexpr (kOp == ReduceOp::Sum) return a + b;
    return kOp == ReduceOp::Max ? maximum(a, b) : minimum(a, b);
  }

  static HWY_INLINE Vector take(Vector so_far, Vector x) {
    return kSquares ? hn::MulAdd(x, x, so_far) : combine(so_far, x);
  }

  static HWY_INLINE Vector load_some(const float* from, int64_t count) {
    return hn::LoadNOr(splat(kIdentity), kFloats, from, count);
  }

  static HWY_INLINE float across(Vector x) {
    if constexpr (kOp == ReduceOp::Sum) return hn::ReduceSum(kFloats, x);
    if (!hn::AllFalse(kFloats, hn::IsNaN(x))) return std::numeric_limits<float>::quiet_NaN();
    return kOp == ReduceOp::Max ? hn::ReduceMax(kFloats, x) : hn::ReduceMin(kFloats, x);
  }

  static HWY_INLINE Vector along(const float* x, int64_t columns) {
    Vector parts[4] = {splat(kIdentity), splat(kIdentity), splat(kIdentity), splat(kIdentity)};
    int64_t c = 0;
    for (; c + 4 * kLanes <= columns; c += 4 * kLanes) {
      INGOT_UNROLL
      for (int i = 0; i < 4; ++i) parts[i] = take(parts[i], load(x + c + i * kLanes));
    }
    for (; c + kLanes <= columns; c += kLanes) parts[0] = take(parts[0], load(x + c));
    if (c < columns) parts[1] = take(parts[1], load_some(x + c, columns - c));
    return combine(combine(parts[0], parts[1]), combine(parts[2], parts[3]));
  }

  static void each_row(const View& view, float* results, int64_t rows, int64_t columns) {
    const View x = view;
    for (int64_t r = 0; r < rows; ++r) {
      const float value = across(along(x.row<const float>(r), columns));
      results[r] = hn::GetLane(combine(splat(results[r]), splat(value)));
    }
  }

  // The next two combine the identity into up to a vector beyond the results.

  static void each_column(const View& view, float* results, int64_t rows, int64_t columns) {
    const View x = view;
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

  static void each_element(const View& view, float* results, int64_t rows, int64_t columns) {
    const View x = view;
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

#if HWY_TARGET != HWY_SCALAR
HWY_INLINE void transpose_four(const float* in, int64_t from_stride, float* out,
                               int64_t to_stride) {
  const hn::Full128<float> four;
  const auto a = hn::LoadU(four, in);
  const auto b = hn::LoadU(four, in + from_stride);
  const auto c = hn::LoadU(four, in + 2 * from_stride);
  const auto d = hn::LoadU(four, in + 3 * from_stride);
  const auto low_ac = hn::InterleaveLower(four, a, c);
  const auto low_bd = hn::InterleaveLower(four, b, d);
  const auto high_ac = hn::InterleaveUpper(four, a, c);
  const auto high_bd = hn::InterleaveUpper(four, b, d);
  hn::StoreU(hn::InterleaveLower(four, low_ac, low_bd), four, out);
  hn::StoreU(hn::InterleaveUpper(four, low_ac, low_bd), four, out + to_stride);
  hn::StoreU(hn::InterleaveLower(four, high_ac, high_bd), four, out + 2 * to_stride);
  hn::StoreU(hn::InterleaveUpper(four, high_ac, high_bd), four, out + 3 * to_stride);
}
#endif

void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride, int64_t rows,
               int64_t columns) {
#if HWY_TARGET != HWY_SCALAR
  if (rows >= 4 && columns >= 4) {
    // The inner loop follows the rows that lie further apart, which might evict one another.
    const bool follows_source = std::abs(from_stride) >= std::abs(to_stride);
    const int64_t outer = follows_source ? rows : columns;
    const int64_t inner = follows_source ? columns : rows;
    const int64_t from_step = follows_source ? 1 : from_stride;
    const int64_t to_step = follows_source ? to_stride : 1;
    for (int64_t start = 0; start < outer; start += 4) {
      const int64_t i = std::min(start, outer - 4);
      const float* in = from + i * (follows_source ? from_stride : 1);
      float* out = to + i * (follows_source ? 1 : to_stride);
      for (int64_t j = 0; j < inner - 4; j += 4) {
        transpose_four(in + j * from_step, from_stride, out + j * to_step, to_stride);
      }
      transpose_four(in + (inner - 4) * from_step, from_stride, out + (inner - 4) * to_step,
                     to_stride);
    }
    return;
  }
#endif
  const auto move = [=](int64_t r, int64_t c) {
    std::memcpy(to + c * to_stride + r, from + r * from_stride + c, sizeof(float));
  };
  if (rows < columns) {
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t c = 0; c < columns; ++c) move(r, c);
    }
  } else {
    for (int64_t c = 0; c < columns; ++c) {
      for (int64_t r = 0; r < rows; ++r) move(r, c);
    }
  }
}

void copy(const float* from, int64_t from_stride, float* to, int64_t to_stride, int64_t rows,
          int64_t columns) {
  for (int64_t r = 0; r < rows; ++r, from += from_stride, to += to_stride) {
    if (columns < kLanes) {
      hn::StoreN(hn::LoadN(kFloats, from, columns), kFloats, to, columns);
      continue;
    }
    for (int64_t c = 0; c < columns - kLanes; c += kLanes) store(load(from + c), to + c);
    store(load(from + columns - kLanes), to + columns - kLanes);
  }
}

void pick(const View& view, int64_t first, int64_t step, float* to, int64_t to_stride, int64_t rows,
          int64_t columns, float fill) {
  const View from = view;
  for (int64_t r = 0; r < rows; ++r, to += to_stride) {
    const auto* row = from.row<const float>(r);
    int64_t c = 0;
    if (!row) {
      std::fill_n(to, columns, fill);
      continue;
    }
    row += first;
    if (step == 1 && columns >= kLanes) {
      for (; c < columns - kLanes; c += kLanes) store(load(row + c), to + c);
      store(load(row + columns - kLanes), to + columns - kLanes);
      continue;
    }
#if HWY_TARGET != HWY_SCALAR
    // The last column stays out, since the element after it may not exist.
    for (; columns > kLanes && c < columns - 1; c = std::min(c + kLanes, columns - 1)) {
      const int64_t at = std::min(c, columns - 1 - kLanes);
      store(hn::ConcatEven(kFloats, load(row + 2 * at + kLanes), load(row + 2 * at)), to + at);
    }
#endif
    for (; c < columns; ++c) std::memcpy(to + c, row + c * step, sizeof(float));
  }
}

HWY_INLINE Vector softmax_weight(Vector score, Vector maximum) {
  return exp2_bounded(at_least((score - maximum) * splat(kLog2E), splat(-127)));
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
  static constexpr Elementwise kTable{
      find_fold, Folder<ReduceOp::Sum, true>::find, find_best, keep_best, transpose, copy, pick,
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

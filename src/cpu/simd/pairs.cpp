#include "cpu/simd/targets.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/simd/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/pairs.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/patch-inl.h"

// Terms 4i and 4i + 1 make a pair, as far as the terms fill whole vectors. The balanced rows of a
// patch take turns by the vector, and are followed by a sum and a scale for each. A first sum
// of NaN says that the patch is not to be paired.

HWY_BEFORE_NAMESPACE();
namespace ingot::cpu::simd::HWY_NAMESPACE {
namespace {

// Pairing rounds each result to a share of the whole row's size. That is as good as a plain product
// if some of the row's large terms meet sizeable weights, which these two numbers see to.
constexpr int kMostNegligibleWeights = 8;
constexpr float kFewestLargeTerms = 10;

HWY_INLINE int64_t paired_terms(int64_t depth) { return kLanes < 4 ? 0 : depth / kLanes * kLanes; }

/// sum += (x + b) * (y + c), here and in place, as `accumulate` is.
HWY_INLINE void accumulate_pair(Vector& sum, Vector x, Vector b, Vector y, Vector c) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  Vector left;
  Vector right;
  asm volatile("vaddps %4, %3, %1; vaddps %6, %5, %2; vfmadd231ps %2, %1, %0"
               : "+v"(sum.raw), "=&v"(left.raw), "=&v"(right.raw)
               : "v"(x.raw), "v"(b.raw), "v"(y.raw), "v"(c.raw));
#else
  sum = hn::MulAdd(x + b, y + c, sum);
#endif
}

template <int kRows, int kVectors>
struct PairedKernel {
  using Steps = PatchSteps<kRows, kVectors>;
  using Sums = typename Steps::Sums;
  static constexpr int64_t kWidth = kVectors * kLanes;

  static HWY_INLINE void pair(Sums& sums, const float* a, const float* b) {
    Vector first[kVectors];
    Vector second[kVectors];
    INGOT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      first[v] = load(b + v * kLanes);
      second[v] = load(b + kWidth + v * kLanes);
    }
    INGOT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vector x = splat(a[r * kLanes]);
      const Vector y = splat(a[r * kLanes + 1]);
      INGOT_UNROLL
      for (int v = 0; v < kVectors; ++v) accumulate_pair(sums[r][v], x, second[v], y, first[v]);
    }
  }

  static HWY_INLINE void single(Sums& sums, const float* a, const float* b) {
    Steps::step(sums, a, a + 3 * kLanes, kLanes, b);
  }

  static HWY_INLINE void make(const Product& product, Patch& patch) {
    Steps::start(product, patch);
    const float* a = patch.a;
    patch.a += kRows * product.a.stride;
    const float* row_sums = patch.a - 2 * kRows;
    const float* column_sums = product.pairing.column_sums + patch.column;
    if (HWY_UNLIKELY(std::isnan(*row_sums))) {
      // Copies, so that the others stay in registers.
      Patch moved = patch;
      make_plainly(Product(product), moved, a);
      patch = moved;
      return;
    }
    Sums sums;
    INGOT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      INGOT_UNROLL
      for (int v = 0; v < kVectors; ++v)
        sums[r][v] = splat(row_sums[r]) - load(column_sums + v * kLanes);
    }
    const float* b = patch.b;
    const char*& prefetch = patch.prefetch;
    const int64_t step = patch.prefetch_step;
    for (const float* end = b + paired_terms(product.depth) * kWidth; b != end;
         a += kRows * kLanes) {
      INGOT_UNROLL
      for (int k = 0; k + 4 <= kLanes; k += 4, b += 4 * kWidth) {
        if (k * kVectors % 16 == 0) {
          __builtin_prefetch(prefetch, 0, 2);
          // One a line is enough, since here every instruction takes time.
          if (HWY_UNLIKELY(step > 16)) {
            INGOT_UNROLL
            for (int i = 1; i < 4; ++i) __builtin_prefetch(prefetch + i * step, 0, 2);
          }
          prefetch += 4 * step;
        }
        pair(sums, a + k, b);
        single(sums, a + k + 2, b + 2 * kWidth);
        single(sums, a + k + 3, b + 3 * kWidth);
      }
    }
    for (int64_t k = 0; k < product.depth - paired_terms(product.depth); ++k, b += kWidth) {
      single(sums, a + k / kLanes * kLanes * kRows + k % kLanes, b);
    }
    finish(sums, product, patch);
  }

  static HWY_NOINLINE void make_plainly(const Product& product, Patch& patch, const float* a) {
    Sums sums;
    INGOT_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = splat(0);
    const float* b = patch.b;
    for (int64_t left = product.depth; left > 0; left -= kLanes, a += kRows * kLanes) {
      for (int64_t k = 0; k < std::min(left, kLanes); ++k, b += kWidth) single(sums, a + k, b);
    }
    finish(sums, product, patch);
  }

  static HWY_INLINE void finish(Sums& sums, const Product& product, Patch& patch) {
    const float* row_scales = patch.a - kRows;
    const float* column_scales = product.pairing.column_scales + patch.column;
    INGOT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      INGOT_UNROLL
      for (int v = 0; v < kVectors; ++v)
        sums[r][v] *= splat(row_scales[r]) * load(column_scales + v * kLanes);
    }
    Steps::finish(sums, product, patch);
  }
};

/// Scales the terms alone, and a row only if its sums might overflow.
HWY_NOINLINE void leave_plain(Matrix<const float> rows, int64_t count, const float* scales,
                              int64_t depth, float* to) {
  float* sizes = to + count * paired_stride(depth) - count;
  for (int64_t r = 0; r < count; ++r) {
    const float* row = rows.data + r * rows.stride;
    auto is_huge = hn::MaskFalse(kFloats);
    for (int64_t k = 0; k < depth; k += kLanes) {
      is_huge = hn::Or(is_huge, hn::Abs(load_up_to(row + k, depth - k)) > splat(0x1p90F));
    }
    sizes[r] = hn::AllFalse(kFloats, is_huge) ? 1 : 0x1p32F;
    for (int64_t k = 0; k < depth; k += kLanes) {
      store(load_up_to(row + k, depth - k) * (load(scales + k) * splat(1 / sizes[r])),
            to + k * count + r * kLanes);
    }
  }
  sizes[-count] = std::numeric_limits<float>::quiet_NaN();
}

/// Scales the terms, and then each row to a root mean square of 1.
template <int kRows>
void balance_rows(Matrix<const float> rows, const float* scales, int64_t depth, float* to) {
  Vector sums[kRows];
  Vector magnitudes[kRows];
  INGOT_UNROLL
  for (int r = 0; r < kRows; ++r) sums[r] = magnitudes[r] = splat(0);
  const auto take = [&](int64_t k, int64_t count) HWY_ATTR __attribute__((always_inline)) {
    INGOT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vector x = load_up_to(rows.data + r * rows.stride + k, count) * load(scales + k);
      store(x, to + k * kRows + r * kLanes);
      sums[r] = hn::MulAdd(x, x, sums[r]);
      magnitudes[r] = magnitudes[r] + hn::Abs(x);
    }
  };
  int64_t k = 0;
  for (; k + kLanes <= depth; k += kLanes) take(k, kLanes);
  if (k < depth) take(k, depth - k);

  float* sizes = to + kRows * paired_stride(depth) - kRows;
  Vector factors[kRows];
  INGOT_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const float squares = hn::ReduceSum(kFloats, sums[r]);
    const float total = hn::ReduceSum(kFloats, magnitudes[r]);
    const bool suits =
        squares > 1e-28F && squares < 1e35F && total * total >= kFewestLargeTerms * squares;
    if (HWY_UNLIKELY(!suits)) return leave_plain(rows, kRows, scales, depth, to);
    sizes[r] = hn::GetLane(hn::Sqrt(splat(squares / static_cast<float>(depth))));
    factors[r] = splat(1 / sizes[r]);
    sums[r] = splat(0);
  }
  for (k = 0; k < depth; k += kLanes) {
    INGOT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vector x = load(to + k * kRows + r * kLanes) * factors[r];
      store(x, to + k * kRows + r * kLanes);
#if HWY_TARGET != HWY_SCALAR
      if (k + kLanes <= depth) sums[r] = hn::NegMulAdd(x, hn::DupOdd(x), sums[r]);
#endif
    }
  }
  const auto starts_pair = hn::And(hn::Iota(kInts, 0), hn::Set(kInts, 3)) == hn::Zero(kInts);
  INGOT_UNROLL
  for (int r = 0; r < kRows; ++r) {
    sizes[r - kRows] =
        hn::ReduceSum(kFloats, hn::IfThenElseZero(hn::RebindMask(kFloats, starts_pair), sums[r]));
  }
}

void multiply(const Product& given) {
  static constexpr std::array kBalancers = {balance_rows<1>, balance_rows<2>, balance_rows<3>,
                                            balance_rows<kPairedRows>};
  Product product = given;
  product.a = {given.pairing.scratch, paired_stride(given.depth)};
  const PatchHeights heights(given.rows, kPairedRows);
  for (int64_t i = 0, r = 0; i < heights.count; ++i) {
    const int64_t rows = heights.lowest + (i < heights.taller ? 1 : 0);
    kBalancers[rows - 1]({given.a.data + r * given.a.stride, given.a.stride},
                         given.pairing.term_scales, given.depth,
                         given.pairing.scratch + r * product.a.stride);
    r += rows;
  }
  multiply_panels<PairedKernel, kPairedRows>(product);
}

/// The nearest power of two, by which scaling is exact.
HWY_INLINE Vector round_to_power(Vector x) {
  return hn::And(x * splat(1.41421356F), splat(kInfinity));
}

HWY_INLINE Vector inverse_or_zero(Vector x) {
  return hn::IfThenElseZero(x > splat(0), splat(1) / x);
}

/// Calls `use(first element, stride, column)` for each vector of columns.
template <class T, class Use>
void for_each_strip(T* panels, int64_t columns, int64_t depth, const Use& use) {
  const int64_t padded = (columns + kLanes - 1) / kLanes * kLanes;
  for (int64_t c = 0; c < padded; c += kLanes) {
    const int64_t panel = c / kPanelWidth * kPanelWidth;
    use(panels + panel * depth + c - panel, std::min(kPanelWidth, padded - panel), c);
  }
}

/// Whole numbers' products should be exact, and are not paired either.
bool is_dense_and_real(const float* panels, int64_t columns, int64_t depth, int64_t block,
                       const float* term_scales, const float* column_scales) {
  bool is_dense = true;
  bool is_whole = true;
  for_each_strip(panels, columns, depth,
                 [&](const float* strip, int64_t stride, int64_t c) HWY_ATTR {
                   const Vector least = load(column_scales + c) * splat(1.0F / 512);
                   for (int64_t first = 0; first < depth; first += block) {
                     Vector negligible = splat(0);
                     for (int64_t k = first; k < std::min(depth, first + block); ++k) {
                       const Vector x = load(strip + k * stride);
                       const auto is_small = hn::Abs(x) < least * splat(std::abs(term_scales[k]));
                       negligible = negligible + hn::IfThenElseZero(is_small, splat(1));
                       is_whole = is_whole && hn::AllTrue(kFloats, x == hn::Round(x));
                     }
                     is_dense &= hn::AllTrue(kFloats, negligible <= splat(kMostNegligibleWeights));
                   }
                 });
  return is_dense && !is_whole;
}

bool find_scales(const float* panels, int64_t columns, int64_t depth, int64_t block,
                 float* term_scales, float* column_scales) {
  std::vector<float> squares(depth * kLanes);
  bool is_moderate = true;
  for_each_strip(panels, columns, depth,
                 [&](const float* strip, int64_t stride, int64_t c) HWY_ATTR {
                   Vector sum = splat(0);
                   for (int64_t k = 0; k < depth; ++k)
                     sum = sum + hn::Abs(load(strip + k * stride));
                   is_moderate &= hn::AllTrue(kFloats, sum < splat(1e18F));
                   const Vector scale = round_to_power(sum / splat(static_cast<float>(depth)));
                   store(scale, column_scales + c);
                   const Vector inverse = inverse_or_zero(scale);
                   for (int64_t k = 0; k < depth; ++k) {
                     const Vector x = load(strip + k * stride) * inverse;
                     store(hn::MulAdd(x, x, load(&squares[k * kLanes])), &squares[k * kLanes]);
                   }
                 });
  std::fill_n(term_scales, (depth + kLanes - 1) / kLanes * kLanes, 0.0F);
  for (int64_t k = 0; k < depth; ++k) {
    const Vector mean =
        hn::SumOfLanes(kFloats, load(&squares[k * kLanes])) / splat(static_cast<float>(columns));
    const float scale = std::max(hn::GetLane(round_to_power(hn::Sqrt(mean))), 0x1p-60F);
    // Every other pair changes sign, or else positive inputs would make the sums drift.
    term_scales[k] = k % 8 == 1 ? -scale : scale;
  }
  return is_moderate &&
         is_dense_and_real(panels, columns, depth, block, term_scales, column_scales);
}

void balance(float* panels, int64_t columns, int64_t depth, const float* term_scales,
             const float* column_scales, int64_t block, float* column_sums) {
  std::vector<float> inverses(depth);
  for (int64_t k = 0; k < depth; ++k) inverses[k] = 1 / term_scales[k];
  const int64_t padded = (columns + kLanes - 1) / kLanes * kLanes;
  for_each_strip(panels, columns, depth, [&](float* strip, int64_t stride, int64_t c) HWY_ATTR {
    const Vector inverse = inverse_or_zero(load(column_scales + c));
    for (int64_t first = 0; first < depth; first += block) {
      const int64_t end = std::min(depth, first + block);
      for (int64_t k = first; k < end; ++k) {
        store(load(strip + k * stride) * inverse * splat(inverses[k]), strip + k * stride);
      }
      Vector sum = splat(0);
      for (int64_t k = first; k < first + paired_terms(end - first); k += 4) {
        sum = hn::MulAdd(load(strip + k * stride), load(strip + (k + 1) * stride), sum);
      }
      store(sum, column_sums + first / block * padded + c);
    }
  });
}

const Pairs* pairs_table() {
  static constexpr Pairs kTable{find_scales, balance, multiply};
  return &kTable;
}

}  // namespace
}  // namespace ingot::cpu::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ingot::cpu::simd {

HWY_EXPORT(pairs_table);
const Pairs& pairs() { return *HWY_DYNAMIC_DISPATCH(pairs_table)(); }

}  // namespace ingot::cpu::simd
#endif

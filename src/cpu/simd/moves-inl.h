// Included once for each instruction set.
#if defined(INGOT_CPU_SIMD_MOVES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef INGOT_CPU_SIMD_MOVES_INL_H
#undef INGOT_CPU_SIMD_MOVES_INL_H
#else
#define INGOT_CPU_SIMD_MOVES_INL_H
#endif

#include <algorithm>
#include <cstring>

#include "cpu/simd/math-inl.h"
#include "cpu/simd/simd.h"

// Loops that move elements without looking at them. A last vector overlaps its neighbour, since
// masked stores are slow on some processors.

HWY_BEFORE_NAMESPACE();
namespace ingot::cpu::simd::HWY_NAMESPACE {

/// Each block of four lanes comes from its own place.
template <class D>
HWY_INLINE hn::Vec<D> load_blocks(D tag, const float* from, int64_t block_stride) {
  if constexpr (HWY_MAX_LANES_D(D) == 4) {
    return hn::LoadU(tag, from);
  } else {
    const hn::Half<D> half;
    return hn::Combine(
        tag, load_blocks(half, from + hn::MaxLanes(half) / 4 * block_stride, block_stride),
        load_blocks(half, from, block_stride));
  }
}

/// Four columns of as many rows as there are lanes.
template <class D>
HWY_INLINE void transpose_patch(D tag, const float* in, int64_t from_stride, float* out,
                                int64_t to_stride) {
  const auto a = load_blocks(tag, in, 4 * from_stride);
  const auto b = load_blocks(tag, in + from_stride, 4 * from_stride);
  const auto c = load_blocks(tag, in + 2 * from_stride, 4 * from_stride);
  const auto d = load_blocks(tag, in + 3 * from_stride, 4 * from_stride);
  const auto low_ac = hn::InterleaveLower(tag, a, c);
  const auto low_bd = hn::InterleaveLower(tag, b, d);
  const auto high_ac = hn::InterleaveUpper(tag, a, c);
  const auto high_bd = hn::InterleaveUpper(tag, b, d);
  hn::StoreU(hn::InterleaveLower(tag, low_ac, low_bd), tag, out);
  hn::StoreU(hn::InterleaveUpper(tag, low_ac, low_bd), tag, out + to_stride);
  hn::StoreU(hn::InterleaveLower(tag, high_ac, high_bd), tag, out + 2 * to_stride);
  hn::StoreU(hn::InterleaveUpper(tag, high_ac, high_bd), tag, out + 3 * to_stride);
}

template <class D>
void transpose_patches(D tag, const float* from, int64_t from_stride, float* to, int64_t to_stride,
                       int64_t rows, int64_t columns) {
  constexpr int64_t kHeight = HWY_MAX_LANES_D(D);
  const auto patch = [&](int64_t r, int64_t c) HWY_ATTR {
    transpose_patch(tag, from + r * from_stride + c, from_stride, to + c * to_stride + r,
                    to_stride);
  };
  // The inner loop follows the rows that lie further apart, which might evict one another.
  if (std::abs(from_stride) >= std::abs(to_stride)) {
    for (int64_t r = 0; r < rows; r += kHeight) {
      for (int64_t c = 0; c < columns; c += 4) {
        patch(std::min(r, rows - kHeight), std::min(c, columns - 4));
      }
    }
    return;
  }
  for (int64_t c = 0; c < columns; c += 4) {
    for (int64_t r = 0; r < rows; r += kHeight) {
      patch(std::min(r, rows - kHeight), std::min(c, columns - 4));
    }
  }
}

/// Dense pixels of two to four channels become planes.
template <class T>
void split_channels(const T* from, T* to, int64_t to_stride, int64_t pixels, int64_t channels) {
  const hn::ScalableTag<T> tag;
  const int64_t lanes = hn::MaxLanes(tag);
  for (int64_t start = 0; start < pixels; start += lanes) {
    const int64_t p = std::min(start, pixels - lanes);
    hn::Vec<decltype(tag)> a, b, c, d;
    if (channels == 2) {
      hn::LoadInterleaved2(tag, from + 2 * p, a, b);
    } else if (channels == 3) {
      hn::LoadInterleaved3(tag, from + 3 * p, a, b, c);
      hn::StoreU(c, tag, to + 2 * to_stride + p);
    } else {
      hn::LoadInterleaved4(tag, from + 4 * p, a, b, c, d);
      hn::StoreU(c, tag, to + 2 * to_stride + p);
      hn::StoreU(d, tag, to + 3 * to_stride + p);
    }
    hn::StoreU(a, tag, to + p);
    hn::StoreU(b, tag, to + to_stride + p);
  }
}

/// The reverse.
template <class T>
void join_channels(const T* from, int64_t from_stride, T* to, int64_t channels, int64_t pixels) {
  const hn::ScalableTag<T> tag;
  const int64_t lanes = hn::MaxLanes(tag);
  for (int64_t start = 0; start < pixels; start += lanes) {
    const int64_t p = std::min(start, pixels - lanes);
    const auto plane = [&](int64_t i)
                           HWY_ATTR { return hn::LoadU(tag, from + i * from_stride + p); };
    if (channels == 2) {
      hn::StoreInterleaved2(plane(0), plane(1), tag, to + 2 * p);
    } else if (channels == 3) {
      hn::StoreInterleaved3(plane(0), plane(1), plane(2), tag, to + 3 * p);
    } else {
      hn::StoreInterleaved4(plane(0), plane(1), plane(2), plane(3), tag, to + 4 * p);
    }
  }
}

template <class T>
void transpose(const T* from, int64_t from_stride, T* to, int64_t to_stride, int64_t rows,
               int64_t columns) {
  constexpr int64_t kFull = HWY_MAX_LANES_D(hn::ScalableTag<T>);
  if (columns >= 2 && columns <= 4 && from_stride == columns && rows >= kFull) {
    return split_channels(from, to, to_stride, rows, columns);
  }
  if (rows >= 2 && rows <= 4 && to_stride == rows && columns >= kFull) {
    return join_channels(from, from_stride, to, rows, columns);
  }
  if constexpr (std::is_same_v<T, float> && kFull >= 4) {
    if (rows >= 8 && columns >= 4) {
      // More rows at once than a cache has ways would evict one another.
      return transpose_patches(hn::CappedTag<T, 8>(), from, from_stride, to, to_stride, rows,
                               columns);
    }
    if (rows >= 4 && columns >= 4) {
      return transpose_patches(hn::CappedTag<T, 4>(), from, from_stride, to, to_stride, rows,
                               columns);
    }
  }
  const auto move = [=](int64_t r, int64_t c) {
    std::memcpy(to + c * to_stride + r, from + r * from_stride + c, sizeof(T));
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

/// With the widest vectors that a row fills.
template <class D = Floats>
void copy(const float* from, int64_t from_stride, float* to, int64_t to_stride, int64_t rows,
          int64_t columns) {
  constexpr D kTag;
  constexpr int64_t kWidth = HWY_MAX_LANES_D(D);
  if (columns < kWidth) {
    if constexpr (kWidth > 1) copy<hn::Half<D>>(from, from_stride, to, to_stride, rows, columns);
    return;
  }
  const int64_t last = columns - kWidth;
  for (int64_t r = 0; r < rows; ++r, from += from_stride, to += to_stride) {
    for (int64_t c = 0; c < last; c += kWidth) hn::StoreU(hn::LoadU(kTag, from + c), kTag, to + c);
    hn::StoreU(hn::LoadU(kTag, from + last), kTag, to + last);
  }
}

inline void pick(const View& view, int64_t first, int64_t step, const View& target,
                 int64_t to_first, int64_t rows, int64_t columns, float fill) {
  const View from = view;
  const View results = target;
  for (int64_t r = 0; r < rows; ++r) {
    const auto* row = from.row<const float>(r);
    float* to = results.row<float>(r) + to_first;
    if (!row) {
      std::fill_n(to, columns, fill);
      continue;
    }
    row += first;
    int64_t c = 0;
    if (step == 1 && columns >= 512) {
      std::memcpy(to, row, columns * sizeof(float));
      continue;
    }
    if (step == 1 && columns >= kLanes) {
      for (; c + 2 * kLanes <= columns; c += 2 * kLanes) {
        const Vector one = load(row + c);
        const Vector other = load(row + c + kLanes);
        store(one, to + c);
        store(other, to + c + kLanes);
      }
      if (c + kLanes < columns) store(load(row + c), to + c);
      if (c < columns) store(load(row + columns - kLanes), to + columns - kLanes);
      continue;
    }
#if HWY_TARGET != HWY_SCALAR
    if (step == 2 && columns > kLanes) {
      for (; c < columns - kLanes; c += kLanes) {
        store(hn::ConcatEven(kFloats, load(row + 2 * c + kLanes), load(row + 2 * c)), to + c);
      }
      // The element after the last column may not exist.
      const float* end = row + 2 * columns - 1;
      store(hn::ConcatOdd(kFloats, load(end - kLanes), load(end - 2 * kLanes)),
            to + columns - kLanes);
      continue;
    }
#endif
    for (; c < columns; ++c) std::memcpy(to + c, row + c * step, sizeof(float));
  }
}

/// T is a signed integer. A lane of -1 takes the fill.
template <class T>
struct Shuffling {
  // Bytes cannot be shuffled cheaply across wider vectors.
  using Tag = hn::CappedTag<T, 16>;
  static constexpr int64_t kWidth = HWY_MAX_LANES_D(Tag);
  static constexpr int64_t kMostVectors = kWidth >= 16 ? 4 : (kWidth >= 8 ? 3 : 0);

  static void plan(const int64_t* offsets, int64_t columns, Shuffles& shuffles) {
    shuffles.vectors = 0;
    shuffles.has_fill = false;
    if (columns < kWidth || kMostVectors == 0) return;
    constexpr int64_t kNone = std::numeric_limits<int64_t>::max();
    int64_t lowest = kNone;
    int64_t highest = kMasked;
    int64_t vectors = 1;
    for (int64_t i = 0; i * kWidth < columns; ++i) {
      int64_t low = kNone;
      int64_t high = kMasked;
      for (const int64_t offset :
           std::span(offsets + std::min(i * kWidth, columns - kWidth), kWidth)) {
        low = std::min(low, offset == kMasked ? kNone : offset);
        high = std::max(high, offset);
      }
      if (high != kMasked) vectors = std::max(vectors, (high - low) / kWidth + 1);
      if (vectors > kMostVectors) return;
      shuffles.starts[i] = low;
      lowest = std::min(lowest, low);
      highest = std::max(highest, high);
    }
    // No vector may reach beyond the elements that are wanted, where memory may end.
    if (highest == kMasked || highest + 1 - vectors * kWidth < lowest) return;
    auto* lanes = static_cast<T*>(shuffles.lanes);
    for (int64_t i = 0; i * kWidth < columns; ++i) {
      const int64_t start = std::min(shuffles.starts[i], highest + 1 - vectors * kWidth);
      shuffles.starts[i] = start;
      for (const int64_t offset :
           std::span(offsets + std::min(i * kWidth, columns - kWidth), kWidth)) {
        shuffles.has_fill |= offset == kMasked;
        *lanes++ = static_cast<T>(offset == kMasked ? -1 : offset - start);
      }
    }
    shuffles.vectors = vectors;
  }

  /// The rows share the reading of the plan, and fetch the two that follow them.
  template <int kVectors, bool kHasFill>
  static HWY_INLINE void run_two(const Shuffles& shuffles, std::array<const T*, 4> sources,
                                 std::array<T*, 2> targets, int64_t columns, T fill) {
    constexpr Tag kTag;
    const int64_t* starts = shuffles.starts;
    for (int64_t c = 0; c < columns; c += kWidth) {
      const int64_t start = *starts++;
      const auto lanes = hn::LoadU(kTag, static_cast<const T*>(shuffles.lanes) + c);
      const auto order = hn::IndicesFromVec(kTag, hn::And(lanes, hn::Set(kTag, kWidth - 1)));
      INGOT_UNROLL
      for (int r = 0; r < 2; ++r) {
        __builtin_prefetch(sources[r + 2] + start, 0, 2);
        auto result = hn::TableLookupLanes(hn::LoadU(kTag, sources[r] + start), order);
        INGOT_UNROLL
        for (int v = 1; v < kVectors; ++v) {
          result = hn::IfThenElse(
              lanes > hn::Set(kTag, static_cast<T>(v * kWidth - 1)),
              hn::TableLookupLanes(hn::LoadU(kTag, sources[r] + start + v * kWidth), order),
              result);
        }
        if (kHasFill) result = hn::IfNegativeThenElse(lanes, hn::Set(kTag, fill), result);
        hn::StoreU(result, kTag, targets[r] + std::min(c, columns - kWidth));
      }
    }
  }

  template <int kVectors>
  static void run_with(Shuffles shuffles, View from, View to, int64_t rows, int64_t columns,
                       T fill) {
    for (int64_t r = 0; r < rows; ++r) {
      if (!from.row<const T>(r)) {
        std::fill_n(to.row<T>(r), columns, fill);
        continue;
      }
      const int64_t first = r;
      const auto or_first = [&](int64_t row) {
        return row < rows && from.row<const T>(row) ? row : first;
      };
      r = or_first(r + 1);  // A row without a partner is made twice.
      const std::array sources = {from.row<const T>(first), from.row<const T>(r),
                                  from.row<const T>(or_first(r + 1)),
                                  from.row<const T>(or_first(r + 2))};
      const std::array targets = {to.row<T>(first), to.row<T>(r)};
      shuffles.has_fill ? run_two<kVectors, true>(shuffles, sources, targets, columns, fill)
                        : run_two<kVectors, false>(shuffles, sources, targets, columns, fill);
    }
  }

  static void run(const Shuffles& shuffles, const View& from, const View& to, int64_t rows,
                  int64_t columns, const void* fill) {
    if constexpr (kMostVectors > 0) {
      static constexpr std::array kLoops = {run_with<1>, run_with<2>, run_with<3>, run_with<4>};
      T value;
      std::memcpy(&value, fill, sizeof value);
      kLoops[shuffles.vectors - 1](shuffles, from, to, rows, columns, value);
    }
  }

  static constexpr Shuffler kShuffler{plan, run};
};

}  // namespace ingot::cpu::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

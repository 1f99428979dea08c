// Exact products of bytes on AVX2 alone. Its one instruction for them adds pairs of products in 16
// bits, and saturates. But most levels are close to zero, or to the middle of their range, and
// small ones cannot overflow with any weights. So the few large ones are set aside and added
// afterwards. Rows with too many of them are widened instead.

// Included once for each instruction set.
#if defined(INGOT_CPU_NARROW_BYTE_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef INGOT_CPU_NARROW_BYTE_PRODUCT_INL_H
#undef INGOT_CPU_NARROW_BYTE_PRODUCT_INL_H
#else
#define INGOT_CPU_NARROW_BYTE_PRODUCT_INL_H
#endif

#include <span>

#include "cpu/narrow/byte_dots-inl.h"

#if HWY_TARGET == HWY_AVX2
HWY_BEFORE_NAMESPACE();
namespace ingot::cpu::narrow::HWY_NAMESPACE {

class ByteProduct {
 public:
  static constexpr Multiplier multiplier() {
    Multiplier result = VectorProduct<SmallLevels<4, false>>::multiplier("bytes", 29);
    result.block_rows = kBlockRows;
    result.multiply = multiply;
    result.prepare = prepare;
    result.note_bytes = note_bytes;
    return result;
  }

 private:
  static constexpr int64_t kBlockRows = 48;

  /// Levels that were taken out of a step.
  struct Excess {
    int32_t row;
    int32_t step;
    uint32_t terms;
  };

  /// The excesses follow.
  struct Notes {
    void (*multiply)(const Product& product);
    int64_t excesses;
    std::array<int32_t, kBlockRows> row_sums;
  };

  static const Notes& notes_of(const Product& product) {
    return *reinterpret_cast<const Notes*>(product.notes);
  }

  static int64_t note_bytes(int64_t steps) {
    return static_cast<int64_t>(sizeof(Notes) + kBlockRows * steps / 2 * 3 * sizeof(Excess));
  }

  /// The cycles of a turn for each vector of sums, judging by a few of the rows.
  template <class Dot>
  static double estimate(const Product& product) {
    constexpr int64_t kEvery = 11;
    const int64_t vectors = product.steps / 8;
    int64_t large = 0;
    int64_t seen = 0;
    for (int64_t r = product.rows / 2 % kEvery; r < product.rows;
         r += kEvery, seen += 4 * vectors) {
      for (int64_t v = 0; v < vectors; ++v) {
        large +=
            std::popcount(Dot::find_large(load_bytes(product.a + r * product.a_bytes + 32 * v)));
      }
    }
    const double share = seen == 0 ? 1 : static_cast<double>(large) / static_cast<double>(seen);
    // Finding and setting aside cost the same however many columns then gain.
    return Dot::kCycles + 1.8 * share + (4 + 160 * share) / static_cast<double>(product.columns);
  }

  template <class Dot>
  static HWY_INLINE Excess* take_out(std::byte* row, int32_t r, int32_t step, Excess* next) {
    constexpr uint32_t kEven = 0x00ff00ff;
    std::array<uint32_t, 2> terms;
    std::memcpy(terms.data(), row + 4 * step, sizeof terms);
    for (int i = 0; i < 2; ++i) {
      const bool is_large = Dot::has_large_pair(terms[i]);
      *next = {r, step + i, terms[i] & ~kEven};
      next += is_large;
      terms[i] &= is_large ? kEven : ~0U;
    }
    if (Dot::kByFours) *next++ = {r, step + 1, std::exchange(terms[1], 0)};
    std::memcpy(row + 4 * step, terms.data(), sizeof terms);
    return next;
  }

  template <class Dot>
  static void set_aside(std::byte* a, const Product& product, Notes& notes) {
    auto* const first = reinterpret_cast<Excess*>(&notes + 1);
    Excess* next = first;
    const int64_t steps = product.steps;
    const int64_t vectors = (steps + 7) / 8;
    for (int32_t r = 0; r < product.rows; ++r, a += product.a_bytes) {
      if (steps % 8 != 0) store_bytes(_mm256_set1_epi8(Dot::kCentred ? -128 : 0), a + 4 * steps);
      __m256i total = _mm256_setzero_si256();
      for (int64_t start = 0; start < vectors; start += 16) {
        uint64_t large = 0;
        for (int64_t v = std::min(vectors, start + 16); v-- > start;) {
          const __m256i levels = load_bytes(a + 32 * v);
          large = large << 4 | Dot::find_large(levels);
          if (!Dot::kCentred) continue;
          total = _mm256_add_epi64(total, _mm256_sad_epu8(levels, _mm256_setzero_si256()));
          store_bytes(recentred(levels), a + 32 * v);
        }
        for (; large != 0; large &= large - 1) {
          next = take_out<Dot>(a, r, static_cast<int32_t>(8 * start + 2 * std::countr_zero(large)),
                               next);
        }
      }
      if (!Dot::kCentred) continue;
      notes.row_sums[r] =
          static_cast<int32_t>(total[0] + total[1] + total[2] + total[3] - vectors * 32 * 128);
    }
    notes.excesses = next - first;
    notes.multiply = multiply_small<Dot>;
  }

  static void widen(std::byte* a, const Product& product, Notes& notes) {
    for (int64_t r = 0; r < product.rows; ++r)
      WideLevels::widen(a + r * product.a_bytes, product.steps);
    notes.multiply = VectorProduct<WideLevels>::multiply;
  }

  /// With weights of seven bits, no pair of products can saturate.
  static void leave(std::byte* /*a*/, const Product& /*product*/, Notes& notes) {
    notes.multiply = VectorProduct<SmallLevels<2, false>>::multiply;
  }

  static void prepare(std::byte* a, const Product& product, std::byte* notes) {
    auto* best = widen;
    double least = 2.7 + 8 / static_cast<double>(product.columns);
    if (product.has_small_weights) {
      best = leave;
      least = SmallLevels<2, false>::kCycles;
    }
    const auto consider = [&]<class Dot>(Dot) HWY_ATTR {
      const double cycles = Dot::kCycles < least ? estimate<Dot>(product) : least;
      if (cycles < least) best = set_aside<Dot>;
      least = std::min(least, cycles);
    };
    consider(SmallLevels<4, false>());
    consider(SmallLevels<2, false>());
    if (best == widen) {
      consider(SmallLevels<4, true>());
      consider(SmallLevels<2, true>());
    }
    best(a, product, *reinterpret_cast<Notes*>(notes));
  }

  static HWY_INLINE void add_to(int32_t* sums, __m256i x) {
    store_bytes(_mm256_add_epi32(load_bytes(sums), x), sums);
  }

  /// To whole panels, or to a last one of a single vector.
  template <class Dot, int kVectors>
  static void add_excesses(const Product& product, int64_t column) {
    const Notes& notes = notes_of(product);
    const int64_t panel_bytes = product.steps * 64;
    const int64_t stride = product.sums_stride;
    const std::byte* const panels = product.b + column * product.steps * 4;
    int32_t* const sums = product.sums + column;
    for (const Excess excess :
         std::span(reinterpret_cast<const Excess*>(&notes + 1), notes.excesses)) {
      const __m256i terms = _mm256_set1_epi32(static_cast<int32_t>(excess.terms));
      const std::byte* b = panels + int64_t{excess.step} * (kVectors == 1 ? 32 : 64);
      int32_t* row = sums + excess.row * stride;
      INGOT_UNROLL
      for (int64_t v = 0; v < kVectors; ++v) {
        const __m256i weights = Dot::weights_at(b + v / 2 * panel_bytes + v % 2 * 32);
        add_to(row + 8 * v, Dot::widened(Dot::pairs(terms, weights)));
      }
    }
  }

  template <class Dot>
  static void multiply_small(const Product& product) {
    VectorProduct<Dot>::multiply(product);
    const int64_t end = (product.columns + 7) / 8 * 8;
    int64_t done = 0;
    for (; done + 64 <= end; done += 64) add_excesses<Dot, 8>(product, done);
    for (; done + 16 <= end; done += 16) add_excesses<Dot, 2>(product, done);
    if (done < end) add_excesses<Dot, 1>(product, done);
    // a w = (a - 128) (w + 128) + 128 (w - (a - 128))
    for (int64_t column = 0; column < end && Dot::kCentred; column += 8) {
      const __m256i totals = load_bytes(product.weight_sums + column);
      int32_t* row = product.sums + column;
      for (const int32_t row_sum : std::span(notes_of(product).row_sums).first(product.rows)) {
        add_to(row, _mm256_slli_epi32(_mm256_sub_epi32(totals, _mm256_set1_epi32(row_sum)), 7));
        row += product.sums_stride;
      }
    }
  }

  static void multiply(const Product& product) { notes_of(product).multiply(product); }
};

}  // namespace ingot::cpu::narrow::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif

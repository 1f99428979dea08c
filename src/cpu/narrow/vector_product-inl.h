// Included once for each instruction set.
#if defined(INGOT_CPU_NARROW_VECTOR_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef INGOT_CPU_NARROW_VECTOR_PRODUCT_INL_H
#undef INGOT_CPU_NARROW_VECTOR_PRODUCT_INL_H
#else
#define INGOT_CPU_NARROW_VECTOR_PRODUCT_INL_H
#endif

#include <algorithm>
#include <array>
#include <utility>

#include "cpu/narrow/multiplier.h"
#include "cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ingot::cpu::narrow::HWY_NAMESPACE {

/// The product in vector registers, over a type `Dot` that stands for the instructions.
template <class Dot>
class VectorProduct {
 public:
  static constexpr Multiplier multiplier(const char* name, double products_per_cycle) {
    return {.name = name,
            .kind = Dot::kKind,
            .lanes = Dot::kLanes,
            .panel_width = kPanelWidth,
            .step_unit = kUnrolled,
            .row_unit = 2,
            .block_rows = 8 * kMostRows,
            .products_per_cycle = products_per_cycle,
            .multiply = multiply};
  }

 private:
  using Vector = typename Dot::Vector;
  static constexpr int kMostRows = 6;
  static constexpr int64_t kPanelWidth = Dot::kVectors * Dot::kLanes;
  static constexpr int64_t kLaneBytes = Dot::kKind == Multiplier::Kind::I16ByI8 ? 2 : 4;
  static constexpr int64_t kVectorBytes = Dot::kLanes * kLaneBytes;
  /// So many steps read a cache line of weights, or more.
  static constexpr int kUnrolled = kPanelWidth * kLaneBytes < 64 ? 2 : 1;

  struct Prefetch {
    const std::byte* next;
    int64_t bytes_each_turn;
  };

  template <int kRows, int kVectors>
  static HWY_INLINE void step(Vector (&sums)[kRows][kVectors], const std::byte* a,
                              const std::byte* a3, int64_t a_bytes, const std::byte* b) {
    Vector weights[kVectors];
    INGOT_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] = Dot::weights(b + v * kVectorBytes);
    INGOT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vector terms = Dot::repeat((r < 3 ? a : a3) + r % 3 * a_bytes);
      if constexpr (kVectors == 2 && requires { Dot::add_two(sums[r], terms, weights); }) {
        Dot::add_two(sums[r], terms, weights);
      } else {
        INGOT_UNROLL
        for (int v = 0; v < kVectors; ++v) Dot::add(sums[r][v], terms, weights[v]);
      }
    }
  }

  template <int kRows, int kVectors>
  static void multiply_patch(const Product& product, int64_t row, int64_t column,
                             Prefetch& prefetch) {
    Vector sums[kRows][kVectors];
    INGOT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      INGOT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = Dot::load(product.starts + column + v * Dot::kLanes);
      }
    }
    const int64_t a_bytes = product.a_bytes;
    const std::byte* a = product.a + row * a_bytes;
    const std::byte* a3 = kRows > 3 ? a + 3 * a_bytes : a;
    const std::byte* b = product.b + column * product.steps * kLaneBytes;
    const std::byte* upcoming = prefetch.next;
    const int64_t bytes_each_turn = prefetch.bytes_each_turn;
    for (int64_t turns = product.steps / kUnrolled; turns > 0; --turns) {
      __builtin_prefetch(upcoming, 0, 2);
      upcoming += bytes_each_turn;
      INGOT_UNROLL
      for (int i = 0; i < kUnrolled; ++i, a += 4, a3 += 4, b += kVectors * kVectorBytes) {
        step(sums, a, a3, a_bytes, b);
      }
    }
    prefetch.next = upcoming;

    const int64_t stride = product.sums_stride;
    int32_t* out = product.sums + row * stride + column;
    INGOT_UNROLL
    for (int r = 0; r < kRows; ++r, out += stride) {
      INGOT_UNROLL
      for (int v = 0; v < kVectors; ++v) Dot::store(sums[r][v], out + v * Dot::kLanes);
    }
  }

  template <int... kIndex>
  static constexpr auto patches_of(std::integer_sequence<int, kIndex...>) {
    return std::array{multiply_patch<kIndex % 3 * 2 + 2, kIndex / 3 + 1>...};
  }

  static void multiply(const Product& product) {
    static constexpr auto kPatches =
        patches_of(std::make_integer_sequence<int, 3 * Dot::kVectors>());
    const int64_t turns = (product.rows + kMostRows - 1) / kMostRows *
                          ((product.columns + kPanelWidth - 1) / kPanelWidth) *
                          (product.steps / kUnrolled);
    Prefetch prefetch{product.upcoming, (product.upcoming_bytes + turns - 1) / turns};
    for (int64_t column = 0; column < product.columns; column += kPanelWidth) {
      const int64_t vectors = (std::min(kPanelWidth, product.columns - column) - 1) / Dot::kLanes;
      for (int64_t row = 0; row < product.rows; row += kMostRows) {
        const int64_t pairs = (std::min<int64_t>(kMostRows, product.rows - row) - 1) / 2;
        kPatches[3 * vectors + pairs](product, row, column, prefetch);
      }
    }
  }
};

}  // namespace ingot::cpu::narrow::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

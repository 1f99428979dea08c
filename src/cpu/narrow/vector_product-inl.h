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

/// Up to six rows, from two pointers and a stride, as x86 can address them.
struct RowsOfA {
  const std::byte* first;
  const std::byte* fourth;
  int64_t stride;

  const std::byte* operator[](int r) const { return (r < 3 ? first : fourth) + r % 3 * stride; }
  RowsOfA operator+(int64_t bytes) const { return {first + bytes, fourth + bytes, stride}; }
};

template <class Dot, class Vector, int kVectors>
HWY_INLINE void add_row(Vector (&sums)[kVectors], Vector terms, const Vector (&weights)[kVectors]) {
  if constexpr (kVectors == 2 && requires { Dot::add_two(sums, terms, weights); }) {
    Dot::add_two(sums, terms, weights);
  } else {
    INGOT_UNROLL
    for (int v = 0; v < kVectors; ++v) Dot::add(sums[v], terms, weights[v]);
  }
}

template <class Dot>
constexpr int64_t kLaneBytesOf = Dot::kKind == Multiplier::Kind::I16ByI8 ? 2 : 4;

/// One turn of the inner loop, for a `Dot` that has none of its own. It reads a cache line of
/// weights, or more.
template <class Dot>
struct PlainTurn {
  using Vector = typename Dot::Vector;
  static constexpr int64_t kVectorBytes = Dot::kLanes * kLaneBytesOf<Dot>;
  static constexpr int kTurnSteps = Dot::kVectors * kVectorBytes < 64 ? 2 : 1;
  static constexpr int kTurnBytes = 4 * kTurnSteps;  // Of a row of a.

  template <int kRows, int kVectors>
  static HWY_INLINE void turn(Vector (&sums)[kRows][kVectors], const RowsOfA& a,
                              const std::byte* b) {
    INGOT_UNROLL
    for (int step = 0; step < kTurnSteps; ++step) {
      Vector weights[kVectors];
      INGOT_UNROLL
      for (int v = 0; v < kVectors; ++v, b += kVectorBytes) weights[v] = Dot::weights(b);
      INGOT_UNROLL
      for (int r = 0; r < kRows; ++r) add_row<Dot>(sums[r], Dot::repeat(a[r] + 4 * step), weights);
    }
  }
};

template <class Dot>
concept HasOwnTurn = Dot::kTurnSteps > 0;

/// The product in vector registers, over a type `Dot` that stands for the instructions.
template <class Dot>
class VectorProduct {
 public:
  static constexpr Multiplier multiplier(const char* name, double products_per_cycle) {
    return {.name = name,
            .kind = Dot::kKind,
            .lanes = Dot::kLanes,
            .panel_width = kPanelWidth,
            .step_unit = Turn::kTurnSteps,
            .row_unit = 2,
            .block_rows = 8 * kMostRows,
            .products_per_cycle = products_per_cycle,
            .multiply = multiply};
  }

  static void multiply(const Product& product) {
    static constexpr auto kPatches =
        patches_of(std::make_integer_sequence<int, kHeights * Dot::kVectors>());
    const int64_t turns = (product.rows + kMostRows - 1) / kMostRows *
                          ((product.columns + kPanelWidth - 1) / kPanelWidth) *
                          (product.steps / Turn::kTurnSteps);
    Prefetch prefetch{product.upcoming, (product.upcoming_bytes + turns - 1) / turns};
    for (int64_t column = 0; column < product.columns; column += kPanelWidth) {
      const int64_t vectors = (std::min(kPanelWidth, product.columns - column) - 1) / Dot::kLanes;
      for (int64_t row = 0; row < product.rows; row += kMostRows) {
        const int64_t pairs = (std::min<int64_t>(kMostRows, product.rows - row) - 1) / 2;
        kPatches[kHeights * vectors + pairs](product, row, column, prefetch);
      }
    }
  }

 private:
  using Vector = typename Dot::Vector;
  using Turn = std::conditional_t<HasOwnTurn<Dot>, Dot, PlainTurn<Dot>>;
  static constexpr int kMostRows = Dot::kMostRows;
  static constexpr int kHeights = kMostRows / 2;
  static constexpr int64_t kPanelWidth = Dot::kVectors * Dot::kLanes;
  static constexpr int64_t kLaneBytes = kLaneBytesOf<Dot>;

  struct Prefetch {
    const std::byte* next;
    int64_t bytes_each_turn;
  };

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
    const std::byte* first = product.a + row * product.a_bytes;
    RowsOfA a{first, kRows > 3 ? first + 3 * product.a_bytes : first, product.a_bytes};
    const std::byte* b = product.b + column * product.steps * kLaneBytes;
    const std::byte* upcoming = prefetch.next;
    const int64_t bytes_each_turn = prefetch.bytes_each_turn;
    int64_t turns = product.steps / Turn::kTurnSteps;
    do {
      __builtin_prefetch(upcoming, 0, 2);
      upcoming += bytes_each_turn;
      Turn::turn(sums, a, b);
      a = a + Turn::kTurnBytes;
      b += Turn::kTurnSteps * kVectors * Dot::kLanes * kLaneBytes;
    } while (--turns > 0);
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
    return std::array{multiply_patch<kIndex % kHeights * 2 + 2, kIndex / kHeights + 1>...};
  }
};

}  // namespace ingot::cpu::narrow::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

// Included once for each instruction set.
#if defined(INGOT_CPU_SIMD_PATCH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef INGOT_CPU_SIMD_PATCH_INL_H
#undef INGOT_CPU_SIMD_PATCH_INL_H
#else
#define INGOT_CPU_SIMD_PATCH_INL_H
#endif

#include <algorithm>
#include <utility>

#include "cpu/simd/math-inl.h"
#include "cpu/simd/simd.h"

// A product is made in patches whose sums fit the registers.

HWY_BEFORE_NAMESPACE();
namespace ingot::cpu::simd::HWY_NAMESPACE {

// The accumulators take three quarters of the registers.
constexpr int kPanelVectors = HWY_REGISTERS >= 32 ? 4 : 2;
constexpr int64_t kPanelWidth = kPanelVectors * kLanes;
constexpr int64_t kLineFloats = 16;

/// Where the micro-kernel is, on its way down one panel.
struct Patch {
  const float* a;
  const float* b;
  float* c;
  std::array<const float*, 2> addends;
  const char* prefetch;
  int64_t prefetch_step;
  int64_t column;
  int64_t last_lanes;  // The columns in the last vector.
};

/// Patches have nearly equal heights, since a low one leaves the multipliers waiting.
struct PatchHeights {
  int64_t count;
  int64_t lowest;
  int64_t taller;  // So many of the first have one row more.

  PatchHeights(int64_t rows, int64_t most)
      : count((rows + most - 1) / most), lowest(rows / count), taller(rows % count) {}
};

HWY_INLINE Vector load_up_to(const float* from, int64_t count) {
  return count >= kLanes ? load(from) : hn::LoadN(kFloats, from, count);
}

/// Also takes the line from other cores, which would otherwise hold up the store.
HWY_INLINE void prefetch_to_write(const float* address) {
#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX2
  asm volatile("prefetchw %0" : : "m"(*address));
#else
  __builtin_prefetch(address, 1);
#endif
}

/// What the micro-kernels have in common.
template <int kRows, int kVectors>
struct PatchSteps {
  using Sums = Vector[kRows][kVectors];

  static HWY_INLINE void clear(Sums& sums) {
    INGOT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      INGOT_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::Zero(kFloats);
    }
  }

  /// A patch that is wider than a panel finds the next one `panel_floats` on.
  static HWY_INLINE void step(Sums& sums, const float* a, const float* a3, int64_t stride,
                              const float* b, int64_t panel_floats = 0) {
    Vector weights[kVectors];
    INGOT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      weights[v] = load(b + v / kPanelVectors * panel_floats + v % kPanelVectors * kLanes);
    }
    INGOT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vector x = splat((r < 3 ? a : a3)[r % 3 * stride]);
      INGOT_UNROLL
      for (int v = 0; v < kVectors; ++v) accumulate(sums[r][v], x, weights[v]);
    }
  }

  template <bool kPartial>
  static HWY_INLINE void finish_as(Sums& sums, const Product& product, Patch& patch) {
    const int64_t last_lanes = patch.last_lanes;
    INGOT_UNROLL
    for (int i = 0; i < 2; ++i) {
      const float*& from = patch.addends[i];
      if (!from) continue;
      const int64_t stride = product.addends[i].stride;
      INGOT_UNROLL
      for (int r = 0; r < kRows; ++r, from += stride) {
        INGOT_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = sums[r][v] + (kPartial && v == kVectors - 1
                                         ? hn::LoadN(kFloats, from + v * kLanes, last_lanes)
                                         : load(from + v * kLanes));
        }
      }
    }
    if (product.bounds) {
      const Vector low = splat(product.bounds->low);
      const Vector high = splat(product.bounds->high);
      INGOT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        INGOT_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = clamp(sums[r][v], low, high);
      }
    }
    const int64_t stride = product.c.stride;
    float*& to = patch.c;
    INGOT_UNROLL
    for (int r = 0; r < kRows; ++r, to += stride) {
      INGOT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (kPartial && v == kVectors - 1) {
          hn::StoreN(sums[r][v], kFloats, to + v * kLanes, last_lanes);
        } else {
          store(sums[r][v], to + v * kLanes);
        }
      }
    }
  }

  template <bool kWrites>
  static HWY_INLINE void prefetch_patch(const float* data, int64_t stride) {
    INGOT_UNROLL
    for (int r = 0; r < kRows; ++r, data += stride) {
      INGOT_UNROLL
      for (int c = 0; c < kVectors * kLanes; c += kLineFloats) {
        kWrites ? prefetch_to_write(data + c) : __builtin_prefetch(data + c);
      }
    }
  }

  static HWY_INLINE void start(const Product& product, const Patch& patch) {
    if (product.lookahead) product.lookahead->advance();
    prefetch_patch<true>(patch.c, product.c.stride);
    if (patch.addends[1]) prefetch_patch<false>(patch.addends[1], product.addends[1].stride);
  }

  static HWY_INLINE void finish(Sums& sums, const Product& product, Patch& patch) {
    if (patch.last_lanes == kLanes) {
      finish_as<false>(sums, product, patch);
    } else {
      finish_as<true>(sums, product, patch);
    }
  }
};

template <class Kernel>
void make_patches(const Product& given, Patch& position, int64_t count) {
  // Copies, which no store can alias.
  const Product product = given;
  Patch patch = position;
  for (; count > 0; --count) Kernel::make(product, patch);
  position = patch;
}

template <template <int, int> class Kernel, int kMostRows, size_t... kIndices>
constexpr auto micro_kernels(std::index_sequence<kIndices...> /*indices*/) {
  return std::array{&make_patches<Kernel<kIndices % kMostRows + 1, kIndices / kMostRows + 1>>...};
}

template <template <int, int> class Kernel, int kMostRows>
void multiply_panels(const Product& product) {
  static constexpr auto kKernels =
      micro_kernels<Kernel, kMostRows>(std::make_index_sequence<kMostRows * kPanelVectors>());
  const auto [patches, height, taller] = PatchHeights(product.rows, kMostRows);
  const float* panel = product.b;
  Patch patch{};
  // Between them the patches of one panel fetch the next.
  patch.prefetch_step = std::min<int64_t>(64, (16 * kLanes + patches - 1) / patches);
  for (int64_t column = 0; column < product.columns; column += kPanelWidth) {
    const int64_t columns = std::min(kPanelWidth, product.columns - column);
    const int64_t vectors = (columns + kLanes - 1) / kLanes;
    patch.last_lanes = columns - (vectors - 1) * kLanes;
    patch.column = column;
    patch.a = product.a.data;
    patch.b = panel + product.panel_row * vectors * kLanes;
    patch.c = product.c.data + column;
    for (int i = 0; i < 2; ++i) {
      if (product.addends[i].data) patch.addends[i] = product.addends[i].data + column;
    }
    panel += product.panel_depth * kPanelWidth;
    const bool is_last = column + columns == product.columns;
    const float* next = is_last ? product.next_b : panel + product.panel_row * kPanelWidth;
    patch.prefetch = reinterpret_cast<const char*>(next ? next : patch.b);
    // A lone patch is too short to wait for an addend from another core.
    for (int64_t r = 0; patches == 1 && patch.addends[1] && r < product.rows; ++r) {
      __builtin_prefetch(patch.addends[1] + r * product.addends[1].stride + 3 * kPanelWidth);
    }
    const auto* kernels = &kKernels[(vectors - 1) * kMostRows];
    if (taller > 0) kernels[height](product, patch, taller);
    kernels[height - 1](product, patch, patches - taller);
  }
}

}  // namespace ingot::cpu::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

#include "cpu/simd/targets.h"

#include <algorithm>
#include <utility>

#include "cpu/simd/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/contractions.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/winograd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ingot::cpu::simd::HWY_NAMESPACE {
namespace {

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
  int64_t last_lanes;  // The columns in the last vector.
};

template <int kRows, int kVectors>
struct MicroKernel {
  using Sums = Vector[kRows][kVectors];

  static HWY_INLINE void step(Sums& sums, const float* a, const float* a3, int64_t stride,
                              const float* b) {
    Vector weights[kVectors];
    INGOT_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] = load(b + v * kLanes);
    INGOT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vector x = splat((r < 3 ? a : a3)[r % 3 * stride]);
      INGOT_UNROLL
      for (int v = 0; v < kVectors; ++v) accumulate(sums[r][v], x, weights[v]);
    }
  }

  template <bool kPartial>
  static HWY_INLINE void finish(Sums& sums, const Product& product, Patch& patch) {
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

  static HWY_INLINE void prefetch_patch(const float* data, int64_t stride) {
    INGOT_UNROLL
    for (int r = 0; r < kRows; ++r, data += stride) {
      INGOT_UNROLL
      for (int c = 0; c < kVectors * kLanes; c += kLineFloats) __builtin_prefetch(data + c);
    }
  }

  static HWY_INLINE void make(const Product& product, Patch& patch) {
    constexpr int64_t kWidth = kVectors * kLanes;
    if (product.lookahead) product.lookahead->advance();
    prefetch_patch(patch.c, product.c.stride);
    if (patch.addends[1]) prefetch_patch(patch.addends[1], product.addends[1].stride);
    Sums sums;
    INGOT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      INGOT_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::Zero(kFloats);
    }
    const int64_t stride = product.a.stride;
    const float* segment = patch.a;
    patch.a += kRows * stride;
    const float* b = patch.b;
    const char*& prefetch = patch.prefetch;
    const int64_t prefetch_step = patch.prefetch_step;
    int64_t segments = product.segments;
    do {
      const float* a = segment;
      const float* a3 = kRows > 3 ? a + 3 * stride : a;
      for (int64_t left = product.depth >> 2; left > 0; --left, a += 4, a3 += 4, b += 4 * kWidth) {
        INGOT_UNROLL
        for (int k = 0; k < 4; ++k) {
          if (k < kVectors) {
            __builtin_prefetch(prefetch, 0, 2);
            prefetch += prefetch_step;
          }
          step(sums, a + k, a3 + k, stride, b + k * kWidth);
        }
      }
      for (int64_t left = product.depth & 3; left > 0; --left, ++a, ++a3, b += kWidth) {
        step(sums, a, a3, stride, b);
      }
      segment += product.segment_stride;
    } while (HWY_UNLIKELY(--segments > 0));
    if (patch.last_lanes == kLanes) {
      finish<false>(sums, product, patch);
    } else {
      finish<true>(sums, product, patch);
    }
  }

  static void run(const Product& given, Patch& position, int64_t count) {
    // Copies, which no store can alias.
    const Product product = given;
    Patch patch = position;
    for (; count > 0; --count) make(product, patch);
    position = patch;
  }
};

template <size_t... kIndices>
constexpr auto micro_kernels(std::index_sequence<kIndices...> /*indices*/) {
  return std::array{&MicroKernel<kIndices % kProductRows + 1, kIndices / kProductRows + 1>::run...};
}

void multiply_panels(const Product& product) {
  static constexpr auto kKernels =
      micro_kernels(std::make_index_sequence<kProductRows * kPanelVectors>());
  // Patches of nearly equal height, since a low one leaves the multipliers waiting.
  const int64_t patches = (product.rows + kProductRows - 1) / kProductRows;
  const int64_t height = product.rows / patches;
  const int64_t taller = product.rows % patches;
  const float* panel = product.b;
  Patch patch{};
  // Between them the patches of one panel fetch the next.
  patch.prefetch_step = std::min<int64_t>(64, (16 * kLanes + patches - 1) / patches);
  for (int64_t column = 0; column < product.columns; column += kPanelWidth) {
    const int64_t columns = std::min(kPanelWidth, product.columns - column);
    const int64_t vectors = (columns + kLanes - 1) / kLanes;
    patch.last_lanes = columns - (vectors - 1) * kLanes;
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
    const auto* kernels = &kKernels[(vectors - 1) * kProductRows];
    if (taller > 0) kernels[height](product, patch, taller);
    kernels[height - 1](product, patch, patches - taller);
  }
}

HWY_INLINE Vector load_up_to(const float* from, int64_t count) {
  return count >= kLanes ? load(from) : hn::LoadN(kFloats, from, count);
}

HWY_INLINE void store_up_to(Vector x, float* to, int64_t count) {
  count >= kLanes ? store(x, to) : hn::StoreN(x, kFloats, to, count);
}

/// sums[i] += x . (row i of the matrix)
template <int kCount>
HWY_INLINE void add_dots(const float* x, Matrix<const float> rows, int64_t length, float* sums) {
  Vector parts[kCount];
  INGOT_UNROLL
  for (Vector& part : parts) part = splat(0);
  const auto add = [&](int64_t k, int64_t count) HWY_ATTR __attribute__((always_inline)) {
    const Vector factor = load_up_to(x + k, count);
    INGOT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      parts[i] = hn::MulAdd(factor, load_up_to(rows.data + i * rows.stride + k, count), parts[i]);
    }
  };
  int64_t k = 0;
  for (; k + kLanes <= length; k += kLanes) add(k, kLanes);
  if (k < length) add(k, length - k);
  INGOT_UNROLL
  for (int i = 0; i < kCount; ++i) sums[i] += hn::ReduceSum(kFloats, parts[i]);
}

/// sums += x[i] * (row i of the matrix), for each i
template <int kCount>
HWY_INLINE void add_multiples(const float* x, Matrix<const float> rows, int64_t length,
                              float* sums) {
  Vector factors[kCount];
  INGOT_UNROLL
  for (int i = 0; i < kCount; ++i) factors[i] = splat(x[i]);
  const auto add = [&](int64_t c, int64_t count) HWY_ATTR __attribute__((always_inline)) {
    Vector sum = splat(0);
    INGOT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      sum = hn::MulAdd(factors[i], load_up_to(rows.data + i * rows.stride + c, count), sum);
    }
    store_up_to(sum + load_up_to(sums + c, count), sums + c, count);
  };
  int64_t c = 0;
  for (; c + kLanes <= length; c += kLanes) add(c, kLanes);
  if (c < length) add(c, length - c);
}

constexpr int kAtOnce = 8;
constexpr int64_t kLongestColumn = 1024;

/// Each result is a dot product, with the vectors along the depth.
void multiply_by_columns(const Product& product) {
  float column[kLongestColumn];
  for (int64_t c = 0; c < product.columns; ++c) {
    for (int64_t k = 0; k < product.depth; ++k) {
      column[k] = product.b[(product.panel_row + k) * kLanes + c];
    }
    for (int64_t r = 0, count = 0; r < product.rows; r += count) {
      const Matrix<const float> rows{product.a.data + r * product.a.stride, product.a.stride};
      float sums[kAtOnce] = {};
      count = r + kAtOnce <= product.rows ? kAtOnce : 1;
      if (count == 1) {
        add_dots<1>(column, rows, product.depth, sums);
      } else {
        add_dots<kAtOnce>(column, rows, product.depth, sums);
      }
      const Bounds bounds = product.bounds ? *product.bounds : Bounds{};
      for (int64_t i = 0; i < count; ++i) {
        for (const Matrix<const float>& addend : product.addends) {
          if (addend.data) sums[i] += addend.data[(r + i) * addend.stride + c];
        }
        product.c.data[(r + i) * product.c.stride + c] =
            std::min(std::max(sums[i], bounds.low), bounds.high);
      }
    }
  }
}

void multiply(const Product& product) {
  const bool is_narrow = product.columns * 4 <= kLanes && product.segments == 1 &&
                         product.depth >= 32 * product.columns && product.depth <= kLongestColumn;
  is_narrow ? multiply_by_columns(product) : multiply_panels(product);
}

void multiply_unpacked(const Product& product, int64_t column_stride, int64_t depth_stride) {
  const int64_t columns = product.columns;
  const int64_t depth = product.depth;
  const float* b = product.b;
  for (int64_t r = 0; r < product.rows; ++r) {
    const float* a = product.a.data + r * product.a.stride;
    float* c = product.c.data + r * product.c.stride;
    for (int64_t i = 0; i < columns; i += kLanes) {
      Vector sum = splat(0);
      for (const Matrix<const float>& addend : product.addends) {
        if (addend.data) sum = sum + load_up_to(addend.data + r * addend.stride + i, columns - i);
      }
      store_up_to(sum, c + i, columns - i);
    }
    int64_t i = 0;
    if (column_stride == 1) {
      for (; i + kAtOnce <= depth; i += kAtOnce) {
        add_multiples<kAtOnce>(a + i, {b + i * depth_stride, depth_stride}, columns, c);
      }
      for (; i < depth; ++i) add_multiples<1>(a + i, {b + i * depth_stride}, columns, c);
    } else {
      for (; i + kAtOnce <= columns; i += kAtOnce) {
        add_dots<kAtOnce>(a, {b + i * column_stride, column_stride}, depth, c + i);
      }
      for (; i < columns; ++i) add_dots<1>(a, {b + i * column_stride}, depth, c + i);
    }
    for (i = 0; product.bounds && i < columns; ++i) {
      c[i] = std::min(std::max(c[i], product.bounds->low), product.bounds->high);
    }
  }
}

/// The start of the vector that covers `channel`: the last one overlaps its neighbour.
HWY_INLINE int64_t vector_start(int64_t channel, int64_t channels) {
  return std::min(channel, channels - kLanes);
}

HWY_INLINE void finish_pixel(Vector value, const Pixels& out, int pixel, int64_t c) {
  if (out.residuals) value = value + load(out.residuals[pixel] + c);
  store(clamp(value, splat(out.bounds.low), splat(out.bounds.high)), out.results[pixel] + c);
}

template <int kWidth, int kStride>
void depthwise(const float* const* inputs, int64_t rows, const float* weights,
               int64_t weight_stride, int64_t channels, const Pixels& destination,
               Lookahead& lookahead) {
  constexpr int kSpan = (kDepthwisePixels - 1) * kStride + kWidth;
  const Pixels out = destination;
  for (int64_t channel = 0; channel < channels; channel += kLanes) {
    const int64_t c = vector_start(channel, channels);
    lookahead.advance();
    Vector sums[kDepthwisePixels];
    INGOT_UNROLL
    for (Vector& sum : sums) sum = load(out.bias + c);
    for (int64_t row = 0; row < rows; ++row) {
      Vector taps[kWidth];
      INGOT_UNROLL
      for (int k = 0; k < kWidth; ++k) {
        taps[k] = load(weights + (row * kWidth + k) * weight_stride + c);
      }
#pragma GCC unroll 32
      for (int i = 0; i < kSpan; ++i) {
        const Vector x = load(inputs[row * kSpan + i] + c);
        INGOT_UNROLL
        for (int p = 0; p < kDepthwisePixels; ++p) {
          const int k = i - p * kStride;
          if (k >= 0 && k < kWidth) sums[p] = hn::MulAdd(x, taps[k], sums[p]);
        }
      }
    }
    INGOT_UNROLL
    for (int p = 0; p < kDepthwisePixels; ++p) finish_pixel(sums[p], out, p, c);
  }
}

DepthwiseFunction find_depthwise(int64_t width, int64_t stride) {
  if (stride == 1) {
    if (width == 1) return depthwise<1, 1>;
    if (width == 3) return depthwise<3, 1>;
    if (width == 5) return depthwise<5, 1>;
    if (width == 7) return depthwise<7, 1>;
  } else if (stride == 2) {
    if (width == 3) return depthwise<3, 2>;
    if (width == 5) return depthwise<5, 2>;
  }
  return nullptr;
}

/// Applies a one-dimensional transform along both axes.
template <class Transform>
struct Winograd {
  static constexpr int kOutputs = Transform::kOutputs;
  static constexpr int kPoints = (kOutputs - 1) * Transform::kStride + 3;

  template <auto kApply, int kFrom, int kTo, class Read, class Write>
  static HWY_INLINE void both_axes(const Read& read, const Write& write) {
    Vector half[kTo][kFrom];
    INGOT_UNROLL
    for (int y = 0; y < kFrom; ++y) {
      Vector from[kFrom];
      Vector to[kTo];
      INGOT_UNROLL
      for (int x = 0; x < kFrom; ++x) from[x] = read(y * kFrom + x);
      kApply(from, to);
      INGOT_UNROLL
      for (int x = 0; x < kTo; ++x) half[x][y] = to[x];
    }
    INGOT_UNROLL
    for (int x = 0; x < kTo; ++x) {
      Vector to[kTo];
      kApply(half[x], to);
      INGOT_UNROLL
      for (int y = 0; y < kTo; ++y) write(y * kTo + x, to[y]);
    }
  }

  static void filter(const float* taps, int64_t tap_stride, float* points, int64_t stride,
                     int64_t channels) {
    for (int64_t channel = 0; channel < channels; channel += kLanes) {
      const int64_t c = vector_start(channel, channels);
      both_axes<Transform::filter, 3, Transform::kWeights>(
          [&](int i) HWY_ATTR { return load(taps + i * tap_stride + c); },
          [&](int i, Vector x) HWY_ATTR { store(x, points + i * stride + c); });
    }
  }

  HWY_FLATTEN static void input(const float* const* pixels, float* points, int64_t stride,
                                int64_t channels) {
    for (int64_t channel = 0; channel < channels; channel += kLanes) {
      const int64_t c = vector_start(channel, channels);
      both_axes<Transform::input, kPoints, kPoints>(
          [&](int i) HWY_ATTR { return load(pixels[i] + c); },
          [&](int i, Vector x) HWY_ATTR { store(x, points + i * stride + c); });
    }
  }

  HWY_FLATTEN static void output(const float* points, int64_t stride, int64_t channels,
                                 const Pixels& destination) {
    const Pixels out = destination;
    for (int64_t channel = 0; channel < channels; channel += kLanes) {
      const int64_t c = vector_start(channel, channels);
      const Vector bias = load(out.bias + c);
      both_axes<Transform::output, kPoints, kOutputs>(
          [&](int i) HWY_ATTR { return load(points + i * stride + c); },
          [&](int i, Vector x) HWY_ATTR { finish_pixel(x + bias, out, i, c); });
    }
  }

  static constexpr WinogradScheme kScheme{
      Transform::kStride, kOutputs, kPoints, Transform::kWeights, filter, input, output};
};

const Contractions* contractions_table() {
  static const Contractions table{hwy::TargetName(HWY_TARGET),
                                  kLanes,
                                  kPanelWidth,
                                  multiply,
                                  multiply_unpacked,
                                  find_depthwise,
                                  {Winograd<TwoByTwo>::kScheme, Winograd<FourByFour>::kScheme,
                                   Winograd<StridedFourByFour>::kScheme}};
  return &table;
}

}  // namespace
}  // namespace ingot::cpu::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ingot::cpu::simd {

HWY_EXPORT(contractions_table);
const Contractions& contractions() { return *HWY_DYNAMIC_DISPATCH(contractions_table)(); }

}  // namespace ingot::cpu::simd
#endif

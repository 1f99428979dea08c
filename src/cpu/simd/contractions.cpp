#include "cpu/simd/targets.h"

#include <algorithm>
#include <utility>

#include "cpu/simd/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/contractions.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/patch-inl.h"
#include "cpu/simd/winograd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ingot::cpu::simd::HWY_NAMESPACE {
namespace {

template <int kRows, int kVectors>
struct MicroKernel {
  using Steps = PatchSteps<kRows, kVectors>;

  static HWY_INLINE void make(const Product& product, Patch& patch) {
    constexpr int64_t kWidth = kVectors * kLanes;
    Steps::start(product, patch);
    typename Steps::Sums sums;
    Steps::clear(sums);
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
          Steps::step(sums, a + k, a3 + k, stride, b + k * kWidth);
        }
      }
      for (int64_t left = product.depth & 3; left > 0; --left, ++a, ++a3, b += kWidth) {
        Steps::step(sums, a, a3, stride, b);
      }
      segment += product.segment_stride;
    } while (HWY_UNLIKELY(--segments > 0));
    Steps::finish(sums, product, patch);
  }
};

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

/// A long row is best read on its own, as one stream.
HWY_INLINE float long_dot(const float* x, const float* y, int64_t length) {
  Vector parts[4] = {splat(0), splat(0), splat(0), splat(0)};
  int64_t k = 0;
  for (; k + 4 * kLanes <= length; k += 4 * kLanes) {
    INGOT_UNROLL
    for (int i = 0; i < 4; ++i) {
      parts[i] = hn::MulAdd(load(x + k + i * kLanes), load(y + k + i * kLanes), parts[i]);
    }
  }
  for (; k < length; k += kLanes) {
    parts[0] = hn::MulAdd(load_up_to(x + k, length - k), load_up_to(y + k, length - k), parts[0]);
  }
  return hn::ReduceSum(kFloats, (parts[0] + parts[1]) + (parts[2] + parts[3]));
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

bool is_narrow(const Product& product) {
  return product.columns * 2 < kLanes && product.depth >= 32 * product.columns &&
         product.segments * product.depth <= kLongestColumn;
}

/// Each result is a dot product, with the vectors along the depth.
void multiply_by_columns(const Product& product, const float* b, int64_t column_stride,
                         int64_t depth_stride) {
  float gathered[kLongestColumn];
  for (int64_t c = 0; c < product.columns; ++c, b += column_stride) {
    const float* column = depth_stride == 1 ? b : gathered;
    for (int64_t k = 0; depth_stride != 1 && k < product.segments * product.depth; ++k) {
      gathered[k] = b[k * depth_stride];
    }
    for (int64_t r = 0, count = 0; r < product.rows; r += count) {
      Matrix<const float> rows{product.a.data + r * product.a.stride, product.a.stride};
      float sums[kAtOnce] = {};
      count = r + kAtOnce <= product.rows ? kAtOnce : 1;
      for (int64_t i = 0; i < product.segments; ++i, rows.data += product.segment_stride) {
        if (count == 1 || product.depth >= 32 * kLanes) {
          for (int64_t j = 0; j < count; ++j)
            sums[j] +=
                long_dot(column + i * product.depth, rows.data + j * rows.stride, product.depth);
        } else {
          add_dots<kAtOnce>(column + i * product.depth, rows, product.depth, sums);
        }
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

/// In one panel, one or two rows have too few sums to hide the multipliers' latency. This takes
/// several panels at a time, and leaves the product with the columns that remain.
template <int kRows>
void multiply_low(Product& rest) {
  constexpr int kVectors = 8 / kRows;
  if constexpr (kVectors > kPanelVectors) {
    using Steps = PatchSteps<kRows, kVectors>;
    constexpr int64_t kWidth = kVectors * kLanes;
    const int64_t panel_floats = rest.panel_depth * kPanelWidth;
    for (; rest.columns >= kWidth; rest.columns -= kWidth) {
      const Product product = rest;
      Patch patch{.c = product.c.data,
                  .addends = {product.addends[0].data, product.addends[1].data},
                  .last_lanes = kLanes};
      Steps::start(product, patch);
      typename Steps::Sums sums;
      Steps::clear(sums);
      const float* b = product.b + product.panel_row * kPanelWidth;
#pragma GCC unroll 2
      for (int64_t k = 0; k < product.depth; ++k, b += kPanelWidth) {
        Steps::step(sums, product.a.data + k, nullptr, product.a.stride, b, panel_floats);
      }
      Steps::finish(sums, product, patch);
      rest.b += kWidth * product.panel_depth;
      rest.c.data += kWidth;
      for (Matrix<const float>& addend : rest.addends) {
        if (addend.data) addend.data += kWidth;
      }
    }
  }
}

void multiply(const Product& product) {
  if (is_narrow(product))
    return multiply_by_columns(product, product.b + product.panel_row * kLanes, 1, kLanes);
  if (product.rows > 2 || product.segments > 1)
    return multiply_panels<MicroKernel, kProductRows>(product);
  Product rest = product;
  product.rows == 1 ? multiply_low<1>(rest) : multiply_low<2>(rest);
  multiply_panels<MicroKernel, kProductRows>(rest);
}

void multiply_unpacked(const Product& product, int64_t column_stride, int64_t depth_stride) {
  if (is_narrow(product))
    return multiply_by_columns(product, product.b, column_stride, depth_stride);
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

/// Gives the column at which so many vectors no longer fit.
template <int kVectors>
HWY_INLINE int64_t weigh_from(int64_t c, const float* input, std::span<const int64_t> taps,
                              const float* weights, float* results, int64_t columns) {
  for (; c + (kVectors - 1) * kLanes < columns; c += kVectors * kLanes) {
    Vector sums[kVectors];
    INGOT_UNROLL
    for (Vector& sum : sums) sum = splat(0);
    for (size_t t = 0; t < taps.size(); ++t) {
      const float* from = input + taps[t] + c;
      INGOT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[v] = hn::MulAdd(load(from + v * kLanes), splat(weights[t]), sums[v]);
      }
    }
    INGOT_UNROLL
    for (int v = 0; v < kVectors; ++v) store(sums[v], results + c + v * kLanes);
  }
  return c;
}

void weigh_line(const float* input, std::span<const int64_t> taps, const float* weights,
                float* results, int64_t columns) {
  int64_t c = weigh_from<8>(0, input, taps, weights, results, columns);
  c = weigh_from<4>(c, input, taps, weights, results, columns);
  c = weigh_from<2>(c, input, taps, weights, results, columns);
  weigh_from<1>(c, input, taps, weights, results, columns);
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

  /// Between them the points at the ends of both axes, and those that share a weight, see every
  /// pixel. They take differences, so one of the sums joins them.
  static constexpr bool is_watched(int point) {
    const auto is_end = [](int i) { return i == 0 || i >= Transform::kInterpolated - 1; };
    return point == kPoints + 1 || (is_end(point / kPoints) && is_end(point % kPoints));
  }

  HWY_FLATTEN static int input(const float* const* pixels, float* points, int64_t stride,
                               int64_t channels) {
    auto largest = hn::Zero(kInts);
    for (int64_t channel = 0; channel < channels; channel += kLanes) {
      const int64_t c = vector_start(channel, channels);
      both_axes<Transform::input, kPoints, kPoints>(
          [&](int i) HWY_ATTR { return load(pixels[i] + c); },
          [&](int i, Vector x) HWY_ATTR {
            store(x, points + i * stride + c);
            if (is_watched(i)) largest = hn::Max(largest, hn::BitCast(kInts, hn::Abs(x)));
          });
    }
    return hn::ReduceMax(kInts, largest) >> 23;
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
                                  is_narrow,
                                  multiply_unpacked,
                                  find_depthwise,
                                  weigh_line,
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

#include "cpu/simd/targets.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "cpu/simd/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/elementwise.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ingot::cpu::simd::HWY_NAMESPACE {
namespace {

using ir::ReduceOp;
using ir::ScalarOp;

// Narrow types are read and written as vectors of F32.

HWY_INLINE Vector read(const float* from) { return load(from); }
HWY_INLINE Vector read(const uint8_t* from) {
  const hn::Rebind<uint8_t, Floats> bytes;
  return hn::ConvertTo(kFloats, hn::PromoteTo(kInts, hn::LoadU(bytes, from)));
}
template <class Narrow>
HWY_INLINE Vector read(const Narrow* from) {
  return hn::PromoteTo(kFloats, hn::LoadU(hn::Rebind<Narrow, Floats>(), from));
}

HWY_INLINE void write(Vector x, float* to) { store(x, to); }
HWY_INLINE void write(Vector x, uint8_t* to) {
  const hn::Rebind<uint8_t, Floats> bytes;
  hn::StoreU(hn::DemoteTo(bytes, hn::ConvertInRangeTo(kInts, x)), bytes, to);
}
template <class Narrow>
HWY_INLINE void write(Vector x, Narrow* to) {
  const hn::Rebind<Narrow, Floats> halves;
  hn::StoreU(hn::DemoteTo(halves, x), halves, to);
}

// Where Highway has to emulate F16, it knows neither infinity nor NaN.
using Half = std::conditional_t<HWY_TARGET <= HWY_AVX2, hwy::float16_t, _Float16>;
[[maybe_unused]] HWY_INLINE Vector read(const _Float16* from) {
  float wide[kLanes];
  std::copy_n(from, kLanes, wide);
  return load(wide);
}
[[maybe_unused]] HWY_INLINE void write(Vector x, _Float16* to) {
  float wide[kLanes];
  store(x, wide);
  for (int i = 0; i < kLanes; ++i) to[i] = static_cast<_Float16>(wide[i]);
}

template <class T>
HWY_INLINE Vector read_some(const T* from, int64_t count) {
  if constexpr (std::is_same_v<T, float>) {
    return hn::LoadN(kFloats, from, count);
  } else {
    T padded[kLanes] = {};
    std::memcpy(padded, from, count * sizeof(T));
    return read(padded);
  }
}

template <class T>
HWY_INLINE void write_some(Vector x, T* to, int64_t count) {
  if constexpr (std::is_same_v<T, float>) {
    hn::StoreN(x, kFloats, to, count);
  } else {
    T padded[kLanes];
    write(x, padded);
    std::memcpy(to, padded, count * sizeof(T));
  }
}

/// One row of an operand.
template <class T, bool kSplat>
struct Source {
  const T* data;
  HWY_INLINE Source(const View& view, int64_t r) : data(view.row<const T>(r)) {}
  HWY_INLINE Vector at(int64_t c) const { return read(data + c); }
  HWY_INLINE Vector first(int64_t count) const { return read_some(data, count); }
};

template <class T>
struct Source<T, true> {
  Vector value;
  HWY_INLINE Source(const View& view, int64_t r)
      : value(splat(hwy::ConvertScalarTo<float>(*view.row<const T>(r)))) {}
  HWY_INLINE Vector at(int64_t /*c*/) const { return value; }
  HWY_INLINE Vector first(int64_t /*count*/) const { return value; }
};

template <auto kOp, class Out, class... Sources>
HWY_INLINE void map_row(Out* out, int64_t columns, Sources... sources) {
  if (columns < kLanes) return write_some(kOp(sources.first(columns)...), out, columns);
  // The last vector overlaps its neighbour, which is cheaper than a masked store.
  const int64_t last = columns - kLanes;
  for (int64_t c = 0; c < last; c += kLanes) write(kOp(sources.at(c)...), out + c);
  write(kOp(sources.at(last)...), out + last);
}

template <auto kOp, class Out, class... Sources, size_t... kPositions>
HWY_INLINE void map_rows(const View* operands, View result, int64_t rows, int64_t columns,
                         std::index_sequence<kPositions...> /*positions*/) {
  const View views[] = {operands[kPositions]...};
  for (int64_t r = 0; r < rows; ++r) {
    map_row<kOp>(result.row<Out>(r), columns, Sources(views[kPositions], r)...);
  }
}

/// Finds out, one operand after another, which are splats. Only the first may be other than F32.
template <auto kOp, size_t kArity, class In = float, class Out = float, class... Sources>
bool apply(const View* operands, const View& result, int64_t rows, int64_t columns) {
  constexpr size_t kKnown = sizeof...(Sources);
  if constexpr (kKnown == kArity) {
    map_rows<kOp, Out, Sources...>(operands, result, rows, columns,
                                   std::make_index_sequence<kArity>());
    return false;
  } else {
    using T = std::conditional_t<kKnown == 0, In, float>;
    if constexpr (kArity > 1) {
      if (operands[kKnown].splat) {
        return apply<kOp, kArity, In, Out, Sources..., Source<T, true>>(operands, result, rows,
                                                                        columns);
      }
    }
    return apply<kOp, kArity, In, Out, Sources..., Source<T, false>>(operands, result, rows,
                                                                     columns);
  }
}

HWY_INLINE Vector nan_if_either(Vector a, Vector b, Vector otherwise) {
  return hn::Or(otherwise, hn::VecFromMask(kFloats, hn::IsEitherNaN(a, b)));
}
HWY_INLINE Vector truth(hn::Mask<Floats> mask) { return hn::IfThenElseZero(mask, splat(1)); }

HWY_INLINE Vector same(Vector a) { return a; }
HWY_INLINE Vector negate(Vector a) { return hn::Neg(a); }
HWY_INLINE Vector absolute(Vector a) { return hn::Abs(a); }
HWY_INLINE Vector round_down(Vector a) { return hn::Floor(a); }
HWY_INLINE Vector round_up(Vector a) { return hn::Ceil(a); }
HWY_INLINE Vector round_nearest(Vector a) { return hn::Round(a); }
HWY_INLINE Vector root(Vector a) { return hn::Sqrt(a); }
HWY_INLINE Vector inverse_root(Vector a) { return splat(1) / hn::Sqrt(a); }
HWY_INLINE Vector sigmoid(Vector a) { return splat(1) / sigmoid_divisor(a); }
HWY_INLINE Vector silu(Vector a) { return a / sigmoid_divisor(a); }
HWY_INLINE Vector is_nan(Vector a) { return truth(hn::IsNaN(a)); }
HWY_INLINE Vector add(Vector a, Vector b) { return a + b; }
HWY_INLINE Vector subtract(Vector a, Vector b) { return a - b; }
HWY_INLINE Vector multiply(Vector a, Vector b) { return a * b; }
HWY_INLINE Vector divide(Vector a, Vector b) { return a / b; }
HWY_INLINE Vector minimum(Vector a, Vector b) { return nan_if_either(a, b, hn::Min(a, b)); }
HWY_INLINE Vector maximum(Vector a, Vector b) { return nan_if_either(a, b, hn::Max(a, b)); }
HWY_INLINE Vector equal(Vector a, Vector b) { return truth(a == b); }
HWY_INLINE Vector less(Vector a, Vector b) { return truth(a < b); }
HWY_INLINE Vector less_equal(Vector a, Vector b) { return truth(a <= b); }
HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return hn::MulAdd(a, b, c); }
HWY_INLINE Vector choose(Vector a, Vector b, Vector c) {
  return hn::IfThenElse(a == splat(0), c, b);
}

HWY_INLINE auto overflows_half(Vector x) {
  return hn::And(hn::Abs(x) >= splat(65520), hn::Abs(x) < splat(kInfinity));
}

bool narrow_to_half(const View* operands, const View& result, int64_t rows, int64_t columns) {
  apply<same, 1, float, Half>(operands, result, rows, columns);
  auto found = hn::MaskFalse(kFloats);
  for (int64_t r = 0; r < rows; ++r) {
    const auto* x = operands->row<const float>(r);
    int64_t c = 0;
    for (; c + kLanes <= columns; c += kLanes) found = hn::Or(found, overflows_half(load(x + c)));
    found = hn::Or(found, overflows_half(read_some(x + c, columns - c)));
  }
  return !hn::AllFalse(kFloats, found);
}

MapFunction find_cast(DType from, DType to) {
  if (to == DType::F32) {
    if (from == DType::F32) return apply<same, 1>;
    if (from == DType::F16) return apply<same, 1, Half>;
    if (from == DType::BF16) return apply<same, 1, hwy::bfloat16_t>;
    if (from == DType::U8 || from == DType::Bool) return apply<same, 1, uint8_t>;
  } else if (from == DType::F32) {
    if (to == DType::F16) return narrow_to_half;
    if (to == DType::BF16) return apply<same, 1, float, hwy::bfloat16_t>;
  }
  return nullptr;
}

MapFunction find_map(ScalarOp op, DType from, DType to) {
  if (op == ScalarOp::Cast) return find_cast(from, to);
  if (from != DType::F32) return nullptr;
  // clang-format off
  switch (op) {
    case ScalarOp::Neg: return apply<negate, 1>;
    case ScalarOp::Abs: return apply<absolute, 1>;
    case ScalarOp::Floor: return apply<round_down, 1>;
    case ScalarOp::Ceil: return apply<round_up, 1>;
    case ScalarOp::Round: return apply<round_nearest, 1>;
    case ScalarOp::Sqrt: return apply<root, 1>;
    case ScalarOp::Rsqrt: return apply<inverse_root, 1>;
    case ScalarOp::Exp: return apply<exp, 1>;
    case ScalarOp::Tanh: return apply<tanh, 1>;
    case ScalarOp::Erf: return apply<erf, 1>;
    case ScalarOp::Sigmoid: return apply<sigmoid, 1>;
    case ScalarOp::Gelu: return apply<gelu, 1>;
    case ScalarOp::IsNan: return apply<is_nan, 1, float, uint8_t>;
    case ScalarOp::Add: return apply<add, 2>;
    case ScalarOp::Sub: return apply<subtract, 2>;
    case ScalarOp::Mul: return apply<multiply, 2>;
    case ScalarOp::Div: return apply<divide, 2>;
    case ScalarOp::Min: return apply<minimum, 2>;
    case ScalarOp::Max: return apply<maximum, 2>;
    case ScalarOp::Equal: return apply<equal, 2, float, uint8_t>;
    case ScalarOp::Less: return apply<less, 2, float, uint8_t>;
    case ScalarOp::LessEqual: return apply<less_equal, 2, float, uint8_t>;
    case ScalarOp::Select: return apply<choose, 3, uint8_t>;
    default: return nullptr;
  }
  // clang-format on
}

MapFunction find_fused(Fused op) {
  using Splat = Source<float, true>;
  switch (op) {
    case Fused::MulAdd:
      return apply<multiply_add, 3>;
    case Fused::Clamp:
      return apply<clamp, 3, float, float, Source<float, false>, Splat, Splat>;
    case Fused::Silu:
      return apply<silu, 1>;
  }
  return nullptr;
}

template <ReduceOp kOp>
struct Folder {
  static constexpr float kIdentity = kOp == ReduceOp::Sum   ? 0
                                     : kOp == ReduceOp::Max ? -kInfinity
                                                            : kInfinity;

  static HWY_INLINE Vector combine(Vector a, Vector b) {
    if constexpr (kOp == ReduceOp::Sum) return a + b;
    return kOp == ReduceOp::Max ? maximum(a, b) : minimum(a, b);
  }

  static HWY_INLINE float across(Vector x) {
    if constexpr (kOp == ReduceOp::Sum) return hn::ReduceSum(kFloats, x);
    if (!hn::AllFalse(kFloats, hn::IsNaN(x))) return std::numeric_limits<float>::quiet_NaN();
    return kOp == ReduceOp::Max ? hn::ReduceMax(kFloats, x) : hn::ReduceMin(kFloats, x);
  }

  static HWY_INLINE Vector load_some(const float* from, int64_t count) {
    return hn::LoadNOr(splat(kIdentity), kFloats, from, count);
  }

  static HWY_INLINE Vector along(const float* x, int64_t columns) {
    Vector parts[4] = {splat(kIdentity), splat(kIdentity), splat(kIdentity), splat(kIdentity)};
    int64_t c = 0;
    for (; c + 4 * kLanes <= columns; c += 4 * kLanes) {
      INGOT_UNROLL
      for (int i = 0; i < 4; ++i) parts[i] = combine(parts[i], load(x + c + i * kLanes));
    }
    for (; c + kLanes <= columns; c += kLanes) parts[0] = combine(parts[0], load(x + c));
    if (c < columns) parts[1] = combine(parts[1], load_some(x + c, columns - c));
    return combine(combine(parts[0], parts[1]), combine(parts[2], parts[3]));
  }

  static void each_row(const View& x, float* results, int64_t rows, int64_t columns) {
    for (int64_t r = 0; r < rows; ++r) {
      const float value = across(along(x.row<const float>(r), columns));
      results[r] = hn::GetLane(combine(splat(results[r]), splat(value)));
    }
  }

  // The next two combine the identity into up to a vector beyond the results.

  static void each_column(const View& x, float* results, int64_t rows, int64_t columns) {
    for (int64_t c = 0; c < columns; c += kLanes) {
      Vector part = splat(kIdentity);
      for (int64_t r = 0; r < rows; ++r) {
        const float* from = x.row<const float>(r) + c;
        part = combine(part, c + kLanes <= columns ? load(from) : load_some(from, columns - c));
      }
      store(combine(load(results + c), part), results + c);
    }
  }

  static void each_element(const View& x, float* results, int64_t rows, int64_t columns) {
    for (int64_t r = 0; r < rows; ++r, results += columns) {
      const auto* from = x.row<const float>(r);
      int64_t c = 0;
      for (; c + kLanes <= columns; c += kLanes) {
        store(combine(load(results + c), load(from + c)), results + c);
      }
      if (c == columns) continue;
      store(combine(load(results + c), load_some(from + c, columns - c)), results + c);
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

void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride, int64_t rows,
               int64_t columns) {
  int64_t r = 0;
#if HWY_TARGET != HWY_SCALAR
  const hn::Full128<float> four;
  for (; r + 4 <= rows && columns >= 4; r += 4) {
    for (int64_t start = 0; start < columns; start += 4) {
      const int64_t c = std::min(start, columns - 4);
      const float* in = from + r * from_stride + c;
      const auto a = hn::LoadU(four, in);
      const auto b = hn::LoadU(four, in + from_stride);
      const auto e = hn::LoadU(four, in + 2 * from_stride);
      const auto f = hn::LoadU(four, in + 3 * from_stride);
      const auto low_ae = hn::InterleaveLower(four, a, e);
      const auto low_bf = hn::InterleaveLower(four, b, f);
      const auto high_ae = hn::InterleaveUpper(four, a, e);
      const auto high_bf = hn::InterleaveUpper(four, b, f);
      float* out = to + c * to_stride + r;
      hn::StoreU(hn::InterleaveLower(four, low_ae, low_bf), four, out);
      hn::StoreU(hn::InterleaveUpper(four, low_ae, low_bf), four, out + to_stride);
      hn::StoreU(hn::InterleaveLower(four, high_ae, high_bf), four, out + 2 * to_stride);
      hn::StoreU(hn::InterleaveUpper(four, high_ae, high_bf), four, out + 3 * to_stride);
    }
  }
#endif
  for (; r < rows; ++r) {
    for (int64_t c = 0; c < columns; ++c) {
      std::memcpy(to + c * to_stride + r, from + r * from_stride + c, sizeof(float));
    }
  }
}

void copy(const float* from, int64_t from_stride, float* to, int64_t to_stride, int64_t rows,
          int64_t columns) {
  for (int64_t r = 0; r < rows; ++r, from += from_stride, to += to_stride) {
    map_row<same>(to, columns, Source<float, false>({.data = const_cast<float*>(from)}, 0));
  }
}

HWY_INLINE Vector softmax_weight(Vector score, Vector maximum) {
  return exp2_bounded(at_least((score - maximum) * splat(kLog2E), splat(-127)));
}

/// Rows must have room for whole vectors. A NaN score may miss the maximum, but reaches the sum.
void softmax(float* scores, int64_t stride, int64_t rows, int64_t columns, float* maxima,
             float* sums, float* factors) {
  const int64_t padded = (columns + kLanes - 1) / kLanes * kLanes;
  for (int64_t r = 0; r < rows; ++r) {
    float* row = scores + r * stride;
    std::fill(row + columns, row + padded, -kInfinity);
    Vector even = splat(maxima[r]);
    Vector odd = load(row + padded - kLanes);
    for (int64_t c = 0; c + kLanes < padded; c += 2 * kLanes) {
      even = hn::Max(even, load(row + c));
      odd = hn::Max(odd, load(row + c + kLanes));
    }
    // A finite floor keeps a row that is masked so far free of infinity minus infinity.
    const Vector maximum = at_least(hn::MaxOfLanes(kFloats, hn::Max(even, odd)),
                                    splat(std::numeric_limits<float>::lowest()));
    factors[r] = hn::GetLane(softmax_weight(splat(maxima[r]), maximum));
    maxima[r] = hn::GetLane(maximum);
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
  static constexpr Elementwise kTable{find_map, find_fused, find_fold, transpose, copy, softmax};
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

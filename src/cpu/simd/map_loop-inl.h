// Included once for each instruction set.
#if defined(INGOT_CPU_SIMD_MAP_LOOP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef INGOT_CPU_SIMD_MAP_LOOP_INL_H
#undef INGOT_CPU_SIMD_MAP_LOOP_INL_H
#else
#define INGOT_CPU_SIMD_MAP_LOOP_INL_H
#endif

#include <cstring>
#include <type_traits>
#include <utility>

#include "cpu/simd/math-inl.h"
#include "cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace ingot::cpu::simd::HWY_NAMESPACE {

// A format says how elements in memory become the lanes of a vector, and back.

template <class T>
struct Plain {
  using Element = T;
  static constexpr hn::ScalableTag<T> kTag{};
  static HWY_INLINE auto read(const T* from) { return hn::LoadU(kTag, from); }
  static HWY_INLINE void write(hn::Vec<hn::ScalableTag<T>> x, T* to) { hn::StoreU(x, kTag, to); }
};

/// F16 and BF16, in lanes of F32.
template <class T>
struct Widened {
  using Element = T;
  static constexpr Floats kTag{};
  static HWY_INLINE Vector read(const T* from) {
    return hn::PromoteTo(kFloats, hn::LoadU(hn::Rebind<T, Floats>(), from));
  }
  static HWY_INLINE void write(Vector x, T* to) {
    hn::StoreU(hn::DemoteTo(hn::Rebind<T, Floats>(), x), hn::Rebind<T, Floats>(), to);
  }
};

/// Bytes, in lanes of I32. They also take the low byte of any other lanes.
template <class T>
struct Bytes {
  using Element = T;
  static constexpr hn::RebindToSigned<Floats> kTag{};
  static HWY_INLINE auto read(const T* from) {
    return hn::PromoteTo(kInts, hn::LoadU(hn::Rebind<T, Floats>(), from));
  }
  template <class V>
  static HWY_INLINE void write(V x, T* to) {
    const hn::Rebind<uint8_t, hn::DFromV<V>> bytes;
    auto* out = reinterpret_cast<uint8_t*>(to);
    if constexpr (sizeof(hn::TFromV<V>) == 1) {
      hn::StoreU(hn::BitCast(bytes, x), bytes, out);
    } else {
      const hn::RebindToUnsigned<hn::DFromV<V>> wide;
      hn::StoreU(hn::TruncateTo(bytes, hn::BitCast(wide, x)), bytes, out);
    }
  }
};

/// One row of an operand.
template <class Format>
struct Dense {
  using Element = typename Format::Element;
  static constexpr int64_t kWidth = hn::MaxLanes(Format::kTag);
  const Element* data;

  HWY_INLINE Dense(const View& view, int64_t r) : data(view.row<const Element>(r)) {}
  HWY_INLINE auto at(int64_t c) const { return Format::read(data + c); }
  HWY_INLINE auto first(int64_t count) const {
    if constexpr (std::is_same_v<Format, Plain<Element>>) {
      return hn::LoadN(Format::kTag, data, count);
    } else {
      Element padded[kWidth] = {};
      std::memcpy(padded, data, static_cast<size_t>(count) % kWidth * sizeof(Element));
      return Format::read(padded);
    }
  }
};

template <class Format>
struct Splat {
  static constexpr int64_t kWidth = hn::MaxLanes(Format::kTag);
  decltype(hn::Zero(Format::kTag)) value;

  HWY_INLINE Splat(const View& view, int64_t r)
      : value(hn::Set(Format::kTag, *view.row<const typename Format::Element>(r))) {}
  HWY_INLINE auto at(int64_t /*c*/) const { return value; }
  HWY_INLINE auto first(int64_t /*count*/) const { return value; }
};

template <auto kOp, class Out, class... Sources>
HWY_INLINE void map_row(typename Out::Element* out, int64_t columns, Sources... sources) {
  constexpr int64_t kWidth = std::min({Sources::kWidth...});
  if (HWY_UNLIKELY(columns < kWidth)) {
    if constexpr (std::is_same_v<Out, Plain<typename Out::Element>>) {
      hn::StoreN(kOp(sources.first(columns)...), Out::kTag, out, columns);
    } else {
      typename Out::Element padded[kWidth];
      Out::write(kOp(sources.first(columns)...), padded);
      std::memcpy(out, padded, columns * sizeof *out);
    }
    return;
  }
  // The last vector overlaps its neighbour, which is cheaper than a masked store.
  const int64_t last = columns - kWidth;
  int64_t c = 0;
  // Two at a time, operands that are not aligned stream a quarter faster.
  for (; c + kWidth <= last; c += 2 * kWidth) {
    const auto first = kOp(sources.at(c)...);
    const auto second = kOp(sources.at(c + kWidth)...);
    Out::write(first, out + c);
    Out::write(second, out + c + kWidth);
  }
#pragma GCC unroll 1
  for (; c < columns; c += kWidth) {
    Out::write(kOp(sources.at(std::min(c, last))...), out + std::min(c, last));
  }
}

template <auto kOp, class Out, class... Sources, size_t... kPositions>
HWY_INLINE void map_rows(const View* operands, View result, int64_t rows, int64_t columns,
                         std::index_sequence<kPositions...> /*positions*/) {
  const View views[] = {operands[kPositions]...};
  for (int64_t r = 0; r < rows; ++r) {
    map_row<kOp, Out>(result.row<typename Out::Element>(r), columns,
                      Sources(views[kPositions], r)...);
  }
}

/// A MapFunction for operands that are known to be Dense or Splat.
template <auto kOp, class Out, class... Sources>
bool map_known(const View* operands, const View& result, int64_t rows, int64_t columns) {
  map_rows<kOp, Out, Sources...>(operands, result, rows, columns,
                                 std::index_sequence_for<Sources...>());
  return false;
}

/// Finds out, one operand after another, which are splats, unless that is stated.
template <auto kOp, class Out, class... Sources>
struct MapAny {
  template <class Next, class... Rest>
  static bool run(const View* operands, const View& result, int64_t rows, int64_t columns) {
    if constexpr (std::is_same_v<Next, Splat<Plain<float>>>) {
      return proceed<Next, Rest...>(operands, result, rows, columns);
    } else {
      return operands[sizeof...(Sources)].splat
                 ? proceed<Splat<Next>, Rest...>(operands, result, rows, columns)
                 : proceed<Dense<Next>, Rest...>(operands, result, rows, columns);
    }
  }

  template <class Source, class... Rest>
  static HWY_INLINE bool proceed(const View* operands, const View& result, int64_t rows,
                                 int64_t columns) {
    if constexpr (sizeof...(Rest) == 0) {
      return map_known<kOp, Out, Sources..., Source>(operands, result, rows, columns);
    } else {
      return MapAny<kOp, Out, Sources..., Source>::template run<Rest...>(operands, result, rows,
                                                                         columns);
    }
  }
};

template <auto kOp, class In = Plain<float>, class Out = In>
constexpr MapFunction kUnary = map_known<kOp, Out, Dense<In>>;
template <auto kOp, class In = Plain<float>, class Out = In>
constexpr MapFunction kBinary = MapAny<kOp, Out>::template run<In, In>;

}  // namespace ingot::cpu::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

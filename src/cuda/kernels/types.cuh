// Element types, conversions, and vector loads and stores.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define FOR(i, count) UNROLL for (int i = 0; i < (count); ++i)

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
/// E4M3, without infinities.
struct f8 {
  u8 bits;
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;
template <class T>
constexpr bool kIsHalf = kSame<T, f16> || kSame<T, bf16>;
template <class T>
constexpr bool kIsByte = kSame<T, i8> || kSame<T, u8> || kSame<T, f8>;
template <class T>
constexpr bool kIsReal = kSame<T, f32> || kSame<T, f64>;

struct alignas(64) TensorMap {
  u64 opaque[16];
};

/// Flags in host memory, which kernels only ever set.
struct Faults {
  int overflow;
  int bad_index;
};

/// Over one row of a contraction's left operand, for a normalisation that is folded into it.
struct Moments {
  f32 sum;
  f32 squares;
};

template <class To, class From>
DEVICE To bitcast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
DEVICE T least(T a, T b) {
  return b < a ? b : a;
}

template <class To, class From>
DEVICE To convert(From x) {
  if constexpr (kSame<To, From>) {
    return x;
  } else if constexpr (kSame<From, f16>) {
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return convert<To>(wide);
  } else if constexpr (kSame<From, bf16>) {
    return convert<To>(bitcast<f32>(u32{x.bits} << 16));
  } else if constexpr (kSame<From, f8>) {
    const u32 size = x.bits & 0x7f;
    const f32 wide = size == 0x7f ? bitcast<f32>(0x7fc00000) : bitcast<f32>(size << 20) * 0x1p120f;
    return convert<To>(x.bits >> 7 ? -wide : wide);
  } else if constexpr (kSame<To, f8>) {
    const f32 wide = static_cast<f32>(x);
    const u32 size = bitcast<u32>(fminf(fabsf(wide), 448) * 0x1p-120f);
    const u32 rounded = wide != wide ? 0x7f : (size + 0x7ffff + (size >> 20 & 1)) >> 20;
    return {u8(rounded | bitcast<u32>(wide) >> 31 << 7)};
  } else if constexpr (kSame<To, f16>) {
    f16 narrow;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(static_cast<f32>(x)));
    return narrow;
  } else if constexpr (kSame<To, bf16>) {
    bf16 narrow;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(static_cast<f32>(x)));
    return narrow;
  } else if constexpr (kIsReal<From> && !kIsReal<To> && !kSame<To, bool>) {
    // The hardware saturates, but only to 32 or 64 bits, and not NaN to 0.
    constexpr From kLowest = To(-1) < 0 ? -(From(u64{1} << (8 * sizeof(To) - 1))) : 0;
    constexpr From kHighest = kLowest + From(~u64{0} >> (64 - 8 * sizeof(To)));
    if (x != x) return 0;
    return static_cast<To>(sizeof(To) < 4 ? fmin(fmax(x, kLowest), kHighest) : x);
  } else {
    return static_cast<To>(x);
  }
}

/// Two values as one word of `T`, which is f16 or bf16.
template <class T, bool kRectifies = false>
DEVICE u32 narrow_pair(f32 low, f32 high) {
  u32 word;
  if constexpr (kRectifies) {
    static_assert(kSame<T, f16>);
    asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else if constexpr (kSame<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

template <class T, int N>
struct Lanes {
  T v[N];
  DEVICE T get(int lane) const { return v[lane]; }
};

/// Elements that move to or from memory together. N is a power of two above 1.
template <class T, int N,
          int kPackedSize = kIsHalf<T>   ? 2
                            : kIsByte<T> ? 1
                                         : 0>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack : Lanes<T, N> {};

/// Halves stay in pairs until they are used, so that nothing waits for a load early.
template <class T, int N>
struct alignas(N < 8 ? 2 * N : 16) Pack<T, N, 2> {
  u32 words[N / 2];
  DEVICE T get(int lane) const {
    u16 low, high;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(words[lane / 2]));
    return {lane % 2 ? high : low};
  }
};

template <int kBytes>
struct WordOf {
  using Type = u32;
};
template <>
struct WordOf<2> {
  using Type = u16;
};

template <class T, int N>
struct alignas(N < 16 ? N : 16) Pack<T, N, 1> {
  typename WordOf<N>::Type words[(N + 3) / 4];
  DEVICE T get(int lane) const { return bitcast<T>(u8(words[lane / 4] >> lane % 4 * 8)); }
};

template <int N, class T>
DEVICE Pack<T, N> load_pack(const T* address) {
  return *reinterpret_cast<const Pack<T, N>*>(address);
}

/// Stores values, and notices any that became infinite as f16.
class Writer {
 public:
  template <class T, class From>
  DEVICE void store(T* address, From value) {
    const T stored = convert<T>(value);
    if constexpr (kSame<T, f16> && kSame<From, f32>) watch(stored.bits, true);
    *address = stored;
  }

  /// Only the store itself is conditional, so that no branch keeps neighbouring work apart.
  template <bool kRectifies = false, class T, class From, int N>
  DEVICE void store_pack(T* address, const Lanes<From, N>& values, bool condition) {
    Pack<T, N> pack;
    if constexpr (kIsHalf<T> && kSame<From, f32>) {
      FOR(i, N / 2) {
        pack.words[i] = narrow_pair<T, kRectifies>(values.v[2 * i], values.v[2 * i + 1]);
        asm volatile("" : "+r"(pack.words[i]));
      }
      if constexpr (kSame<T, f16>) watch(largest<N / 2>(pack.words), condition);
    } else if constexpr (kIsHalf<T>) {
      FOR(i, N / 2) pack.words[i] = values.v[2 * i].bits | u32{values.v[2 * i + 1].bits} << 16;
    } else if constexpr (kIsByte<T>) {
      pack = {};
      FOR(i, N) pack.words[i / 4] |= u32{bitcast<u8>(convert<T>(values.v[i]))} << i % 4 * 8;
    } else {
      FOR(i, N) pack.v[i] = convert<T>(values.v[i]);
    }
    store_packed(address, pack, condition);
  }

  template <class T, int N>
  DEVICE void store_packed(T* address, const Pack<T, N>& pack, bool condition) {
    if (condition) *reinterpret_cast<Pack<T, N>*>(address) = pack;
  }

  DEVICE void report(Faults* faults) const {
    if (!has_watched_) return;
    const u32 peak = largest<4>(peaks_);
    if ((peak & 0xffff) == 0x7c00 || peak >> 16 == 0x7c00) faults->overflow = 1;
  }

 private:
  /// The larger size in each half. NaN loses.
  DEVICE static u32 larger(u32 a, u32 b) {
    asm("{.reg .b32 a, b; abs.f16x2 a, %0; abs.f16x2 b, %1; max.f16x2 %0, a, b;}"
        : "+r"(a)
        : "r"(b));
    return a;
  }

  template <int N>
  DEVICE static u32 largest(const u32* pairs) {
    if constexpr (N == 1) {
      return pairs[0];
    } else {
      return larger(largest<N / 2>(pairs), largest<N / 2>(pairs + N / 2));
    }
  }

  /// Several peaks take turns, since the assembler would put one long chain ahead of the stores.
  DEVICE void watch(u32 pair, bool condition) {
    const u32 next = condition ? larger(peaks_[0], pair) : peaks_[0];
    FOR(i, 3) peaks_[i] = peaks_[i + 1];
    peaks_[3] = next;
    has_watched_ = true;
  }

  u32 peaks_[4] = {};
  bool has_watched_ = false;
};

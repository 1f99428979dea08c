// Running reductions, and how the threads of one row combine theirs.
#pragma once

#include "scalar.cuh"

template <class T>
DEVICE T highest() {
  if constexpr (kIsReal<T>) {
    return infinity();
  } else {
    return T(T(-1) < T(0) ? ~u64{0} >> (65 - 8 * sizeof(T)) : ~u64{0});
  }
}

template <class T>
DEVICE T lowest() {
  if constexpr (kIsReal<T>) {
    return -infinity();
  } else {
    return op::not_(highest<T>());
  }
}

#define REDUCTION(Name, start, combine)                           \
  template <class T>                                              \
  struct Name {                                                   \
    T value = start;                                              \
    DEVICE void add(T x, i64) { value = combine(value, x); }      \
    DEVICE void merge(const Name& other) { add(other.value, 0); } \
    DEVICE T result() const { return value; }                     \
  };

namespace reduction {

REDUCTION(sum, T(0), op::add_)
REDUCTION(prod, T(1), op::mul_)
REDUCTION(min, highest<T>(), op::min_)
REDUCTION(max, lowest<T>(), op::max_)

/// NaN beats every number, and the earlier of two equals wins.
template <class T, bool kLargest>
struct Position {
  static constexpr Index kNowhere = ~u64{0} >> (65 - 8 * sizeof(Index));
  T value = kLargest ? lowest<T>() : highest<T>();
  Index position = kNowhere;

  DEVICE bool is_beaten_by(T x) const {
    return value == value && !(kLargest ? x <= value : x >= value);
  }
  /// Positions must ascend.
  DEVICE void add(T x, Index at) {
    if (position == kNowhere || is_beaten_by(x)) *this = {x, at};
  }
  DEVICE void merge(const Position& other) {
    if (other.position < position ? !other.is_beaten_by(value) : is_beaten_by(other.value)) {
      *this = other;
    }
  }
  DEVICE i64 result() const { return position; }
};

template <class T>
using arg_min = Position<T, false>;
template <class T>
using arg_max = Position<T, true>;

/// The largest of each of N levels. Hopper compares pairs of 16 bits, which their high bytes
/// decide.
template <class T, int N>
struct max_levels {
  static constexpr u32 kLowest = kSame<T, i8> ? 0x80008000 : 0;
  u32 pairs[(N + 3) / 4][2];  // Of even lanes and of odd ones.

  DEVICE max_levels() { FOR(i, (N + 3) / 4) FOR(odd, 2) pairs[i][odd] = kLowest; }
  DEVICE void add(const Pack<T, N>& pack) {
    FOR(i, (N + 3) / 4) FOR(odd, 2) {
      const u32 word = odd ? pack.words[i] : pack.words[i] << 8;
      if constexpr (kSame<T, i8>) {
        asm("max.s16x2 %0, %0, %1;" : "+r"(pairs[i][odd]) : "r"(word));
      } else {
        asm("max.u16x2 %0, %0, %1;" : "+r"(pairs[i][odd]) : "r"(word));
      }
    }
  }
  DEVICE T get(int lane) const { return T(pairs[lane / 4][lane % 2] >> (lane % 4 / 2 * 16 + 8)); }
};

}  // namespace reduction

template <class T>
DEVICE T shuffle_xor(const T& value, int mask) {
  u32 words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof value);
  FOR(i, sizeof words / 4) words[i] = __shfl_xor_sync(~0u, words[i], mask);
  T other;
  memcpy(&other, words, sizeof other);
  return other;
}

/// Leaves the same totals in all `kCount` threads of a row, which are `kStride` threads apart.
/// Every thread of the block calls it. `kUse` gives each call its own shared memory.
template <int kThreads, int kStride, int kCount, int kUse, class R, int N>
DEVICE void combine_row(R (&partial)[N]) {
  constexpr int kSpan = kStride * kCount;
  UNROLL for (int mask = kStride; mask < kSpan && mask < 32; mask *= 2) {
    FOR(i, N) partial[i].merge(shuffle_xor(partial[i], mask));
  }
  if constexpr (kSpan > 32 && kCount > 1) {
    constexpr int kStep = kStride > 32 ? kStride : 32;
    __shared__ alignas(R) u8 storage[N][kThreads / kStep * kStride * sizeof(R)];
    const int column = threadIdx.x % kStride;
    const int first = threadIdx.x / kSpan * (kSpan / kStep);
    FOR(i, N) {
      R* shared = reinterpret_cast<R*>(storage[i]);
      if (threadIdx.x % kStep < kStride)
        shared[threadIdx.x / kStep * kStride + column] = partial[i];
    }
    __syncthreads();
    FOR(i, N) {
      const R* shared = reinterpret_cast<R*>(storage[i]) + first * kStride + column;
      partial[i] = shared[0];
      FOR(part, kSpan / kStep - 1) partial[i].merge(shared[(part + 1) * kStride]);
    }
  }
}

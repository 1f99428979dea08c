// The primitives whose results depend on an order: scatter, scan, sort and suppression.
#pragma once

#include "launch.cuh"
#include "reduce.cuh"

/// A team of one thread or one warp owns `span` positions along the axis of one column, and applies
/// their updates in order. With `kReplaces`, only the last update of a position matters.
template <int kTeam, bool kReplaces, class T, class Combine>
DEVICE void scatter(T* result, const T* x, const i64* indices, const T* updates, Index outer,
                    Index extent, Index count, Index inner, Index span, Combine combine) {
  const i64 team = (i64{blockIdx.x} * kThreads + threadIdx.x) / kTeam;
  const int lane = threadIdx.x % kTeam;
  const Index spans = (extent + span - 1) / span;
  const Index plane = team / inner / spans;
  if (plane >= outer) return;
  const Index begin = team / inner % spans * span;
  const Index end = least(begin + span, extent);
  const Index column = plane * extent * inner + team % inner;
  for (Index at = begin + lane; at < end; at += kTeam) {
    result[column + at * inner] = x[column + at * inner];
  }
  for (Index first = 0; first < count; first += kTeam) {
    const Index update = (plane * count + first + lane) * inner + team % inner;
    const i64 at = first + lane < count ? indices[update] : -1;
    bool is_due = at >= begin && at < end;
    const auto apply = [&] {
      result[column + at * inner] = combine(result[column + at * inner], updates[update]);
    };
    if constexpr (kTeam == 1) {
      if (is_due) apply();
      continue;
    }
    // Lanes that aim at one position take turns.
    while (__any_sync(~0u, is_due)) {
      const u32 rivals = __match_any_sync(~0u, is_due ? at : -1);
      const bool has_turn = is_due && (kReplaces ? rivals >> lane == 1 : __ffs(rivals) == lane + 1);
      __syncwarp();
      if (has_turn) apply();
      is_due = is_due && !kReplaces && !has_turn;
    }
  }
}

/// One block a row. Each thread totals a run, and then redoes it from the total of those before.
template <class Reduction, class T>
DEVICE void scan(T* result, const T* x, Index length) {
  __shared__ T totals[kThreads];
  const Index run = (length + kThreads - 1) / kThreads;
  const Index row = blockIdx.x * length;
  const Index begin = row + least<Index>(threadIdx.x * run, length);
  const Index end = least(begin + run, row + length);
  Reduction own;
  for (Index i = begin; i < end; ++i) own.add(x[i], 0);
  totals[threadIdx.x] = own.result();
  __syncthreads();
  Reduction running;
  for (int i = 0; i < threadIdx.x && begin < end; ++i) running.add(totals[i], 0);
  for (Index i = begin; i < end; ++i) {
    running.add(x[i], 0);
    result[i] = running.result();
  }
}

/// A bitonic network whose comparisons all point one way, so any length works.
template <class Count, class OrderPair>
DEVICE void sorting_network(Count length, OrderPair order_pair) {
  for (Count size = 2; size < 2 * length; size *= 2) {
    for (Count gap = size / 2; gap > 0; gap /= 2) {
      __syncthreads();
      for (Count pair = threadIdx.x;; pair += kThreads) {
        const Count low = 2 * pair - (pair & (gap - 1));
        if (low >= length) break;
        const Count high = low ^ (2 * gap == size ? size - 1 : gap);
        if (high < length) order_pair(low, high);
      }
    }
  }
  __syncthreads();
}

/// Ascends as the stable order does, with NaN the largest value and both zeros equal.
template <bool kDescending, class T>
DEVICE u64 sort_key(T value, u32 position) {
  constexpr u32 kSign = 1u << 31;
  u32 key;
  if constexpr (kIsReal<T>) {
    const u32 bits = value == 0 ? 0 : bitcast<u32>(value);
    key = value != value ? ~0u : bits ^ (bits >= kSign ? ~0u : kSign);
  } else {
    key = u32(value) ^ (T(-1) < T(0) ? kSign : 0);
  }
  return u64{kDescending ? ~key : key} << 32 | position;
}

/// A bound on at least `wanted` and at most `most` of the distinct keys, found a byte at a time.
template <class KeyAt>
DEVICE u64 bound_of_smallest(KeyAt key_at, u32 length, u32 wanted, u32 most) {
  __shared__ u32 counts[256];
  const int lane = threadIdx.x % 32;
  u64 low = 0, high = ~u64{0};
  for (u32 below = 0, within = length, shift = 56; below + within > most; shift -= 8) {
    __syncthreads();
    for (int i = threadIdx.x; i < 256; i += kThreads) counts[i] = 0;
    __syncthreads();
    _Pragma("unroll 8") for (u32 i = threadIdx.x; i < length; i += kThreads) {
      const u64 key = key_at(i);
      if (key >= low && key <= high) atomicAdd(&counts[key >> shift & 255], 1);
    }
    __syncthreads();
    u32 own = 0;
    FOR(i, 8) own += counts[8 * lane + i];
    u32 running = own;
    FOR(step, 5) {
      const u32 earlier = __shfl_up_sync(~0u, running, 1 << step);
      if (lane >> step != 0) running += earlier;
    }
    const int finder = __ffs(__ballot_sync(~0u, below + running >= wanted)) - 1;
    below += __shfl_sync(~0u, running - own, finder);
    u32 digit = 8 * finder;
    while (below + counts[digit] < wanted) below += counts[digit++];
    within = counts[digit];
    low |= u64{digit} << shift;
    high = low | ((u64{1} << shift) - 1);
  }
  return high;
}

constexpr u32 kSharedKeys = 4 * kThreads;

/// Picks out the first `wanted` and a few more, and sorts those in shared memory.
template <class KeyAt>
DEVICE void sort_leading(i64* result, KeyAt key_at, u32 length, u32 wanted) {
  __shared__ u64 keys[kSharedKeys];
  __shared__ u32 count;
  if (threadIdx.x == 0) count = 0;
  const u64 bound = bound_of_smallest(key_at, length, wanted, least(2 * wanted + 64, kSharedKeys));
  __syncthreads();
  _Pragma("unroll 8") for (u32 i = threadIdx.x; i < length; i += kThreads) {
    if (const u64 key = key_at(i); key <= bound) keys[atomicAdd(&count, 1)] = key;
  }
  __syncthreads();
  sorting_network(count, [&](u32 low, u32 high) {
    const u64 first = keys[low], second = keys[high];
    if (second < first) {
      keys[low] = second;
      keys[high] = first;
    }
  });
  for (u32 i = threadIdx.x; i < wanted; i += kThreads) result[i] = u32(keys[i]);
}

/// How many flags in [begin, end) are set. For the whole block.
DEVICE Index count_flags(const u8* begin, const u8* end) {
  __shared__ u64 total;
  __syncthreads();
  if (threadIdx.x == 0) total = 0;
  __syncthreads();
  const i64 head = least<i64>(-reinterpret_cast<u64>(begin) % 16, end - begin);
  const i64 packs = (end - begin - head) / 16;
  const u8* tail = begin + head + 16 * packs;
  u64 own =
      (threadIdx.x < head && begin[threadIdx.x]) + (threadIdx.x < end - tail && tail[threadIdx.x]);
  _Pragma("unroll 8") for (i64 i = threadIdx.x; i < packs; i += kThreads) {
    const Pack<u32, 4> words = load_pack<4>(reinterpret_cast<const u32*>(begin + head) + 4 * i);
    u32 bits = 0;
    FOR(j, 4) bits |= __vsetne4(words.v[j], 0) << j;
    own += __popc(bits);
  }
  FOR(step, 5) own += __shfl_xor_sync(~0u, own, 1 << step);
  if (threadIdx.x % 32 == 0) atomicAdd(&total, own);
  __syncthreads();
  return total;
}

/// An ArgSort of flags, in which `parts` blocks share a row. Each counts the whole row for itself.
template <bool kDescending>
DEVICE void sort_flags(i64* result, const bool* flags, Index wanted, Index parts, Index length) {
  __shared__ u32 counts[32];
  result += blockIdx.x / parts * length;
  const u8* x = reinterpret_cast<const u8*>(flags) + blockIdx.x / parts * length;
  const i64 begin = i64{length} * (blockIdx.x % parts) / parts;
  const i64 end = i64{length} * (blockIdx.x % parts + 1) / parts;
  Index set_before = count_flags(x, x + begin);
  const Index all_set = set_before + count_flags(x + begin, x + length);
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  for (i64 at = begin + threadIdx.x; at - threadIdx.x < end; at += kThreads) {
    const bool is_set = at < end && x[at];
    const u32 ballot = __ballot_sync(~0u, is_set);
    __syncthreads();
    if (lane == 0) counts[warp] = __popc(ballot);
    __syncthreads();
    const u32 share = lane < kThreads / 32 ? counts[lane] : 0;
    const Index rank = set_before + __reduce_add_sync(~0u, lane < warp ? share : 0) +
                       __popc(ballot & ((1u << lane) - 1));
    set_before += __reduce_add_sync(~0u, share);
    const i64 place = is_set ? rank + (kDescending ? 0 : length - all_set)
                             : at - rank + (kDescending ? all_set : 0);
    if (at < end && place < wanted) result[place] = at;
  }
}

/// One block a row, of which only the first `wanted` positions need be right.
template <bool kDescending, class T>
DEVICE void arg_sort(i64* result, const T* x, Index wanted, Index length) {
  result += blockIdx.x * length;
  x += blockIdx.x * length;
  wanted = least(wanted, length);
  if constexpr (sizeof(T) <= 4 && sizeof(Index) == 4) {
    if (wanted <= kSharedKeys) {
      return sort_leading(
          result, [x](u32 i) { return sort_key<kDescending>(x[i], i); }, length, wanted);
    }
  }
  const auto is_below = [](T a, T b) { return a == a && !(a >= b); };
  for (Index i = threadIdx.x; i < length; i += kThreads) result[i] = i;
  sorting_network(i64{length}, [&](i64 low, i64 high) {
    const i64 first = result[low];
    const i64 second = result[high];
    const T a = x[kDescending ? second : first];
    const T b = x[kDescending ? first : second];
    if (is_below(b, a) || (!is_below(a, b) && second < first)) {
      result[low] = second;
      result[high] = first;
    }
  });
}

using Corners = Pack<f32, 4>;

DEVICE f32 intersection(const Corners& a, const Corners& b) {
  const f32 height = fminf(a.v[2], b.v[2]) - fmaxf(a.v[0], b.v[0]);
  const f32 width = fminf(a.v[3], b.v[3]) - fmaxf(a.v[1], b.v[1]);
  return __fmul_rn(fmaxf(height, 0), fmaxf(width, 0));
}

DEVICE f32 overlap(const Corners& a, const Corners& b) {
  const auto area = [](const Corners& box) {
    return __fmul_rn(box.v[2] - box.v[0], box.v[3] - box.v[1]);
  };
  const f32 shared = intersection(a, b);
  return shared / (area(a) + area(b) - shared);
}

/// One block a row. One warp settles the next 32 open boxes among themselves, and all threads then
/// strike out the later ones that the winners overlap. Only thread i % kThreads touches kept[i].
DEVICE void suppress(bool* kept, const f32* boxes, const bool* candidates, const f32* threshold,
                     Index count) {
  __shared__ Corners front[32];
  __shared__ u32 open_by_warp[32], winners;
  kept += blockIdx.x * count;
  boxes += blockIdx.x * count * 4;
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const f32 limit = *threshold;
  for (Index i = threadIdx.x; i < count; i += kThreads)
    kept[i] = candidates[blockIdx.x * count + i];
  // Which of the front's boxes `among` overlap this one too much. Few even touch it.
  const auto overlapping = [&](const Corners& box, u32 among) {
    u32 found = 0;
    for (u32 k = 0; k < 32 && among >> k != 0; k += 8) {
      FOR(j, 8) found |= u32{intersection(front[k + j], box) > 0 || limit < 0} << (k + j);
    }
    for (u32 rest = found &= among; rest != 0; rest &= rest - 1) {
      if (!(overlap(front[__ffs(rest) - 1], box) > limit)) found ^= rest & -rest;
    }
    return found;
  };
  for (Index own = threadIdx.x; own - Index(threadIdx.x) < count; own += kThreads) {
    bool is_open = own < count && kept[own];
    const Corners box = load_pack<4>(boxes + 4 * least(own, count - 1));
    while (true) {
      const u32 open = __ballot_sync(~0u, is_open);
      if (lane == 0) open_by_warp[warp] = __popc(open);
      if (!__syncthreads_or(is_open)) break;
      const u32 share = lane < kThreads / 32 ? open_by_warp[lane] : 0;
      const u32 size = least(__reduce_add_sync(~0u, share), 32u);
      const u32 rank =
          __reduce_add_sync(~0u, lane < warp ? share : 0) + __popc(open & ((1u << lane) - 1));
      if (is_open && rank < 32) front[rank] = box;
      __syncthreads();
      if (warp == 0) {
        const u32 better = lane < size ? overlapping(front[lane], (1u << lane) - 1) : 0;
        // Each round settles at least one more box, and usually all.
        u32 alive = ~0u >> (32 - size);
        for (u32 before = 0; alive != before;) {
          before = alive;
          alive = __ballot_sync(~0u, lane < size && (better & alive) == 0);
        }
        if (lane == 0) winners = alive;
      }
      __syncthreads();
      if (is_open && (rank < 32 || overlapping(box, winners) != 0)) {
        kept[own] = rank < 32 && (winners >> rank & 1) != 0;
        is_open = false;
      }
      for (Index i = own + kThreads; i < count; i += kThreads) {
        if (kept[i] && overlapping(load_pack<4>(boxes + 4 * i), winners) != 0) kept[i] = false;
      }
    }
  }
}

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

/// One block a row: a bitonic network whose comparisons all point one way, so any length works.
template <bool kDescending, class T>
DEVICE void arg_sort(i64* result, const T* x, Index length) {
  result += blockIdx.x * length;
  x += blockIdx.x * length;
  const auto is_below = [](T a, T b) { return a == a && !(a >= b); };
  for (Index i = threadIdx.x; i < length; i += kThreads) result[i] = i;
  for (i64 size = 2; size < 2 * i64{length}; size *= 2) {
    for (i64 gap = size / 2; gap > 0; gap /= 2) {
      __syncthreads();
      for (i64 pair = threadIdx.x;; pair += kThreads) {
        const i64 low = 2 * pair - (pair & (gap - 1));
        if (low >= length) break;
        const i64 high = low ^ (2 * gap == size ? size - 1 : gap);
        if (high >= length) continue;
        const i64 first = result[low];
        const i64 second = result[high];
        const T a = x[kDescending ? second : first];
        const T b = x[kDescending ? first : second];
        if (is_below(b, a) || (!is_below(a, b) && second < first)) {
          result[low] = second;
          result[high] = first;
        }
      }
    }
  }
}

/// One block a row. Each box that is kept strikes out the later ones that it overlaps.
DEVICE void suppress(bool* kept, const f32* boxes, const bool* candidates, const f32* threshold,
                     Index count) {
  __shared__ u32 best;
  kept += blockIdx.x * count;
  boxes += blockIdx.x * count * 4;
  for (Index i = threadIdx.x; i < count; i += kThreads)
    kept[i] = candidates[blockIdx.x * count + i];
  const auto area = [](const Pack<f32, 4>& box) {
    return __fmul_rn(box.v[2] - box.v[0], box.v[3] - box.v[1]);
  };
  for (Index current = -1; current < count;) {
    if (threadIdx.x == 0) best = count;
    __syncthreads();
    const auto box = load_pack<4>(boxes + 4 * (current < 0 ? 0 : current));
    u32 next = count;
    for (Index i = current + 1 + threadIdx.x; i < count; i += kThreads) {
      if (!kept[i]) continue;
      const auto other = load_pack<4>(boxes + 4 * i);
      const f32 height = fminf(box.v[2], other.v[2]) - fmaxf(box.v[0], other.v[0]);
      const f32 width = fminf(box.v[3], other.v[3]) - fmaxf(box.v[1], other.v[1]);
      const f32 shared = __fmul_rn(fmaxf(height, 0), fmaxf(width, 0));
      if (current >= 0 && shared / (area(box) + area(other) - shared) > *threshold) {
        kept[i] = false;
      } else {
        next = least<u32>(next, i);
      }
    }
    if (next < count) atomicMin(&best, next);
    __syncthreads();
    current = best;
    __syncthreads();
  }
}

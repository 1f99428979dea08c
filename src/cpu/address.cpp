#include "cpu/address.h"

#include <ranges>

namespace ingot::cpu {

int64_t Tiling::count(AxisSet set) const {
  int64_t product = 1;
  for (const int axis : set == kRows ? rows : (set == kColumns ? columns : outer)) {
    product *= extents[axis];
  }
  return product;
}

AxisMap::AxisMap(std::span<const int> axes, std::span<const int64_t> extents,
                 std::span<const int64_t> strides) {
  for (const int axis : axes | std::views::reverse) {
    if (extents[axis] == 1) continue;
    if (!outer_.empty() && outer_.back().extent * outer_.back().stride == strides[axis]) {
      outer_.back().extent *= extents[axis];
    } else {
      outer_.push_back({extents[axis], strides[axis]});
    }
  }
  if (outer_.empty()) return;
  inner_extent_ = outer_.front().extent;
  step_ = outer_.front().stride;
  outer_.erase(outer_.begin());
}

void AxisMap::offsets(int64_t start, const int64_t* list, int64_t count, int64_t* result) const {
  if (list) {
    for (int64_t i = 0; i < count; ++i) result[i] = offset(list[i]);
    return;
  }
  // Offsets repeat, a fixed distance further on, until the second axis starts over.
  constexpr int64_t kShortPeriod = 8;
  if (!outer_.empty() && inner_extent_ < kShortPeriod && outer_.front().extent >= kShortPeriod) {
    const int64_t period = inner_extent_;
    const auto [extent, stride] = outer_.front();
    for (int64_t i = 0; i < count;) {
      const int64_t end = std::min(count, i + period * extent - (start + i) % (period * extent));
      for (int64_t first = i; first < std::min(end, i + period); ++first) {
        int64_t next = offset(start + first);
#pragma GCC unroll 4
        for (int64_t j = first; j < end; j += period, next += stride) result[j] = next;
      }
      i = end;
    }
    return;
  }
  for_each_run(start, count, [step = step_, result](int64_t i, int64_t offset, int64_t length) {
    for (int64_t j = 0; j < length; ++j) result[i + j] = offset + j * step;
  });
}

Address::Address(const Tiling& tiling, std::span<const int64_t> strides)
    : outer(tiling.outer, tiling.extents, strides),
      rows(tiling.rows, tiling.extents, strides),
      columns(tiling.columns, tiling.extents, strides) {}

Address::Address(const Binding& binding, const Tiling& tiling, const plan::Access& access)
    : Address(tiling, binding(access.strides)) {
  buffer = access.buffer;
  offset = binding(access.offset);
}

uint8_t Address::varies() const {
  return (rows.varies() ? kRows : 0) | (columns.varies() ? kColumns : 0) |
         (outer.varies() ? kOuter : 0);
}

}  // namespace ingot::cpu

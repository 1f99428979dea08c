#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace ingot::cpu::simd {

/// Memory that will be needed soon. A kernel fetches it bit by bit between its multiplications, so
/// that the two overlap.
class Lookahead {
 public:
  /// Counts floats. Regions beyond the capacity are dropped.
  void add(const float* data, int64_t rows, int64_t columns, int64_t stride) {
    if (count_ == kCapacity || rows <= 0 || columns <= 0) return;
    if (stride == columns) {
      columns *= rows;
      rows = 1;
    }
    const auto address = reinterpret_cast<uintptr_t>(data);
    const int64_t lines = (static_cast<int64_t>(address % kLine) + columns * 4 + kLine - 1) / kLine;
    regions_[count_++] = {address, rows, lines, stride * 4};
    total_lines_ += rows * lines;
  }

  bool empty() const { return count_ == 0; }

  /// Spreads the regions over this many calls of `advance`.
  void pace(int64_t calls) { pace_ = std::min(kMostAtOnce, (total_lines_ + calls - 1) / calls); }

  [[gnu::always_inline]] void advance() {
    for (int64_t wanted = pace_; wanted > 0 && current_ < count_;) {
      Region& region = regions_[current_];
      const int64_t end = std::min(region.lines, line_ + wanted);
      for (int64_t line = line_; line < end; ++line) {
        __builtin_prefetch(reinterpret_cast<const void*>(region.address + line * kLine), 0, 2);
      }
      wanted -= end - line_;
      line_ = end;
      if (end < region.lines) return;
      line_ = 0;
      region.address += region.stride;
      current_ += --region.rows == 0;
    }
  }

 private:
  static constexpr int kCapacity = 12;
  static constexpr int64_t kLine = 64;
  static constexpr int64_t kMostAtOnce = 24;  // A core tracks no more misses.

  struct Region {
    uintptr_t address;
    int64_t rows;
    int64_t lines;  // In a row.
    int64_t stride;
  };

  std::array<Region, kCapacity> regions_;
  int count_ = 0;
  int current_ = 0;
  int64_t line_ = 0;
  int64_t total_lines_ = 0;
  int64_t pace_ = 0;
};

}  // namespace ingot::cpu::simd

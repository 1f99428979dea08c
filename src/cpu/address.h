#pragma once

#include <algorithm>

#include "cpu/simd/simd.h"
#include "cpu/step.h"

namespace ingot::cpu {

/// A group's axes fall into three sets. A tile has one position among the outer axes, and a range
/// of the rows and of the columns, which each enumerate their axes in row-major order.
enum AxisSet : uint8_t { kRows = 1, kColumns = 2, kOuter = 4 };

struct Tiling {
  std::vector<int64_t> extents;
  std::vector<int> outer;
  std::vector<int> rows;
  std::vector<int> columns;
  AxisSet reduced = kOuter;
  int64_t tile_rows = 1;
  int64_t tile_columns = 1;

  int64_t count(AxisSet set) const;
};

struct Tile {
  int64_t outer = 0;
  int64_t row = 0;
  int64_t rows = 0;
  int64_t column = 0;
  int64_t columns = 0;
  const int64_t* row_list = nullptr;  // If set, the rows are these, and not a range.
};

/// Turns a row-major position among some axes into an offset.
class AxisMap {
 public:
  /// Positions whose offsets are evenly spaced.
  struct Run {
    int64_t offset;
    int64_t length;
  };

  AxisMap() = default;
  AxisMap(std::span<const int> axes, std::span<const int64_t> extents,
          std::span<const int64_t> strides);

  bool varies() const { return step_ != 0 || !outer_.empty(); }
  /// Whether all positions make one run.
  bool is_linear() const { return outer_.empty(); }
  /// The spacing within runs.
  int64_t step() const { return step_; }

  /// The longest run that starts at `position`.
  Run run(int64_t position) const {
    if (outer_.empty()) return {position * step_, inner_extent_ - position};
    Run run{position % inner_extent_ * step_, inner_extent_ - position % inner_extent_};
    position /= inner_extent_;
    for (size_t i = 0; i + 1 < outer_.size(); ++i) {
      run.offset += position % outer_[i].extent * outer_[i].stride;
      position /= outer_[i].extent;
    }
    run.offset += position * outer_.back().stride;
    return run;
  }
  int64_t offset(int64_t position) const { return run(position).offset; }

  /// Calls `use(i, offset, length)` for the runs that cover `count` positions from `start` on.
  template <class Use>
  void for_each_run(int64_t start, int64_t count, const Use& use) const {
    Run next = run(start);
    if (next.length >= count) return use(0, next.offset, count);
    // Runs follow one another along the second axis, and only its end calls for divisions.
    const Axis& second = outer_.front();
    int64_t along = start / inner_extent_ % second.extent;
    for (int64_t i = 0; i < count;) {
      use(i, next.offset, std::min(next.length, count - i));
      i += next.length;
      if (++along == second.extent) {
        along = 0;
        next = run(start + i);
      } else {
        next = {next.offset + second.stride - (inner_extent_ - next.length) * step_, inner_extent_};
      }
    }
  }

  /// The offsets of `count` positions: those of `list`, or without one those from `start` on.
  void offsets(int64_t start, const int64_t* list, int64_t count, int64_t* result) const;

 private:
  struct Axis {
    int64_t extent;
    int64_t stride;
  };
  int64_t inner_extent_ = 1;
  int64_t step_ = 0;
  std::vector<Axis> outer_;  // Innermost first.
};

/// The strided part of an access, by the sets of a tiling.
struct Address {
  int buffer = -1;
  int64_t offset = 0;
  AxisMap outer;
  AxisMap rows;
  AxisMap columns;

  Address() = default;
  Address(const Tiling& tiling, std::span<const int64_t> strides);
  Address(const Binding& binding, const Tiling& tiling, const plan::Access& access);

  /// The AxisSet bits along which the offset changes.
  uint8_t varies() const;
  /// Whether the elements form a matrix with dense rows.
  bool is_matrix() const { return rows.is_linear() && columns.is_linear() && columns.step() == 1; }
};

}  // namespace ingot::cpu

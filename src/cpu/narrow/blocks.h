#pragma once

#include "cpu/narrow/weights.h"

namespace ingot::cpu::narrow {

/// Products to divide among threads, with about what each part of a task costs in cycles.
struct Work {
  int64_t count;
  int64_t rows;
  int64_t columns;
  int64_t most_rows;
  int64_t row_unit;
  int64_t column_unit;
  double each_result;
  double each_row;     // To gather it.
  double each_column;  // To fetch its weights.
  bool weights_stay;   // In a core's cache, from task to task.
};

/// A grid of tasks, of which neighbours share their columns.
class Blocks {
 public:
  /// Those that finish soonest.
  Blocks(const Binding& binding, const Work& work);

  struct Task {
    int64_t product;
    int64_t row;
    int64_t rows;
    int64_t column;
    int64_t columns;
  };

  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }

  /// Calls `body(task, scratch)` for all of them, with each thread ready for the multiplier.
  template <class Body>
  void run(const Frame& frame, const Multiplier& multiplier, const Body& body) const {
    const int64_t down = divide_up(work_.rows, rows_);
    const int64_t across = divide_up(work_.columns, columns_);
    parallel_ranges(work_.count * down * across, threads_, [&](int64_t i, int64_t end, int slot) {
      if (multiplier.begin) multiplier.begin();
      for (; i < end; ++i) {
        const int64_t row = i % down * rows_;
        const int64_t column = i / down % across * columns_;
        body(Task{i / down / across, row, std::min(rows_, work_.rows - row), column,
                  std::min(columns_, work_.columns - column)},
             frame.scratch_of(slot));
      }
      if (multiplier.end) multiplier.end();
    });
  }

 private:
  Work work_;
  int64_t rows_ = 0;
  int64_t columns_ = 0;
  int threads_;
};

/// Bytes between rows that keep them out of one another's cache sets, and hold a loop's overrun.
constexpr int64_t spaced_row(int64_t bytes) { return (divide_up(bytes + kOverrun, 64) | 1) * 64; }

}  // namespace ingot::cpu::narrow

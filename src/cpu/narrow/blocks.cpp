#include "cpu/narrow/blocks.h"

#include <limits>

namespace ingot::cpu::narrow {

Blocks::Blocks(const Binding& binding, const Work& work) : work_(work) {
  constexpr double kCyclesOfATask = 400;
  const auto cycles_of = [&](int64_t rows, int64_t columns, int64_t tasks) {
    const auto m = static_cast<double>(round_up(rows, work.row_unit));
    const auto n = static_cast<double>(columns);
    const auto times = static_cast<double>(tasks);
    return times * (kCyclesOfATask + m * (n * work.each_result + work.each_row)) +
           (work.weights_stay ? 1 : times) * n * work.each_column;
  };
  threads_ = binding.threads_for(cycles_of(work.rows, work.columns, work.count));
  const int64_t fewest_down = divide_up(work.rows, work.most_rows);
  const int64_t most_across =
      std::min<int64_t>(threads_, divide_up(work.columns, work.column_unit));
  double least = std::numeric_limits<double>::infinity();
  for (int64_t down = fewest_down; down < fewest_down + threads_; ++down) {
    for (int64_t across = 1; across <= most_across; ++across) {
      const int64_t rows = round_up(divide_up(work.rows, down), work.row_unit);
      const int64_t columns =
          std::min(work.columns, round_up(divide_up(work.columns, across), work.column_unit));
      const int64_t tasks =
          work.count * divide_up(work.rows, rows) * divide_up(work.columns, columns);
      const double cycles = cycles_of(rows, columns, divide_up(tasks, threads_));
      if (cycles >= least) continue;
      least = cycles;
      rows_ = rows;
      columns_ = columns;
    }
  }
}

}  // namespace ingot::cpu::narrow

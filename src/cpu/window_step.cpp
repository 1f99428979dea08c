#include <fmt/format.h>

#include <cmath>
#include <optional>

#include "cpu/program.h"
#include "cpu/steps.h"

namespace ingot::cpu {
namespace {

using ir::ReduceOp;
using ir::ScalarOp;
using plan::Expr;
using plan::ExprId;

/// constant + the sum of factors[a] * position[a]
struct Linear {
  int64_t constant = 0;
  std::vector<int64_t> factors;

  /// The terms of some neighbouring axes.
  int64_t at(std::span<const int64_t> position, size_t first_axis = 0) const {
    int64_t sum = 0;
    for (size_t i = 0; i < position.size(); ++i) sum += factors[first_axis + i] * position[i];
    return sum;
  }
};

/// Adds `factor` times an expression, unless that is not linear in the position.
bool add_linear(const Binding& binding, ExprId id, int64_t factor, Linear& sum) {
  const Expr& expr = binding.group.exprs[id];
  if (expr.dtype != DType::I64) return false;
  if (expr.kind == Expr::Kind::Position) {
    sum.factors[expr.axis] += factor;
    return true;
  }
  if (expr.kind == Expr::Kind::Literal || expr.kind == Expr::Kind::Dim) {
    sum.constant += factor * (expr.kind == Expr::Kind::Dim ? binding(expr.dim) : expr.integer);
    return true;
  }
  if (expr.kind != Expr::Kind::Map) return false;
  if (expr.op == ScalarOp::Add) {
    return add_linear(binding, expr.args[0], factor, sum) &&
           add_linear(binding, expr.args[1], factor, sum);
  }
  if (expr.op != ScalarOp::Mul) return false;
  const Expr& scale = binding.group.exprs[expr.args[1]];
  return scale.kind == Expr::Kind::Literal &&
         add_linear(binding, expr.args[0], factor * scale.integer, sum);
}

/// Appends what must all be positive for a condition to hold, unless it is of another form.
bool add_limits(const Binding& binding, ExprId id, std::vector<Linear>& limits) {
  const Expr& expr = binding.group.exprs[id];
  if (expr.kind != Expr::Kind::Map) return false;
  if (expr.op == ScalarOp::And) {
    return add_limits(binding, expr.args[0], limits) && add_limits(binding, expr.args[1], limits);
  }
  Linear& gap = limits.emplace_back(0, std::vector<int64_t>(binding.group.extents.size()));
  return expr.op == ScalarOp::Less && add_linear(binding, expr.args[1], 1, gap) &&
         add_linear(binding, expr.args[0], -1, gap);
}

/// The F32 load that a reduction takes, if any padding leaves its result as it is.
const Expr* reduced_load(const Binding& binding, const Expr& reduce) {
  const std::vector<Expr>& exprs = binding.group.exprs;
  const Expr* load = &exprs[reduce.args[0]];
  if (load->kind == Expr::Kind::Map && load->op == ScalarOp::Select) {
    const Expr& fill = exprs[load->args[2]];
    const double neutral = reduce.reduce == ReduceOp::Sum ? 0 : -HUGE_VAL;
    if (fill.kind != Expr::Kind::Literal || fill.real != neutral ||
        exprs[load->args[1]].condition() != load->args[0]) {
      return nullptr;
    }
    load = &exprs[load->args[1]];
  } else if (load->condition() != plan::kNoExpr) {
    return nullptr;
  }
  const bool is_plain =
      load->kind == Expr::Kind::Load && load->shift() == plan::kNoExpr && load->dtype == DType::F32;
  return is_plain ? load : nullptr;
}

/// Steps to the next position in row-major order. Returns false after the last.
bool step_on(std::span<int64_t> position, std::span<const int64_t> extents) {
  for (size_t axis = position.size(); axis-- > 0; position[axis] = 0) {
    if (++position[axis] < extents[axis]) return true;
  }
  return false;
}

/// A pool. The last axis that it keeps makes the columns, and the others the rows.
struct Pool {
  ExprId reduce = plan::kNoExpr;
  const Expr* load = nullptr;
  simd::WindowFunction fold = nullptr;
  size_t column_axis = 0;
  std::vector<int64_t> extents;
  Linear address;
  std::vector<simd::Tap> taps;
  std::vector<Linear> row_limits;
  std::vector<int64_t> tap_terms;  // [tap][row limit], with the constant.

  int64_t columns() const { return extents[column_axis]; }

  /// Fails if a limit involves both rows and columns.
  bool find_taps(const std::vector<Linear>& limits) {
    const auto varies_by_row = [&](const Linear& limit) {
      return std::ranges::any_of(std::span(limit.factors).first(column_axis),
                                 [](int64_t factor) { return factor != 0; });
    };
    for (const Linear& limit : limits) {
      if (!varies_by_row(limit)) continue;
      if (limit.factors[column_axis] != 0) return false;
      row_limits.push_back(limit);
    }
    const size_t first = column_axis + 1;
    std::vector<int64_t> place(extents.size() - first);
    do {
      int64_t begin = 0;
      int64_t end = columns();
      for (const Linear& limit : limits) {
        const int64_t term = limit.constant + limit.at(place, first);
        const int64_t slope = limit.factors[column_axis];
        if (varies_by_row(limit)) {
          tap_terms.push_back(term);
        } else if (slope > 0) {
          begin = std::max(begin, term > 0 ? 0 : -term / slope + 1);
        } else if (slope < 0 || term <= 0) {
          end = std::min(end, term > 0 ? divide_up(term, -slope) : 0);
        }
      }
      taps.push_back({address.at(place, first), static_cast<int32_t>(std::min(begin, end)),
                      static_cast<int32_t>(end)});
    } while (step_on(place, std::span(extents).subspan(first)));
    return true;
  }
};

constexpr int64_t kMostTaps = 200;
constexpr size_t kMostRowAxes = 6;
constexpr size_t kMostLimits = 8;

std::optional<Pool> match_pool(const Binding& binding) {
  const plan::Group& group = binding.group;
  const auto* rows = group.as<plan::Rows>();
  if (!rows || rows->reduced_axes == 0 ||
      std::ranges::count(group.exprs, Expr::Kind::Reduce, &Expr::kind) != 1 ||
      !std::ranges::all_of(group.stores, &plan::Store::once_a_row)) {
    return std::nullopt;
  }
  const auto reduce = std::ranges::find(group.exprs, Expr::Kind::Reduce, &Expr::kind);
  Pool pool{.reduce = static_cast<ExprId>(reduce - group.exprs.begin()),
            .load = reduced_load(binding, *reduce),
            .column_axis = group.extents.size() - rows->reduced_axes - 1,
            .extents = binding(group.extents)};
  if (!pool.load || pool.column_axis > kMostRowAxes ||
      binding(ir::product(std::span(group.extents).last(rows->reduced_axes))) > kMostTaps ||
      pool.columns() < simd::contractions().lanes || pool.columns() > (int64_t{1} << 28)) {
    return std::nullopt;
  }
  pool.address = {binding(pool.load->access.offset), binding(pool.load->access.strides)};
  pool.fold = simd::elementwise().fold_windows(
      reduce->reduce, binding.schedule.buffers[pool.load->access.buffer].dtype,
      pool.address.factors[pool.column_axis]);
  std::vector<Linear> limits;
  const ExprId condition = pool.load->condition();
  if (!pool.fold || (condition != plan::kNoExpr && !add_limits(binding, condition, limits)) ||
      limits.size() > kMostLimits || !pool.find_taps(limits)) {
    return std::nullopt;
  }
  return pool;
}

/// Reduces each window in registers, and leaves the rest of the group to a Program.
class WindowStep final : public Step {
 public:
  WindowStep(const Binding& binding, Pool pool)
      : pool_(std::move(pool)),
        buffer_size_(binding(binding.schedule.buffers[pool_.load->access.buffer].size)),
        threads_(binding.threads_for(
            static_cast<double>(binding(ir::product(binding.group.extents))) / 5)),
        program_(binding, tiling_of(pool_, threads_), scratch_, pool_.reduce),
        values_(scratch_.take<float>(program_.tiling().tile_rows *
                                     (program_.tiling().tile_columns + kMostLanes))),
        taps_(scratch_.take<simd::Tap>(std::ssize(pool_.taps))) {
    const Tiling& tiling = program_.tiling();
    const std::vector<plan::Store>& stores = binding.group.stores;
    const Address to(binding, tiling, stores[0].access);
    if (stores.size() == 1 && stores[0].value == pool_.reduce && stores[0].shift == plan::kNoExpr &&
        binding.schedule.buffers[to.buffer].dtype == DType::F32 && to.is_matrix() &&
        to.rows.step() == tiling.tile_columns && tiling.tile_columns == pool_.columns()) {
      destination_ = to;
    }
  }

  void run(Frame& frame) const override {
    const Tiling& tiling = program_.tiling();
    const int64_t rows = tiling.count(kRows);
    const int64_t across = divide_up(pool_.columns(), tiling.tile_columns);
    const int64_t tiles = divide_up(rows, tiling.tile_rows) * across;
    parallel_ranges(tiles, threads_, [&](int64_t begin, int64_t end, int slot) {
      for (int64_t i = begin; i < end; ++i) {
        Tile tile{.row = i / across * tiling.tile_rows, .column = i % across * tiling.tile_columns};
        tile.rows = std::min(tiling.tile_rows, rows - tile.row);
        tile.columns = std::min(tiling.tile_columns, pool_.columns() - tile.column);
        make_tile(frame, frame.scratch_of(slot), tile);
      }
    });
  }

  std::string name() const override { return fmt::format("windows of {}", pool_.taps.size()); }

 private:
  static constexpr int64_t kMostLanes = 16;
  static constexpr int64_t kFewLines = 4;

  static Tiling tiling_of(const Pool& pool, int threads) {
    constexpr int64_t kElements = 4096;
    Tiling tiling{.extents = pool.extents, .columns = {static_cast<int>(pool.column_axis)}};
    for (int axis = 0; axis < tiling.columns[0]; ++axis) tiling.rows.push_back(axis);
    const int64_t rows = tiling.count(kRows);
    const int64_t most_columns =
        std::clamp(divide_up(pool.columns(), divide_up(threads, rows)), kMostLanes, kElements);
    tiling.tile_columns = std::min(pool.columns(), even_piece(pool.columns(), most_columns, 16));
    tiling.tile_rows = even_piece(
        rows, std::clamp<int64_t>(kElements / tiling.tile_columns, 1, divide_up(rows, threads)));
    return tiling;
  }

  /// Lists the taps that lie inside for a row. Returns for how many rows along the innermost axis
  /// that stays so, up to `rows`.
  int64_t select_taps(std::span<const int64_t> row, int64_t rows, simd::Windows& windows,
                      simd::Tap* taps) const {
    const size_t limits = pool_.row_limits.size();
    std::array<int64_t, kMostLimits> terms;
    for (size_t i = 0; i < limits; ++i) terms[i] = pool_.row_limits[i].at(row);
    size_t count = 0;
    for (size_t tap = 0; tap < pool_.taps.size(); ++tap) {
      bool is_inside = true;
      for (size_t i = 0; i < limits; ++i) {
        const int64_t gap = terms[i] + pool_.tap_terms[tap * limits + i];
        const int64_t slope = pool_.row_limits[i].factors[row.size() - 1];
        is_inside &= gap > 0;
        if ((gap > 0) == (gap + slope * (rows - 1) > 0)) continue;
        rows = gap > 0 ? divide_up(gap, -slope) : -gap / slope + 1;
      }
      if (is_inside) taps[count++] = pool_.taps[tap];
    }
    windows.taps = {taps, count};
    return rows;
  }

  /// How many whole planes from this row on have the same taps line by line, and at least 1.
  int64_t count_like_planes(std::span<const int64_t> row, int64_t most_rows) const {
    if (row.size() < 2 || row.back() != 0) return 1;
    const size_t axis = row.size() - 2;
    const auto varies = [&](const Linear& limit) { return limit.factors[axis] != 0; };
    if (std::ranges::any_of(pool_.row_limits, varies)) return 1;
    return std::clamp<int64_t>(most_rows / pool_.extents[axis + 1], 1,
                               pool_.extents[axis] - row[axis]);
  }

  /// Moves `row` on by `lines`. The few lines at a border are folded for all planes at once.
  void fold_planes(simd::Windows& windows, std::span<int64_t> row, int64_t planes, int64_t lines,
                   float* values, std::byte* scratch) const {
    struct Axis {
      int64_t count;
      int64_t stride;
      int64_t result_stride;
    };
    const auto stride_of = [&](size_t from_end) {
      return row.size() < from_end ? 0 : pool_.address.factors[row.size() - from_end];
    };
    for (int64_t line = 0; line < lines;) {
      const int64_t alike =
          select_taps(row, lines - line, windows, piece_at<simd::Tap>(scratch, taps_));
      Axis inner{alike, stride_of(1), windows.columns};
      Axis outer{planes, stride_of(2), lines * windows.columns};
      if (inner.count < std::min(planes, kFewLines)) std::swap(inner, outer);
      windows.rows = inner.count;
      windows.row_stride = inner.stride;
      windows.result_stride = inner.result_stride;
      const int64_t offset = pool_.address.constant + pool_.address.at(row);
      for (int64_t i = 0; i < outer.count; ++i) {
        windows.offset = offset + i * outer.stride;
        pool_.fold(windows, values + line * windows.columns + i * outer.result_stride);
      }
      line += alike;
      if (!row.empty()) row.back() += alike;
    }
  }

  void make_tile(Frame& frame, std::byte* scratch, const Tile& tile) const {
    // A last tile that is narrower than a vector reaches back into its neighbour.
    const int64_t width = std::max(tile.columns, lanes_);
    auto* values = destination_ ? static_cast<float*>(frame.buffers[destination_->buffer]) +
                                      destination_->offset + tile.row * width
                                : piece_at<float>(scratch, values_);
    std::array<int64_t, kMostRowAxes> coordinates;
    const std::span row(coordinates.data(), pool_.column_axis);
    int64_t rest = tile.row;
    for (size_t axis = row.size(); axis-- > 0; rest /= pool_.extents[axis]) {
      row[axis] = rest % pool_.extents[axis];
    }
    simd::Windows windows{.input = frame.buffers[pool_.load->access.buffer],
                          .size = buffer_size_,
                          .column = tile.column + tile.columns - width,
                          .columns = width};
    for (int64_t done = 0; done < tile.rows;) {
      const int64_t in_plane = row.empty() ? 1 : pool_.extents[row.size() - 1] - row.back();
      const int64_t lines = std::min(tile.rows - done, in_plane);
      const int64_t planes = count_like_planes(row, tile.rows - done);
      fold_planes(windows, row, planes, lines, values + done * width, scratch);
      done += planes * lines;
      if (row.empty()) break;
      if (planes > 1) row[row.size() - 2] += planes - 1;
      --row.back();
      step_on(row, pool_.extents);
    }
    if (!destination_)
      program_.run(frame, scratch, tile, {values + width - tile.columns, width * 4});
  }

  int64_t lanes_ = simd::contractions().lanes;
  Pool pool_;
  int64_t buffer_size_;
  int threads_;
  Program program_;
  size_t values_;
  size_t taps_;
  std::optional<Address> destination_;  // If the results go there as they are.
};

}  // namespace

std::unique_ptr<Step> make_window_step(const Binding& binding) {
  std::optional<Pool> pool = match_pool(binding);
  return pool ? std::make_unique<WindowStep>(binding, std::move(*pool)) : nullptr;
}

}  // namespace ingot::cpu

#include <fmt/format.h>

#include <numeric>

#include "cpu/program.h"
#include "cpu/steps.h"

namespace ingot::cpu {
namespace {

using plan::Expr;

// Rough cycles an element, which only have to rank the choices.
constexpr double kVectorCost = 0.15;
constexpr double kScalarCost = 1.2;
constexpr double kStridedCost = 2;
constexpr double kRowCost = 3;

/// Chooses which axes are a tile's columns, rows and outer ones, and the tile's size.
class TilingSearch {
 public:
  explicit TilingSearch(const Binding& binding)
      : binding_(binding), group_(binding.group), extents_(binding(group_.extents)) {
    const auto* rows = group_.as<plan::Rows>();
    kept_ = rank() - (rows ? rows->reduced_axes : 0);
    for (int axis = 0; axis < rank(); ++axis) {
      if (axis >= kept_ && axis != rank() - 1) continue;
      if (const double cost = cost_with_columns(axis); cost <= cost_) {
        cost_ = cost;
        column_axis_ = axis;
      }
    }
  }

  double cycles() const { return cost_ * static_cast<double>(count(0, rank())); }

  Tiling tiling() const {
    Tiling tiling{extents_};
    std::vector<int> kept;
    std::vector<int> reduced;
    for (int axis = 0; axis < rank(); ++axis) {
      if (axis >= kept_ || axis != column_axis_) (axis < kept_ ? kept : reduced).push_back(axis);
    }
    if (column_axis_ >= kept_) {
      tiling.reduced = kColumns;
      tiling.columns = reduced;
      tiling.rows = kept;
      // Rows that fit a tile are read once, however many passes they take.
      fit(tiling, 1, count(kept_, rank()) <= Program::kMaxColumns / 2);
      return tiling;
    }
    tiling.columns = {column_axis_};
    const bool transposes = put_unit_stride_last(kept);
    // A small window is walked with whole tiles of results. A long reduction fills the tile itself.
    constexpr int64_t kLargestWindow = 48;
    tiling.reduced = count(kept_, rank()) > kLargestWindow ? kRows : kOuter;
    tiling.rows = tiling.reduced == kRows ? reduced : kept;
    tiling.outer = tiling.reduced == kRows ? kept : reduced;
    const int64_t wanted_rows = transposes ? 32 : (tiling.reduced == kRows ? 16 : 4);
    fit(tiling, std::min(wanted_rows, tiling.count(kRows)), false);
    return tiling;
  }

 private:
  int rank() const { return static_cast<int>(extents_.size()); }
  int64_t count(int begin, int end) const {
    return std::accumulate(extents_.begin() + begin, extents_.begin() + end, int64_t{1},
                           std::multiplies());
  }

  void fit(Tiling& tiling, int64_t wanted_rows, bool whole_rows) const {
    const int64_t elements = tile_elements(group_, tiling.columns);
    const int64_t columns = tiling.count(kColumns);
    const int64_t piece = even_piece(columns, elements / wanted_rows, 16);
    tiling.tile_columns = whole_rows ? columns : std::min(columns, piece);
    int64_t most_rows = std::max<int64_t>(1, elements / tiling.tile_columns);
    if (tiling.reduced != kRows) {
      const int64_t cuts = divide_up(binding_.threads_for(cycles()),
                                     tiling.reduced == kOuter ? divide_up(columns, piece) : 1);
      most_rows = std::min(most_rows, divide_up(tiling.count(kRows), cuts));
    }
    tiling.tile_rows = even_piece(tiling.count(kRows), most_rows);
  }

  bool varies(plan::ExprId id, int axis) const {
    return id != plan::kNoExpr && (group_.exprs[id].varies >> axis & 1);
  }

  double cost_with_columns(int axis) const {
    const auto length = static_cast<double>(extents_[axis]);
    const auto access_cost = [&](const plan::Access& access, plan::ExprId shift) {
      const bool is_dense = binding_(access.strides[axis]) == 1 && !varies(shift, axis);
      return (is_dense ? kVectorCost : kStridedCost) + kRowCost / length;
    };
    double cost = 0;
    for (const Expr& expr : group_.exprs) {
      const uint32_t others = expr.varies & ~(1U << axis);
      if (expr.kind == Expr::Kind::Reduce) {
        const double tail = axis >= kept_ ? 8.0 / static_cast<double>(count(kept_, rank())) : 0;
        cost += kVectorCost + tail + kRowCost / length;
      } else if (others == 0) {
        continue;
      } else if (others == expr.varies) {
        cost += (expr.kind == Expr::Kind::Map ? kVectorCost : kScalarCost) / length;
      } else if (expr.kind == Expr::Kind::Load) {
        cost += access_cost(expr.access, expr.shift());
      } else {
        cost += kVectorCost * (expr.dtype == DType::F32 ? 1 : 3) + kRowCost / 2 / length;
      }
    }
    for (const plan::Store& store : group_.stores) {
      if (!store.once_a_row) cost += 1.5 * access_cost(store.access, store.shift);
    }
    return cost;
  }

  /// Where an access is strided along the columns, makes its dense axis the innermost of the rows.
  bool put_unit_stride_last(std::vector<int>& axes) const {
    const auto try_access = [&](const plan::Access& access) {
      const std::vector<int64_t> strides = binding_(access.strides);
      if (std::abs(strides[column_axis_]) <= 1) return false;
      const auto dense = std::ranges::find_if(axes, [&](int axis) { return strides[axis] == 1; });
      if (dense != axes.end()) std::rotate(dense, dense + 1, axes.end());
      return dense != axes.end();
    };
    return std::ranges::any_of(group_.stores, try_access, &plan::Store::access) ||
           std::ranges::any_of(group_.exprs, [&](const Expr& expr) {
             return expr.kind == Expr::Kind::Load && try_access(expr.access);
           });
  }

  const Binding& binding_;
  const plan::Group& group_;
  std::vector<int64_t> extents_;
  int kept_ = 0;
  int column_axis_ = 0;
  double cost_ = std::numeric_limits<double>::infinity();
};

class ExpressionStep final : public Step {
 public:
  ExpressionStep(const Binding& binding, const TilingSearch& search)
      : program_(binding, search.tiling(), scratch_),
        threads_(binding.threads_for(search.cycles())) {
    const Tiling& tiling = program_.tiling();
    rows_ = tiling.count(kRows);
    columns_ = tiling.count(kColumns);
    row_tiles_ = tiling.reduced == kRows ? 1 : divide_up(rows_, tiling.tile_rows);
    column_tiles_ = tiling.reduced == kColumns ? 1 : divide_up(columns_, tiling.tile_columns);
    tiles_ = (tiling.reduced == kOuter ? 1 : tiling.count(kOuter)) * row_tiles_ * column_tiles_;
  }

  void run(Frame& frame) const override {
    const Tiling& tiling = program_.tiling();
    parallel_ranges(tiles_, threads_, [&](int64_t begin, int64_t end, int slot) {
      for (int64_t i = begin; i < end; ++i) {
        Tile tile{.outer = i / column_tiles_ / row_tiles_,
                  .row = i / column_tiles_ % row_tiles_ * tiling.tile_rows,
                  .column = i % column_tiles_ * tiling.tile_columns};
        tile.rows = std::min(tiling.tile_rows, rows_ - tile.row);
        tile.columns = std::min(tiling.tile_columns, columns_ - tile.column);
        program_.run(frame, frame.scratch_of(slot), tile);
      }
    });
  }

  std::string name() const override {
    return fmt::format("tiles {}x{}", program_.tiling().tile_rows, program_.tiling().tile_columns);
  }

 private:
  Program program_;
  int threads_;
  int64_t rows_;
  int64_t columns_;
  int64_t row_tiles_;
  int64_t column_tiles_;
  int64_t tiles_;
};

}  // namespace

std::unique_ptr<Step> make_expression_step(const Binding& binding) {
  return std::make_unique<ExpressionStep>(binding, TilingSearch(binding));
}

}  // namespace ingot::cpu

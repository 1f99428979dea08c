#include <fmt/format.h>

#include <numeric>
#include <utility>

#include "cpu/program.h"
#include "cpu/steps.h"

namespace ingot::cpu {
namespace {

using plan::Expr;

// Rough cycles an element, which only have to rank the choices.
constexpr double kVectorCost = 0.15;
constexpr double kTransposeCost = 0.5;
constexpr double kScalarCost = 1.2;
constexpr double kFarCost = 4;  // Each element lies in a cache line of its own.
constexpr double kRowCost = 3;

constexpr int64_t kLongestTransposedRow = 512;

std::vector<int> axes_between(int begin, int end) {
  std::vector<int> axes(end - begin);
  std::iota(axes.begin(), axes.end(), begin);
  return axes;
}

/// Chooses which axes are a tile's columns, rows and outer ones, and the tile's size.
class TilingSearch {
 public:
  explicit TilingSearch(const Binding& binding)
      : binding_(binding), group_(binding.group), extents_(binding(group_.extents)) {
    const auto* rows = group_.as<plan::Rows>();
    kept_ = rank() - (rows ? rows->reduced_axes : 0);
    for (const Expr& expr : group_.exprs) load_strides_.push_back(binding(expr.access.strides));
    for (const plan::Store& store : group_.stores) {
      store_strides_.push_back(binding(store.access.strides));
    }
    find_absorbed();
    if (kept_ < rank()) consider(kept_, rank());
    constexpr int kMostColumnAxes = 3;
    constexpr int64_t kLongRow = 100;
    for (int end = kept_; end > 0; --end) {
      for (int begin = end - 1; begin >= std::max(0, end - kMostColumnAxes); --begin) {
        consider(begin, end);
        if (count(begin, end) >= kLongRow) break;
      }
    }
  }

  int64_t elements() const { return count(0, rank()); }
  double cycles() const { return cost_ * static_cast<double>(elements()); }

  /// Tiles have about the usual number of elements, or `fewest` if that is more.
  Tiling tiling(int64_t fewest) const {
    Tiling tiling{.extents = extents_, .columns = columns_};
    std::vector<int> kept = axes_between(0, kept_);
    const std::vector<int> reduced = axes_between(kept_, rank());
    std::erase_if(kept, [&](int axis) { return std::ranges::count(columns_, axis) > 0; });
    if (columns_.front() == kept_) {
      tiling.reduced = kColumns;
      tiling.rows = kept;
      // Rows that fit a tile are read once, however many passes they take.
      fit(tiling, fewest, 1,
          count(kept_, rank()) <= (reuses_exp() ? Program::kLongestRow : Program::kMaxColumns / 2));
      return tiling;
    }
    const bool transposes = put_unit_stride_last(kept);
    const bool transposes_rows = has_dense_reduced_axis();
    tiling.reduced = has_small_window() && !transposes_rows ? kOuter : kRows;
    tiling.rows = tiling.reduced == kRows ? reduced : kept;
    tiling.outer = tiling.reduced == kRows ? kept : reduced;
    // Within a tile of a window, rows share the work that depends on the columns alone.
    const bool is_tall = tiling.reduced == kRows || (kept_ < rank() && varies_columns());
    const int64_t wanted_rows =
        transposes || transposes_rows ? 32 : (is_tall ? 16 : (varies_columns() ? 4 : 1));
    fit(tiling, fewest, std::min(wanted_rows, tiling.count(kRows)), false);
    return tiling;
  }

 private:
  int rank() const { return static_cast<int>(extents_.size()); }
  int64_t count(int begin, int end) const {
    return std::accumulate(extents_.begin() + begin, extents_.begin() + end, int64_t{1},
                           std::multiplies());
  }

  /// Keeping a long row in the second cache is quicker than working its exponentials out again.
  bool reuses_exp() const {
    const std::vector<int> uses = count_uses(group_);
    for (size_t id = 0; id < uses.size(); ++id) {
      const Expr& expr = group_.exprs[id];
      if (expr.kind == Expr::Kind::Map && expr.op == ir::ScalarOp::Exp && uses[id] > 1) return true;
    }
    return false;
  }

  /// Such a reduction is walked with whole tiles of results. A long one fills the tile itself.
  bool has_small_window() const { return count(kept_, rank()) <= (rank() - kept_ > 1 ? 200 : 32); }

  static uint32_t bits_between(int begin, int end) {
    return ((uint64_t{1} << (end - begin)) - 1) << begin;
  }
  uint32_t column_bits() const { return bits_between(columns_.front(), columns_.back() + 1); }

  bool varies_columns() const {
    return columns_.size() > 1 || std::ranges::any_of(group_.exprs, [&](const Expr& expr) {
             return expr.kind == Expr::Kind::Load && (varies(expr.shift(), column_bits()) ||
                                                      varies(expr.condition(), column_bits()));
           });
  }

  /// Whether a load finds its elements side by side along the one reduced axis, and not the
  /// columns.
  bool has_dense_reduced_axis() const {
    return kept_ + 1 == rank() && std::ranges::any_of(load_strides_, [&](const auto& strides) {
             return !strides.empty() && strides.back() == 1 && strides[columns_.back()] > 1;
           });
  }

  /// Marks the sums and conjunctions whose terms an access takes one by one.
  void find_absorbed() {
    absorbed_.resize(group_.exprs.size());
    const auto absorb = [&](plan::ExprId id, ir::ScalarOp op) {
      if (id == plan::kNoExpr) return;
      if (group_.exprs[id].kind == Expr::Kind::Map && group_.exprs[id].op == op)
        absorbed_[id] = true;
    };
    for (size_t id = absorbed_.size(); id-- > 0;) {
      const Expr& expr = group_.exprs[id];
      if (expr.kind == Expr::Kind::Load) {
        absorb(expr.shift(), ir::ScalarOp::Add);
        absorb(expr.condition(), ir::ScalarOp::And);
      } else if (absorbed_[id]) {
        absorb(expr.args[0], expr.op);
        absorb(expr.args[1], expr.op);
      }
    }
  }

  void fit(Tiling& tiling, int64_t fewest, int64_t wanted_rows, bool whole_rows) const {
    const int64_t elements = std::max(fewest, tile_elements(group_, tiling.columns));
    const int64_t columns = tiling.count(kColumns);
    int64_t most_columns = std::min(Program::kMaxColumns, elements / wanted_rows);
    if (tiling.reduced == kRows) {
      // The threads can share nothing but the columns and the outer axes.
      const int64_t cuts = divide_up(binding_.threads_for(cycles()), tiling.count(kOuter));
      most_columns = std::min(most_columns, round_up(divide_up(columns, cuts), 16));
    }
    const int64_t piece = even_piece(columns, most_columns, 16);
    tiling.tile_columns = whole_rows ? columns : std::min(columns, piece);
    int64_t most_rows = std::max(wanted_rows, elements / tiling.tile_columns);
    if (tiling.reduced != kRows) {
      const int64_t cuts = divide_up(binding_.threads_for(cycles()),
                                     tiling.reduced == kOuter ? divide_up(columns, piece) : 1);
      most_rows = std::min(most_rows, divide_up(tiling.count(kRows), cuts));
    }
    tiling.tile_rows = even_piece(tiling.count(kRows), most_rows);
  }

  bool varies(plan::ExprId id, uint32_t axes) const {
    return id != plan::kNoExpr && (group_.exprs[id].varies & axes);
  }

  /// Of one element of an access, along these columns.
  double access_cost(const std::vector<int>& columns, const std::vector<int64_t>& strides,
                     bool is_shifted, bool is_plain) const {
    const AxisMap map(columns, extents_, strides);
    const double by_run =
        kRowCost * (map.is_linear() ? 1 : 4) / static_cast<double>(map.run(0).length);
    const int64_t step = std::abs(map.step());
    if (step > 8) {
      const auto dense = std::ranges::find(strides, 1) - strides.begin();
      // Long reduced rows leave a tile too few of them to transpose.
      const bool is_flat = columns[0] == kept_ && count(kept_, rank()) > kLongestTransposedRow;
      const bool transposes = is_plain && !is_flat && map.is_linear() && dense < rank() &&
                              (dense < kept_ || kept_ + 1 == rank());
      return (transposes ? kTransposeCost : kFarCost) + by_run;
    }
    const double gathered =
        kScalarCost + kRowCost / static_cast<double>(count(columns[0], columns.back() + 1));
    if (is_shifted) return gathered;
    return std::min(gathered, (map.step() == 1 ? kVectorCost : kScalarCost / 2) + by_run);
  }

  void consider(int begin, int end) {
    const std::vector<int> columns = axes_between(begin, end);
    const uint32_t along = bits_between(begin, end);
    const uint32_t down = bits_between(0, has_small_window() ? kept_ : rank()) & ~along;
    const auto length = static_cast<double>(count(begin, end));
    const double rows = std::min(8.0, static_cast<double>(count(0, rank())) / length);
    double cost = 0;
    for (size_t id = 0; id < group_.exprs.size(); ++id) {
      const Expr& expr = group_.exprs[id];
      if (absorbed_[id]) continue;
      if (expr.kind == Expr::Kind::Reduce) {
        cost += kVectorCost + (begin == kept_ ? 4 * kRowCost : kRowCost) / length;
      } else if (!(expr.varies & along)) {
        cost += (expr.kind == Expr::Kind::Map ? kVectorCost : kScalarCost) / length;
      } else {
        double each = (expr.dtype == DType::F32 ? 1 : 2) * kVectorCost + kRowCost / 2 / length;
        if (expr.kind == Expr::Kind::Position) each = kScalarCost;
        if (expr.kind == Expr::Kind::Load) {
          each = access_cost(columns, load_strides_[id], varies(expr.shift(), along),
                             expr.shift() == plan::kNoExpr && expr.condition() == plan::kNoExpr);
          // A condition may change as often as the innermost axis starts over.
          if (varies(expr.condition(), along)) {
            each += 4 * kRowCost / static_cast<double>(extents_[end - 1]);
          }
        }
        cost += expr.varies & (begin == kept_ ? ~along : down) ? each : each / rows;
      }
    }
    for (size_t i = 0; i < group_.stores.size(); ++i) {
      const plan::Store& store = group_.stores[i];
      if (store.once_a_row) continue;
      cost += 1.5 * access_cost(columns, store_strides_[i], varies(store.shift, along),
                                store.shift == plan::kNoExpr);
    }
    // More axes have to be clearly better, since they leave fewer rows.
    if (cost < 0.9 * cost_) {
      cost_ = cost;
      columns_ = columns;
    }
  }

  /// Where an access is strided along the columns, makes its dense axis the innermost of the rows.
  bool put_unit_stride_last(std::vector<int>& axes) const {
    const auto try_access = [&](const std::vector<int64_t>& strides) {
      if (strides.empty() || std::abs(strides[columns_.back()]) <= 1) return false;
      const auto dense = std::ranges::find_if(axes, [&](int axis) { return strides[axis] == 1; });
      if (dense == axes.end()) return false;
      std::rotate(dense, dense + 1, axes.end());
      return true;
    };
    return std::ranges::any_of(store_strides_, try_access) ||
           std::ranges::any_of(load_strides_, try_access);
  }

  const Binding& binding_;
  const plan::Group& group_;
  std::vector<int64_t> extents_;
  int kept_ = 0;
  std::vector<std::vector<int64_t>> load_strides_;  // By expression.
  std::vector<std::vector<int64_t>> store_strides_;
  std::vector<bool> absorbed_;  // By expression.
  std::vector<int> columns_;
  double cost_ = std::numeric_limits<double>::infinity();
};

class ExpressionStep final : public Step {
 public:
  ExpressionStep(const Binding& binding, const TilingSearch& search, int64_t fewest)
      : program_(binding, search.tiling(fewest), scratch_),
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
    const bool goes_down = program_.shares_columns();
    std::array<int64_t, kMaxThreads> last_columns;
    std::fill_n(last_columns.begin(), threads_, -1);
    parallel_ranges(tiles_, threads_, [&](int64_t begin, int64_t end, int slot) {
      int64_t last_column = last_columns[slot];
      for (int64_t i = begin; i < end; ++i) {
        const int64_t place = i % (row_tiles_ * column_tiles_);
        Tile tile{
            .outer = i / (row_tiles_ * column_tiles_),
            .row = (goes_down ? place % row_tiles_ : place / column_tiles_) * tiling.tile_rows,
            .column =
                (goes_down ? place / row_tiles_ : place % column_tiles_) * tiling.tile_columns};
        tile.rows = std::min(tiling.tile_rows, rows_ - tile.row);
        tile.columns = std::min(tiling.tile_columns, columns_ - tile.column);
        program_.run(frame, frame.scratch_of(slot), tile, {},
                     std::exchange(last_column, tile.column) == tile.column);
      }
      if (last_columns[slot] != last_column) last_columns[slot] = last_column;
    });
  }

  const Program& program() const { return program_; }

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
  constexpr int64_t kFewestTiles = 4;  // For a thread.
  const TilingSearch search(binding);
  auto step = std::make_unique<ExpressionStep>(binding, search, 0);
  if (!step->program().is_one_loop()) return step;
  // Where nothing needs the cache, fewer tiles interrupt the streams from memory less often. A
  // transposition or a gather does need some.
  const int64_t most = (step->program().has_dense_loads() ? 4 : 1) * Program::kMaxColumns;
  const int64_t elements = std::min(most, search.elements() / (kFewestTiles * binding.threads));
  if (elements < Program::kMaxColumns) return step;
  return std::make_unique<ExpressionStep>(binding, search, elements);
}

}  // namespace ingot::cpu

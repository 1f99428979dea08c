#include <algorithm>
#include <bit>
#include <cmath>

#include "cuda/site.h"

namespace ingot::cuda {
namespace {

using plan::Expr;
using plan::ExprId;

/// Vectors run either along a row, whose threads are then neighbours, or across neighbouring rows.
struct Tiling {
  Site::Lanes lanes;
  bool along_row = true;
  int row_threads = 1;
  int rows = 1;  // In one block.
};

int outer_axes_of(const plan::Group& group) {
  return static_cast<int>(group.extents.size()) - group.as<plan::Rows>()->reduced_axes;
}

class Generator {
 public:
  Generator(const Problem& problem, const Tiling& tiling)
      : group_(problem.group),
        tiling_(tiling),
        rank_(static_cast<int>(group_.extents.size())),
        outer_axes_(outer_axes_of(group_)),
        length_(count_runs(group_, tiling.lanes, outer_axes_, rank_)),
        source_(problem),
        row_(source_, tiling.lanes) {}

  Kernel generate() {
    const Dim rows = count_runs(group_, tiling_.lanes, 0, outer_axes_);
    source_.integer("rows", rows);
    source_.integer("length", length_);
    const int stride = tiling_.along_row ? 1 : tiling_.rows;
    append(code_, "const int part = threadIdx.x / {} % {};", stride, tiling_.row_threads);
    append(code_, "const Unsigned row = Unsigned(block_index(p)) * {0} + threadIdx.x / {1} % {0};",
           tiling_.rows, tiling_.along_row ? tiling_.row_threads : 1);
    row_.locate("least<Unsigned>(row, p.rows - 1)", 0, outer_axes_, true);
    row_.evaluate_constants();
    hold_short_rows();
    code_ += "await_inputs(p);\nWriter writer;\n";
    for (Site& trip : trips_) trip.evaluate_loads([](const Expr&) { return true; });
    flush();

    for (const std::vector<ExprId>& pass : passes()) reduce(pass, stride);
    if (!std::ranges::all_of(group_.stores, &plan::Store::once_a_row)) {
      for_each_run([&](Site& site, const std::string& is_inside) {
        for (const plan::Store& store : group_.stores) {
          if (!store.once_a_row) site.store(store, "row < p.rows && " + is_inside);
        }
      });
    }
    for (const plan::Store& store : group_.stores) {
      if (store.once_a_row) row_.store(store, "row < p.rows && part == 0");
    }
    flush();
    return source_.finish(
        fmt::format("#include \"launch.cuh\"\n#include \"reduce.cuh\"\nKERNEL {{\n{}"
                    "writer.report(p.faults);\n}}",
                    code_),
        {ceil_div(rows, tiling_.rows), tiling_.rows * tiling_.row_threads});
  }

 private:
  Site run_site(const std::string& suffix, const std::string& position) {
    Site site(source_, tiling_.lanes, suffix, &row_, ~0U << outer_axes_);
    site.locate(position, outer_axes_, rank_, true);
    return site;
  }

  /// A thread whose share of the row is small keeps it in registers for all passes.
  void hold_short_rows() {
    const int64_t trips = (length_.hint() + tiling_.row_threads - 1) / tiling_.row_threads;
    const auto loads = std::ranges::count_if(
        group_.exprs, [](const Expr& expr) { return expr.kind == Expr::Kind::Load; });
    if (length_.is_static() && trips * std::max(tiling_.lanes.count, 4) * loads <= 256) {
      for (int trip = 0; trip < trips; ++trip) {
        trips_.push_back(run_site(
            fmt::format("_{}", trip),
            fmt::format("least<Index>(part + {}, p.length - 1)", trip * tiling_.row_threads)));
        trips_.back().evaluate_constants();
      }
    }
    flush();
  }

  void flush() {
    code_ += row_.take();
    for (Site& trip : trips_) code_ += trip.take();
  }

  void for_each_run(const std::function<void(Site&, const std::string&)>& write) {
    for (size_t trip = 0; trip < trips_.size(); ++trip) {
      write(trips_[trip], fmt::format("part + {} < p.length", trip * tiling_.row_threads));
    }
    if (!trips_.empty()) {
      flush();
      return;
    }
    Site site = run_site("_run", "run");
    write(site, "true");
    flush();
    append(code_,
           "_Pragma(\"unroll 4\") for (Index run = part; run < p.length; run += {}) {{\n{}}}",
           tiling_.row_threads, site.take());
  }

  /// The reductions, grouped so that each depends only on earlier groups.
  std::vector<std::vector<ExprId>> passes() const {
    std::vector<size_t> level(group_.exprs.size());
    std::vector<std::vector<ExprId>> result;
    for (ExprId id = 0; id < std::ssize(level); ++id) {
      for (const ExprId arg : group_.exprs[id].args) {
        if (arg != plan::kNoExpr) level[id] = std::max(level[id], level[arg]);
      }
      if (group_.exprs[id].kind != Expr::Kind::Reduce) continue;
      result.resize(std::max(result.size(), level[id] + 1));
      result[level[id]++].push_back(id);
    }
    return result;
  }

  void reduce(const std::vector<ExprId>& pass, int stride) {
    const auto width = [&](ExprId id) { return row_.is_vector(id) ? tiling_.lanes.count : 1; };
    const auto takes_levels = [&](ExprId id) {
      const Expr& expr = group_.exprs[id];
      return expr.reduce == ir::ReduceOp::Max && !tiling_.along_row && !is_float(expr.dtype) &&
             row_.has_packed_levels(expr.args[0]) && source_.problem().hardware.architecture >= 90;
    };
    for (const ExprId id : pass) {
      const Expr& expr = group_.exprs[id];
      const std::string_view type = type_name(group_.exprs[expr.args[0]].dtype);
      append(code_, "reduction::{}<{}> r{}[{}];", name_of(expr.reduce), type, id, width(id));
      if (takes_levels(id))
        append(code_, "reduction::max_levels<{}, {}> m{};", type, width(id), id);
    }
    for_each_run([&](Site& site, const std::string& is_inside) {
      for (const ExprId id : pass) {
        const ExprId operand = group_.exprs[id].args[0];
        site.evaluate(operand);
        if (takes_levels(id)) {
          append(site.code(), "if ({}) m{}.add({});", is_inside, id, site.name_of(operand));
          continue;
        }
        append(site.code(), "FOR(l, {}) if ({} && l < {}) r{}[{}].add({}, {});",
               tiling_.lanes.count, is_inside,
               tiling_.along_row ? site.valid_lanes() : std::to_string(width(id)), id,
               width(id) > 1 ? "l" : "0", site.lane_of(operand),
               rank_ > outer_axes_ ? site.coordinate(rank_ - 1) : "0");
      }
    });
    for (const ExprId id : pass) {
      if (takes_levels(id))
        append(code_, "FOR(l, {0}) r{1}[l].add(m{1}.get(l), 0);", width(id), id);
      append(code_, "combine_row<kThreads, {}, {}, {}>(r{});", stride, tiling_.row_threads, id, id);
      append(code_, "{} e{};", row_.type_of(id), id);
      append(code_, "FOR(l, {0}) e{1}{2} = r{1}[l].result();", width(id), id,
             width(id) > 1 ? ".v[l]" : "");
      row_.provide(id, fmt::format("e{}", id));
    }
  }

  const plan::Group& group_;
  Tiling tiling_;
  int rank_;
  int outer_axes_;
  Dim length_;  // In runs.
  Source source_;
  Site row_;
  std::vector<Site> trips_;
  std::string code_;
};

/// Whether the loads that span the row are contiguous along it, and not across rows.
bool runs_along_row(const plan::Group& group) {
  const int outer_axes = outer_axes_of(group);
  if (outer_axes == std::ssize(group.extents)) return false;
  return std::ranges::none_of(group.exprs, [&](const Expr& expr) {
    return expr.kind == Expr::Kind::Load && expr.access.strides[outer_axes - 1].is(1) &&
           expr.varies >> outer_axes != 0;
  });
}

double estimate_us(const Problem& problem, const Tiling& tiling, double rows, double length) {
  const double trips = std::ceil(length / tiling.row_threads);
  const double span = tiling.row_threads * (tiling.along_row ? 1 : tiling.rows);
  const double blocks = std::ceil(rows / tiling.rows);
  const double warps =
      std::ceil(blocks / problem.hardware.multiprocessors) * tiling.rows * tiling.row_threads / 32;
  const double combine =
      std::log2(tiling.row_threads) * (tiling.along_row ? 1 : tiling.lanes.count);
  const double coalesced =
      (tiling.along_row ? tiling.row_threads : tiling.rows) * tiling.lanes.count;
  const double issue =
      trips * (tiling.lanes.count + 4 + 64 / std::min(coalesced, 64.0)) + 2 * combine + 8;
  return 0.25 * std::ceil(trips / 4) + (span > 32 && tiling.row_threads > 1 ? 0.15 : 0) +
         0.003 * issue * std::max(1.0, warps / 4);
}

}  // namespace

std::vector<Candidate> row_candidates(const Problem& problem) {
  constexpr int kMostSharedBytes = 40 * 1024;
  const plan::Group& group = problem.group;
  const int rank = static_cast<int>(group.extents.size());
  const int outer_axes = outer_axes_of(group);
  const bool along_row = runs_along_row(group);
  const int axis = along_row ? rank - 1 : outer_axes - 1;
  int widest = largest_divisor(group.extents[axis], widest_vector(problem));
  // Padded rows go in vectors too, with a tail.
  if (along_row && widest < 4 && group.extents[axis].hint() > 8 &&
      count_vector_loads(problem, {axis, 8}).are_whole()) {
    widest = 8;
  }
  const auto reductions = std::ranges::count(group.exprs, Expr::Kind::Reduce, &Expr::kind);

  std::vector<Candidate> candidates;
  for (int count = widest; count >= std::max(1, widest / (along_row ? 2 : 4)); count /= 2) {
    const Site::Lanes lanes{axis, count};
    const int64_t rows = count_runs(group, lanes, 0, outer_axes).hint();
    const int64_t length = count_runs(group, lanes, outer_axes, rank).hint();
    for (int threads = 1; threads <= 1024 && threads < 2 * length; threads *= 2) {
      const Tiling tiling{lanes, along_row, threads, std::max(128 / threads, along_row ? 1 : 2)};
      if (tiling.rows * threads > 1024 ||
          (threads > 1 && !along_row &&
           reductions * count * 16 * tiling.rows * threads / std::max(1, 32 / tiling.rows) >
               kMostSharedBytes)) {
        continue;
      }
      candidates.push_back(
          {fmt::format("rows {}x{}x{}", tiling.rows, threads, count),
           estimate_us(problem, tiling, static_cast<double>(rows), static_cast<double>(length)),
           [&problem, tiling] { return Generator(problem, tiling).generate(); }});
    }
  }
  return candidates;
}

}  // namespace ingot::cuda

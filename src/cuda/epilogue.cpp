#include "cuda/epilogue.h"

#include <algorithm>

#include "cuda/site.h"
#include "ir/ops.h"

namespace ingot::cuda {
namespace {

using plan::Expr;

int column_axes_of(const plan::Group& group) {
  const auto* matmul = group.as<plan::MatMul>();
  return matmul != nullptr ? matmul->column_axes : group.as<plan::Conv>()->column_axes;
}

struct Parts {
  std::string members;
  std::string fetch = "return {};\n";
  std::string finish;
  size_t staged = 0;
  std::string fetch_constants;
};

std::string assemble(const Parts& parts) {
  return fmt::format(
      "#include \"scalar.cuh\"\nstruct Epilogue {{\nstatic constexpr int kStaged = {};\n"
      "struct Loaded {{\n{}}};\n"
      "DEVICE static void fetch_constants(const Params& p, Index column, f32* constants) {{\n{}}}\n"
      "DEVICE static Loaded fetch(const Params& p, Index row, Index column) {{\n{}}}\n"
      "template <class Sums>\n"
      "DEVICE static Moments finish(const Params& p, Index row, Index column, bool is_inside,\n"
      "const Sums& sums, Moments moments, const Loaded& loaded,\n"
      "const Lanes<f32, kLanes>* constants, Writer& writer) "
      "{{\nMoments made = {{}};\n{}return made;\n}}\n}};\n",
      parts.staged, parts.members, parts.fetch_constants, parts.fetch, parts.finish);
}

int row_axes_of(const plan::Group& group) {
  return static_cast<int>(group.extents.size()) - column_axes_of(group);
}

bool is_column_constant(const Problem& problem, const Expr& expr) {
  const plan::Group& group = problem.group;
  if (expr.kind != Expr::Kind::Load) return false;
  const plan::Buffer& buffer = problem.buffer(expr.access.buffer);
  return buffer.kind == plan::Buffer::Kind::Constant && buffer.dtype == DType::F32 &&
         expr.shift() == plan::kNoExpr && expr.condition() == plan::kNoExpr &&
         (expr.varies & ~(~0U << row_axes_of(group))) == 0 &&
         expr.varies >> (group.extents.size() - 1) != 0;
}

}  // namespace

EpilogueLoads epilogue_loads(const Problem& problem, int lanes) {
  const plan::Group& group = problem.group;
  EpilogueLoads loads;
  for (const Expr& expr : group.exprs) {
    if (expr.kind != Expr::Kind::Load) continue;
    const bool is_vector = expr.varies >> (group.extents.size() - 1) != 0;
    const size_t size = size_of(problem.buffer(expr.access.buffer).dtype);
    const size_t bytes = expr.access.strides.back().is(1) ? size : std::max<size_t>(size, 4);
    const int registers = static_cast<int>((is_vector ? lanes : 1) * bytes + 3) / 4;
    if (is_column_constant(problem, expr)) {
      ++loads.column_constants;
    } else {
      loads.other_registers += is_vector ? registers : (registers + 1) / 2;
    }
  }
  return loads;
}

std::string write_epilogue(Source& source, int lanes, bool stages_constants) {
  const plan::Group& group = source.problem().group;
  const int rank = static_cast<int>(group.extents.size());
  const int row_axes = row_axes_of(group);
  Site fetch(source, {rank - 1, lanes});
  Site finish(source, {rank - 1, lanes});
  for (Site* site : {&fetch, &finish}) {
    site->locate("row", 0, row_axes, false);
    site->locate("column", row_axes, rank, false);
  }

  Parts parts;
  const auto is_staged = [&](const Expr& expr) {
    return stages_constants && is_column_constant(source.problem(), expr);
  };
  Site stage(source, {rank - 1, 1});
  stage.locate("column", row_axes, rank, false);
  for (const plan::ExprId id : stage.evaluate_loads(is_staged)) {
    append(stage.code(), "constants[{}] = {};", parts.staged, stage.name_of(id));
    finish.provide(id, fmt::format("constants[{}]", parts.staged++));
  }
  parts.fetch_constants = stage.take();

  std::string names;
  for (const plan::ExprId id : fetch.evaluate_loads(std::not_fn(is_staged))) {
    append(parts.members, "{} e{};", fetch.type_of(id), id);
    names += fetch.name_of(id) + ", ";
    finish.provide(id, fmt::format("loaded.e{}", id));
  }
  append(fetch.code(), "return {{{}}};", names);

  for (plan::ExprId id = 0; id < std::ssize(group.exprs); ++id) {
    const Expr::Kind kind = group.exprs[id].kind;
    // Plain arithmetic may run outside the result, but nothing that reads memory or reports faults.
    if ((kind == Expr::Kind::Load && finish.name_of(id).empty()) ||
        (kind == Expr::Kind::Map && group.exprs[id].op == ir::ScalarOp::CheckIndex)) {
      finish.code() += "if (!is_inside) return made;\n";
    }
    if (kind == Expr::Kind::Accumulator) finish.provide(id, lanes > 1 ? "sums" : "sums.v[0]");
    if (kind == Expr::Kind::RowSum) finish.provide(id, "moments.sum");
    if (kind == Expr::Kind::RowSquares) finish.provide(id, "moments.squares");
  }
  for (const plan::Store& store : group.stores)
    finish.store(store, store.once_a_row ? "is_inside && column == 0" : "is_inside");
  if (const plan::Moments& read = group.moments_read; read.buffer >= 0) {
    source.declare("#define READS_MOMENTS");
    source.pointer("moments_read", DType::F32,
                   address_of(source.problem(), {read.buffer, read.offset}));
    source.integer("moments_stride", read.row_stride);
    source.integer("parts_read", read.parts);
  }
  if (const plan::Moments& written = group.moments_written; written.buffer >= 0) {
    source.declare("#define WRITES_MOMENTS");
    source.pointer("moments_written", DType::F32, {written.buffer});
    source.integer("parts_written", written.parts);
    append(finish.code(), "FOR(l, {0}) made = {{made.sum + {1}, made.squares + {1} * {1}}};", lanes,
           finish.lane_of(written.of));
  }
  parts.fetch = fetch.take();
  parts.finish = finish.take();
  return assemble(parts);
}

std::string write_probe_epilogue(Source& source, int lanes) {
  const plan::Group& group = source.problem().group;
  const auto split = group.extents.end() - column_axes_of(group);
  const Dim pitch = ceil_div(ir::product({split, group.extents.end()}), lanes) * lanes;
  const bool stores_bytes = widest_vector(source.problem()) == 16 && lanes > 1;
  source.pointer("scratch", stores_bytes ? DType::U8 : DType::F16, {Address::kScratch});
  source.integer("pitch", pitch);
  source.kernel().scratch_bytes = ir::product({group.extents.begin(), split}) * pitch * 2;
  Parts parts;
  append(parts.finish,
         "auto* to = p.scratch + row * p.pitch + column;\nLanes<f32, kLanes> values;\n"
         "FOR(l, kLanes) values.v[l] = sums.v[l];\n{}",
         stores_bytes ? "writer.store_packed(to, pack_levels<u8, true>(values), is_inside);"
         : lanes > 1  ? "writer.store_pack(to, values, is_inside);"
                      : "if (is_inside) writer.store(to, values.v[0]);");
  return assemble(parts);
}

int epilogue_lanes(const plan::Group& group, int most) {
  const Dim& inner = group.extents.back();
  if (column_axes_of(group) > 1) return largest_divisor(inner, most);
  // A quad of threads covers four vectors, so narrow results take narrow ones.
  while (most > 2 && inner.hint() <= 2 * int64_t{most}) most /= 2;
  return most;
}

int aligned_lanes(const Problem& problem, int most) {
  int lanes = most;
  for (const plan::Store& store : problem.group.stores) {
    const std::vector<Dim>& strides = store.access.strides;
    if (!strides.back().is(1)) continue;
    const int enough = static_cast<int>(16 / size_of(problem.buffer(store.access.buffer).dtype));
    int alignment = largest_divisor(store.access.offset, enough);
    for (const Dim& stride : std::span(strides).first(strides.size() - 1))
      alignment = largest_divisor(stride, alignment);
    if (alignment < enough) lanes = std::min(lanes, std::max(alignment, 2));
  }
  return lanes;
}

ir::Value pack_weights(const ir::Value& weights, DType dtype, int lanes, int64_t channel_multiple) {
  const int pairs = std::max(lanes / 2, 1);
  ir::Shape shape = weights->shape;
  const ir::Shape padding = {0, -shape[1] % (8 * pairs), 0, -shape[3] % channel_multiple};
  ir::Value packed = ir::pad(weights, {0, 0, 0, 0}, padding, ir::scalar(0, weights->dtype));
  shape = packed->shape;
  packed =
      ir::reshape(packed, {shape[0] * shape[1] / (8 * pairs), 4, pairs, 2, shape[2], shape[3]});
  return ir::cast(ir::reshape(ir::transpose(packed, {0, 2, 1, 3, 4, 5}), shape), dtype);
}

}  // namespace ingot::cuda

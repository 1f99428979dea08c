#include <algorithm>
#include <cmath>

#include "cuda/epilogue.h"
#include "cuda/geometry.h"
#include "cuda/site.h"

namespace ingot::cuda {
namespace {

constexpr int kDepthBytes = 64;
constexpr int kStages = 4;

struct Tiling {
  int warps_m;
  int warps_n;
  int blocks;  // Of 16 rows, for each warp.
  int warp_columns;

  int rows() const { return 16 * blocks * warps_m; }
  int columns() const { return warp_columns * warps_n; }
};

void describe_operands(Source& source, const Geometry& g, int lanes, int vector) {
  const Problem& problem = source.problem();
  const DType dtype = problem.group.operand_type;
  Geometry packed = g;
  Dim b_rows = g.columns;
  source.pointer("a", dtype, address_of(problem, g.a->access));
  if (g.b->constant) {
    const ir::Value weights = pack_weights(g.weights(), weight_type(problem.group), lanes, vector);
    source.pointer("b", weights->dtype, {-1, weights});
    source.kernel().weights = weights;
    b_rows = weights->shape[1];
    packed.b_row_stride = weights->shape[3];
    for (size_t axis = 3; axis-- > 0;) {
      packed.axes[axis].b_stride = packed.b_row_stride;
      packed.b_row_stride = packed.b_row_stride * g.axes[axis].taps;
    }
    packed.b_slice_stride = packed.b_row_stride * b_rows;
  } else {
    source.pointer("b", weight_type(problem.group), address_of(problem, g.b->access));
  }
  source.integer("b_rows", b_rows);
  source.integer("a_slice", g.a_slice_stride);
  source.integer("a_row", g.a_image_stride);
  source.integer("b_slice", packed.b_slice_stride);
  source.integer("b_row", packed.b_row_stride);
  for (size_t i = 0; i < 3; ++i) {
    const Geometry::Axis& axis = packed.axes[i];
    const std::array<std::pair<const char*, Dim>, 8> values = {{{"in", axis.in},
                                                                {"out", axis.out},
                                                                {"taps", axis.taps},
                                                                {"stride", axis.stride},
                                                                {"dilation", axis.dilation},
                                                                {"pad", axis.pad},
                                                                {"a", axis.a_stride},
                                                                {"b", axis.b_stride}}};
    for (const auto& [name, value] : values)
      source.integer(fmt::format("{}_{}", name, "zyx"[i]), value);
  }
}

Kernel generate(const Problem& problem, const Tiling& tiling) {
  const plan::Group& group = problem.group;
  const Geometry g(group);
  const int size = static_cast<int>(size_of(group.operand_type));

  // A vector that is only partly copied must still lie within memory of ours.
  const auto is_callers = [&](const plan::Operand* operand) {
    return !operand->constant &&
           problem.buffer(operand->access.buffer).kind <= plan::Buffer::Kind::Output;
  };
  const bool needs_whole_vectors = g.is_grouped() || is_callers(g.a) || is_callers(g.b);
  const int vector = needs_whole_vectors && !is_multiple(g.channels, 16 / size) ? 1 : 16 / size;
  int lanes = epilogue_lanes(group, g.b->constant ? std::min(8, tiling.warp_columns / 4) : 2);
  if (g.is_grouped()) lanes = largest_divisor(g.columns, lanes);
  const Dim tiles_m = ceil_div(g.rows(), tiling.rows());
  const Dim tiles_n = ceil_div(g.columns, tiling.columns());

  Source source(problem);
  source.type("Operand", group.operand_type);
  source.type("Sum", problem.sum_type());
  source.constant("kTensorCores", problem.uses_tensor_cores());
  source.constant("kTransposed", g.is_transposed);
  source.constant("kRereadsA", g.axes[2].a_stride.is(0) || !g.taps().is(1));
  source.constant("kWarpsM", tiling.warps_m);
  source.constant("kWarpsN", tiling.warps_n);
  source.constant("kBlocks", tiling.blocks);
  source.constant("kWarpColumns", tiling.warp_columns);
  source.constant("kStages", kStages);
  source.constant("kVector", vector);
  source.constant("kLanes", lanes);
  source.constant("kAhead", 2);
  describe_operands(source, g, lanes, vector);
  source.integer("rows", g.rows());
  source.integer("columns", g.columns);
  source.integer("channels", g.channels);
  source.integer("slice_rows", g.is_conv ? 0 : g.rows());
  source.integer("slice_columns", g.is_conv ? g.columns : 0);
  source.integer("tiles_m", tiles_m);
  source.integer("tiles_n", tiles_n);
  source.integer("steps",
                 ceil_div(g.taps() * ceil_div(g.channels, vector) * vector, kDepthBytes / size));
  return source.finish(write_epilogue(source, lanes) + "#include \"contraction.cuh\"",
                       {g.slices * tiles_m * tiles_n, 32 * tiling.warps_m * tiling.warps_n,
                        kStages * (tiling.rows() + tiling.columns()) * (kDepthBytes + 16)});
}

}  // namespace

std::vector<Candidate> contraction_candidates(const Problem& problem) {
  const Geometry g(problem.group);
  std::vector<Tiling> tilings = {
      {2, 2, 2, 32}, {2, 2, 1, 16}, {4, 1, 1, 32}, {4, 1, 2, 16}, {4, 2, 2, 32}};
  if (problem.uses_tensor_cores()) tilings.insert(tilings.end(), {{2, 2, 4, 32}, {2, 4, 4, 32}});

  std::vector<Candidate> candidates;
  for (const Tiling& tiling : tilings) {
    if (problem.group.moments_written.buffer >= 0 && tiling.warp_columns < 32) continue;
    const Dim tiles =
        g.slices * ceil_div(g.rows(), tiling.rows()) * ceil_div(g.columns, tiling.columns());
    const double waves =
        std::ceil(static_cast<double>(tiles.hint()) / problem.hardware.multiprocessors);
    // Each step multiplies a tile and loads its edges.
    const double step =
        tiling.rows() * tiling.columns() + 48.0 * (tiling.rows() + tiling.columns());
    candidates.push_back({fmt::format("{} {}x{}", problem.uses_tensor_cores() ? "mma" : "fma",
                                      tiling.rows(), tiling.columns()),
                          waves * step, [&problem, tiling] { return generate(problem, tiling); }});
  }
  return candidates;
}

}  // namespace ingot::cuda

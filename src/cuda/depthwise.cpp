#include <cmath>

#include "cuda/epilogue.h"
#include "cuda/geometry.h"
#include "cuda/site.h"
#include "ir/ops.h"

namespace ingot::cuda {
namespace {

constexpr int kThreads = 128;

/// What one thread makes.
struct Patch {
  int lanes;
  int run;
  int lines;
};

Dim items_of(const Geometry& g, const Patch& patch) {
  return g.images * ceil_div(g.axes[1].out, patch.lines) * ceil_div(g.axes[2].out, patch.run) *
         (g.slices / patch.lanes);
}

/// A thread's instructions: for its products, and for loading and widening their operands.
double work_of(const Geometry& g, const Patch& patch) {
  const auto span = [](const Geometry::Axis& axis, int outputs) {
    return (outputs - 1) * axis.stride + axis.taps.hint();
  };
  const int64_t loads = span(g.axes[1], patch.lines) * span(g.axes[2], patch.run) + g.taps().hint();
  return static_cast<double>(g.taps().hint() * patch.lines * patch.run * patch.lanes +
                             loads * (patch.lanes + 6));
}

std::vector<Patch> patches_for(const Geometry& g, int most_lanes) {
  constexpr int kMostSums = 32;  // More leave too few warps, with code too long for their cache.
  const Geometry::Axis& y = g.axes[1];
  std::vector<Patch> patches;
  for (int lanes = most_lanes; lanes >= 2; lanes /= 2) {
    for (const int run : {1, 2, 4}) patches.push_back({lanes, run, 1});
    if (y.dilation > 1 || y.taps.hint() <= y.stride) continue;
    for (const auto& [run, lines] : {std::pair{2, 2}, {4, 2}, {4, 4}, {8, 2}}) {
      if (lanes * run * lines <= kMostSums) patches.push_back({lanes, run, lines});
    }
  }
  return patches;
}

Kernel generate(const Problem& problem, const Patch& patch) {
  const auto [lanes, run, lines] = patch;
  const Geometry g(problem.group);
  const Geometry::Axis& y = g.axes[1];
  const Geometry::Axis& x = g.axes[2];
  const DType dtype = problem.group.operand_type;
  const ir::Value weights =
      ir::cast(ir::transpose(g.weights(), {1, 2, 3, 0}), weight_type(problem.group));

  Source source(problem);
  source.type("Operand", dtype);
  source.type("Weight", weights->dtype);
  source.type("Sum", problem.sum_type());
  source.constant("kLanes", lanes);
  source.constant("kRun", run);
  source.constant("kLines", lines);
  source.constant("kStrideY", y.stride);
  source.constant("kTapsY", y.taps.hint());
  source.constant("kTapsX", x.taps.hint());
  source.constant("kStrideX", x.stride);
  source.constant("kDilationX", x.dilation);
  source.constant("kHoldWeights", g.taps().hint() * lanes * size_of(dtype) <= 256);
  source.pointer("x", dtype, address_of(problem, g.a->access));
  source.pointer("w", weights->dtype, {-1, weights});
  source.integer("items", items_of(g, patch));
  source.integer("runs", ceil_div(x.out, run));
  source.integer("channels", g.slices);
  source.integer("height", y.in);
  source.integer("width", x.in);
  source.integer("out_height", y.out);
  source.integer("out_width", x.out);
  source.integer("bands", ceil_div(y.out, lines));
  source.integer("dilation_y", y.dilation);
  source.integer("pad_y", y.pad);
  source.integer("pad_x", x.pad);
  source.integer("x_image", g.a_image_stride);
  source.integer("x_row", y.a_stride);
  source.integer("x_pixel", x.a_stride);
  return source.finish(write_epilogue(source, lanes) + "#include \"depthwise.cuh\"",
                       {ceil_div(items_of(g, patch), kThreads), kThreads});
}

}  // namespace

std::vector<Candidate> depthwise_candidates(const Problem& problem) {
  const Geometry g(problem.group);
  const Geometry::Axis& x = g.axes[2];
  if (!g.is_conv || g.is_transposed || !g.b->constant || !g.channels.is(1) || !g.columns.is(1) ||
      g.a->shape.size() > 4 || g.taps().hint() > 128 || x.taps.hint() * x.dilation > 64 ||
      x.stride > 8 || (problem.sum_type() != DType::F32 && !problem.uses_tensor_cores())) {
    return {};
  }
  std::vector<Candidate> candidates;
  for (const Patch& patch : patches_for(g, largest_divisor(problem.group.extents.back(), 8))) {
    const double warps = static_cast<double>(items_of(g, patch).hint()) / 32;
    candidates.push_back(
        {fmt::format("depthwise {}x{}x{}", patch.lines, patch.run, patch.lanes),
         work_of(g, patch) * std::max(3.0, warps / (4 * problem.hardware.multiprocessors)),
         [&problem, patch] { return generate(problem, patch); }});
  }
  return candidates;
}

}  // namespace ingot::cuda

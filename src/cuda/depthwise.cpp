#include <cmath>

#include "cuda/epilogue.h"
#include "cuda/geometry.h"
#include "cuda/site.h"
#include "ir/ops.h"

namespace ingot::cuda {
namespace {

constexpr int kThreads = 128;

Dim items_of(const Geometry& g, int lanes, int run) {
  return g.images * g.axes[1].out * ceil_div(g.axes[2].out, run) * (g.slices / lanes);
}

Kernel generate(const Problem& problem, int lanes, int run) {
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
  source.constant("kTapsY", y.taps.hint());
  source.constant("kTapsX", x.taps.hint());
  source.constant("kStrideX", x.stride);
  source.constant("kDilationX", x.dilation);
  source.constant("kHoldWeights", g.taps().hint() * lanes * size_of(dtype) <= 256);
  source.pointer("x", dtype, address_of(problem, g.a->access));
  source.pointer("w", weights->dtype, {-1, weights});
  source.integer("items", items_of(g, lanes, run));
  source.integer("runs", ceil_div(x.out, run));
  source.integer("channels", g.slices);
  source.integer("height", y.in);
  source.integer("width", x.in);
  source.integer("out_height", y.out);
  source.integer("out_width", x.out);
  source.integer("stride_y", y.stride);
  source.integer("dilation_y", y.dilation);
  source.integer("pad_y", y.pad);
  source.integer("pad_x", x.pad);
  source.integer("x_image", g.a_image_stride);
  source.integer("x_row", y.a_stride);
  source.integer("x_pixel", x.a_stride);
  return source.finish(write_epilogue(source, lanes) + "#include \"depthwise.cuh\"",
                       {ceil_div(items_of(g, lanes, run), kThreads), kThreads});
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
  for (int lanes = largest_divisor(problem.group.extents.back(), 8); lanes >= 2; lanes /= 2) {
    for (const int run : {1, 2, 4}) {
      const double warps = static_cast<double>(items_of(g, lanes, run).hint()) / 32;
      const auto taps = static_cast<double>(x.taps.hint());
      const double loads = static_cast<double>((run - 1) * x.stride) + 2 * taps;
      const double work = taps * run * lanes + loads * (lanes + 6);
      candidates.push_back({fmt::format("depthwise {}x{}", run, lanes),
                            work * std::max(3.0, warps / (4 * problem.hardware.multiprocessors)),
                            [&problem, lanes, run] { return generate(problem, lanes, run); }});
    }
  }
  return candidates;
}

}  // namespace ingot::cuda

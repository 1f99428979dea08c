#include <algorithm>
#include <cmath>

#include "cuda/site.h"

namespace ingot::cuda {
namespace {

struct Tiling {
  int lanes = 1;
  int threads = 128;
  int runs = 1;        // For each thread.
  int inner_axes = 0;  // Those after the lanes' axis.
};

Kernel generate(const Problem& problem, const Tiling& tiling) {
  const plan::Group& group = problem.group;
  const int rank = static_cast<int>(group.extents.size());
  const Site::Lanes lanes{rank - 1 - tiling.inner_axes, tiling.lanes};
  const Dim runs = count_runs(group, lanes, 0, rank);
  Source source(problem);
  source.integer("runs", runs);

  std::string before_wait;
  std::string loads;
  std::string stores;
  for (int i = 0; i < tiling.runs; ++i) {
    Site site(source, lanes, fmt::format("_{}", i));
    append(
        site.code(),
        "const Unsigned run{0} = (Unsigned(block_index(p)) * {1} + {0}) * kThreads + threadIdx.x;",
        i, tiling.runs);
    site.locate(fmt::format("least<Unsigned>(run{}, p.runs - 1)", i), 0, rank, true);
    site.evaluate_constants();
    before_wait += site.take();
    site.evaluate_loads([](const plan::Expr&) { return true; });
    loads += site.take();
    for (const plan::Store& store : group.stores)
      site.store(store, fmt::format("run{} < p.runs", i));
    stores += site.take();
  }
  return source.finish(
      fmt::format(
          "#include \"launch.cuh\"\n#include \"scalar.cuh\"\nKERNEL {{\n{}await_inputs(p);\n"
          "Writer writer;\n{}{}writer.report(p.faults);\n}}",
          before_wait, loads, stores),
      {ceil_div(runs, tiling.threads * tiling.runs), tiling.threads});
}

}  // namespace

std::vector<Candidate> pointwise_candidates(const Problem& problem) {
  const Dim& inner = problem.group.extents.back();
  // Short rows go whole. Long ones of odd length still gain from vectors, with a tail.
  int widest = inner.is_static() && inner.hint() <= 8
                   ? static_cast<int>(inner.hint())
                   : largest_divisor(inner, widest_vector(problem));
  if (widest < 4 && problem.group.extents.size() == 1 && inner.hint() > 8) widest = 4;
  const auto elements = static_cast<double>(product(problem.group.extents).hint());
  const double threads_to_fill = 1024.0 * problem.hardware.multiprocessors;

  std::vector<Tiling> tilings = {{widest, 128, 1}};
  if (elements / widest > threads_to_fill) {
    tilings.insert(tilings.begin(), {widest, 256, widest < 4 ? 4 : 2});
    tilings.push_back({widest, 256, 4});
  }
  if (widest == 16) tilings.insert(tilings.begin() + 1, {8, 256, 1});
  if (widest >= 8) tilings.push_back({4, 256, 1});
  if (widest > 1) {
    // With few elements, the time is that of one thread.
    tilings.insert(elements < threads_to_fill / 8 ? tilings.begin() : tilings.end(),
                   {1, 256, elements > 4 * threads_to_fill ? 4 : 1});
  }

  // Where the layout changes, vectors follow the loads, and neighbouring threads the stores.
  const int rank = static_cast<int>(problem.group.extents.size());
  const int by_lane = count_vector_loads(problem, {rank - 1, 8}).by_lane;
  for (int axis = 0; axis + 1 < rank && inner.hint() >= 32; ++axis) {
    const Dim& extent = problem.group.extents[axis];
    const int lanes = extent.is_static() && extent.hint() < 8 ? static_cast<int>(extent.hint()) : 8;
    const VectorLoads loads = count_vector_loads(problem, {axis, lanes});
    const Tiling tiling{lanes, 128, 1, rank - 1 - axis};
    if (lanes == 8 ? loads.are_whole() : loads.by_lane > 0 && loads.by_lane < by_lane) {
      tilings.insert(tilings.begin(), tiling);
    } else if (by_lane > 0 && loads.whole > 0) {
      tilings.push_back(tiling);
    }
  }

  std::vector<Candidate> candidates;
  for (const Tiling& tiling : tilings) {
    const std::string label = fmt::format("pointwise {}x{}x{}{}", tiling.threads, tiling.runs,
                                          tiling.lanes, std::string(tiling.inner_axes, '^'));
    if (std::ranges::count(candidates, label, &Candidate::label) > 0) continue;
    candidates.push_back({label, 0, [&problem, tiling] { return generate(problem, tiling); }});
  }
  return candidates;
}

}  // namespace ingot::cuda

#include <algorithm>
#include <ranges>

#include "cuda/source.h"
#include "plan/leading.h"

namespace ingot::cuda {
namespace {

namespace prim = ir::prim;

Kernel finish(Source& source, const std::string& call, const Dim& blocks, int threads) {
  return source.finish(
      fmt::format("#include \"ordered.cuh\"\nKERNEL {{\n  await_inputs(p);\n  {};\n}}", call),
      {blocks, threads});
}

Kernel generate_scatter(Source& source, const ir::Node& node, const std::string& buffers) {
  constexpr int kThreads = 128;
  const prim::Scatter& scatter = *node.as<prim::Scatter>();
  const auto axis = node.shape.begin() + scatter.axis;
  const Dim outer = ir::product({node.shape.begin(), axis});
  const Dim inner = ir::product({axis + 1, node.shape.end()});
  // Every team of a column reads all of its updates, so use no more of them than fill the GPU.
  const int team = inner.hint() < 8 && node.inputs[1]->shape[scatter.axis].hint() >= 32 ? 32 : 1;
  const Dim span = node.size() / (512 / team * source.problem().hardware.multiprocessors) + team;
  const std::string combine =
      scatter.combine
          ? fmt::format("reduction::{}<{}> r{{old}}; r.add(update, 0); return r.result();",
                        name_of(*scatter.combine), type_name(node.dtype))
          : "return update;";
  return finish(
      source,
      fmt::format("scatter<{}, {}>({}, {}, {}, {}, {}, {}, [](auto old, auto update) {{ {} }})",
                  team, !scatter.combine, buffers, source.integer(outer), source.integer(*axis),
                  source.integer(node.inputs[1]->shape[scatter.axis]), source.integer(inner),
                  source.integer(span), combine),
      ceil_div(outer * inner * ceil_div(*axis, span) * team, kThreads), kThreads);
}

Kernel generate(const Problem& problem) {
  const plan::Opaque& opaque = *problem.group.as<plan::Opaque>();
  const ir::Node& node = *opaque.node;
  Source source(problem);
  std::string buffers = source.pointer(opaque.result);
  // A Suppress may have a fourth, which only allows it to stop early.
  for (const int operand : opaque.operands | std::views::take(3))
    buffers += ", " + source.pointer(operand);
  if (node.is<prim::Scatter>()) return generate_scatter(source, node, buffers);

  const int64_t length = node.shape.back().hint();
  int threads = length <= 64 ? 32 : length <= 256 ? 256 : 1024;
  std::string function = "suppress";
  int64_t parts = 1;
  if (const auto* sort = node.as<prim::ArgSort>()) {
    function = fmt::format("arg_sort<{}>", sort->descending);
    buffers += ", " + source.integer(leading_elements_read(problem.schedule, opaque.result,
                                                           node.shape.back()));
    if (length <= 1024) threads = std::min(threads, 256);
    if (node.inputs[0]->dtype == DType::Bool) {
      function = fmt::format("sort_flags<{}>", sort->descending);
      parts = std::clamp<int64_t>(length / 4096, 1, 64);
      buffers += ", " + source.integer(parts);
    }
  } else if (const auto* scan = node.as<prim::Scan>()) {
    function = fmt::format("scan<reduction::{}<{}>>", name_of(scan->op), type_name(node.dtype));
    threads = length <= 1024 ? 32 : length <= 65536 ? 256 : 1024;
  }
  return finish(source,
                fmt::format("{}({}, {})", function, buffers, source.integer(node.shape.back())),
                ir::product({node.shape.begin(), node.shape.end() - 1}) * parts, threads);
}

}  // namespace

std::vector<Candidate> ordered_candidates(const Problem& problem) {
  return {{"ordered", 0, [&problem] { return generate(problem); }}};
}

}  // namespace ingot::cuda

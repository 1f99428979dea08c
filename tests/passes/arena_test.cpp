#include <gtest/gtest.h>

#include <algorithm>

#include "passes/passes.h"
#include "support/random_graph.h"

namespace ingot::test {
namespace {

/// The bytes of each arena buffer that is live during a group.
std::vector<std::pair<size_t, size_t>> live_spans(const plan::Schedule& schedule, size_t step,
                                                  const plan::ArenaLayout& layout,
                                                  ir::Bindings bindings) {
  std::vector<int> sides(schedule.buffers.size());
  for (size_t i = 0; i < schedule.groups.size(); ++i) {
    for (const auto& used :
         {buffers_read(schedule.groups[i]), buffers_written(schedule.groups[i])}) {
      for (const int buffer : used) sides[buffer] |= (i <= step ? 1 : 0) | (i >= step ? 2 : 0);
    }
  }
  std::vector<std::pair<size_t, size_t>> spans;
  for (size_t i = 0; i < sides.size(); ++i) {
    const plan::Buffer& buffer = schedule.buffers[i];
    if (sides[i] != 3 || buffer.kind != plan::Buffer::Kind::Arena) continue;
    spans.emplace_back(layout.offsets[i],
                       layout.offsets[i] + buffer.size.evaluate(bindings) * size_of(buffer.dtype));
  }
  std::ranges::sort(spans);
  return spans;
}

TEST(Arena, KeepsLiveBuffersApartAndWithinItsSize) {
  for (uint64_t seed = 0; seed < 100; ++seed) {
    const RandomGraph random = random_graph(seed, {.steps = 30, .dynamic = seed % 2 == 0});
    plan::Schedule schedule = passes::fuse(random.graph, {});
    schedule.delays_reuse = seed % 3 == 0;
    for (const std::vector<int64_t>& bindings : random.bindings()) {
      const plan::ArenaLayout layout = lay_out_arena(schedule, bindings);
      for (size_t step = 0; step < schedule.groups.size(); ++step) {
        size_t reached = 0;
        for (const auto& [begin, end] : live_spans(schedule, step, layout, bindings)) {
          ASSERT_GE(begin, reached) << "seed " << seed;
          reached = end;
        }
        ASSERT_LE(reached, layout.bytes) << "seed " << seed;
      }
    }
  }
}

}  // namespace
}  // namespace ingot::test

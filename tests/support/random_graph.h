#pragma once

#include "ir/graph.h"

namespace ingot::test {

struct RandomGraphOptions {
  int steps = 12;
  bool dynamic = false;    // Two extents are symbols.
  bool anchors = true;     // MatMul, Conv and Attention.
  bool scalars = false;    // Squeezes, down to rank 0, and detours through integers.
  bool opaque = true;      // Scatter, Scan and ArgSort.
  bool quantized = false;  // QDQ around the anchors, and only arithmetic that is exact.
};

struct RandomGraph {
  ir::Graph graph;
  std::shared_ptr<ir::Symbols> symbols;

  /// The hints, then a few other values that the guards recorded so far admit.
  std::vector<std::vector<int64_t>> bindings() const;
};

/// A small, well-conditioned F32 graph of odd sizes, with shared intermediates and several outputs.
/// Feed it `random_inputs`. The seed decides it.
RandomGraph random_graph(uint64_t seed, const RandomGraphOptions& options = {});

}  // namespace ingot::test

#pragma once

#include "ir/graph.h"
#include "plan/schedule.h"

namespace ingot::passes {

/// Rewrites a freshly imported graph into an equal one that runs faster on the target.
ir::Graph optimize(const ir::Graph& graph, const plan::Target& target);

/// Divides any graph into kernels, and decides what lies in memory, where and in which type.
plan::Schedule fuse(const ir::Graph& graph, const plan::Target& target);

}  // namespace ingot::passes

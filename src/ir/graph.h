#pragma once

#include <functional>
#include <span>

#include "ir/node.h"

namespace ingot::ir {

/// Whatever the outputs depend on. `inputs[i]` is the Input at position i.
struct Graph {
  std::vector<Value> inputs;
  std::vector<Value> outputs;
};

/// Every node that the roots depend on, once, after its operands. Does not recurse. Nodes for which
/// `is_leaf` holds are listed without their operands.
std::vector<Value> topological_order(std::span<const Value> roots,
                                     const std::function<bool(const Node&)>& is_leaf = nullptr);

/// The value of a constant whose elements are all equal, where that is plain to see.
std::optional<double> uniform_value(const Value& x);

/// One line a node.
std::string text(const Graph& graph);

}  // namespace ingot::ir

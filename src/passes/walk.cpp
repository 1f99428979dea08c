#include "passes/walk.h"

namespace ingot::passes {

Walk::Walk(const ir::Graph& graph) : graph_(graph) {
  for (ir::Value& node : ir::topological_order(graph.outputs)) {
    const int index = size();
    if (!indices_.emplace(node->fingerprint, index).second) continue;
    for (const ir::Value& x : node->inputs) {
      std::vector<int>& users = users_[index_of(x)];
      if (users.empty() || users.back() != index) users.push_back(index);
    }
    nodes_.push_back(std::move(node));
    users_.emplace_back();
  }
  is_output_.resize(nodes_.size());
  for (const ir::Value& x : graph.outputs) is_output_[index_of(x)] = true;
}

std::vector<ir::Value> Walk::replaced(const std::vector<ir::Value>& nodes,
                                      const std::vector<ir::Value>& replacements) const {
  std::vector<ir::Value> result;
  result.reserve(nodes.size());
  for (const ir::Value& x : nodes) result.push_back(replacements[index_of(x)]);
  return result;
}

ir::Graph Walk::graph_of(const std::vector<ir::Value>& replacements) const {
  return {graph_.inputs, replaced(graph_.outputs, replacements)};
}

}  // namespace ingot::passes

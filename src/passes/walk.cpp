#include "passes/walk.h"

namespace ingot::passes {

Walk::Walk(const ir::Graph& graph) : graph_(graph) {
  // The nodes under way, each with the number of its operands that are done.
  std::vector<std::pair<const ir::Value*, size_t>> stack;
  const auto enter = [&](const ir::Value& node) {
    if (!indices_.contains(node->fingerprint)) stack.emplace_back(&node, 0);
  };
  for (const ir::Value& output : graph.outputs) {
    enter(output);
    while (!stack.empty()) {
      auto& [node, done] = stack.back();
      if (done < (*node)->inputs.size()) {
        enter((*node)->inputs[done++]);
      } else {
        append(*node);
        stack.pop_back();
      }
    }
  }
  is_output_.resize(nodes_.size());
  for (const ir::Value& x : graph.outputs) is_output_[index_of(x)] = true;
}

void Walk::append(const ir::Value& node) {
  const int index = size();
  for (const ir::Value& x : node->inputs) {
    Users& users = users_[index_of(x)];
    if (users.empty() || users.back() != index) users.push_back(index);
  }
  indices_.add(node->fingerprint);
  nodes_.push_back(node);
  users_.emplace_back();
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

#pragma once

#include <memory_resource>

#include "ir/flat_index.h"
#include "ir/graph.h"

namespace ingot::passes {

/// The nodes of a graph in topological order, with their users. Nodes with one fingerprint count as
/// one, so whatever is built along a walk has no common subexpressions left.
class Walk {
 public:
  explicit Walk(const ir::Graph& graph);

  int size() const { return static_cast<int>(nodes_.size()); }
  const ir::Value& operator[](int index) const { return nodes_[index]; }
  int index_of(const ir::Value& node) const { return indices_.at(node->fingerprint); }
  /// Each user once, however many of its operands the node is.
  std::span<const int> users(int index) const { return users_[index]; }
  bool is_output(int index) const { return is_output_[index]; }

  /// `replacements[i]` stands for node i.
  std::vector<ir::Value> replaced(const std::vector<ir::Value>& nodes,
                                  const std::vector<ir::Value>& replacements) const;
  ir::Graph graph_of(const std::vector<ir::Value>& replacements) const;

 private:
  using Users = std::pmr::vector<int>;

  void append(const ir::Value& node);

  const ir::Graph& graph_;
  std::vector<ir::Value> nodes_;
  std::pmr::monotonic_buffer_resource memory_;
  ir::FlatIndex indices_;
  std::pmr::vector<Users> users_{&memory_};
  std::vector<bool> is_output_;
};

}  // namespace ingot::passes

#pragma once

#include <memory_resource>
#include <unordered_map>

#include "ir/graph.h"
#include "plan/schedule.h"

namespace ingot::passes {

class Rewriter;

/// Gives a better equivalent of a node, with its shape and type, or null. The node's operands are
/// already rewritten, and the nodes that the rule builds will be.
struct Rule {
  std::string_view name;
  ir::Value (*apply)(const ir::Value& node, const Rewriter& context);
  bool applies_to_constants = false;
};

/// Applies rules to each node of a graph, from the inputs on, until none fits.
class Rewriter {
 public:
  static ir::Graph run(const ir::Graph& graph, const plan::Target& target,
                       std::span<const Rule> rules);

  const plan::Target& target() const { return target_; }
  /// A guide to what pays, on which no result may depend.
  int users(const ir::Value& x) const { return facts(x).users; }
  bool has_one_user(const ir::Value& x) const { return users(x) <= 1; }
  bool depends_on_input(const ir::Value& x) const { return facts(x).depends_on_input; }
  /// Whether x depends on an anchor, whose rounding differs between back ends anyway.
  bool is_noisy(const ir::Value& x) const { return facts(x).is_noisy; }
  /// Whether a rule may change the last bits of the node at hand. It may not if an exact value goes
  /// on to be floored or compared, as a coordinate is.
  bool may_round() const { return may_round_; }

 private:
  struct Facts {
    ir::Value rewritten;
    int users = 0;
    bool depends_on_input = false;
    bool is_noisy = false;
  };

  Rewriter(const plan::Target& target, std::span<const Rule> rules)
      : target_(target), rules_(rules) {}

  const Facts& facts(const ir::Value& x) const;
  /// What the first rule that fits gives, or else the node.
  ir::Value improve(const ir::Value& node);
  ir::Value rewrite(const ir::Value& node, int depth);

  const plan::Target& target_;
  std::span<const Rule> rules_;
  std::pmr::monotonic_buffer_resource memory_;
  std::pmr::unordered_map<uint64_t, Facts> facts_{&memory_};  // By fingerprint.
  std::vector<int> applications_ = std::vector<int>(rules_.size());
  bool may_round_ = true;
};

}  // namespace ingot::passes

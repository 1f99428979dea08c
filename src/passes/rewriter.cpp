#include "passes/rewriter.h"

#include <algorithm>

#include "ir/axes.h"
#include "ir/ops.h"
#include "passes/walk.h"
#include "support/log.h"

namespace ingot::passes {
namespace {

using namespace ir;

/// Bounds the recursion where one rewrite leads to another.
constexpr int kDeepestRewrite = 64;

bool is_discontinuous(const Node& node) {
  using enum ScalarOp;
  if (node.is(Cast)) return !is_float(node.dtype);
  return std::ranges::any_of(
      std::array{Floor, Ceil, Round, Sign, Rem, Equal, Less, LessEqual, Bitcast},
      [&](ScalarOp op) { return node.is(op); });
}

/// For each node, whether a change in its last bits could change some result by much more.
std::vector<bool> find_sensitive(const Walk& walk) {
  std::vector<bool> sensitive(walk.size());
  for (int index = walk.size() - 1; index >= 0; --index) {
    sensitive[index] = std::ranges::any_of(walk.users(index), [&](int user) {
      return is_discontinuous(*walk[user]) || (sensitive[user] && !walk[user]->is_anchor());
    });
  }
  return sensitive;
}

}  // namespace

Graph Rewriter::run(const Graph& graph, const plan::Target& target, std::span<const Rule> rules) {
  const Walk walk(graph);
  const std::vector<bool> sensitive = find_sensitive(walk);
  Rewriter rewriter(target, rules);
  rewriter.facts_.reserve(2 * static_cast<size_t>(walk.size()));
  std::vector<Value> results(walk.size());
  for (int index = 0; index < walk.size(); ++index) {
    const OriginScope origin(walk[index]->origin);
    const Value node = rebuild(walk[index], walk.replaced(walk[index]->inputs, results));
    rewriter.may_round_ =
        !sensitive[index] ||
        std::ranges::any_of(node->inputs, [&](const Value& x) { return rewriter.is_noisy(x); });
    const Value& result = results[index] = rewriter.rewrite(node, 0);
    // An operand that takes its user's place loses that user.
    rewriter.facts_[result->fingerprint].users +=
        static_cast<int>(std::ssize(walk.users(index)) + walk.is_output(index) -
                         std::ranges::count(node->inputs, result));
  }
  for (size_t i = 0; i < rules.size(); ++i) {
    const int count = rewriter.applications_[i];
    if (count > 0) log::debug("rewrite {}: {} times", rules[i].name, count);
  }
  return walk.graph_of(results);
}

const Rewriter::Facts& Rewriter::facts(const Value& x) const {
  static const Facts kUnknown{.depends_on_input = true};
  const auto found = facts_.find(x->fingerprint);
  return found == facts_.end() ? kUnknown : found->second;
}

Value Rewriter::improve(const Value& node) {
  const bool is_constant = unbroadcast(node)->is_constant;
  for (size_t i = 0; i < rules_.size(); ++i) {
    if (is_constant && !rules_[i].applies_to_constants) continue;
    if (Value better = rules_[i].apply(node, *this)) {
      ++applications_[i];
      return better;
    }
  }
  return node;
}

Value Rewriter::rewrite(const Value& node, int depth) {
  if (const Value& known = facts(node).rewritten) return known;

  Facts own{.depends_on_input = node->is<prim::Input>(), .is_noisy = node->is_anchor()};
  std::vector<Value> operands;
  operands.reserve(node->inputs.size());
  for (const Value& x : node->inputs) {
    const Facts& operand = facts(operands.emplace_back(rewrite(x, depth + 1)));
    own.depends_on_input |= operand.depends_on_input;
    own.is_noisy |= operand.is_noisy;
  }

  Value result = rebuild(node, std::move(operands));
  if (result->fingerprint == node->fingerprint && depth < kDeepestRewrite) result = improve(result);
  own.rewritten = result->fingerprint == node->fingerprint ? result : rewrite(result, depth + 1);
  return facts_.emplace(node->fingerprint, std::move(own)).first->second.rewritten;
}

}  // namespace ingot::passes

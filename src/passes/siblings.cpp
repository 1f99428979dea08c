// Merges the projections of one value, such as queries, keys and values, into one MatMul.

#include <algorithm>

#include "passes/match.h"
#include "passes/rules.h"
#include "passes/walk.h"

namespace ingot::passes {
namespace {

using namespace ir;

struct Sibling {
  int product = 0;
  int result = 0;  // The product itself, or its sum with the bias.
  Value bias;
};

class SiblingMerger {
 public:
  SiblingMerger(const Graph& graph, const plan::Target& target)
      : graph_(graph), target_(target), walk_(graph), results_(walk_.size()) {}

  Graph run() {
    find_in_place_readers();
    bool has_merged = false;
    for (int index = 0; index < walk_.size(); ++index) {
      const Value& node = walk_[index];
      if (!results_[index]) results_[index] = rebuild(node, walk_.replaced(node->inputs, results_));
      if (walk_.users(index).size() < 2 || node->is_constant) continue;
      const std::vector<Sibling> siblings = projections_of(index);
      if (siblings.size() < 2) continue;
      merge(results_[index], siblings);
      has_merged = true;
    }
    return has_merged ? walk_.graph_of(results_) : graph_;
  }

 private:
  /// A slice of the merged result costs nothing only where anchors read it through views.
  void find_in_place_readers() {
    is_read_in_place_.resize(walk_.size());
    for (int index = walk_.size() - 1; index >= 0; --index) {
      is_read_in_place_[index] =
          !walk_.is_output(index) && std::ranges::all_of(walk_.users(index), [&](int user) {
            return walk_[user]->is_anchor() ||
                   (walk_[user]->is_strided_view() && is_read_in_place_[user]);
          });
    }
  }

  std::vector<Sibling> projections_of(int index) const {
    std::vector<Sibling> siblings;
    for (int user : walk_.users(index)) {
      const Value& product = walk_[user];
      if (!is_projection(product) || !is_multiple(product->shape.back(), target_.row_alignment))
        continue;
      Sibling sibling{user, user};
      if (walk_.users(user).size() == 1 && !walk_.is_output(user)) {
        const int next = walk_.users(user)[0];
        if (const WithConstant sum = with_constant(ScalarOp::Add, walk_[next])) {
          sibling = {user, next, sum.constant};
        }
      }
      if (is_read_in_place_[sibling.result] &&
          (siblings.empty() ||
           target_.float_type(*product) == target_.float_type(*walk_[siblings[0].product]))) {
        siblings.push_back(sibling);
      }
    }
    return siblings;
  }

  void merge(const Value& x, const std::vector<Sibling>& siblings) {
    std::vector<Value> weights;
    std::vector<Value> biases;
    for (const Sibling& sibling : siblings) {
      const Value& product = walk_[sibling.product];
      weights.push_back(product->inputs[1]);
      biases.push_back(sibling.bias ? sibling.bias : full(product->shape, 0, product->dtype));
    }
    const OriginScope origin(walk_[siblings[0].product]->origin);
    const int last = x->rank() - 1;
    Value merged = matmul(x, concat(weights, 0));
    if (std::ranges::any_of(siblings,
                            [](const Sibling& sibling) { return sibling.bias != nullptr; })) {
      merged = merged + concat(biases, last);
    }
    Dim start = 0;
    for (const Sibling& sibling : siblings) {
      const Dim& columns = walk_[sibling.product]->shape.back();
      results_[sibling.result] = slice(merged, last, start, columns);
      start = start + columns;
    }
  }

  const Graph& graph_;
  const plan::Target& target_;
  const Walk walk_;
  std::vector<Value> results_;
  std::vector<bool> is_read_in_place_;
};

}  // namespace

Graph merge_siblings(const Graph& graph, const plan::Target& target) {
  return SiblingMerger(graph, target).run();
}

}  // namespace ingot::passes

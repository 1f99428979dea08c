// Merges the projections of one value, such as queries, keys and values, into one MatMul.

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "passes/match.h"
#include "passes/quantized.h"
#include "passes/rules.h"
#include "passes/walk.h"

namespace ingot::passes {
namespace {

using namespace ir;

constexpr size_t kLongestActivation = 32;

/// A projection with what its kernel would do afterwards.
struct Sibling {
  int product = 0;
  Value scale;  // Of an 8-bit product, once it is a float.
  Value bias;
  /// The biased product, then the maps that depend on it and on numbers alone.
  std::vector<int> activation;
  int result = 0;
  /// From the activation's levels to the result's, which are on another grid if these are set.
  std::optional<std::array<double, 3>> regridding;  // A term, a factor, and a term after rounding.
};

class SiblingMerger {
 public:
  SiblingMerger(const Graph& graph, const plan::Target& target)
      : graph_(graph), target_(target), walk_(graph), results_(walk_.size()) {}

  Graph run() {
    find_in_place_readers();
    std::vector<std::vector<std::vector<Sibling>>> families(walk_.size());
    for (int index = 0; index < walk_.size(); ++index) families[index] = families_of(index);
    if (std::ranges::all_of(families, [](const auto& some) { return some.empty(); })) return graph_;

    for (int index = 0; index < walk_.size(); ++index) {
      const Value& node = walk_[index];
      if (!results_[index]) results_[index] = rebuild(node, walk_.replaced(node->inputs, results_));
      for (const std::vector<Sibling>& family : families[index]) merge(results_[index], family);
    }
    return walk_.graph_of(results_);
  }

 private:
  void find_in_place_readers() {
    is_read_in_place_.resize(walk_.size());
    for (int index = walk_.size() - 1; index >= 0; --index) {
      is_read_in_place_[index] =
          !walk_.is_output(index) && std::ranges::all_of(walk_.users(index), [&](int user) {
            return walk_[user]->is_strided_view() ? is_read_in_place_[user]
                                                  : walk_[user]->is_anchor();
          });
    }
  }

  /// -1 if the node's one use is to end a concatenation of channels, 1 if to begin one, else 0.
  /// From that end of the merged result, `concat_whole_producer` can spare it a copy.
  int concat_side(int index) const {
    if (walk_.users(index).size() != 1 || walk_.is_output(index)) return 0;
    const Value& user = walk_[walk_.users(index)[0]];
    if (!user->is<prim::Concat>() || user->as<prim::Concat>()->axis != user->rank() - 1) return 0;
    if (walk_.index_of(user->inputs.back()) == index) return -1;
    return walk_.index_of(user->inputs.front()) == index ? 1 : 0;
  }

  /// Whether the node is in memory anyway, and can as well be a slice there.
  bool is_free_as_slice(int index) const {
    const auto is_anchor = [&](int user) { return walk_[user]->is_anchor(); };
    const auto is_map = [&](int user) { return walk_[user]->is<prim::Map>(); };
    const std::span<const int> users = walk_.users(index);
    const auto anchors = std::ranges::count_if(users, is_anchor);
    return is_read_in_place_[index] || concat_side(index) != 0 ||
           (!walk_.is_output(index) && anchors > 0 &&
            anchors + std::ranges::count_if(users, is_map) == std::ssize(users));
  }

  /// The longest run of maps from `start` on that only its last node leads out of.
  std::vector<int> activation_from(int start, bool takes_vectors) const {
    std::vector<int> nodes = {start};
    std::set<int> waiting(walk_.users(start).begin(), walk_.users(start).end());
    size_t closed = 1;
    while (!waiting.empty() && nodes.size() < kLongestActivation &&
           !walk_.is_output(nodes.back())) {
      const int next = waiting.extract(waiting.begin()).value();
      const auto is_at_hand = [&](const Value& x) {
        return std::ranges::count(nodes, walk_.index_of(x)) > 0 || uniform_value(x) ||
               (takes_vectors && is_fixed(x) && is_per_channel(x));
      };
      if (!walk_[next]->is<prim::Map>() || !std::ranges::all_of(walk_[next]->inputs, is_at_hand))
        break;
      nodes.push_back(next);
      if (waiting.empty()) closed = nodes.size();
      waiting.insert(walk_.users(next).begin(), walk_.users(next).end());
    }
    nodes.resize(closed);
    return nodes;
  }

  /// The numbers that a sibling's activation reads, in order.
  std::vector<Value> numbers_of(const Sibling& sibling) const {
    std::vector<Value> numbers;
    for (int index : std::span(sibling.activation).subspan(1)) {
      for (const Value& operand : walk_[index]->inputs) {
        if (const auto number = uniform_value(operand)) {
          numbers.push_back(scalar(*number, operand->dtype));
        } else if (is_fixed(operand)) {
          numbers.push_back(channels_of(operand));
        }
      }
    }
    return numbers;
  }

  Value activate(const Sibling& sibling, const Value& x, const std::vector<Value>& numbers) const {
    std::map<int, Value> values = {{sibling.activation[0], x}};
    auto number = numbers.begin();
    for (int index : std::span(sibling.activation).subspan(1)) {
      std::vector<Value> operands;
      for (const Value& operand : walk_[index]->inputs) {
        operands.push_back(uniform_value(operand) || is_fixed(operand)
                               ? *number++
                               : values[walk_.index_of(operand)]);
      }
      const OriginScope origin(walk_[index]->origin);
      values[index] = map_like(walk_[index], std::move(operands));
    }
    return values[sibling.activation.back()];
  }

  /// Each 8-bit result has a grid of its own. Where a kernel is costly to start, such siblings
  /// share an activation whose numbers differ by column.
  bool mixes_numbers(const Sibling& sibling) const {
    return sibling.scale && target_.flops_per_launch > 0;
  }

  /// Equal for siblings that can share an activation.
  uint64_t activation_key(const Sibling& sibling) const {
    std::vector<Value> numbers = numbers_of(sibling);
    if (mixes_numbers(sibling)) {
      for (Value& number : numbers) number = input(1, number->dtype, {});
    }
    return activate(sibling, input(0, walk_[sibling.activation[0]]->dtype, {}), numbers)
        ->fingerprint;
  }

  /// The one user of a node, if it is such a Map.
  std::optional<int> only_user(int index, ScalarOp op) const {
    const std::span<const int> users = walk_.users(index);
    if (users.size() != 1 || walk_.is_output(index) || !walk_[users[0]]->is(op)) return {};
    return users[0];
  }

  /// Moves `index` on to the user that combines it with a constant, and gives that constant.
  Value take_constant(int& index, ScalarOp op) const {
    const std::optional<int> next = only_user(index, op);
    const WithConstant found = next ? with_constant(op, walk_[*next]) : WithConstant();
    if (found) index = *next;
    return found.constant;
  }

  /// A concatenation may want one sibling's levels on another grid, which need not keep them apart.
  void split_off_regridding(Sibling& sibling) const {
    const Quantized q = match_quantized(walk_[sibling.result]);
    if (!q || is_float(q.dtype) || q.scale != 1) return;
    const Scaled centred = unscaled(q.x);
    const WithConstant sum = with_constant(ScalarOp::Add, centred.x);
    const std::optional<double> term = sum ? uniform_value(sum.constant) : 0;
    const Value& wide = sum ? sum.x : centred.x;
    if (!term || q.x->is(ScalarOp::Div) || !wide->is(ScalarOp::Cast) ||
        wide->inputs[0]->dtype != q.dtype)
      return;
    const auto levels = std::ranges::find(sibling.activation, walk_.index_of(wide->inputs[0]));
    if (levels == sibling.activation.end()) return;
    sibling.activation.erase(levels + 1, sibling.activation.end());
    sibling.regridding = {*term, centred.factor, q.zero};
  }

  Value regrid(const Value& levels, const std::vector<Sibling>& family) const {
    std::array<std::vector<Value>, 3> columns;
    for (const Sibling& sibling : family) {
      const std::array<double, 3> numbers = sibling.regridding.value_or(std::array{0.0, 1.0, 0.0});
      for (size_t i = 0; i < numbers.size(); ++i) {
        columns[i].push_back(full({walk_[sibling.product]->shape.back()}, numbers[i]));
      }
    }
    const Value real = (cast(levels, DType::F32) + concat(columns[0], 0)) * concat(columns[1], 0);
    return cast(unary(ScalarOp::Round, real) + concat(columns[2], 0), levels->dtype);
  }

  std::optional<Sibling> sibling_of(int product) const {
    const Value& node = walk_[product];
    if (!has_constant_matrix(node) ||
        !is_multiple(node->shape.back(), target_.row_alignment_of(node->inputs[0]->dtype))) {
      return std::nullopt;
    }
    Sibling sibling{product};
    int last = product;
    if (node->is_8_bit_anchor()) {
      if (node->dtype == DType::I32) last = only_user(last, ScalarOp::Cast).value_or(last);
      if (walk_[last]->dtype == DType::F32) sibling.scale = take_constant(last, ScalarOp::Mul);
      if (!sibling.scale) return std::nullopt;
    }
    sibling.bias = take_constant(last, ScalarOp::Add);
    sibling.activation = activation_from(last, mixes_numbers(sibling));
    sibling.result = sibling.activation.back();
    if (mixes_numbers(sibling)) split_off_regridding(sibling);
    return sibling;
  }

  /// The sets of a node's projections that have one precision and one activation.
  std::vector<std::vector<Sibling>> families_of(int index) const {
    const Value& x = walk_[index];
    if (walk_.users(index).size() < 2 || is_fixed(x)) return {};
    if (!is_float(x->dtype) && !holds_levels(x->dtype)) return {};
    std::map<std::pair<DType, uint64_t>, std::vector<Sibling>> by_kind;
    for (int user : walk_.users(index)) {
      const std::optional<Sibling> sibling = sibling_of(user);
      if (!sibling || !is_free_as_slice(sibling->result)) continue;
      by_kind[{target_.float_type(*walk_[user]), activation_key(*sibling)}].push_back(*sibling);
    }
    std::vector<std::vector<Sibling>> families;
    for (auto& [kind, family] : by_kind) {
      const auto side = [&](const Sibling& sibling) { return concat_side(sibling.result); };
      // Only one half of a pair can lie in a concatenation.
      if (family.size() != 2 || std::ranges::all_of(family, side)) std::erase_if(family, side);
      std::ranges::stable_sort(family, {}, side);
      if (family.size() > 1) families.push_back(std::move(family));
    }
    return families;
  }

  /// Each number of the activation, by column where the siblings differ in it.
  std::vector<Value> joint_numbers(const std::vector<Sibling>& family) const {
    std::vector<Value> numbers = numbers_of(family[0]);
    std::vector<std::vector<Value>> columns(numbers.size());
    for (const Sibling& sibling : family) {
      const std::vector<Value> own = numbers_of(sibling);
      for (size_t i = 0; i < own.size(); ++i) {
        columns[i].push_back(broadcast(own[i], {walk_[sibling.product]->shape.back()}));
      }
    }
    for (size_t i = 0; i < numbers.size(); ++i) {
      const auto differs = [&](const Value& part) {
        return !uniform_value(part) || uniform_value(part) != uniform_value(numbers[i]);
      };
      if (std::ranges::any_of(columns[i], differs)) numbers[i] = concat(columns[i], 0);
    }
    return numbers;
  }

  void merge(const Value& x, const std::vector<Sibling>& family) {
    std::vector<Value> weights;
    std::vector<Value> scales;
    std::vector<Value> biases;
    for (const Sibling& sibling : family) {
      const Value& product = walk_[sibling.product];
      weights.push_back(product->inputs[1]);
      scales.push_back(sibling.scale);
      const DType dtype = walk_[sibling.activation[0]]->dtype;
      biases.push_back(sibling.bias ? sibling.bias : full(product->shape, 0, dtype));
    }
    const OriginScope origin(walk_[family[0].product]->origin);
    const int last = x->rank() - 1;
    Value merged = matmul(x, concat(weights, 0));
    if (scales[0]) merged = cast(merged, DType::F32) * concat(scales, last);
    if (std::ranges::any_of(family,
                            [](const Sibling& sibling) { return sibling.bias != nullptr; })) {
      merged = merged + concat(biases, last);
    }
    merged = activate(family[0], merged, joint_numbers(family));
    if (std::ranges::any_of(family,
                            [](const Sibling& one) { return one.regridding.has_value(); })) {
      merged = regrid(merged, family);
    }
    Dim start = 0;
    for (const Sibling& sibling : family) {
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

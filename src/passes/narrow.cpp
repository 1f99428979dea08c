// Computes only what slices go on to read, such as the class token in a transformer's last layer.

#include <algorithm>

#include "passes/match.h"
#include "passes/rules.h"
#include "passes/walk.h"

namespace ingot::passes {
namespace {

using namespace ir;

/// A range on one axis, and all of the others.
struct Band {
  int axis = 0;
  Dim start;
  Dim count;

  bool equals(const Band& other) const {
    return axis == other.axis && same(start, other.start) && same(count, other.count);
  }
};

/// What a Slice keeps, if that is a band.
std::optional<Band> band_of(const Node& node) {
  const auto* slice = node.as<prim::Slice>();
  if (!slice) return std::nullopt;
  std::optional<Band> band;
  for (int axis = 0; axis < node.rank(); ++axis) {
    if (slice->steps[axis] != 1) return std::nullopt;
    if (same(node.shape[axis], node.inputs[0]->shape[axis])) continue;
    if (band) return std::nullopt;
    band = {axis, slice->starts[axis], node.shape[axis]};
  }
  return band;
}

constexpr int kWhole = -1;
constexpr int kBlocked = -2;

/// The axis of an operand along which it lines up with `axis` of the node. kWhole if each position
/// there needs all of the operand, and kBlocked if the node cannot be computed in bands.
int operand_axis(const Node& node, int axis, int position) {
  if (node.is<prim::Map>()) return axis;
  if (node.is<prim::Broadcast, prim::Reduce>()) {
    return node.inputs[0]->shape[axis].is(1) ? kWhole : axis;
  }
  if (const auto* transpose = node.as<prim::Transpose>()) return transpose->order[axis];
  if (node.is<prim::Reshape>()) {
    for (const AxisGroup& group : reshape_groups(node.inputs[0]->shape, node.shape)) {
      if (group.from.size() == 1 && group.to == std::vector{axis}) return group.from[0];
    }
  }
  if (node.is<prim::MatMul>() && node.inputs[1]->rank() == 2) {
    if (axis == node.rank() - 1) return position == 0 ? kWhole : 0;
    return position == 0 ? axis : kWhole;
  }
  if (node.is<prim::Attention>() && axis == 1)
    return position == 0 ? 1 : position == 3 ? 2 : kWhole;
  return kBlocked;
}

class Narrower {
 public:
  explicit Narrower(const Graph& graph)
      : graph_(graph), walk_(graph), bands_(walk_.size()), results_(walk_.size()) {}

  Graph run() {
    for (int index = walk_.size() - 1; index >= 0; --index) bands_[index] = needed_band(index);
    if (std::ranges::none_of(bands_, &std::optional<Band>::has_value)) return graph_;
    for (int index = 0; index < walk_.size(); ++index) {
      const Value& node = walk_[index];
      const OriginScope origin(node->origin);
      if (bands_[index]) {
        results_[index] = compute_band(node, *bands_[index]);
      } else if (node->is<prim::Slice>() && bands_[walk_.index_of(node->inputs[0])]) {
        results_[index] = results_[walk_.index_of(node->inputs[0])];
      } else {
        results_[index] = rebuild(node, walk_.replaced(node->inputs, results_));
      }
    }
    return walk_.graph_of(results_);
  }

 private:
  /// The band that every user reads, if there is one and the node can be cut to it.
  std::optional<Band> needed_band(int index) const {
    const Value& node = walk_[index];
    if (walk_.is_output(index) || node->is_constant) return std::nullopt;
    std::optional<Band> needed;
    for (int user : walk_.users(index)) {
      const Node& reader = *walk_[user];
      if (!bands_[user] && !reader.is<prim::Slice>()) return std::nullopt;
      for (int position = 0; position < std::ssize(reader.inputs); ++position) {
        if (reader.inputs[position]->fingerprint != node->fingerprint) continue;
        std::optional<Band> band = bands_[user] ? bands_[user] : band_of(reader);
        if (bands_[user]) band->axis = operand_axis(reader, band->axis, position);
        if (!band || band->axis == kWhole || (needed && !needed->equals(*band)))
          return std::nullopt;
        needed = band;
      }
    }
    if (!needed || operand_axis(*node, needed->axis, 0) == kBlocked) return std::nullopt;
    // A small saving is not worth parting an anchor from its epilogue.
    return 2 * needed->count.hint() <= node->shape[needed->axis].hint() ? needed : std::nullopt;
  }

  Value compute_band(const Value& node, const Band& band) const {
    std::vector<Value> operands = walk_.replaced(node->inputs, results_);
    for (int position = 0; position < std::ssize(operands); ++position) {
      const int axis = operand_axis(*node, band.axis, position);
      if (axis != kWhole && !bands_[walk_.index_of(node->inputs[position])]) {
        operands[position] = slice(operands[position], axis, band.start, band.count);
      }
    }
    const Shape shape = with_extent(node->shape, band.axis, band.count);
    if (node->is<prim::Reshape>()) return reshape(operands[0], shape);
    if (node->is<prim::Broadcast>()) return broadcast(operands[0], shape);
    // The other builders work out the shape from the operands.
    return rebuild(node, std::move(operands));
  }

  const Graph& graph_;
  const Walk walk_;
  std::vector<std::optional<Band>> bands_;
  std::vector<Value> results_;
};

}  // namespace

Graph narrow_to_slices(const Graph& graph) { return Narrower(graph).run(); }

}  // namespace ingot::passes

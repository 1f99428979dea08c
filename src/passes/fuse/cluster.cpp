#include <algorithm>

#include "ir/axes.h"
#include "passes/fuse/state.h"
#include "passes/quantized.h"

namespace ingot::passes::fusion {
namespace {

namespace prim = ir::prim;

constexpr int kMostMembers = 128;
/// A longer row is not gone over twice by one kernel: the second pass spreads over the device.
constexpr int64_t kLongestRevisitedRow = 32768;

bool takes_members(const State& state, int cluster) {
  if (cluster == kNone) return false;
  const Kernel& kernel = state.kernels[cluster];
  return kernel.members < kMostMembers &&
         state.slots[kernel.root].value->is<prim::MatMul, prim::Conv, prim::Reduce>();
}

void join(State& state, Slot& slot, int cluster, Index index, bool once_a_row) {
  slot.cluster = cluster;
  slot.index = std::move(index);
  slot.once_a_row = once_a_row;
  slot.latest_seed = state.kernels[cluster].root;
  ++state.kernels[cluster].members;
}

Index row_index(const Kernel& kernel) {
  Index index = identity_index(kernel.extents);
  for (const int axis : kernel.reduced_axes) index[axis] = 0;
  return index;
}

/// The position of a value that a cluster computes once a row. A MatMul's rows end in its columns.
Index statistic_index(const Kernel& kernel) {
  Index index = row_index(kernel);
  if (kernel.reduced_axes.empty()) index.back() = 0;
  return index;
}

void seed(State& state, int id, const Shape& extents, std::vector<int> reduced_axes) {
  Kernel& kernel = state.kernels.emplace_back();
  kernel.root = id;
  kernel.turn = {id, true, id};
  kernel.extents = extents;
  kernel.reduced_axes = std::move(reduced_axes);
  join(state, state.slots[id], static_cast<int>(state.kernels.size()) - 1, row_index(kernel),
       !kernel.reduced_axes.empty());
}

void visit_reduce(State& state, int id) {
  Slot& slot = state.slots[id];
  if (slot.host != kNone) {
    const int cluster = state.slots[slot.host].cluster;
    join(state, slot, cluster, statistic_index(state.kernels[cluster]), true);
    return;
  }
  const Slot& operand = state.slots[slot.inputs[0]];
  const std::vector<int>& axes = slot.value->as<prim::Reduce>()->axes;
  const int cluster =
      takes_members(state, operand.cluster) && !state.kernels[operand.cluster].reduced_axes.empty()
          ? operand.cluster
          : static_cast<int>(state.kernels.size()) - 1;
  if (takes_members(state, cluster)) {
    const Kernel& kernel = state.kernels[cluster];
    const bool is_at_hand =
        operand.cluster == cluster
            ? !operand.once_a_row && same(operand.index, identity_index(kernel.extents))
            : operand.latest_seed < kernel.root;
    if (is_at_hand && kernel.reduced_axes == axes && same(kernel.extents, operand.value->shape)) {
      join(state, slot, cluster, row_index(kernel), true);
      return;
    }
  }
  seed(state, id, operand.value->shape, axes);
}

/// Rows that fill the device by their number may be longer.
bool may_revisit(const State& state, int64_t elements, int64_t rows) {
  const bool are_many = rows >= 4 * state.target.parallel_rows;
  return elements / rows <= kLongestRevisitedRow * (are_many ? 4 : 1);
}

bool merges_free_axes(const ir::Node& node) {
  if (!node.is<prim::Reshape>()) return false;
  const Shape& from = node.inputs[0]->shape;
  return std::ranges::any_of(ir::reshape_groups(from, node.shape), [&](const ir::AxisGroup& group) {
    return group.from.size() > 1 && !product(ir::permuted(from, group.from)).is_static();
  });
}

/// A tangle is a transpose and a later merge of axes of a free size. Each multiplies the numbers
/// that an index divides by an extent, so a long chain of them would overflow. Says whether it has
/// cut one, by having the slot's operand stored.
bool cut_tangles(State& state, Slot& slot) {
  constexpr int kMostHalves = 4;
  const ir::Node& node = *slot.value;
  if (node.is_anchor() || is_opaque(node) || node.is<prim::Reduce>()) return false;
  int& halves = slot.half_tangles;
  for (const int input : slot.inputs) {
    const Slot& operand = state.slots[input];
    // What an earlier cluster has computed is loaded from memory.
    const bool is_loaded = operand.cluster != kNone && operand.latest_seed != slot.latest_seed &&
                           !operand.value->is_strided_view();
    if (!is_loaded) halves = std::max(halves, operand.half_tangles);
  }
  if (!(halves % 2 == 0 ? node.is<prim::Transpose>() : merges_free_axes(node))) return false;
  if (++halves <= kMostHalves + 1) return false;
  state.slots[slot.inputs[0]].depth = -1;
  halves = 2;
  return true;
}

void visit_view(State& state, Slot& slot) {
  const Slot& operand = state.slots[slot.inputs[0]];
  if (!takes_members(state, operand.cluster)) return;
  const Kernel& kernel = state.kernels[operand.cluster];
  if (slot.value->is<prim::Reshape, prim::Transpose>()) {
    join(state, slot, operand.cluster, result_index(*slot.value, operand.index),
         operand.once_a_row);
  } else if (slot.value->is<prim::Broadcast>() && operand.once_a_row &&
             same(slot.value->shape, kernel.extents) &&
             same(operand.index, statistic_index(kernel)) &&
             may_revisit(state, slot.value->size().hint(), operand.value->size().hint())) {
    join(state, slot, operand.cluster, identity_index(kernel.extents), false);
  }
}

/// A map joins the latest cluster that it depends on, if its other operands exist by then.
void visit_map(State& state, Slot& slot) {
  if (slot.latest_seed == kNone) return;
  const int cluster = state.slots[slot.latest_seed].cluster;
  if (!takes_members(state, cluster)) return;
  const Slot* member = nullptr;
  for (const int input : slot.inputs) {
    const Slot& operand = state.slots[input];
    if (operand.latest_seed != slot.latest_seed) continue;
    if (operand.cluster != cluster) return;
    if (member != nullptr &&
        (member->once_a_row != operand.once_a_row || !same(member->index, operand.index))) {
      return;
    }
    member = &operand;
  }
  if (member != nullptr) join(state, slot, cluster, member->index, member->once_a_row);
}

/// Whether a node passes on real values, as floats or on a grid, and not masks or positions.
bool is_activation(const ir::Node& node) {
  if (node.dtype != DType::I32) return node.dtype == DType::F32 || holds_levels(node.dtype);
  return node.is_8_bit_anchor() || node.is(ir::ScalarOp::Add) || node.is_strided_view();
}

void estimate_cost(const State& state, Slot& slot) {
  constexpr int kCap = 1000;
  const ir::Node& node = *slot.value;
  if (slot.is_leaf || slot.cluster != kNone) {
    // A tiny table, such as the offsets of a resize's taps, becomes literals. Working out what
    // follows from it in place pays only where a kernel is costly to start.
    const bool is_tiny =
        node.is<prim::Constant>() && node.size().hint() <= 4 && state.target.flops_per_launch > 0;
    slot.loads = is_tiny || (node.is_constant && ir::uniform_value(slot.value)) ? 0 : 1;
    return;
  }
  slot.loads = 0;
  for (const int input : slot.inputs) {
    const Slot& operand = state.slots[input];
    slot.loads += operand.loads;
    slot.operations += operand.operations;
    slot.depth = std::max(slot.depth, operand.depth + 1);
  }
  if (const auto* map = node.as<prim::Map>()) {
    const bool is_slow = (map->op >= ir::ScalarOp::Sqrt && map->op <= ir::ScalarOp::Gelu) ||
                         map->op == ir::ScalarOp::Pow;
    slot.operations += is_slow ? 4 : 1;
  }
  slot.loads = std::min(slot.loads, kCap);
  slot.operations = std::min(slot.operations, kCap);
}

}  // namespace

void form_clusters(State& state) {
  constexpr int kDeepestExpression = 64;
  for (int id = 0; id < std::ssize(state.slots); ++id) {
    Slot& slot = state.slots[id];
    const ir::Node& node = *slot.value;
    for (const int input : slot.inputs) {
      slot.latest_seed = std::max(slot.latest_seed, state.slots[input].latest_seed);
      slot.follows_anchor |= state.slots[input].follows_anchor;
    }
    if (!slot.is_leaf) {
      const bool follows_cut = cut_tangles(state, slot);
      if (node.is_anchor() || is_opaque(node)) {
        seed(state, id, node.shape, {});
      } else if (node.is<prim::Reduce>()) {
        visit_reduce(state, id);
      } else if (node.is<prim::Map>()) {
        visit_map(state, slot);
      } else if (node.is_strided_view() && !follows_cut) {
        visit_view(state, slot);
      }
      slot.follows_anchor = (slot.follows_anchor || node.is_anchor()) && is_activation(node);
    }
    estimate_cost(state, slot);
    // A negative depth asks for the tensor to be stored, which cuts a long chain.
    if (slot.depth >= kDeepestExpression && !node.is_strided_view()) slot.depth = -1;
  }
}

}  // namespace ingot::passes::fusion

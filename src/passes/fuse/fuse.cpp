#include <algorithm>
#include <numeric>

#include "ir/levels.h"
#include "ir/ops.h"
#include "passes/fuse/state.h"
#include "passes/weights.h"

namespace ingot::passes {
namespace fusion {
namespace {

namespace prim = ir::prim;

bool is_leaf(const ir::Node& node, const plan::Target& target) {
  if (node.is<prim::Input, prim::Constant>()) return true;
  // These cost nothing in place, and a broadcast would be large in memory.
  return node.is_constant && !target.computes_constants &&
         !node.is<prim::Broadcast, prim::Reshape, prim::Iota>() && !is_table_lookup(node);
}

void add_slot(State& state, const ir::Value& value) {
  const int id = static_cast<int>(state.slots.size());
  if (!state.slot_of.add(value.get())) return;
  Slot& slot = state.slots.emplace_back();
  slot.value = value;
  slot.is_leaf = is_leaf(*value, state.target);
  if (slot.is_leaf) return;
  for (const ir::Value& input : value->inputs) {
    slot.inputs.push_back(state.slot_of.at(input.get()));
    state.slots[slot.inputs.back()].users.push_back(id);
  }
}

/// The x of which a node sums each row, or each row's squares.
const ir::Node* summed_matrix(const ir::Node& node) {
  const auto* sum = node.as<prim::Reduce>();
  if (sum == nullptr || sum->op != ir::ReduceOp::Sum || sum->axes != std::vector{node.rank() - 1})
    return nullptr;
  const ir::Node& x = *node.inputs[0];
  return x.is(ir::ScalarOp::Mul) && x.inputs[0] == x.inputs[1] ? x.inputs[0].get() : &x;
}

void add_slots(State& state, const ir::Graph& graph) {
  const std::vector<ir::Value> order = ir::topological_order(
      graph.outputs, [&](const ir::Node& node) { return is_leaf(node, state.target); });
  state.slots.reserve(order.size());
  std::unordered_map<const ir::Node*, ir::Value> hosts;  // By left operand.
  for (const ir::Value& value : order) {
    if (can_sum_rows(value, state.target)) hosts.emplace(value->inputs[0].get(), value);
  }
  for (const ir::Value& value : order) {
    const ir::Node* matrix = summed_matrix(*value);
    const auto host = matrix != nullptr && size_of(state.target.float_type(*value)) == 2
                          ? hosts.find(matrix)
                          : hosts.end();
    if (host != hosts.end()) {
      // The host comes first, and so must its weights.
      const auto is_known = [&](const ir::Node& node) {
        return state.slot_of.contains(&node) || is_leaf(node, state.target);
      };
      for (const ir::Value& earlier : ir::topological_order({&host->second, 1}, is_known))
        add_slot(state, earlier);
    }
    add_slot(state, value);
    if (host != hosts.end()) state.slots.back().host = state.slot_of.at(host->second.get());
  }
  for (const ir::Value& output : graph.outputs) {
    state.slots[state.slot_of.at(output.get())].is_output = true;
  }
}

}  // namespace

plan::Access State::constant_access(const ir::Value& value, DType dtype) {
  const ir::Value stored = ir::cast(value, dtype);
  const auto [entry, is_new] =
      constant_buffers.try_emplace(stored->fingerprint, static_cast<int>(schedule.buffers.size()));
  if (is_new) {
    schedule.buffers.push_back({plan::Buffer::Kind::Constant, dtype, value->size(), 0, stored});
  }
  return {entry->second, 0, dense_strides(value->shape)};
}

bool is_opaque(const ir::Node& node) {
  return node.is<prim::Scatter, prim::Scan, prim::ArgSort, prim::Suppress>();
}

Dim offset_of(const plan::Access& access, const Index& index) {
  return std::inner_product(index.begin(), index.end(), access.strides.begin(), access.offset);
}

}  // namespace fusion

plan::Schedule fuse(const ir::Graph& graph, const plan::Target& target) {
  fusion::State state{target, {}, {}, {}, {}, {}};
  fusion::add_slots(state, graph);
  fusion::form_clusters(state);
  fusion::place_tensors(state, graph);

  std::vector<int> order(state.kernels.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int kernel) { return state.kernels[kernel].turn; });
  for (const int kernel : order) state.schedule.groups.push_back(fusion::emit_group(state, kernel));
  if (target.flops_per_launch > 0) {
    fusion::merge_pointwise(state.schedule);
  } else {
    fusion::merge_reductions(state.schedule);
  }
  return std::move(state.schedule);
}

}  // namespace ingot::passes

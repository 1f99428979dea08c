#include <algorithm>
#include <numeric>

#include "ir/ops.h"
#include "passes/fuse/state.h"

namespace ingot::passes {
namespace fusion {
namespace {

namespace prim = ir::prim;

void add_slots(State& state, const ir::Graph& graph) {
  const auto is_leaf = [&](const ir::Node& node) {
    if (node.is<prim::Input, prim::Constant>()) return true;
    // These cost nothing in place, and a broadcast would be large in memory.
    return node.is_constant && !state.target.computes_constants &&
           !node.is<prim::Broadcast, prim::Reshape, prim::Iota>();
  };
  for (const ir::Value& value : ir::topological_order(graph.outputs, is_leaf)) {
    const int id = static_cast<int>(state.slots.size());
    state.slot_of[value.get()] = id;
    Slot& slot = state.slots.emplace_back();
    slot.value = value;
    slot.is_leaf = is_leaf(*value);
    if (slot.is_leaf) continue;
    for (const ir::Value& input : value->inputs) {
      slot.inputs.push_back(state.slot_of.at(input.get()));
      state.slots[slot.inputs.back()].users.push_back(id);
    }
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
  return std::move(state.schedule);
}

}  // namespace ingot::passes

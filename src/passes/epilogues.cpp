// Rules that bring element-wise work next to the anchor whose kernel can do it.

#include <algorithm>

#include "ir/build.h"
#include "passes/match.h"
#include "passes/rules.h"

namespace ingot::passes {

using namespace ir;

namespace {

/// How many nodes may lie between a gate's pooling and its last projection, or after that.
constexpr int kLongestGate = 60;
constexpr int kLongestActivation = 24;

/// Whether the gate leads back to a reduction of x, so that the kernel of x cannot apply it.
bool is_pooled_from(Value gate, const Value& x) {
  for (int step = 0; step < kLongestGate + kLongestActivation && gate != x; ++step) {
    const auto operand = std::ranges::find_if(
        gate->inputs, [](const Value& y) { return !y->is<prim::Broadcast>() && !y->is_constant; });
    if (operand == gate->inputs.end()) return false;
    gate = *operand;
  }
  return gate == x;
}

/// An activated projection of one row, computed anew for each row of `shape`.
Value spread(const Value& gate, const Shape& shape, const plan::Target& target, int reach) {
  if (is_fixed(gate)) return broadcast(channels_of(gate), shape);
  if (reach == 0) return nullptr;
  if (keeps_rows(gate) && gate->is<prim::Reshape>())
    return spread(gate->inputs[0], shape, target, reach - 1);
  const OriginScope origin(gate->origin);
  if (gate->is<prim::Map>()) {
    std::vector<Value> operands;
    for (const Value& x : gate->inputs) {
      if (!operands.emplace_back(spread(x, shape, target, reach - 1))) return nullptr;
    }
    return map_like(gate, std::move(operands));
  }
  if (!has_constant_matrix(gate)) return nullptr;
  const Value& w = gate->inputs[1];
  const Dim rows = product(shape) / w->shape[0];
  const plan::Operand repeated{{1, rows, w->shape[1]}, {-1, 0, {0, 0, 1}}, nullptr};
  if (2 * static_cast<double>((rows * w->size()).hint()) > target.flops_per_launch ||
      !target.accepts(*gate, 0, repeated)) {
    return nullptr;
  }
  // `matmul` would move the repetition back out.
  const Value row = reshape(gate->inputs[0], {w->shape[1]});
  const int last = static_cast<int>(shape.size()) - 1;
  return build::node(prim::MatMul{}, {broadcast(row, with_extent(shape, last, w->shape[1])), w},
                     gate->dtype, shape);
}

}  // namespace

Value map_before_reshape(const Value& node, const Rewriter& /*context*/) {
  if (!node->is<prim::Map>()) return nullptr;
  const auto first = std::ranges::find_if_not(node->inputs, is_fixed);
  if (first == node->inputs.end() || !(*first)->is<prim::Reshape>()) return nullptr;
  const Value& source = (*first)->inputs[0];
  const auto is_unary = [&](const Value& x) { return x == *first || uniform_value(x); };
  if (source->rank() == 0 ||
      (source->is<prim::Broadcast>() && !std::ranges::all_of(node->inputs, is_unary))) {
    return nullptr;
  }

  std::vector<Value> operands;
  for (const Value& x : node->inputs) {
    if (!is_fixed(x) && !(x->is<prim::Reshape>() && same(x->inputs[0]->shape, source->shape))) {
      return nullptr;
    }
    // A constant may grow to one row, as the bias of a MatMul would be.
    const Value& moved = operands.emplace_back(reshape(x, source->shape));
    if (is_fixed(x) &&
        (!is_fixed(moved) || (stored_size(moved) > stored_size(x) && !is_per_channel(moved)))) {
      return nullptr;
    }
  }
  return reshape(map_like(node, std::move(operands)), node->shape);
}

Value map_before_row_view(const Value& node, const Rewriter& context) {
  if (!node->is<prim::Map>()) return nullptr;
  const auto first = std::ranges::find_if_not(node->inputs, is_fixed);
  if (first == node->inputs.end()) return nullptr;
  const Value& view = *first;
  if (!keeps_rows(view) || view->is<prim::Reshape>() || !context.is_noisy(view)) return nullptr;
  const Shape& shape = view->inputs[0]->shape;
  if (2 * view->size().hint() <= product(shape).hint()) return nullptr;

  std::vector<Value> operands;
  for (const Value& x : node->inputs) {
    if (is_fixed(x) && is_per_channel(x)) {
      operands.push_back(channels_of(x));
    } else if (x->is_strided_view() && same(x->inputs[0]->shape, shape) &&
               rebuild(view, x->inputs)->fingerprint == x->fingerprint) {
      operands.push_back(x->inputs[0]);
    } else {
      return nullptr;
    }
  }
  return rebuild(view, {map_like(node, std::move(operands))});
}

Value spread_gate(const Value& node, const Rewriter& context) {
  if (!node->is(ScalarOp::Mul)) return nullptr;
  for (int side : {0, 1}) {
    const Value& gate = node->inputs[side];
    const Value& x = node->inputs[1 - side];
    if (!gate->is<prim::Broadcast>() || is_fixed(gate) || !is_per_channel(gate) ||
        is_uniform_along(gate, gate->rank() - 1) || !is_pooled_from(gate->inputs[0], x)) {
      continue;
    }
    const Value everywhere =
        spread(gate->inputs[0], node->shape, context.target(), kLongestActivation);
    if (everywhere) return x * everywhere;
  }
  return nullptr;
}

}  // namespace ingot::passes

// Rules that carry "all elements are equal" through a graph, so that idle masks vanish.

#include <cmath>
#include <cstring>

#include "passes/match.h"
#include "passes/rules.h"

namespace ingot::passes {

using namespace ir;

namespace {

bool is_neutral(ScalarOp op, const Value& operand, int position) {
  using enum ScalarOp;
  const std::optional<double> value = uniform_value(operand);
  switch (op) {
    case Add:
    case Or:
    case Xor:
      return value == 0;
    case Mul:
      return value == 1;
    case And:
      return operand->dtype == DType::Bool && value == 1;
    case Min:
      return value == INFINITY;
    case Max:
      return value == -INFINITY;
    case Sub:
      return position == 1 && value == 0;
    case Div:
    case Pow:
      return position == 1 && value == 1;
    default:
      return false;
  }
}

}  // namespace

Value shrink_uniform_constant(const Value& node, const Rewriter& /*context*/) {
  if (!node->is<prim::Constant>() || node->size().hint() < 2 || !uniform_value(node))
    return nullptr;
  Tensor first(node->dtype, {});
  std::memcpy(first.data(), node->as<prim::Constant>()->tensor.data(), first.bytes());
  return broadcast(constant(first), node->shape);
}

Value index_uniform(const Value& node, const Rewriter& context) {
  if (const auto* gather = node->as<prim::Gather>()) {
    const Value& x = node->inputs[0];
    // Indices that come from the caller must still be checked.
    if (!is_uniform_along(x, gather->axis) || context.depends_on_input(node->inputs[1])) {
      return nullptr;
    }
    return broadcast(unbroadcast(x), node->shape);
  }
  const auto* scan = node->as<prim::Scan>();
  if (!scan || scan->op != ReduceOp::Sum || !is_filled_with(node->inputs[0], 1)) return nullptr;
  return broadcast(cast(iota(node->shape.back()) + 1, node->dtype), node->shape);
}

Value compare_positions(const Value& node, const Rewriter& /*context*/) {
  const bool is_less = node->is(ScalarOp::Less);
  if (!is_less && !node->is(ScalarOp::LessEqual)) return nullptr;
  const Node* positions = node->inputs[is_less ? 0 : 1].get();
  while (positions->is_strided_view()) positions = positions->inputs[0].get();
  if (!positions->is<prim::Iota>() || !is_filled_with(node->inputs[is_less ? 1 : 0], 0)) {
    return nullptr;
  }
  return full(node->shape, is_less ? 0 : 1, DType::Bool);
}

Value drop_neutral_operand(const Value& node, const Rewriter& /*context*/) {
  const auto* map = node->as<prim::Map>();
  if (!map || arity(map->op) == 1) return nullptr;
  if (map->op == ScalarOp::Select) {
    const std::optional<double> condition = uniform_value(node->inputs[0]);
    return condition ? node->inputs[*condition != 0 ? 1 : 2] : nullptr;
  }
  for (int position : {0, 1}) {
    if (is_neutral(map->op, node->inputs[position], position)) return node->inputs[1 - position];
  }
  return nullptr;
}

}  // namespace ingot::passes

#include "ir/fold.h"

#include <algorithm>

#include "ir/axes.h"
#include "ir/elements.h"
#include "ir/interpreter.h"
#include "ir/ops.h"

namespace ingot::ir {
namespace {

/// Larger constants wait for a back end, which is much faster than the interpreter.
constexpr int64_t kFoldedElements = 4096;

bool is_small(const Value& x) { return x->size().hint() <= kFoldedElements; }

bool is_small_constant(const Value& x) {
  return unbroadcast(x)->is<prim::Constant>() && is_small(x);
}

Tensor value_of(const Value& x) {
  std::vector<Tensor> operands;
  for (const Value& operand : x->inputs) operands.push_back(value_of(operand));
  return interpret(*x, operands);
}

}  // namespace

Value fold(const Value& node) {
  // A Broadcast stays, so that what it repeats is still plain to see.
  if (!node->is_constant || node->is<prim::Constant, prim::Broadcast>() || !is_small(node) ||
      !std::ranges::all_of(node->inputs, is_small_constant)) {
    return node;
  }
  return constant(value_of(node));
}

std::optional<std::vector<Dim>> known_dims(const Value& x) {
  if (const auto* dims = x->as<prim::Dims>()) return dims->values;
  const std::optional<Tensor> tensor = known_tensor(x);
  if (!tensor) return std::nullopt;
  return to_shape(to_integers(*tensor));
}

std::optional<Tensor> known_tensor(const Value& x) {
  if (!x->is_constant) return std::nullopt;
  return interpret(Graph{{}, {x}}, {})[0];
}

}  // namespace ingot::ir

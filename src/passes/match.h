#pragma once

#include "ir/axes.h"
#include "ir/graph.h"
#include "ir/ops.h"

/// Small patterns that several rules look for.
namespace ingot::passes {

/// Constant, though perhaps repeated along axes that are not.
inline bool is_fixed(const ir::Value& x) { return ir::unbroadcast(x)->is_constant; }

inline int64_t stored_size(const ir::Value& x) { return ir::unbroadcast(x)->size().hint(); }

inline bool is_filled_with(const ir::Value& x, double value) {
  return ir::uniform_value(x) == value;
}

/// Whether x varies along its last axis at most.
inline bool is_per_channel(const ir::Value& x) {
  const ir::Value& small = ir::unbroadcast(x);
  return x->rank() > 0 && same(small->size(), small->shape.back());
}

/// The last axis of such an x, as a vector.
inline ir::Value channels_of(const ir::Value& x) {
  const ir::Value& small = ir::unbroadcast(x);
  return broadcast(reshape(small, {small->shape.back()}), {x->shape.back()});
}

inline bool has_constant_matrix(const ir::Value& x) {
  return x->is<ir::prim::MatMul>() && x->inputs[1]->is_constant && x->inputs[1]->rank() == 2;
}

/// A MatMul by a constant matrix that is on no grid, and so can take in other arithmetic.
inline bool is_projection(const ir::Value& x) {
  return has_constant_matrix(x) && !x->is_8_bit_anchor();
}

/// Whether a view only picks and arranges whole rows.
inline bool keeps_rows(const ir::Value& node) {
  if (!node->is<ir::prim::Reshape, ir::prim::Slice, ir::prim::Transpose>() || node->rank() == 0 ||
      node->inputs[0]->rank() == 0) {
    return false;
  }
  if (const auto* slice = node->as<ir::prim::Slice>(); slice && slice->steps.back() != 1)
    return false;
  const auto* transpose = node->as<ir::prim::Transpose>();
  if (transpose && transpose->order.back() != node->rank() - 1) return false;
  return same(node->shape.back(), node->inputs[0]->shape.back());
}

/// The operands of a commutative operation of which just one is fixed.
struct WithConstant {
  ir::Value x;
  ir::Value constant;

  explicit operator bool() const { return x != nullptr; }
};

inline WithConstant with_constant(ir::ScalarOp op, const ir::Value& node) {
  if (!node->is(op) || is_fixed(node->inputs[0]) == is_fixed(node->inputs[1])) return {};
  const int fixed = is_fixed(node->inputs[0]) ? 0 : 1;
  return {node->inputs[1 - fixed], node->inputs[fixed]};
}

/// A value as `x * factor`.
struct Scaled {
  ir::Value x;
  double factor = 1;
};

/// Takes off one multiplication or division by a number, if there is any.
inline Scaled unscaled(const ir::Value& node) {
  if (const WithConstant product = with_constant(ir::ScalarOp::Mul, node)) {
    if (const auto factor = ir::uniform_value(product.constant)) return {product.x, *factor};
  } else if (node->is(ir::ScalarOp::Div)) {
    if (const auto divisor = ir::uniform_value(node->inputs[1])) {
      return {node->inputs[0], 1 / *divisor};
    }
  }
  return {node, 1};
}

/// A MatMul on other operands, which keeps the origin, and so the precision, of `anchor`.
inline ir::Value matmul_for(const ir::Value& anchor, const ir::Value& a, const ir::Value& b) {
  const ir::OriginScope origin(anchor->origin);
  return matmul(a, b);
}

/// The same Map on operands of any shape.
inline ir::Value map_like(const ir::Value& node, std::vector<ir::Value> operands) {
  const ir::ScalarOp op = node->as<ir::prim::Map>()->op;
  if (op == ir::ScalarOp::Cast) return cast(operands[0], node->dtype);
  if (op == ir::ScalarOp::Bitcast) return bitcast(operands[0], node->dtype);
  return map(op, std::move(operands));
}

inline ir::Value swap_last_axes(const ir::Value& x) {
  std::vector<int> order = ir::identity_order(x->rank());
  std::swap(order[x->rank() - 2], order[x->rank() - 1]);
  return transpose(x, order);
}

}  // namespace ingot::passes

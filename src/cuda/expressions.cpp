#include "cuda/expressions.h"

#include <algorithm>

namespace ingot::cuda {

using ir::ScalarOp;
using plan::Expr;
using plan::ExprId;

bool is_multiple(const plan::Group& group, ExprId id, int factor) {
  const Expr& expr = group.exprs[id];
  if (expr.kind == Expr::Kind::Literal) return expr.integer % factor == 0;
  if (expr.kind == Expr::Kind::Dim) return is_multiple(expr.dim, factor);
  if (expr.kind != Expr::Kind::Map) return false;
  const auto holds = [&](int arg) { return is_multiple(group, expr.args[arg], factor); };
  if (expr.op == ScalarOp::Mul) return holds(1) || holds(0);
  return expr.op == ScalarOp::Add && holds(1) && holds(0);
}

bool is_rectifier(const plan::Group& group, const Expr& expr) {
  if (!is_map(expr, ScalarOp::Max) || expr.dtype != DType::F32) return false;
  const Expr& floor = group.exprs[expr.args[1]];
  return floor.kind == Expr::Kind::Literal && floor.real == 0;
}

bool quantizes(const plan::Group& group, const Expr& expr) {
  return is_map(expr, ScalarOp::Cast) && is_level(expr.dtype) &&
         group.exprs[expr.args[0]].dtype == DType::F32;
}

bool is_scale(const plan::Group& group, const Expr& literal) {
  return literal.dtype == DType::F32 && literal.real != 0 &&
         (is_level(group.operand_type) || std::ranges::any_of(group.exprs, is_level, &Expr::dtype));
}

bool only_becomes_level(const plan::Group& group, ExprId id) {
  if (std::ranges::count(group.stores, id, &plan::Store::value) > 0) return false;
  for (ExprId user = id + 1; user < std::ssize(group.exprs); ++user) {
    const Expr& expr = group.exprs[user];
    if (std::ranges::count(expr.args, id) == 0 || quantizes(group, expr)) continue;
    const auto is_small = [&](ExprId arg) {
      return group.exprs[arg].kind == Expr::Kind::Literal && std::abs(group.exprs[arg].real) < 512;
    };
    const bool adjusts =
        is_map(expr, ScalarOp::Add) || is_map(expr, ScalarOp::Min) || is_map(expr, ScalarOp::Max);
    const bool stays_near = is_map(expr, ScalarOp::Round) ||
                            (adjusts && (is_small(expr.args[0]) || is_small(expr.args[1])));
    if (!stays_near || !only_becomes_level(group, user)) return false;
  }
  return true;
}

bool rounds_coordinates(const plan::Group& group) {
  for (ExprId id = 0; id < std::ssize(group.exprs); ++id) {
    const Expr& expr = group.exprs[id];
    if (is_map(expr, ScalarOp::Floor) || is_map(expr, ScalarOp::Ceil) ||
        (is_map(expr, ScalarOp::Round) && !only_becomes_level(group, id))) {
      return true;
    }
  }
  return false;
}

bool may_approximate(const Problem& problem, ScalarOp op) {
  const auto is_half = [](const plan::Buffer& buffer) {
    return buffer.dtype == DType::F16 || buffer.dtype == DType::BF16;
  };
  // The fast GELU has only the accuracy of a half, which a plan in FP32 must not lose.
  const auto is_fine_for_levels = [&] {
    return op != ScalarOp::Gelu || std::ranges::any_of(problem.schedule.buffers, is_half);
  };
  return std::ranges::all_of(problem.group.stores, [&](const plan::Store& store) {
    const plan::Buffer& buffer = problem.buffer(store.access.buffer);
    const bool is_statistic = store.once_a_row && problem.group.as<plan::MatMul>() != nullptr;
    return is_half(buffer) || is_statistic ||
           (is_level(buffer.dtype) && buffer.kind == plan::Buffer::Kind::Arena &&
            is_fine_for_levels());
  });
}

}  // namespace ingot::cuda

#include "cpu/instruction.h"

#include <ingot/error.h>

#include <cmath>
#include <cstring>

#include "ir/elements.h"

namespace ingot::cpu {
namespace {

using ir::ScalarOp;
using plan::Expr;
using plan::ExprId;
using Kind = Instruction::Kind;

constexpr uint8_t kTile = kRows | kColumns;
constexpr uint8_t kAllSets = kTile | kOuter;

bool is_map(const Expr& expr, ScalarOp op) { return expr.kind == Expr::Kind::Map && expr.op == op; }

class Selector {
 public:
  Selector(const Binding& binding, const Tiling& tiling, ExprId given)
      : binding_(binding),
        tiling_(tiling),
        exprs_(binding.group.exprs),
        uses_(count_uses(binding.group)) {
    for (ExprId id = 0; id < std::ssize(exprs_); ++id) {
      values_.push_back(id == given ? add({Kind::Accumulator, exprs_[id].dtype, kTile})
                                    : translate(id));
    }
    for (const plan::Store& store : binding.group.stores) translate(store);
  }

  std::vector<Instruction> take() { return std::move(code_); }

 private:
  ValueId add(Instruction instruction) {
    instruction.element_bytes = size_of(instruction.dtype);
    if (instruction.kind != Kind::Reduce) {
      for (const ValueId operand : instruction.operands) {
        if (operand != kNoValue) instruction.varies |= code_[operand].varies;
      }
    }
    code_.push_back(std::move(instruction));
    return static_cast<ValueId>(code_.size() - 1);
  }

  ValueId literal(const Tensor& value) {
    Instruction instruction{Kind::Literal, value.dtype()};
    std::memcpy(instruction.literal.data(), value.data(), value.bytes());
    return add(instruction);
  }
  ValueId real(double value, DType dtype) {
    return literal(ir::from_reals(dtype, {}, {&value, 1}));
  }
  ValueId integer(int64_t value, DType dtype) {
    return literal(ir::from_integers(dtype, {}, {&value, 1}));
  }

  ValueId map(ScalarOp op, DType dtype, std::span<const ValueId> operands) {
    Instruction instruction{.kind = Kind::Map, .dtype = dtype, .op = op};
    std::ranges::copy(operands, instruction.operands.begin());
    instruction.operand_type = code_[operands.back()].dtype;
    instruction.map = simd::elementwise().map(op, instruction.operand_type, dtype);
    return add(instruction);
  }

  ValueId fused(simd::Fused op, std::initializer_list<ValueId> operands) {
    Instruction instruction{.kind = Kind::Map, .map = simd::elementwise().fused(op)};
    std::ranges::copy(operands, instruction.operands.begin());
    return add(instruction);
  }

  ValueId cast(ValueId value, DType dtype) {
    return code_[value].dtype == dtype ? value : map(ScalarOp::Cast, dtype, {&value, 1});
  }

  /// Sorts the terms of a sum or conjunction by how they vary, and joins those of each sort.
  void split(ExprId id, ScalarOp op, ValueId* parts) {
    if (id == plan::kNoExpr) return;
    const Expr& expr = exprs_[id];
    const uint8_t varies = code_[values_[id]].varies & kTile;
    if (varies == kTile && is_map(expr, op) && splits_left_-- > 0) {
      split(expr.args[0], op, parts);
      split(expr.args[1], op, parts);
      return;
    }
    ValueId& part = parts[varies == kTile ? 2 : varies == kColumns];
    part = part == kNoValue ? values_[id] : map(op, expr.dtype, std::array{part, values_[id]});
  }

  Instruction access(Kind kind, const plan::Access& access, ExprId shift, ExprId condition) {
    Instruction instruction{kind, binding_.schedule.buffers[access.buffer].dtype};
    instruction.address = Address(binding_, tiling_, access);
    instruction.varies = instruction.address.varies();
    splits_left_ = 32;
    split(shift, ScalarOp::Add, &instruction.operands[Instruction::kRowShift]);
    split(condition, ScalarOp::And, &instruction.operands[Instruction::kRowCondition]);
    return instruction;
  }

  ValueId position(int axis) {
    std::vector<int64_t> strides(tiling_.extents.size());
    strides[axis] = 1;
    Instruction instruction{Kind::Position, DType::I64};
    instruction.address = Address(tiling_, strides);
    instruction.varies = instruction.address.varies();
    return add(instruction);
  }

  ValueId reduce(const Expr& expr) {
    ValueId operand = values_[expr.args[0]];
    const DType dtype = code_[operand].dtype;
    if (!(code_[operand].varies & kColumns)) {
      Instruction repeat{.kind = Kind::Map, .dtype = dtype, .varies = kTile, .operand_type = dtype};
      repeat.operands[0] = operand;
      operand = add(repeat);
    }
    Instruction instruction{Kind::Reduce, expr.dtype};
    instruction.varies = kAllSets & ~tiling_.reduced;
    instruction.reduce = expr.reduce;
    instruction.operand_type = dtype;
    instruction.operands[0] = operand;
    if (dtype == DType::F32) {
      instruction.fold = simd::elementwise().fold(expr.reduce, fold_along(tiling_.reduced));
    }
    return add(instruction);
  }

  /// One instruction for an F32 expression and some of those below it, if there is one.
  ValueId fuse(ExprId id) {
    const Expr& expr = exprs_[id];
    if (const Clamp clamp = match_clamp(binding_.group, id); clamp.operand != id) {
      return fused(simd::Fused::Clamp, {values_[clamp.operand], real(clamp.bounds.low, DType::F32),
                                        real(clamp.bounds.high, DType::F32)});
    }
    if (expr.op != ScalarOp::Add && expr.op != ScalarOp::Mul) return kNoValue;
    for (const int side : {0, 1}) {
      const ExprId inner = expr.args[side];
      const ExprId other = expr.args[1 - side];
      if (uses_[inner] != 1 || code_[values_[inner]].kind != Kind::Map) continue;
      const auto& args = exprs_[inner].args;
      if (expr.op == ScalarOp::Mul && is_map(exprs_[inner], ScalarOp::Sigmoid) &&
          args[0] == other) {
        return fused(simd::Fused::Silu, {values_[other]});
      }
      // Coordinates vary along one axis only, and keep their two roundings.
      if (expr.op == ScalarOp::Add && is_map(exprs_[inner], ScalarOp::Mul) &&
          (code_[values_[inner]].varies & kTile) == kTile) {
        return fused(simd::Fused::MulAdd, {values_[args[0]], values_[args[1]], values_[other]});
      }
    }
    return kNoValue;
  }

  ValueId translate_map(ExprId id) {
    const Expr& expr = exprs_[id];
    if (expr.op == ScalarOp::Cast) return cast(values_[expr.args[0]], expr.dtype);
    if (const ValueId value = expr.dtype == DType::F32 ? fuse(id) : kNoValue; value != kNoValue) {
      return value;
    }
    std::vector<ValueId> operands(ir::arity(expr.op));
    for (size_t i = 0; i < operands.size(); ++i) operands[i] = values_[expr.args[i]];
    return map(expr.op, expr.dtype, operands);
  }

  ValueId translate(ExprId id) {
    const Expr& expr = exprs_[id];
    switch (expr.kind) {
      case Expr::Kind::Literal:
        return is_float(expr.dtype) ? real(expr.real, expr.dtype)
                                    : integer(expr.integer, expr.dtype);
      case Expr::Kind::Dim:
        return integer(binding_(expr.dim), DType::I64);
      case Expr::Kind::Position:
        return position(expr.axis);
      case Expr::Kind::Load:
        return cast(add(access(Kind::Load, expr.access, expr.shift(), expr.condition())),
                    expr.dtype);
      case Expr::Kind::Map:
        return translate_map(id);
      case Expr::Kind::Reduce:
        return reduce(expr);
      case Expr::Kind::RowSum:
      case Expr::Kind::RowSquares:
        throw Error("the CPU's MatMul does not sum its rows");
      case Expr::Kind::Accumulator:
        break;
    }
    return add({Kind::Accumulator, expr.dtype, kTile});
  }

  void translate(const plan::Store& store) {
    Instruction instruction = access(Kind::Store, store.access, store.shift, plan::kNoExpr);
    const ValueId stored = cast(values_[store.value], instruction.dtype);
    if (stored != values_[store.value]) code_[stored].reports_overflow = true;
    instruction.operands[Instruction::kStored] = stored;
    instruction.varies = store.once_a_row ? kAllSets & ~tiling_.reduced : kAllSets;
    add(instruction);
  }

  const Binding& binding_;
  const Tiling& tiling_;
  const std::vector<Expr>& exprs_;
  std::vector<int> uses_;
  std::vector<ValueId> values_;  // By expression.
  std::vector<Instruction> code_;
  int splits_left_ = 0;  // Shared terms could otherwise be visited exponentially often.
};

/// Peels one Min or Max with a number off the clamp's operand.
void peel_bound(const plan::Group& group, ScalarOp op, Clamp& clamp, float& bound) {
  const Expr& expr = group.exprs[clamp.operand];
  if (!is_map(expr, op) || expr.dtype != DType::F32) return;
  for (const int side : {0, 1}) {
    const Expr& number = group.exprs[expr.args[side]];
    if (number.kind != Expr::Kind::Literal || std::isnan(number.real)) continue;
    bound = static_cast<float>(number.real);
    clamp.operand = expr.args[1 - side];
    return;
  }
}

}  // namespace

std::vector<Instruction> select_instructions(const Binding& binding, const Tiling& tiling,
                                             ExprId given) {
  return Selector(binding, tiling, given).take();
}

std::vector<int> count_uses(const plan::Group& group) {
  std::vector<int> uses(group.exprs.size());
  const auto use = [&](ExprId id) {
    if (id != plan::kNoExpr) ++uses[id];
  };
  for (const Expr& expr : group.exprs) std::ranges::for_each(expr.args, use);
  for (const plan::Store& store : group.stores) {
    use(store.value);
    use(store.shift);
  }
  return uses;
}

Clamp match_clamp(const plan::Group& group, ExprId id) {
  Clamp clamp{id, {}};
  peel_bound(group, ScalarOp::Min, clamp, clamp.bounds.high);
  const bool has_high = clamp.operand != id;
  peel_bound(group, ScalarOp::Max, clamp, clamp.bounds.low);
  if (!has_high) {
    // Here the lower bound applies last, and so wins where the two cross.
    peel_bound(group, ScalarOp::Min, clamp, clamp.bounds.high);
    clamp.bounds.high = std::max(clamp.bounds.high, clamp.bounds.low);
  }
  return clamp;
}

}  // namespace ingot::cpu

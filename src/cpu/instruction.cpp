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
        given_(given),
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
    instruction.map = simd::find_map(op, instruction.operand_type, dtype);
    return add(instruction);
  }

  ValueId fused(simd::MapFunction function, DType dtype, const std::vector<ValueId>& operands) {
    Instruction instruction{.kind = Kind::Map, .dtype = dtype, .map = function};
    std::ranges::copy(operands, instruction.operands.begin());
    return add(instruction);
  }
  ValueId fused(simd::Fused op, const std::vector<ValueId>& operands) {
    return fused(simd::find_map(op), DType::F32, operands);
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

  ValueId load(const Expr& expr) {
    const ValueId stored = add(access(Kind::Load, expr.access, expr.shift(), expr.condition()));
    if (code_[stored].dtype != DType::Bool) return cast(stored, expr.dtype);
    // Any byte but zero means true: Pillow's masks hold 255.
    return cast(map(ScalarOp::Cast, DType::Bool, {&stored, 1}), expr.dtype);
  }

  /// A Bool as it lies in memory, which will do where it is only tested.
  ValueId any_truth(ExprId id) const {
    const bool is_loaded = exprs_[id].kind == Expr::Kind::Load && exprs_[id].dtype == DType::Bool;
    return is_loaded ? code_[values_[id]].operands[0] : values_[id];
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
    const auto* power = inner(expr.args[0], ScalarOp::Exp);
    if (const auto* terms = power ? less_splat(power[0]) : nullptr;
        terms && expr.reduce == ir::ReduceOp::Sum && tiling_.reduced == kColumns) {
      Instruction sum{.kind = Kind::Reduce,
                      .varies = kAllSets & ~kColumns,
                      .prefetches = true,
                      .fold = simd::find_sum_of_exps()};
      std::ranges::copy(std::array{values_[terms[0]], values_[terms[1]]}, sum.operands.begin());
      return add(sum);
    }
    const auto* factors = inner(expr.args[0], ScalarOp::Mul);
    const bool sums_squares =
        expr.reduce == ir::ReduceOp::Sum && factors && factors[0] == factors[1];
    const ExprId term = sums_squares ? factors[0] : expr.args[0];
    const ExprId* centred =
        sums_squares && tiling_.reduced == kColumns ? less_splat(term) : nullptr;
    ValueId operand = values_[centred ? centred[0] : term];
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
    if (centred) instruction.operands[1] = values_[centred[1]];
    if (dtype == DType::F32) {
      const simd::Elementwise& simd = simd::elementwise();
      const simd::Fold how = fold_along(tiling_.reduced);
      instruction.fold =
          sums_squares ? simd.sum_squares(how, centred != nullptr) : simd.fold(expr.reduce, how);
    } else if (tiling_.reduced == kOuter &&
               (expr.reduce == ir::ReduceOp::Min || expr.reduce == ir::ReduceOp::Max)) {
      // These may work in place, since it does no harm to see an element twice.
      instruction.map = simd::find_map(
          expr.reduce == ir::ReduceOp::Min ? ScalarOp::Min : ScalarOp::Max, dtype, dtype);
    }
    return add(instruction);
  }

  uint8_t varies_in_tile(ExprId id) const { return code_[values_[id]].varies & kTile; }

  /// The arguments of an F32 `op` that has one user, and so may vanish into it. Otherwise null.
  const ExprId* inner(ExprId id, ScalarOp op) const {
    const bool matches = is_map(exprs_[id], op) && exprs_[id].dtype == DType::F32 &&
                         uses_[id] == 1 && code_[values_[id]].kind == Kind::Map;
    return matches ? exprs_[id].args.data() : nullptr;
  }

  bool is_splat(ExprId id) const { return !(varies_in_tile(id) & kColumns); }

  /// The arguments of an F32 row less a splat, which costs its users nothing to repeat. Or null.
  const ExprId* less_splat(ExprId id) const {
    const Expr& expr = exprs_[id];
    const bool matches = id != given_ && is_map(expr, ScalarOp::Sub) && expr.dtype == DType::F32 &&
                         !is_splat(expr.args[0]) && is_splat(expr.args[1]);
    return matches ? expr.args.data() : nullptr;
  }

  /// Of x < 0 ? x * slope : x.
  ValueId fuse_leaky(const Expr& select) {
    const Expr& test = exprs_[select.args[0]];
    const ExprId x = select.args[2];
    const auto* product = inner(select.args[1], ScalarOp::Mul);
    if (!product || is_splat(x) || !is_map(test, ScalarOp::Less) || test.args[0] != x ||
        exprs_[test.args[1]].kind != Expr::Kind::Literal || exprs_[test.args[1]].real != 0 ||
        (product[0] != x && product[1] != x)) {
      return kNoValue;
    }
    return fused(simd::Fused::Leaky, {values_[x], values_[product[product[0] == x]]});
  }

  /// Of x * gate.
  ValueId fuse_gated(ExprId x, ExprId gate) {
    if (const auto* args = inner(gate, ScalarOp::Sigmoid); args && args[0] == x) {
      return fused(simd::Fused::Silu, {values_[x]});
    }
    const Clamp clamp = match_clamp(binding_.group, gate, given_);
    const auto* sum = inner(clamp.operand, ScalarOp::Add);
    if (!sum || uses_[gate] != 1 || clamp.bounds.low != 0 || clamp.bounds.high != 1)
      return kNoValue;
    const auto* product = inner(sum[0], ScalarOp::Mul);
    if (!product || product[0] != x || varies_in_tile(product[1]) || varies_in_tile(sum[1])) {
      return kNoValue;
    }
    return fused(simd::Fused::HardSwish, {values_[x], values_[product[1]], values_[sum[1]]});
  }

  /// Appends each term of a sum, then its weight, if all the terms have weights that are the same
  /// along a row. Opens `depth` levels of sums within the terms.
  bool weighted_terms(ExprId id, ValueId weight, int depth, std::vector<ValueId>& terms) {
    if (const auto* sum = inner(id, ScalarOp::Add)) {
      return weighted_terms(sum[0], weight, depth, terms) &&
             weighted_terms(sum[1], weight, depth, terms);
    }
    const auto* product = inner(id, ScalarOp::Mul);
    if (!product || std::ssize(terms) == Instruction::kOperandCount) return false;
    const int side = varies_in_tile(product[0]) == kTile ? 0 : 1;
    const ExprId term = product[side];
    if (varies_in_tile(term) != kTile || (varies_in_tile(product[1 - side]) & kColumns))
      return false;
    const ValueId factor = values_[product[1 - side]];
    weight =
        weight == kNoValue ? factor : map(ScalarOp::Mul, DType::F32, std::array{weight, factor});
    if (depth > 0) return weighted_terms(term, weight, depth - 1, terms);
    terms.insert(terms.end(), {values_[term], weight});
    return true;
  }

  ValueId fuse_sum(ExprId a, ExprId b) {
    for (const int depth : {1, 0}) {
      std::vector<ValueId> terms;
      if (weighted_terms(a, kNoValue, depth, terms) && weighted_terms(b, kNoValue, depth, terms) &&
          terms.size() % 4 == 0) {
        return fused(terms.size() == 4 ? simd::Fused::Blend2 : simd::Fused::Blend4, terms);
      }
    }
    for (const auto& [scaled, other] : {std::pair(a, b), std::pair(b, a)}) {
      // Coordinates vary along one axis only, and keep their two roundings.
      if (const auto* args = inner(scaled, ScalarOp::Mul);
          args && varies_in_tile(scaled) == kTile) {
        return fused(simd::Fused::MulAdd, {values_[args[0]], values_[args[1]], values_[other]});
      }
    }
    return kNoValue;
  }

  /// Where `id` is an `op` that may vanish, with an argument that `suits`, steps down to that and
  /// gives the other. Otherwise gives `neutral`.
  template <class Suits>
  ValueId peel(ExprId& id, ScalarOp op, double neutral, const Suits& suits, ExprId root) {
    const ExprId* args =
        id == root && is_map(exprs_[id], op) ? exprs_[id].args.data() : inner(id, op);
    for (int side = 0; args && side < (op == ScalarOp::Sub || op == ScalarOp::Div ? 1 : 2);
         ++side) {
      if (!suits(args[side])) continue;
      id = args[side];
      return values_[args[1 - side]];
    }
    return real(neutral, DType::F32);
  }

  /// The instruction that widens a row of small integers to an expression, if one does.
  const Instruction* widening(ExprId id) const {
    const Instruction& cast = code_[values_[id]];
    const bool matches = cast.kind == Kind::Map && cast.op == ScalarOp::Cast &&
                         (cast.varies & kColumns) && simd::find_dequantize(cast.operand_type);
    return matches ? &cast : nullptr;
  }

  /// Of (integers - zero) * scale + bias, with any of the three.
  ValueId fuse_dequantize(ExprId root) {
    const auto is_level = [&](ExprId id) { return widening(id) != nullptr; };
    // The passes turn the subtraction of a number into an addition.
    const auto number_added = [&](ExprId id) {
      const auto* args = inner(id, ScalarOp::Add);
      return args && exprs_[args[1]].kind == Expr::Kind::Literal ? args : nullptr;
    };
    const auto is_centred = [&](ExprId id) {
      const auto* args = number_added(id) ? number_added(id) : inner(id, ScalarOp::Sub);
      return is_level(args ? args[0] : id);
    };
    const auto is_scaled = [&](ExprId id) {
      const auto* args = inner(id, ScalarOp::Mul);
      return args ? is_centred(args[0]) || is_centred(args[1]) : is_centred(id);
    };
    const size_t size = code_.size();
    ExprId id = root;
    const ValueId bias = peel(id, ScalarOp::Add, -0.0, is_scaled, root);
    const ValueId scale = peel(id, ScalarOp::Mul, 1, is_centred, root);
    ValueId zero = peel(id, ScalarOp::Sub, 0, is_level, root);
    if (const auto* args = id == root ? nullptr : number_added(id)) {
      zero = real(-exprs_[args[1]].real, DType::F32);
      id = args[0];
    }
    if (id == root) {
      code_.resize(size);
      return kNoValue;
    }
    const Instruction& cast = *widening(id);
    return fused(simd::find_dequantize(cast.operand_type), DType::F32,
                 {cast.operands[0], zero, scale, bias});
  }

  /// Of a Cast to bytes of round(x * scale) + zero, with a clamp outside or just inside the round.
  ValueId fuse_quantize(const Expr& cast) {
    if (cast.dtype != DType::U8 && cast.dtype != DType::I8) return kNoValue;
    const auto* rounded = inner(cast.args[0], ScalarOp::Round);
    auto [id, bounds] = match_clamp(binding_.group, rounded ? rounded[0] : cast.args[0], given_);
    const float lowest = cast.dtype == DType::U8 ? 0 : -128;
    for (float* bound : {&bounds.low, &bounds.high}) {
      *bound = std::clamp(rounded ? std::nearbyint(*bound) : *bound, lowest, lowest + 255);
    }
    const auto is_rounded = [&](ExprId term) {
      return !rounded && inner(term, ScalarOp::Round) != nullptr;
    };
    const ValueId zero = peel(id, ScalarOp::Add, 0, is_rounded, plan::kNoExpr);
    if (!rounded && !is_rounded(id)) return kNoValue;
    if (!rounded) id = exprs_[id].args[0];
    const auto is_dense = [&](ExprId factor) { return !is_splat(factor); };
    if (!is_dense(id)) return kNoValue;
    // A product that became part of another instruction stays there.
    const ScalarOp scaling = code_[values_[id]].op;
    const ValueId scale = scaling == ScalarOp::Mul || scaling == ScalarOp::Div
                              ? peel(id, scaling, 1, is_dense, plan::kNoExpr)
                              : real(1, DType::F32);
    return fused(
        simd::find_quantize(scaling == ScalarOp::Div), cast.dtype,
        {values_[id], scale, zero, real(bounds.low, DType::F32), real(bounds.high, DType::F32)});
  }

  /// The operand of a reduction with `op` that has one user, or `kNoExpr`.
  ExprId reduced_by(ir::ReduceOp op, ExprId id) const {
    const Expr& expr = exprs_[id];
    const bool matches = expr.kind == Expr::Kind::Reduce && expr.reduce == op && uses_[id] == 1;
    return matches ? expr.args[0] : plan::kNoExpr;
  }

  /// Of exp(d) * (1 / sum(exp(d))) or d - log(sum(exp(d))), where d = x - max(x).
  ValueId fuse_softmax(const Expr& expr) {
    constexpr int64_t kShortestRow = 64;
    const bool is_logarithm = expr.op == ScalarOp::Sub;
    if ((!is_logarithm && expr.op != ScalarOp::Mul) || tiling_.reduced != kColumns ||
        tiling_.tile_columns < std::max(kShortestRow, tiling_.count(kColumns))) {
      return kNoValue;
    }
    const auto* last = inner(expr.args[1], is_logarithm ? ScalarOp::Log : ScalarOp::Div);
    if (!last || (!is_logarithm &&
                  (exprs_[last[0]].kind != Expr::Kind::Literal || exprs_[last[0]].real != 1))) {
      return kNoValue;
    }
    const ExprId power = reduced_by(ir::ReduceOp::Sum, last[is_logarithm ? 0 : 1]);
    if (power == plan::kNoExpr || !is_map(exprs_[power], ScalarOp::Exp)) return kNoValue;
    const ExprId difference = exprs_[power].args[0];
    const auto* terms = less_splat(difference);
    if (expr.args[0] != (is_logarithm ? difference : power) ||
        uses_[power] + uses_[difference] != 3 || !terms ||
        reduced_by(ir::ReduceOp::Max, terms[1]) != terms[0]) {
      return kNoValue;
    }
    const ValueId value = fused(simd::find_softmax(is_logarithm), DType::F32, {values_[terms[0]]});
    code_[value].needs_rows = true;
    return value;
  }

  /// A padded load gives its fill itself.
  ValueId fuse_select(const Expr& select) {
    Instruction load = code_[values_[select.args[1]]];
    const Instruction& fill = code_[values_[select.args[2]]];
    if (exprs_[select.args[1]].kind != Expr::Kind::Load || load.kind != Kind::Load ||
        exprs_[select.args[1]].condition() != select.args[0] || fill.kind != Kind::Literal) {
      return kNoValue;
    }
    load.literal = fill.literal;
    return add(load);
  }

  /// One instruction for an expression and some of those below it, if there is one.
  ValueId fuse(ExprId id) {
    const Expr& expr = exprs_[id];
    if (expr.op == ScalarOp::Select) {
      const ValueId leaky = fuse_leaky(expr);
      return leaky != kNoValue ? leaky : fuse_select(expr);
    }
    if (expr.op == ScalarOp::Cast) return fuse_quantize(expr);
    if (expr.dtype != DType::F32) return kNoValue;
    if (const ValueId value = fuse_dequantize(id); value != kNoValue) return value;
    if (const ValueId value = fuse_softmax(expr); value != kNoValue) return value;
    if (const Clamp clamp = match_clamp(binding_.group, id, given_); clamp.operand != id) {
      return fused(simd::Fused::Clamp, {values_[clamp.operand], real(clamp.bounds.low, DType::F32),
                                        real(clamp.bounds.high, DType::F32)});
    }
    if (expr.op == ScalarOp::Add) return fuse_sum(expr.args[0], expr.args[1]);
    const auto* centred = less_splat(expr.args[0]);
    if (centred && expr.op == ScalarOp::Exp) {
      const ValueId value = fused(simd::Fused::SubExp, {values_[centred[0]], values_[centred[1]]});
      code_[value].prefetches = true;
      return value;
    }
    if (centred && (expr.op == ScalarOp::Mul || expr.op == ScalarOp::Sub) &&
        is_splat(expr.args[1])) {
      return fused(expr.op == ScalarOp::Mul ? simd::Fused::SubMul : simd::Fused::SubSub,
                   {values_[centred[0]], values_[centred[1]], values_[expr.args[1]]});
    }
    if (expr.op != ScalarOp::Mul) return kNoValue;
    const ValueId gated = fuse_gated(expr.args[0], expr.args[1]);
    return gated != kNoValue ? gated : fuse_gated(expr.args[1], expr.args[0]);
  }

  ValueId translate_map(ExprId id) {
    const Expr& expr = exprs_[id];
    if (const ValueId value = fuse(id); value != kNoValue) return value;
    if (expr.op == ScalarOp::Cast) return cast(values_[expr.args[0]], expr.dtype);
    std::vector<ValueId> operands(ir::arity(expr.op));
    const bool is_logic =
        expr.op == ScalarOp::And || expr.op == ScalarOp::Or || expr.op == ScalarOp::Xor;
    for (size_t i = 0; i < operands.size(); ++i) {
      const bool is_tested = is_logic || (expr.op == ScalarOp::Select && i == 0);
      operands[i] = is_tested ? any_truth(expr.args[i]) : values_[expr.args[i]];
    }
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
        return load(expr);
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
  ExprId given_;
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

int64_t tile_elements(const plan::Group& group, std::span<const int> column_axes) {
  constexpr int64_t kInFirstCache = 2048;
  constexpr int64_t kMost = 16384;
  const int64_t by_row = std::ranges::count_if(group.exprs, [&](const Expr& expr) {
    return expr.varies != 0 &&
           std::ranges::none_of(column_axes, [&](int axis) { return expr.varies >> axis & 1; });
  });
  // Reductions take long to start and finish.
  const bool reduces = std::ranges::count(group.exprs, Expr::Kind::Reduce, &Expr::kind) > 0;
  return std::min(kMost, kInFirstCache * std::max<int64_t>(1 + by_row / 5, reduces ? 2 : 1));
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

Clamp match_clamp(const plan::Group& group, ExprId id, ExprId opaque) {
  Clamp clamp{id, {}};
  const auto peel = [&](ScalarOp op, float& bound) {
    if (clamp.operand != opaque) peel_bound(group, op, clamp, bound);
  };
  peel(ScalarOp::Min, clamp.bounds.high);
  const bool has_high = clamp.operand != id;
  peel(ScalarOp::Max, clamp.bounds.low);
  if (!has_high) {
    // Here the lower bound applies last, and so wins where the two cross.
    peel(ScalarOp::Min, clamp.bounds.high);
    clamp.bounds.high = std::max(clamp.bounds.high, clamp.bounds.low);
  }
  return clamp;
}

}  // namespace ingot::cpu

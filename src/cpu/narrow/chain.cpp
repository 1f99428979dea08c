#include "cpu/narrow/chain.h"

#include <cmath>
#include <set>

#include "cpu/instruction.h"
#include "ir/element_types.h"
#include "ir/scalar_math.h"

namespace ingot::cpu::narrow {
namespace {

using ir::ScalarOp;
using plan::Expr;
using plan::ExprId;
using plan::kNoExpr;
using Kind = Stage::Kind;
using Values = std::vector<std::optional<double>>;  // By expression.

bool is_level(DType dtype) { return dtype == DType::U8 || dtype == DType::I8; }
/// What the stages add to a level of this type.
float bias_of(DType levels) { return levels == DType::I8 ? 128 : 0; }

/// Follows the sums from one expression through which all else passes to the next.
class ChainFinder {
 public:
  ChainFinder(const Binding& binding, const Tiling& tiling)
      : binding_(binding), tiling_(tiling), exprs_(binding.group.exprs), users_(exprs_.size()) {
    for (ExprId id = 0; id < std::ssize(exprs_); ++id) {
      for (const ExprId arg : exprs_[id].args) {
        if (arg != kNoExpr) users_[arg].insert(id);
      }
    }
  }

  Chain run() {
    at_ = static_cast<ExprId>(std::ranges::find(exprs_, Expr::Kind::Accumulator, &Expr::kind) -
                              exprs_.begin());
    if (at_ == std::ssize(exprs_)) return {.rest_from = at_};
    // The last float before any store, from which the interpreter can take over.
    ExprId unstored = at_;
    std::vector<Stage> unstored_stages;
    size_t unstored_operands = 0;
    while (true) {
      if (stores_ == 0 && exprs_[at_].dtype == DType::F32) {
        unstored = at_;
        unstored_stages = chain_.stages;
        unstored_operands = chain_.operands.size();
      }
      if (!take_stores() || !advance()) break;
    }
    if (stores_ == binding_.group.stores.size()) return std::move(chain_);
    chain_.stages = std::move(unstored_stages);
    chain_.operands.resize(unstored_operands);
    if (exprs_[unstored].kind != Expr::Kind::Accumulator) chain_.stages.push_back({Kind::Keep});
    chain_.rest_from = unstored;
    return std::move(chain_);
  }

 private:
  bool is(ExprId id, ScalarOp op) const {
    return id != kNoExpr && exprs_[id].kind == Expr::Kind::Map && exprs_[id].op == op;
  }

  bool is_stored(ExprId id) const {
    return std::ranges::count(binding_.group.stores, id, &plan::Store::value) > 0;
  }

  /// The first expression after `id` that all uses of it lead to, without a store on the way.
  ExprId next_after(ExprId id) const {
    for (std::set<ExprId> open = users_[id]; !open.empty();) {
      const ExprId next = open.extract(open.begin()).value();
      if (open.empty()) return next;
      if (is_stored(next)) break;
      open.insert(users_[next].begin(), users_[next].end());
    }
    return kNoExpr;
  }

  /// The one user of an expression that is not stored.
  ExprId only_user(ExprId id) const {
    return id != kNoExpr && users_[id].size() == 1 && !is_stored(id) ? *users_[id].begin()
                                                                     : kNoExpr;
  }

  /// The other operand, if `id` is such an operation on `x`.
  ExprId other(ExprId id, ScalarOp op, ExprId x) const {
    if (!is(id, op)) return kNoExpr;
    const auto& args = exprs_[id].args;
    return args[0] == x ? args[1] : args[1] == x && op != ScalarOp::Sub ? args[0] : kNoExpr;
  }

  std::optional<float> number(ExprId id) const {
    if (id == kNoExpr || exprs_[id].kind != Expr::Kind::Literal) return std::nullopt;
    return is_float(exprs_[id].dtype) ? static_cast<float>(exprs_[id].real)
                                      : static_cast<float>(exprs_[id].integer);
  }

  /// Moves `id` to the operand that it combines with a number, and gives that number.
  std::optional<float> peel(ExprId& id, ScalarOp op) const {
    if (!is(id, op)) return std::nullopt;
    const auto& args = exprs_[id].args;
    const int side = number(args[1]) || op == ScalarOp::Sub ? 1 : 0;
    const std::optional<float> found = number(args[side]);
    if (found) id = args[1 - side];
    return found;
  }

  /// The number that `id` adds to `x`.
  std::optional<float> added_to(ExprId id, ExprId x) const {
    const std::optional<float> subtracted = number(other(id, ScalarOp::Sub, x));
    return subtracted ? -*subtracted : number(other(id, ScalarOp::Add, x));
  }

  std::optional<ChainOperand> operand_at(const plan::Access& access) const {
    const Address address(binding_, tiling_, access);
    const bool is_dense = tiling_.count(kColumns) == 1 ||
                          (address.columns.is_linear() && address.columns.step() == 1);
    const DType dtype = binding_.schedule.buffers[access.buffer].dtype;
    if (!is_dense || !(is_level(dtype) || dtype == DType::F32 || dtype == DType::BF16)) return {};
    return ChainOperand{address, dtype};
  }

  bool is_plain_load(ExprId id) const {
    return exprs_[id].kind == Expr::Kind::Load && exprs_[id].args[0] == kNoExpr &&
           exprs_[id].args[1] == kNoExpr;
  }

  std::optional<ChainOperand> loaded(ExprId id) const {
    const Expr& load = exprs_[id];
    if (load.kind != Expr::Kind::Load || load.condition() != kNoExpr) return {};
    std::optional<ChainOperand> operand = operand_at(load.access);
    if (!operand || load.shift() == kNoExpr) return operand;
    if (!is(load.shift(), ScalarOp::Mul)) return {};
    const auto [index, stride, none] = exprs_[load.shift()].args;
    if (!is_plain_load(index) || exprs_[stride].kind != Expr::Kind::Literal) return {};
    operand->index.emplace(binding_, tiling_, exprs_[index].access);
    operand->index_stride = exprs_[stride].integer;
    return operand->index->columns.varies() ? std::nullopt : operand;
  }

  int place(ChainOperand operand) {
    chain_.operands.push_back(std::move(operand));
    return static_cast<int>(chain_.operands.size()) - 1;
  }

  /// The place of F32 values that vary by column alone, or -1.
  int row_of_floats(ExprId id) {
    const std::optional<ChainOperand> operand = id == kNoExpr ? std::nullopt : loaded(id);
    const bool fits = operand && operand->dtype == DType::F32 && !operand->index &&
                      !operand->address.rows.varies();
    return fits ? place({.address = operand->address, .dtype = DType::F32, .has_rows = false}) : -1;
  }

  bool take_stores() {
    for (const plan::Store& store : binding_.group.stores) {
      if (store.value != at_) continue;
      const std::optional<ChainOperand> operand = operand_at(store.access);
      if (!operand || store.shift != kNoExpr || store.once_a_row) return false;
      chain_.stages.push_back({Kind::Store, operand->dtype, 0, 0, place(*operand)});
      ++stores_;
    }
    return true;
  }

  bool go(ExprId to, std::optional<Stage> stage = {}) {
    if (stage) chain_.stages.push_back(*stage);
    at_ = to;
    return true;
  }

  bool advance() {
    const ExprId next = next_after(at_);
    if (next == kNoExpr) return false;
    if (is_level(exprs_[at_].dtype)) return take_table() || take_dequantize(next);
    if (exprs_[at_].dtype == DType::I32) {
      return is(next, ScalarOp::Cast) && exprs_[next].dtype == DType::F32 &&
             exprs_[next].args[0] == at_ && go(next);
    }
    if (users_[at_].size() > 1) return take_gate(next);
    if (is(next, ScalarOp::Gelu)) return go(next, Stage{Kind::Gelu});
    return take_factor(next) || take_term(next) || take_clamp(next) || take_quantize(next);
  }

  bool take_factor(ExprId next) {
    const ExprId factor = other(next, ScalarOp::Mul, at_);
    const Stage stage{Kind::MulAdd, DType::F32, number(factor).value_or(1), -0.0F,
                      row_of_floats(factor)};
    return (number(factor) || stage.operand >= 0) && go(next, stage);
  }

  bool take_term(ExprId next) {
    const ExprId term = other(next, ScalarOp::Add, at_);
    const std::optional<float> constant = added_to(next, at_);
    const int row = row_of_floats(term);
    if (!constant && row < 0) return term != kNoExpr && take_residual(next, term);
    std::vector<Stage>& stages = chain_.stages;
    const bool joins = !stages.empty() && stages.back().kind == Kind::MulAdd &&
                       stages.back().b == 0 && stages.back().second < 0;
    if (!joins) stages.push_back({Kind::MulAdd, DType::F32, 1});
    stages.back().b = constant.value_or(0);
    stages.back().second = row;
    return go(next);
  }

  bool take_residual(ExprId next, ExprId term) {
    Stage stage{Kind::Add};
    stage.b = peel(term, ScalarOp::Mul).value_or(1);
    ExprId wide = term;
    const std::optional<float> added = peel(wide, ScalarOp::Add);
    const float zero = added ? -*added : peel(wide, ScalarOp::Sub).value_or(0);
    if (is(wide, ScalarOp::Cast) && is_level(exprs_[exprs_[wide].args[0]].dtype)) {
      stage.a = zero;
      term = exprs_[wide].args[0];
    }
    const std::optional<ChainOperand> operand = loaded(term);
    if (!operand) return false;
    stage.dtype = operand->dtype;
    stage.operand = place(*operand);
    return go(next, stage);
  }

  bool take_clamp(ExprId next) {
    const ExprId second = only_user(next);
    if (second != kNoExpr && match_clamp(binding_.group, second, at_).operand == at_) next = second;
    const Clamp clamp = match_clamp(binding_.group, next, at_);
    return clamp.operand == at_ &&
           go(next, Stage{Kind::Clamp, DType::F32, clamp.bounds.low, clamp.bounds.high});
  }

  /// x times a function of x.
  bool take_gate(ExprId next) {
    const ExprId gate = other(next, ScalarOp::Mul, at_);
    if (gate == kNoExpr) return false;
    if (is(gate, ScalarOp::Sigmoid) && exprs_[gate].args[0] == at_) {
      return go(next,
                Stage{binding_.group.operand_type == DType::BF16 ? Kind::RoughSilu : Kind::Silu});
    }
    auto [line, bounds] = match_clamp(binding_.group, gate, at_);
    if (bounds.low != 0 || bounds.high != 1 || line == at_) return false;
    const std::optional<float> offset = peel(line, ScalarOp::Add);
    const std::optional<float> slope = number(other(line, ScalarOp::Mul, at_));
    return offset && slope && go(next, Stage{Kind::HardSwish, DType::F32, *slope, *offset});
  }

  bool take_quantize(ExprId rounded) {
    if (!is(rounded, ScalarOp::Round)) return false;
    ExprId levels = only_user(rounded);
    const std::optional<float> added = added_to(levels, rounded);
    if (added) levels = only_user(levels);
    const float zero = added.value_or(0);
    if (!is(levels, ScalarOp::Cast) || !is_level(exprs_[levels].dtype) || std::abs(zero) > 255 ||
        zero != std::round(zero)) {
      return false;
    }
    const float offset = zero + bias_of(exprs_[levels].dtype);
    // Levels that only become floats again need not be bytes in between.
    const ExprId wide = only_user(levels);
    if (is(wide, ScalarOp::Cast) && exprs_[wide].dtype == DType::F32 &&
        table_end(levels) == kNoExpr) {
      const ExprId centred = zero == 0 ? wide : only_user(wide);
      if (zero == 0 || added_to(centred, wide) == -zero) {
        return go(centred, Stage{Kind::Snap, DType::F32, -offset, 255 - offset});
      }
    }
    return go(levels, Stage{Kind::Quantize, DType::U8, offset});
  }

  bool take_dequantize(ExprId wide) {
    if (!is(wide, ScalarOp::Cast) || exprs_[wide].dtype != DType::F32 ||
        exprs_[wide].args[0] != at_) {
      return false;
    }
    const std::optional<float> added = added_to(only_user(wide), wide);
    const float zero = bias_of(exprs_[at_].dtype) - added.value_or(0);
    return go(added ? only_user(wide) : wide, Stage{Kind::Dequantize, DType::U8, zero});
  }

  /// An expression's value for one value of `levels`, if it depends on nothing else.
  std::optional<double> evaluate(ExprId id, Values& known) const {
    if (known[id]) return known[id];
    const Expr& expr = exprs_[id];
    if (expr.kind == Expr::Kind::Literal && expr.dtype == DType::F32) return *number(id);
    if (expr.kind != Expr::Kind::Map || expr.op == ScalarOp::Bitcast) return {};
    std::array<double, 3> args{};
    for (int i = 0; i < ir::arity(expr.op); ++i) {
      const std::optional<double> arg = evaluate(expr.args[i], known);
      if (!arg) return {};
      args[i] = *arg;
    }
    const DType from = exprs_[expr.args[0]].dtype;
    if (expr.op == ScalarOp::Select) return known[id] = args[0] != 0 ? args[1] : args[2];
    if (expr.op != ScalarOp::Cast) {
      if (from != DType::F32) return {};
      return known[id] = static_cast<float>(ir::apply(expr.op, from, args[0], args[1]));
    }
    if (expr.dtype == DType::F32) return known[id] = args[0];
    if (from != DType::F32 || !is_level(expr.dtype)) return {};
    return known[id] = expr.dtype == DType::U8 ? ir::convert<uint8_t>(args[0])
                                               : ir::convert<int8_t>(args[0]);
  }

  /// The last levels, up to a store, that are a function of these alone.
  ExprId table_end(ExprId levels) const {
    ExprId end = kNoExpr;
    Values known(exprs_.size());
    known[levels] = 0;
    for (ExprId id = next_after(levels); id != kNoExpr && evaluate(id, known);
         id = next_after(id)) {
      if (is_level(exprs_[id].dtype)) end = id;
      if (is_stored(id)) break;
    }
    return end;
  }

  bool take_table() {
    const ExprId end = table_end(at_);
    if (end == kNoExpr) return false;
    ByteTable& table = chain_.tables.emplace_back();
    for (int i = 0; i < 256; ++i) {
      Values known(exprs_.size());
      known[at_] = static_cast<float>(i) - bias_of(exprs_[at_].dtype);
      table.values[i] = static_cast<uint8_t>(*evaluate(end, known) + bias_of(exprs_[end].dtype));
      table.differences[i] = table.values[i] ^ (i % 128 < 16 ? 0 : table.values[i - 16]);
    }
    return go(end, Stage{.kind = Kind::LookUp, .table = &table});
  }

  const Binding& binding_;
  const Tiling& tiling_;
  const std::vector<Expr>& exprs_;
  std::vector<std::set<ExprId>> users_;
  Chain chain_;
  ExprId at_ = kNoExpr;
  size_t stores_ = 0;
};

}  // namespace

Chain find_chain(const Binding& binding, const Tiling& tiling) {
  return ChainFinder(binding, tiling).run();
}

}  // namespace ingot::cpu::narrow

#include <algorithm>
#include <bit>
#include <cmath>

#include "ir/elements.h"
#include "ir/polynomial.h"
#include "passes/fuse/state.h"
#include "support/hash.h"

namespace ingot::passes::fusion {
namespace {

namespace prim = ir::prim;
using ir::Atom;
using ir::ScalarOp;
using plan::Expr;
using plan::ExprId;
using plan::kNoExpr;

/// A loop over one factor of one of the kernel's extents.
struct Loop {
  int axis = 0;
  Dim extent;
};

/// Splitting `loop` in two, with `inner` as the inner extent, would save a division.
struct Split {
  int loop = 0;
  Dim outer;
  Dim inner;
};

uint64_t hash_dims(uint64_t seed, const std::vector<Dim>& dims) {
  for (const Dim& dim : dims) seed = hash_mix(seed, dim.hash());
  return seed;
}

/// Writes the expressions and stores of one kernel, for one choice of loops.
class Emitter {
 public:
  Emitter(State& state, int kernel, const std::vector<Loop>& loops)
      : state_(state), id_(kernel), kernel_(state.kernels[kernel]), axes_(kernel_.extents.size()) {
    for (const Loop& loop : loops) {
      const int position = static_cast<int>(group_.extents.size());
      axes_[loop.axis] = axes_[loop.axis] * loop.extent + axis_index(position, loop.extent);
      group_.extents.push_back(loop.extent);
    }
    for (const auto& [node, logical] : kernel_.stores) store(node, substitute(logical, axes_));
  }

  plan::Group& group() { return group_; }
  const std::vector<Split>& splits() const { return splits_; }

 private:
  ExprId add(Expr expr) {
    uint64_t key = hash_dims(expr.dim.hash(), expr.access.strides);
    const std::array<uint64_t, 12> fields = {
        static_cast<uint64_t>(expr.kind),    static_cast<uint64_t>(expr.dtype),
        static_cast<uint64_t>(expr.op),      static_cast<uint64_t>(expr.reduce),
        static_cast<uint64_t>(expr.args[0]), static_cast<uint64_t>(expr.args[1]),
        static_cast<uint64_t>(expr.args[2]), static_cast<uint64_t>(expr.axis),
        std::bit_cast<uint64_t>(expr.real),  static_cast<uint64_t>(expr.integer),
        expr.access.offset.hash(),           static_cast<uint64_t>(expr.access.buffer)};
    key = hash_bytes(fields.data(), sizeof fields, key);
    const auto [entry, is_new] = known_.try_emplace(key, static_cast<ExprId>(group_.exprs.size()));
    if (is_new) group_.exprs.push_back(std::move(expr));
    return entry->second;
  }

  static Expr make(Expr::Kind kind, DType dtype) {
    Expr expr;
    expr.kind = kind;
    expr.dtype = dtype;
    return expr;
  }

  ExprId map(ScalarOp op, DType dtype, ExprId a, ExprId b = kNoExpr, ExprId c = kNoExpr) {
    Expr expr = make(Expr::Kind::Map, dtype);
    expr.op = op;
    expr.args = {a, b, c};
    return add(std::move(expr));
  }

  ExprId size(const Dim& dim) {
    Expr expr = make(dim.is_static() ? Expr::Kind::Literal : Expr::Kind::Dim, DType::I64);
    if (dim.is_static()) {
      expr.integer = dim.hint();
    } else {
      expr.dim = dim;
    }
    return add(std::move(expr));
  }

  void note_splits(const Atom& quotient) {
    const Affine affine = split_affine(quotient.numerator, group_.extents.size());
    for (int loop = 0; loop < std::ssize(affine.strides); ++loop) {
      const auto inner = exact_quotient(quotient.denominator, affine.strides[loop]);
      if (!inner || inner->is(1) || inner->hint() < 1) continue;
      const auto outer = exact_quotient(group_.extents[loop], *inner);
      if (outer && !outer->is(1)) splits_.push_back({loop, *outer, *inner});
    }
  }

  ExprId integer(const Atom& atom) {
    if (atom.kind == Atom::Kind::Computed) return atom.id;
    if (atom.kind == Atom::Kind::Quotient) {
      note_splits(atom);
      return map(ScalarOp::FloorDiv, DType::I64, integer(atom.numerator), size(atom.denominator));
    }
    Expr position = make(Expr::Kind::Position, DType::I64);
    position.axis = atom.id;
    return add(std::move(position));
  }

  ExprId integer(const Dim& index) {
    Dim fixed;
    ExprId total = kNoExpr;
    for (const ir::Term& term : terms_of(index)) {
      ir::Term scale{term.coefficient, {}};
      ExprId value = kNoExpr;
      for (const auto& atom : term.atoms) {
        if (atom->is_index) {
          value = combine(ScalarOp::Mul, DType::I64, value, integer(*atom));
        } else {
          scale.atoms.push_back(atom);
        }
      }
      const Dim factor = ir::sum_of({scale});
      if (value == kNoExpr) {
        fixed = fixed + factor;
        continue;
      }
      if (!factor.is(1)) value = map(ScalarOp::Mul, DType::I64, value, size(factor));
      total = combine(ScalarOp::Add, DType::I64, total, value);
    }
    return total != kNoExpr && fixed.is(0) ? total
                                           : combine(ScalarOp::Add, DType::I64, total, size(fixed));
  }

  /// One step of a sum, product or conjunction that may still be empty.
  ExprId combine(ScalarOp op, DType dtype, ExprId so_far, ExprId next) {
    if (so_far == kNoExpr || next == kNoExpr) return std::max(so_far, next);
    return map(op, dtype, so_far, next);
  }

  ExprId both(ExprId a, ExprId b) { return combine(ScalarOp::And, DType::Bool, a, b); }

  ExprId less(const Dim& a, const Dim& b) {
    return map(ScalarOp::Less, DType::Bool, integer(a), integer(b));
  }

  std::pair<plan::Access, ExprId> locate(const plan::Access& home, const Index& index) {
    Affine affine = split_affine(offset_of(home, index), group_.extents.size());
    return {{home.buffer, affine.offset, std::move(affine.strides)},
            affine.rest.is(0) ? kNoExpr : integer(affine.rest)};
  }

  ExprId load(const plan::Access& home, DType dtype, const Index& index, ExprId condition) {
    Expr expr = make(Expr::Kind::Load, dtype);
    std::tie(expr.access, expr.args[0]) = locate(home, index);
    expr.args[1] = condition;
    return add(std::move(expr));
  }

  ExprId constant(const ir::Value& value, const Index& index, ExprId condition) {
    constexpr double kExactIntegers = 0x1p53;
    const auto* table = value->as<prim::Constant>();
    const Dim position = offset_of({kNone, 0, dense_strides(value->shape)}, index);
    std::optional<double> uniform = ir::uniform_value(value);
    if (table != nullptr && position.is_static() && condition == kNoExpr) {
      char* element =
          static_cast<char*>(table->tensor.data()) + position.hint() * size_of(value->dtype);
      uniform = ir::to_reals(Tensor(value->dtype, {}, element))[0];
    }
    if (uniform && (is_float(value->dtype) || std::abs(*uniform) < kExactIntegers)) {
      Expr expr = make(Expr::Kind::Literal, value->dtype);
      if (is_float(value->dtype)) {
        expr.real = *uniform;
      } else {
        expr.integer = static_cast<int64_t>(*uniform);
      }
      return add(std::move(expr));
    }
    // A table that the engine stores narrow stays so on the device.
    const bool is_widened = value->is(ScalarOp::Cast) && value->dtype == DType::F32 &&
                            is_float(value->inputs[0]->dtype) &&
                            size_of(value->inputs[0]->dtype) == 2;
    const ir::Value& stored = is_widened ? value->inputs[0] : value;
    return load(state_.constant_access(stored, stored->dtype), value->dtype, index, condition);
  }

  void store(int node, const Index& index) {
    const Slot& slot = state_.slots[node];
    const ExprId value = slot.cluster == id_ ? member(node) : evaluate(node, index, kNoExpr);
    for (const plan::Access& destination : slot.destinations) {
      auto [access, shift] = locate(destination, index);
      group_.stores.push_back(
          {value, std::move(access), shift, slot.cluster == id_ && slot.once_a_row});
    }
  }

  void note_origin(const ir::Node& node) {
    if (node.origin && std::ranges::find(group_.origins, node.origin) == group_.origins.end()) {
      group_.origins.push_back(node.origin);
    }
  }

  ExprId member(int node) {
    if (const auto found = members_.find(node); found != members_.end()) return found->second;
    const Slot& slot = state_.slots[node];
    const ir::Node& value = *slot.value;
    ExprId result = kNoExpr;
    if (value.is_anchor()) {
      result = add(make(Expr::Kind::Accumulator, value.dtype));
    } else if (slot.host != kNone) {
      const bool is_plain = slot.inputs[0] == state_.slots[slot.host].inputs[0];
      result = add(make(is_plain ? Expr::Kind::RowSum : Expr::Kind::RowSquares, value.dtype));
    } else if (const auto* reduce = value.as<prim::Reduce>()) {
      Expr expr = make(Expr::Kind::Reduce, value.dtype);
      expr.reduce = reduce->op;
      expr.args[0] = evaluate(slot.inputs[0], axes_, kNoExpr);
      result = add(std::move(expr));
    } else if (value.is_strided_view()) {
      result = member(slot.inputs[0]);
    } else {
      result = apply(slot, substitute(slot.index, axes_), kNoExpr);
    }
    note_origin(value);
    return members_[node] = result;
  }

  /// The element at `index`, which is valid only where `condition`, if any, holds.
  ExprId evaluate(int node, const Index& index, ExprId condition) {
    const Slot& slot = state_.slots[node];
    if (slot.cluster == id_) return member(node);
    const ir::Node& value = *slot.value;
    if (slot.home && (slot.is_given || slot.writer != id_)) {
      return load(*slot.home, value.dtype, index, condition);
    }
    if (slot.is_leaf) return constant(slot.value, index, condition);
    const uint64_t key = hash_dims(hash_mix(hash_mix(0, node), condition), index);
    if (const auto found = evaluated_.find(key); found != evaluated_.end()) return found->second;
    const ExprId result = compute(slot, index, condition);
    note_origin(value);
    return evaluated_[key] = result;
  }

  ExprId compute(const Slot& slot, const Index& index, ExprId condition) {
    const ir::Node& node = *slot.value;
    if (node.is_strided_view())
      return evaluate(slot.inputs[0], operand_index(node, index), condition);
    if (node.is<prim::Map>()) return apply(slot, index, condition);
    if (node.is<prim::Iota>()) return integer(index[0]);
    if (node.is<prim::Dims>()) return pick_dim(node, index);
    if (node.is<prim::Pad>()) return pad(slot, index, condition);
    if (node.is<prim::Concat>()) return pick_part(slot, index, condition);
    if (const auto* gather = node.as<prim::Gather>()) {
      return fetch(slot, gather->axis, evaluate(slot.inputs[1], index, condition), index,
                   condition);
    }
    return resample(slot, index, condition);
  }

  ExprId apply(const Slot& slot, const Index& index, ExprId condition) {
    const ScalarOp op = slot.value->as<prim::Map>()->op;
    std::array<ExprId, 3> args = {kNoExpr, kNoExpr, kNoExpr};
    for (size_t i = 0; i < slot.inputs.size(); ++i)
      args[i] = evaluate(slot.inputs[i], index, condition);
    if (op == ScalarOp::CheckIndex && condition != kNoExpr) {
      args[0] = map(ScalarOp::Select, DType::I64, condition, args[0], size(0));
      args[1] = map(ScalarOp::Select, DType::I64, condition, args[1], size(1));
    }
    return map(op, slot.value->dtype, args[0], args[1], args[2]);
  }

  ExprId pick_dim(const ir::Node& node, const Index& index) {
    const std::vector<Dim>& values = node.as<prim::Dims>()->values;
    const Dim position = offset_of({kNone, 0, dense_strides(node.shape)}, index);
    ExprId result = size(values[0]);
    for (size_t i = 1; i < values.size(); ++i) {
      result = map(ScalarOp::Select, DType::I64, less(position, i), result, size(values[i]));
    }
    return result;
  }

  ExprId pad(const Slot& slot, const Index& index, ExprId condition) {
    const ir::Node& node = *slot.value;
    Index inner = index;
    ExprId inside = kNoExpr;
    for (size_t axis = 0; axis < index.size(); ++axis) {
      const Dim& before = node.as<prim::Pad>()->before[axis];
      const Dim end = before + node.inputs[0]->shape[axis];
      inner[axis] = index[axis] - before;
      if (!before.is(0)) inside = both(inside, less(before - 1, index[axis]));
      if (!same(end, node.shape[axis])) inside = both(inside, less(index[axis], end));
    }
    const ExprId value = evaluate(slot.inputs[0], inner, both(condition, inside));
    if (inside == kNoExpr) return value;
    return map(ScalarOp::Select, node.dtype, inside, value, evaluate(slot.inputs[1], {}, kNoExpr));
  }

  ExprId pick_part(const Slot& slot, const Index& index, ExprId condition) {
    const ir::Node& node = *slot.value;
    const int axis = node.as<prim::Concat>()->axis;
    Index inner = index;
    Dim begin;
    ExprId result = kNoExpr;
    for (size_t part = 0; part < slot.inputs.size(); ++part) {
      const Dim end = begin + node.inputs[part]->shape[axis];
      const ExprId has_begun = part == 0 ? kNoExpr : less(begin - 1, index[axis]);
      const ExprId goes_on = part + 1 == slot.inputs.size() ? kNoExpr : less(index[axis], end);
      inner[axis] = index[axis] - begin;
      const ExprId value =
          evaluate(slot.inputs[part], inner, both(condition, both(has_begun, goes_on)));
      result = part == 0 ? value : map(ScalarOp::Select, node.dtype, has_begun, value, result);
      begin = end;
    }
    return result;
  }

  ExprId fetch(const Slot& slot, int axis, ExprId position, Index index, ExprId condition) {
    index[axis] = computed_index(position, slot.value->inputs[0]->shape[axis]);
    return evaluate(slot.inputs[0], index, condition);
  }

  ExprId resample(const Slot& slot, const Index& index, ExprId condition) {
    const ir::Node& node = *slot.value;
    const int axis = node.as<prim::Resample>()->axis;
    ExprId total = kNoExpr;
    for (int64_t tap = 0; tap < node.inputs[1]->shape[1].specialize(); ++tap) {
      const Index entry = {index[axis], tap};
      const ExprId value =
          fetch(slot, axis, evaluate(slot.inputs[1], entry, condition), index, condition);
      const ExprId weight = evaluate(slot.inputs[2], entry, condition);
      total =
          combine(ScalarOp::Add, node.dtype, total, map(ScalarOp::Mul, node.dtype, value, weight));
    }
    return total;
  }

  State& state_;
  int id_;
  const Kernel& kernel_;
  Index axes_;  // Each of the kernel's extents, in terms of the loops.
  plan::Group group_;
  std::vector<Split> splits_;
  std::unordered_map<uint64_t, ExprId> known_;
  std::unordered_map<uint64_t, ExprId> evaluated_;
  std::unordered_map<int, ExprId> members_;
};

plan::Group without_expressions(const Slot& root, const Kernel& kernel) {
  plan::Group group;
  group.extents = {root.value->size()};
  if (root.value->origin) group.origins = {root.value->origin};
  const std::vector<plan::Operand>& operands = kernel.operands;
  if (const auto* attention = root.value->as<prim::Attention>()) {
    group.kind = plan::Attention{*attention,
                                 operands[0],
                                 operands[1],
                                 operands[2],
                                 operands.size() > 3 ? std::optional(operands[3]) : std::nullopt,
                                 {root.value->shape, *root.home, nullptr}};
    return group;
  }
  plan::Opaque opaque{root.value, {}, root.home->buffer};
  for (const plan::Operand& operand : operands) opaque.operands.push_back(operand.access.buffer);
  group.kind = std::move(opaque);
  return group;
}

plan::Group with_expressions(State& state, int id) {
  constexpr size_t kMostLoops = 24;
  const Kernel& kernel = state.kernels[id];
  const ir::Node& root = *state.slots[kernel.root].value;
  const bool is_contraction = kernel.turn.is_cluster && root.is_anchor();
  const std::vector<int> inner_axes =
      is_contraction ? std::vector{root.rank() - 1} : kernel.reduced_axes;
  const auto is_inner = [&](const Loop& loop) {
    return std::ranges::count(inner_axes, loop.axis) > 0;
  };

  std::vector<Loop> loops;
  for (int axis = 0; axis < std::ssize(kernel.extents); ++axis) {
    loops.push_back({axis, kernel.extents[axis]});
  }
  std::ranges::stable_partition(loops, std::not_fn(is_inner));

  for (;;) {
    Emitter emitter(state, id, loops);
    plan::Group& group = emitter.group();
    const bool counts_positions = std::ranges::any_of(group.exprs, [](const Expr& expr) {
      return expr.kind == Expr::Kind::Reduce && gives_position(expr.reduce);
    });
    const auto split = std::ranges::find_if(emitter.splits(), [&](const Split& candidate) {
      return !counts_positions || !is_inner(loops[candidate.loop]);
    });
    if (split != emitter.splits().end() && loops.size() < kMostLoops) {
      loops[split->loop].extent = split->outer;
      loops.insert(loops.begin() + split->loop + 1, {loops[split->loop].axis, split->inner});
      continue;
    }
    const int inner = static_cast<int>(std::ranges::count_if(loops, is_inner));
    if (!is_contraction) {
      if (kernel.turn.is_cluster) group.kind = plan::Rows{inner};
    } else if (const auto* conv = root.as<prim::Conv>()) {
      group.kind = plan::Conv{*conv, kernel.operands[0], kernel.operands[1], root.shape, inner};
    } else {
      group.kind = plan::MatMul{kernel.operands[0], kernel.operands[1], inner};
    }
    tidy_group(group);
    return std::move(group);
  }
}

}  // namespace

plan::Group emit_group(State& state, int id) {
  const Kernel& kernel = state.kernels[id];
  const Slot& root = state.slots[kernel.root];
  plan::Group group = kernel.turn.is_cluster && root.is_given ? without_expressions(root, kernel)
                                                              : with_expressions(state, id);
  if (kernel.turn.is_cluster && root.value->is_anchor()) {
    group.operand_type = state.schedule.buffers[kernel.operands[0].access.buffer].dtype;
  }
  return group;
}

}  // namespace ingot::passes::fusion

#include "ir/fold.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <unordered_map>

#include "ir/axes.h"
#include "ir/elements.h"
#include "ir/formula.h"
#include "ir/interpreter.h"
#include "ir/ops.h"
#include "ir/scalar_math.h"
#include "ir/symbolic_map.h"

namespace ingot::ir {
namespace {

/// Larger constants wait for a back end, which is much faster than the interpreter.
constexpr int64_t kFoldedElements = 4096;
/// Enough for any shape. Each element of a Dims may become an argument of a kernel.
constexpr int64_t kSymbolicElements = 32;

/// How much an evaluation may narrow the shapes that the lowering serves. Where a number has no
/// symbolic form, None gives up, Derive gives it a formula, and Specialize pins it.
enum class Freedom : uint8_t { None, Derive, Specialize };

using Form = std::optional<SymbolicNumber>;

/// A tensor's value for the shapes at hand.
struct Known {
  Tensor tensor;
  /// For each element that changes with the shapes, how. Empty if none does.
  std::vector<Form> forms;

  Form form(size_t element) const { return forms.empty() ? std::nullopt : forms[element]; }
};

bool is_static(const std::vector<Dim>& dims) { return std::ranges::all_of(dims, &Dim::is_static); }

Form unless_fixed(const SymbolicNumber& number) {
  if (number.formula) return number;
  return number.numerator.is_static() && number.denominator.is_static() ? Form() : number;
}

void pin(const Form& form) {
  if (!form) return;
  form->numerator.specialize();
  form->denominator.specialize();
}

/// Whether the node's shape and attributes are the same for all shapes.
bool is_fixed(const Node& node) {
  if (const auto* slice = node.as<prim::Slice>(); slice && !is_static(slice->starts)) return false;
  if (const auto* pad = node.as<prim::Pad>(); pad && !is_static(pad->before)) return false;
  return is_static(node.shape);
}

/// Interprets the node as if it had this type, specialising its shape and attributes.
Tensor interpret_as(DType dtype, const Node& node, const std::vector<Tensor>& operands) {
  if (dtype == node.dtype && is_fixed(node)) return interpret(node, operands);
  const auto fix = [](Shape& dims) { dims = to_shape(specialize(dims)); };
  Node fixed;
  fixed.primitive = node.primitive;
  fixed.inputs = node.inputs;
  fixed.dtype = dtype;
  fix(fixed.shape = node.shape);
  if (auto* slice = std::get_if<prim::Slice>(&fixed.primitive)) fix(slice->starts);
  if (auto* pad = std::get_if<prim::Pad>(&fixed.primitive)) fix(pad->before);
  return interpret(fixed, operands);
}

/// Every element as a symbolic number, where it can be one.
std::vector<Form> numbers_of(const Known& x) {
  std::vector<Form> numbers;
  if (is_float(x.tensor.dtype())) {
    for (const double value : to_reals(x.tensor)) numbers.push_back(symbolic_float(value));
  } else {
    for (const int64_t value : to_integers(x.tensor)) numbers.emplace_back(SymbolicNumber{value});
  }
  for (size_t i = 0; i < x.forms.size(); ++i) {
    if (x.forms[i]) numbers[i] = x.forms[i];
  }
  return numbers;
}

/// For a number that has this type.
FormulaPtr as_formula(const SymbolicNumber& number, DType dtype) {
  if (number.formula) return number.formula;
  if (!is_float(dtype)) return formula_of(number.numerator, dtype);
  const auto real = [&](const Dim& x) {
    return formula_of(ScalarOp::Cast, {formula_of(x)}, dtype);
  };
  if (number.denominator.is(1)) return real(number.numerator);
  return formula_of(ScalarOp::Div, {real(number.numerator), real(number.denominator)}, dtype);
}

/// Follows the values that come from shapes through the nodes that compute with them.
class Evaluator {
 public:
  explicit Evaluator(Freedom freedom) : freedom_(freedom) {}
  explicit Evaluator(Derivations& derivations)
      : freedom_(Freedom::Derive), derivations_(&derivations) {}

  std::optional<Known> evaluate(const Value& root) {
    for (const Value& node : topological_order({&root, 1})) {
      std::optional<Known> known = evaluate_node(*node);
      if (!known) return std::nullopt;
      known_[node.get()] = std::move(*known);
    }
    return std::move(known_[root.get()]);
  }

 private:
  using Forms = std::optional<std::vector<Form>>;

  const Known& operand(const Node& node, size_t i) { return known_[node.inputs[i].get()]; }

  std::optional<Known> evaluate_node(const Node& node) {
    if (const auto* dims = node.as<prim::Dims>()) return from_dims(dims->values, node.shape);
    if (!is_fixed(node) && freedom_ != Freedom::Specialize) return std::nullopt;
    std::vector<Tensor> tensors;
    bool changes = false;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      tensors.push_back(operand(node, i).tensor);
      changes = changes || !operand(node, i).forms.empty();
    }
    Forms forms = changes ? forms_of(node) : Forms(std::in_place);
    if (!forms) return std::nullopt;
    if (std::ranges::none_of(*forms, &Form::has_value)) forms->clear();
    return Known{interpret_as(node.dtype, node, tensors), std::move(*forms)};
  }

  static Known from_dims(const std::vector<Dim>& values, const Shape& shape) {
    std::vector<int64_t> hints;
    std::vector<Form> forms;
    for (const Dim& value : values) {
      hints.push_back(value.hint());
      forms.push_back(unless_fixed({value}));
    }
    return {from_integers(DType::I64, specialize(shape), hints), std::move(forms)};
  }

  Forms forms_of(const Node& node) {
    if (node.is<prim::Map>()) return map_forms(node);
    const auto* scatter = node.as<prim::Scatter>();
    const bool indexes = node.is<prim::Gather>() || (scatter != nullptr && !scatter->combine);
    if (node.is_strided_view() || node.is<prim::Concat, prim::Pad>() ||
        (indexes && operand(node, 1).forms.empty())) {
      return moved_forms(node, indexes);
    }
    if (Forms forms = reduced_forms(node)) return forms;
    if (freedom_ != Freedom::Specialize) return std::nullopt;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      std::ranges::for_each(operand(node, i).forms, pin);
    }
    return std::vector<Form>();
  }

  /// Every element as a symbolic number, where it can be one.
  std::vector<Form> numbers(const Known& x) const {
    std::vector<Form> all = numbers_of(x);
    if (derivations_ == nullptr || !is_float(x.tensor.dtype())) return all;
    const std::vector<double> values = to_reals(x.tensor);
    for (size_t i = 0; i < all.size(); ++i) {
      if (!all[i]) all[i] = SymbolicNumber{.formula = formula_of(values[i], x.tensor.dtype())};
    }
    return all;
  }

  Form derive(ScalarOp op, std::span<const SymbolicNumber> arguments, DType from, DType to) {
    // Whether an index is in range must be seen at each call.
    if (derivations_ == nullptr || op == ScalarOp::CheckIndex || op == ScalarOp::Bitcast ||
        op == ScalarOp::Select) {
      return std::nullopt;
    }
    std::vector<FormulaPtr> operands;
    for (const SymbolicNumber& argument : arguments) operands.push_back(as_formula(argument, from));
    FormulaPtr formula = formula_of(op, std::move(operands), to);
    if (!formula) return std::nullopt;
    return is_float(to) ? SymbolicNumber{.formula = std::move(formula)}
                        : SymbolicNumber{derivations_->value_of(std::move(formula))};
  }

  Form apply(ScalarOp op, std::span<const SymbolicNumber> arguments, DType from, DType to) {
    const Form exact = symbolic_map(op, arguments, to, freedom_ != Freedom::None, derivations_);
    return exact ? exact : derive(op, arguments, from, to);
  }

  Forms map_forms(const Node& node) {
    std::vector<std::vector<Form>> operands;
    for (size_t i = 0; i < node.inputs.size(); ++i) operands.push_back(numbers(operand(node, i)));
    std::vector<Form> forms(operands[0].size());
    for (size_t element = 0; element < forms.size(); ++element) {
      std::vector<SymbolicNumber> arguments;
      std::vector<Form> changing;
      for (size_t i = 0; i < operands.size(); ++i) {
        if (operands[i][element]) arguments.push_back(*operands[i][element]);
        if (Form form = operand(node, i).form(element)) changing.push_back(std::move(form));
      }
      if (changing.empty()) continue;
      const Form result =
          arguments.size() < operands.size()
              ? std::nullopt
              : apply(node.as<prim::Map>()->op, arguments, node.inputs[0]->dtype, node.dtype);
      if (result) {
        forms[element] = unless_fixed(*result);
      } else if (freedom_ == Freedom::Specialize) {
        std::ranges::for_each(changing, pin);
      } else {
        return std::nullopt;
      }
    }
    return forms;
  }

  /// Numbers the operands' elements, and lets the interpreter show where each one goes.
  Forms moved_forms(const Node& node, bool indexes) {
    std::vector<Form> sources;
    std::vector<Tensor> tensors;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const Known& x = operand(node, i);
      if (indexes && i == 1) {
        tensors.push_back(x.tensor);
        continue;
      }
      const auto numbers = tensors.emplace_back(DType::I64, x.tensor.shape()).values<int64_t>();
      std::iota(numbers.begin(), numbers.end(), sources.size());
      for (size_t element = 0; element < numbers.size(); ++element) {
        sources.push_back(x.form(element));
      }
    }
    const Tensor moved = interpret_as(DType::I64, node, tensors);
    std::vector<Form> forms;
    for (const int64_t source : moved.values<int64_t>()) forms.push_back(sources[source]);
    return forms;
  }

  /// Of a reduction to one number, such as the product of a shape, and of a scan of one row.
  Forms reduced_forms(const Node& node) {
    const auto* reduce = node.as<prim::Reduce>();
    const auto* scan = node.as<prim::Scan>();
    const bool is_one_row = reduce != nullptr ? !gives_position(reduce->op) && node.size().is(1)
                                              : scan && same(node.size(), node.shape.back());
    const DType dtype = node.dtype;
    if (!is_one_row || (is_float(dtype) && derivations_ == nullptr)) return std::nullopt;
    const ScalarOp op = combiner_of(reduce != nullptr ? reduce->op : scan->op);
    std::vector<Form> totals = numbers(operand(node, 0));
    for (size_t i = 1; i < totals.size(); ++i) {
      const std::array pair = {totals[i - 1].value(), totals[i].value()};
      totals[i] = is_float(dtype) ? derive(op, pair, dtype, dtype) : apply(op, pair, dtype, dtype);
      if (!totals[i]) return std::nullopt;
    }
    if (reduce != nullptr) totals.erase(totals.begin(), totals.end() - 1);
    for (Form& total : totals) total = unless_fixed(total.value());
    return totals;
  }

  Freedom freedom_;
  Derivations* derivations_ = nullptr;
  std::unordered_map<const Node*, Known> known_;
};

std::vector<Dim> dims_of(const Known& integers) {
  std::vector<Dim> values;
  for (const Form& number : numbers_of(integers)) values.push_back(number.value().numerator);
  return values;
}

std::optional<std::vector<Dim>> dims_of(const Value& x, Evaluator evaluator) {
  if (depends_on_data(x)) return std::nullopt;
  if (const auto* dims = x->as<prim::Dims>()) return dims->values;
  if (const auto* constant = x->as<prim::Constant>())
    return to_shape(to_integers(constant->tensor));
  const std::optional<Known> known = evaluator.evaluate(x);
  return known ? std::optional(dims_of(*known)) : std::nullopt;
}

/// Whether the node is small, and its operands are small Constants or, if allowed, Dims.
bool is_foldable(const Value& node, int64_t limit, bool allows_dims) {
  const auto is_small = [&](const Value& x) { return is_fixed(*x) && x->size().hint() <= limit; };
  const auto is_source = [&](const Value& x) {
    return unbroadcast(x)->is<prim::Constant>() ||
           (allows_dims && unbroadcast(x)->is<prim::Dims>());
  };
  return std::ranges::all_of(node->inputs, is_source) && is_small(node) &&
         std::ranges::all_of(node->inputs, is_small);
}

Tensor value_of(const Value& x) {
  std::vector<Tensor> operands;
  for (const Value& operand : x->inputs) operands.push_back(value_of(operand));
  return interpret(*x, operands);
}

}  // namespace

Value fold(const Value& node) {
  // A Broadcast stays, so that what it repeats is still plain to see.
  if (node->is<prim::Input, prim::Constant, prim::Dims, prim::Broadcast>()) return node;
  // So do 8-bit weights.
  if (node->is(ScalarOp::Cast) && node->dtype == DType::F32 && node->rank() > 1 &&
      size_of(node->inputs[0]->dtype) == 1 && node->inputs[0]->dtype != DType::Bool) {
    return node;
  }
  if (node->is_constant) {
    return is_foldable(node, kFoldedElements, false) ? constant(value_of(node)) : node;
  }
  // Whether an index is in range must be seen at each call.
  if (node->is(ScalarOp::CheckIndex) || !is_foldable(node, kSymbolicElements, true)) return node;
  const std::optional<Known> known = Evaluator(Freedom::None).evaluate(node);
  if (known && known->forms.empty()) return constant(known->tensor);
  return known && node->dtype == DType::I64 ? dims(dims_of(*known), node->shape) : node;
}

bool depends_on_data(const Value& x) {
  std::unordered_set<const Node*> seen;
  for (std::vector<const Node*> open = {x.get()}; !open.empty();) {
    const Node* node = open.back();
    open.pop_back();
    if (node->is<prim::Input>()) return true;
    for (const Value& operand : node->inputs) {
      if (!operand->is_constant && seen.insert(operand.get()).second) open.push_back(operand.get());
    }
  }
  return false;
}

std::optional<std::vector<Dim>> known_dims(const Value& x) {
  return dims_of(x, Evaluator(Freedom::Specialize));
}

std::optional<std::vector<Dim>> derived_dims(const Value& x, Derivations& derivations) {
  return dims_of(x, Evaluator(derivations));
}

std::optional<ShapeArithmetic> shape_arithmetic(const Value& x, Derivations& derivations) {
  if (depends_on_data(x)) return std::nullopt;
  const std::optional<Known> known = Evaluator(derivations).evaluate(x);
  if (!known) return std::nullopt;
  ShapeArithmetic result{known->tensor};
  for (const Form& form : known->forms) result.changes.push_back(form.has_value());
  result.changes.resize(known->tensor.size());
  return result;
}

std::optional<Tensor> known_tensor(const Value& x) {
  if (depends_on_data(x)) return std::nullopt;
  const Known known = Evaluator(Freedom::Specialize).evaluate(x).value();
  std::ranges::for_each(known.forms, pin);
  return known.tensor;
}

}  // namespace ingot::ir

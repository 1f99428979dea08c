#pragma once

#include <unordered_map>

#include "ir/derivations.h"
#include "onnx/op.h"

namespace ingot::onnx {

/// Turns steps into primitives, and keeps what each variable stands for.
class Lowering {
 public:
  /// Gives a variable that an earlier stage has set.
  using Recall = std::function<Item(Variable)>;

  Lowering(const Program& program, ir::Derivations& derivations, Recall recall = nullptr)
      : program_(program), derivations_(derivations), recall_(std::move(recall)) {}

  /// The elements of an integer or Bool tensor, unless they depend on data.
  std::optional<std::vector<Dim>> known_dims(const Value& x);

  ir::Derivations& derivations() const { return derivations_; }
  bool is_stage() const { return recall_ != nullptr; }

  /// `Program::entropy`. Only stages have it, so outside one this throws NeedsHost.
  Value entropy();
  /// How many steps have been lowered, counting each round of an unrolled loop.
  size_t step_count() const { return step_count_; }

  const Item& get(Variable variable);
  /// Null unless the variable is a fill that nothing has asked to `get`.
  const Fill* unused_fill(Variable variable) const;
  /// Whether `get` has the answer without asking an earlier stage.
  bool has(Variable variable) const {
    return variable == kAbsent || program_.constants[variable].tensor || items_.contains(variable);
  }

  /// Sets the step's outputs, or throws ModelError, NeedsContent or NeedsHost.
  void lower(const Step& step, bool may_recall);
  /// Lowers a whole graph in place. Throws NeedsHost if any of its steps stops.
  std::vector<Item> lower(const Block& block, std::vector<Item> inputs);

  /// An output of the main graph, in the type that the model declares.
  Value model_output(size_t position);

 private:
  const Program& program_;
  ir::Derivations& derivations_;
  Recall recall_;
  std::unordered_map<Variable, Item> items_;
  size_t step_count_ = 0;
};

}  // namespace ingot::onnx

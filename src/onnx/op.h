#pragma once

#include "onnx/fail.h"
#include "onnx/program.h"

namespace ingot::onnx {

using ir::Dim;
using ir::ReduceOp;
using ir::ScalarOp;
using ir::Shape;
using ir::Value;

class Lowering;

/// Stops the lowering of a node until the content of some tensors has been read from the device.
struct NeedsContent {
  /// To be handed back to the node when it is lowered again.
  std::vector<Item> memory;
  /// Those of `memory` to read.
  std::vector<Value> wanted;
  /// If what is wanted is a count, the most that it can be.
  std::optional<Dim> most;
};

/// Stops the lowering of an If or a Loop whose subgraph must be run from the host.
struct NeedsHost {};

/// One node while it is lowered: what an operator's function may ask about it. Whatever is missing
/// or of the wrong kind throws ModelError.
class Op {
 public:
  /// `may_recall` says whether an earlier stage may have stopped at this node.
  Op(const Step& step, Lowering& lowering, bool may_recall);

  const Step& step() const { return step_; }
  Lowering& lowering() const { return lowering_; }
  int64_t opset() const { return step_.opset; }

  // Inputs.

  size_t input_count() const { return step_.inputs.size(); }
  bool has(size_t input) const { return item(input).is_present(); }
  /// Present, and with at least one element.
  bool has_elements(size_t input) const { return has(input) && (*this)[input]->size() > 0; }
  const Item& item(size_t input) const;
  const Value& operator[](size_t input) const;
  /// Null if the input is left out.
  const Value& optional(size_t input) const { return item(input).tensor; }
  std::vector<Value> tensors() const;
  const std::vector<Item>& sequence(size_t input) const;
  ElementType type(size_t input) const { return item(input).type; }

  size_t output_count() const { return step_.outputs.size(); }
  bool wants(size_t output) const {
    return output < output_count() && step_.outputs[output] != kAbsent;
  }

  // The content of small inputs. If it depends on data, lowering resumes in a later stage.

  std::vector<Dim> dims(size_t input);
  Dim dim(size_t input);
  /// These two tie the plan to the values.
  std::vector<int64_t> integers(size_t input);
  std::vector<double> reals(size_t input);
  /// For what newer opsets have moved from an attribute to an input. Empty if there is neither.
  std::vector<Dim> dims(size_t input, std::string_view attribute);

  /// Whether that content came from the device, and not from constants and shapes.
  bool was_read(size_t input);

  /// The value of an integer scalar that the operator has computed. The operator runs again from
  /// its start once that is known, so it must make its calls of `measure` and `keep` in one order.
  /// A count says the `most` that it can be.
  Dim measure(const Value& scalar, std::optional<Dim> most = std::nullopt);
  /// Saves computing x again after a later `measure`.
  Value keep(const Value& x);

  // Attributes.

  bool has(std::string_view name) const { return step_.attributes.contains(name); }
  bool flag(std::string_view name, bool fallback = false) const;
  int64_t integer(std::string_view name, std::optional<int64_t> fallback = std::nullopt) const;
  double real(std::string_view name, double fallback) const;
  std::string text(std::string_view name, std::string_view fallback) const;
  /// The attribute's text, which must be one of the options. The first is the default.
  std::string_view choice(std::string_view name,
                          std::initializer_list<std::string_view> options) const;
  std::vector<int64_t> integers(std::string_view name, std::vector<int64_t> fallback = {}) const;
  std::vector<float> reals(std::string_view name) const;
  std::vector<std::string> texts(std::string_view name) const;
  /// Zero also stands for the fallback.
  ElementType type(std::string_view name, ElementType fallback) const;
  /// The attribute "axis", as an axis of the first input that is not negative.
  int axis(std::optional<int64_t> fallback) const;

 private:
  template <class T>
  const T* attribute(std::string_view name) const;
  const Value& small_input(size_t input) const;
  Item& memory(size_t key);
  /// Stops, to read this input and the other small ones, unless that has been done.
  const Value& recall_input(size_t input);

  const Step& step_;
  Lowering& lowering_;
  bool may_recall_;
  /// By input, and then by call of `measure` or `keep`.
  std::vector<Item> memory_;
  size_t next_key_;
};

/// A node's results. Those that it does not want may be empty or missing.
struct Outputs {
  // NOLINTBEGIN(google-explicit-constructor)
  Outputs(Value value) : items{Item(std::move(value))} {}
  Outputs(Item item) : items{std::move(item)} {}
  Outputs(std::initializer_list<Item> all) : items(all) {}
  Outputs(std::vector<Item> all) : items(std::move(all)) {}
  // NOLINTEND(google-explicit-constructor)

  std::vector<Item> items;
};

}  // namespace ingot::onnx

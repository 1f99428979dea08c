#pragma once

#include "ir/node.h"
#include "onnx/model.h"

/// A model made ready for lowering: names are numbered, functions inlined, nodes sorted and those
/// that no output needs dropped.
namespace ingot::onnx {

/// A tensor of one value. To build it is to guard whether it is empty, which a Concat can spare.
struct Fill {
  ir::Value value;
  ir::Shape shape;
  std::shared_ptr<const ir::Origin> origin;
};

/// What a name stands for during lowering: a tensor, a sequence, or nothing (an empty optional).
struct Item {
  /// Never F16 or BF16, which are widened to F32.
  ir::Value tensor;
  /// The model's type. In an operator's result, Undefined takes that of the first input that is
  /// held in the same way.
  ElementType type = ElementType::Undefined;
  std::optional<std::vector<Item>> sequence;
  /// Stands for the tensor until `Lowering::get` builds that.
  std::shared_ptr<const Fill> fill;

  Item() = default;
  // NOLINTNEXTLINE(google-explicit-constructor)
  Item(ir::Value value, ElementType model_type = ElementType::Undefined)
      : tensor(std::move(value)), type(model_type) {}
  explicit Item(std::vector<Item> elements) : sequence(std::move(elements)) {}

  bool is_present() const { return tensor || sequence; }
};

/// Numbers every name of a model, across all subgraphs.
using Variable = int;
constexpr Variable kAbsent = -1;

struct Operator;
struct Block;

/// One node.
struct Step {
  const Operator* op = nullptr;
  int64_t opset = 0;
  std::vector<Variable> inputs;
  std::vector<Variable> outputs;
  /// Its inputs and whatever its subgraphs use from outside.
  std::vector<Variable> needs;
  /// Holds what it has settled in earlier stages.
  Variable memory = kAbsent;
  Attributes attributes;
  std::map<std::string, std::shared_ptr<const Block>, std::less<>> blocks;
  std::shared_ptr<const ir::Origin> origin;
  /// The inputs that are sizes, or that it computes one from. See `onnx/sizes.h`.
  std::vector<Variable> size_inputs;
  bool computes_size = false;
  /// Of a Loop: several rounds as one graph, from (their number and a flag, the first one's number,
  /// carried..) to (each one's condition, the floats carried between them, carried.., scanned..,
  /// the next one's number). The flag asks for those floats, which as outputs are never stored
  /// narrower, so that sums over many rounds stay accurate.
  std::shared_ptr<const Block> batch;
  /// Of a Loop: for each carried tensor, whether the body does nothing with it but append rows.
  std::vector<bool> only_grows;

  /// The subgraph in an attribute. Throws ModelError if there is none.
  const Block& block(std::string_view name) const;
  /// Such as "node 'stem' (Conv)".
  std::string title() const;
};

/// One graph.
struct Block {
  std::vector<Variable> inputs;
  std::vector<Variable> outputs;
  std::vector<ValueInfo> declared_outputs;
  std::vector<Step> steps;
  /// The variables of enclosing graphs that it uses.
  std::vector<Variable> captures;
  /// How many strands a stage takes on, unless its first step has more. See `onnx/strands.h`.
  size_t most_strands = SIZE_MAX;
};

struct Program {
  Block main;
  std::vector<ElementType> input_types;
  /// For the random operators, two integers: one that counts the stages run, and one by chance.
  Variable entropy = kAbsent;
  // By variable.
  std::vector<std::string> names;
  std::vector<Item> constants;
  /// Each is named by the memory of the step that starts it.
  std::vector<Variable> strands;

  Variable add_variable(std::string name);
};

/// Throws ModelError for an invalid graph, or with the list of all unsupported operators.
Program prepare(const Model& model);

}  // namespace ingot::onnx

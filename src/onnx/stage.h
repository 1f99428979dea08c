#pragma once

#include "ir/derivations.h"
#include "ir/graph.h"
#include "onnx/program.h"

/// Lowering in stages, for models in which sizes or branches depend on the content of tensors.
///
/// A stage holds every step of a block that can be lowered with what is known. It ends in the
/// tensors that later steps need, and in the small ones that the stopped steps want to read. The
/// next stage starts from those, with a symbol for each size or integer that may change. Stages
/// know nothing of one another, so each serves every call that its own guards admit.
namespace ingot::onnx {

/// What a variable holds between stages.
struct Slot {
  enum class Kind : uint8_t { Nothing, Stored, Integers, Constant, Sequence };

  Kind kind = Kind::Nothing;
  ElementType type = ElementType::Undefined;
  /// On the device if Stored. For Integers, I64 on the host.
  Tensor tensor;
  /// Which extents, or which of the Integers, may change. The last bit stands for all the rest.
  uint64_t free = 0;
  ir::Value constant;
  std::vector<Slot> elements;
  /// Only in a rehearsal: the `numbers` in terms of what it chose, unless they are plain numbers.
  std::vector<ir::Dim> terms;

  /// The extents if Stored, and the values if Integers.
  std::span<const int64_t> numbers() const;
  /// A number, or its term if it has one.
  ir::Dim term(size_t position) const;
  std::vector<ir::Dim> all_terms() const { return terms.empty() ? ir::to_shape(numbers()) : terms; }

  static constexpr uint64_t kAllFree = ~uint64_t{0};
  /// Integers that may all change.
  static Slot of_integers(ElementType type, std::vector<int64_t> shape,
                          std::span<const int64_t> values);
  static Slot of_constant(ElementType type, ir::Value value);
};

/// By variable.
using Slots = std::vector<Slot>;

/// Which steps of a block are done.
struct Progress {
  explicit Progress(const Block& of, std::vector<bool> steps_done = {});

  const Block* block;
  std::vector<bool> done;
  uint64_t key;
};

/// How a slot follows from one run of a stage.
struct Recipe {
  /// All of it but what changes from run to run.
  Slot slot;
  ir::Shape shape;
  std::vector<ir::Dim> values;
  /// Among the graph's inputs, followed by its outputs. Absent for a tensor without elements.
  std::optional<size_t> source;
  /// The host needs the content.
  bool is_read = false;
  std::vector<Recipe> elements;
  /// In place of all that: a sequence that the stage has not looked at.
  Variable untouched = kAbsent;

  /// One run of a stage.
  struct Outcome {
    ir::Bindings bindings;
    /// Only in a rehearsal: the bindings' terms.
    std::span<const ir::Dim> terms;
    std::span<const Tensor> sources;
    /// At the place of each source that is read, its content: Integers, or a Constant of floats.
    std::span<const Slot> contents;
  };
  Slot follow(const Outcome& outcome) const;
};

struct Stage {
  /// Lowers what can be of the steps that are not done. Throws ModelError, and then the symbols'
  /// guards say which slots it would fail for. `Derivations` says what `is_general` means.
  void lower(const Program& program, const Progress& progress, const Slots& slots, bool is_general);

  struct Arguments {
    std::vector<int64_t> bindings;
    std::vector<Tensor> inputs;
  };
  /// Whether the slots have the kinds, types and ranks that it was lowered for.
  bool suits(const Slots& slots) const;
  /// Nothing if the stage does not serve these slots.
  std::optional<Arguments> bind(const Slots& slots) const;
  /// The terms of the symbols that are not derived.
  std::vector<ir::Dim> terms(const Slots& slots) const;

  std::shared_ptr<ir::Symbols> symbols = std::make_shared<ir::Symbols>();
  ir::Derivations derivations{symbols};
  /// May have no outputs.
  ir::Graph graph;
  /// A source that the host reads after the graph has run.
  struct Read {
    size_t source = 0;
    /// If it is a count, the most that it can be.
    std::optional<ir::Dim> most;
  };
  std::vector<Read> reads;
  std::vector<std::pair<Variable, Recipe>> definitions;
  /// The steps to run from the host after that: If, Loop, and those that only pass a sequence on.
  std::vector<const Step*> hosted;
  /// The variables that nothing needs any more.
  std::vector<Variable> finished;
  /// The memories of stopped steps. They must not outlive this run of the block.
  std::vector<Variable> memories;
  /// Absent for the last stage of a block.
  std::optional<Progress> next;
  /// Of the last stage: the block's outputs. The model's own are all Stored.
  std::vector<Recipe> results;

  /// What the stage takes from slots, in order, and a hash of those slots' structure.
  std::vector<Variable> uses;
  uint64_t signature = 0;
};

}  // namespace ingot::onnx

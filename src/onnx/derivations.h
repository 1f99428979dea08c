#pragma once

#include "ir/graph.h"

namespace ingot::onnx {

/// Integers that follow from shapes, but not as a dim can: through float arithmetic, mostly. Each
/// gets a symbol, whose value the interpreter computes for a call. So one plan serves all shapes.
class Derivations {
 public:
  explicit Derivations(std::shared_ptr<ir::Symbols> symbols) : symbols_(std::move(symbols)) {}

  /// The elements of an integer or Bool tensor. Nothing if they depend on data, or on a tensor
  /// whose size changes.
  std::optional<std::vector<ir::Dim>> dims_of(const ir::Value& x);

  /// Inserts the derived symbols' values among those of the others. False if they have none.
  bool complete(std::vector<int64_t>& bindings) const;
  /// The positions of the derived symbols, in ascending order.
  std::vector<size_t> positions() const;

 private:
  struct Derivation {
    ir::Graph graph;
    /// Elements of the graph's output, with consecutive symbols.
    std::vector<size_t> elements;
    size_t first_symbol = 0;
    std::vector<ir::Dim> dims;
  };

  std::shared_ptr<ir::Symbols> symbols_;
  std::vector<Derivation> derivations_;
};

}  // namespace ingot::onnx

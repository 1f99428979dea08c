#pragma once

#include "ir/derivations.h"
#include "ir/graph.h"
#include "onnx/model.h"

namespace ingot::onnx {

struct Program;

/// A checked model, ready to be lowered for any shapes. Safe from many threads.
class Importer {
 public:
  /// Sorts the nodes and fingerprints the weights. Throws ModelError for an invalid graph, or with
  /// the list of all unsupported operators.
  explicit Importer(Model model);

  const Model& model() const { return model_; }

  /// The model's outputs, in its own types, given a value of `storage_type` for each of its inputs.
  /// Gives nothing if some size or branch depends on the content of a tensor: such a call runs in
  /// stages (`onnx/stage.h`). Throws ModelError, naming the node, if the shapes do not fit.
  std::optional<std::vector<ir::Value>> lower(std::span<const ir::Value> inputs,
                                              ir::Derivations& derivations) const;

  const Program& program() const { return *program_; }

 private:
  Model model_;
  std::shared_ptr<const Program> program_;
};

}  // namespace ingot::onnx

#pragma once

#include <ingot/engine.h>

#include "onnx/import.h"

namespace ingot::runtime {

/// How far a tensor is from what it should be. Infinite if shapes, types, infinities or NaNs
/// differ.
struct Deviation {
  /// For floats the relative L2 error, and for integers the share that differ.
  double error = 0;
  /// For floats: the worst element's error over the largest magnitude.
  double worst = 0;

  /// What to hold against the tolerance, which allows a single element somewhat more.
  double score(Precision precision) const;
};

/// With `parts`, each part is judged on its own, and the worst counts.
Deviation compare(const Tensor& got, const Tensor& want, const std::optional<Tensor>& parts = {});

/// For each output that joins tensors, whose scales may differ: a U8 tensor that says which of them
/// each element comes from.
std::vector<std::optional<Tensor>> parts_of_outputs(const onnx::Importer& source,
                                                    std::span<const Tensor> inputs);

double default_tolerance(Precision precision);

}  // namespace ingot::runtime

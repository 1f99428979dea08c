#pragma once

#include "runtime/compare.h"

namespace ingot::runtime {

struct Comparison {
  std::string tensor;
  /// Of a layer's output: the node and its op type.
  std::string node;
  std::string op_type;
  Deviation deviation;
  bool passed = false;
};

struct Verification {
  double tolerance = 0;
  bool passed = false;
  std::vector<Comparison> outputs;
  /// In the order in which they run.
  std::vector<Comparison> layers;
};

/// Compares an engine with an ONNX model in FP32 on the CPU. Throws ModelError if their inputs or
/// outputs differ.
Verification verify(const Engine& engine, const std::filesystem::path& model,
                    std::span<const Tensor> inputs, std::optional<double> tolerance,
                    bool per_layer);

}  // namespace ingot::runtime

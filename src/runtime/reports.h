#pragma once

#include <ingot/benchmark.h>

#include "runtime/verify.h"

/// What `--json` prints, and Python gives as dictionaries.
namespace ingot::runtime {

struct Inspection {
  std::string name;
  std::vector<TensorInfo> inputs;
  std::vector<TensorInfo> outputs;
  /// Absent for an ONNX model that was not built.
  std::optional<Engine> engine;
  /// For the example shapes, if there are any.
  std::optional<Footprint> footprint;
  NamedShapes example_shapes;
  /// Of the arithmetic in convolutions, products and attention.
  double share_in_8_bits = 0;
  std::vector<Layer> layers;
};

Inspection inspect(const Engine& engine, const NamedShapes& shapes, bool per_layer);
/// Compiles nothing.
Inspection inspect(const std::filesystem::path& model, const BuildOptions& options);

std::string to_json(const Inspection& inspection);
std::string to_json(const Benchmark& benchmark);
std::string to_json(const Verification& verification);
/// In the Trace Event format, which Perfetto and Chrome open.
std::string to_trace(const Benchmark& benchmark);

}  // namespace ingot::runtime

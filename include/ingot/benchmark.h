#pragma once

#include <ingot/engine.h>

namespace ingot {

struct BenchmarkOptions {
  /// Timed calls. Zero takes as many as fit in about a second, and at least five.
  int iterations = 0;
  /// Calls before those. Empty takes as many as fit in about a fifth of a second, and at least one.
  std::optional<int> warmup;
  /// Above one, a Queue runs this many contexts side by side, and a time is a request's latency.
  int streams = 1;
  /// Time `run` on host tensors, and not the kernels alone.
  bool with_copies = false;
  bool per_layer = false;
};

/// One kernel, which stands for one or more of the model's nodes.
struct Layer {
  std::string summary;
  std::vector<std::string> nodes;
  std::vector<std::string> op_types;
  double flops = 0;
  double bytes = 0;
  /// The type in which it multiplies.
  DType operand_type = DType::F32;
  /// The least time that the device's peak rates allow, or zero where they are unknown.
  double bound_us = 0;

  // Only a benchmark fills in the rest.
  std::string kernel;
  double start_us = 0;
  double duration_us = 0;
};

struct Benchmark {
  std::string device;
  std::string device_name;
  Precision precision = Precision::Fp32;
  NamedShapes shapes;
  int iterations = 0;
  int streams = 1;
  bool with_copies = false;
  double min_ms = 0;
  double median_ms = 0;
  double mean_ms = 0;
  double p99_ms = 0;
  /// Calls a second.
  double throughput_per_s = 0;
  double flops = 0;
  Footprint footprint;
  std::vector<Layer> layers;
};

/// Times calls on copies of the given host tensors, one call at a time on each stream.
Benchmark benchmark(const Engine& engine, std::span<const Tensor> inputs,
                    const BenchmarkOptions& options = {});

/// The kernels of a call on the given host tensors, in order.
std::vector<Layer> layers(const Engine& engine, std::span<const Tensor> inputs);

}  // namespace ingot

#pragma once

#include <ingot/options.h>

namespace ingot {

struct QuantizeOptions {
  /// Signed activations with a zero point of 0, and not unsigned ones with any.
  bool symmetric = false;
  /// Symmetric, with scales that are powers of two.
  bool power_of_two = false;
  /// Where to also write a TensorRT calibration cache for every float tensor.
  std::filesystem::path tensorrt_cache;
};

struct QuantizeReport {
  size_t quantized_layers = 0;
  /// The layers left in FP32 to meet the tolerance, by their first output.
  std::vector<std::string> widened_layers;
  /// The largest error of an output on the samples. Empty if there were only cached ranges.
  std::optional<double> error;
};

/// Writes an FP32 model as standard QDQ ONNX in 8 or 16 bits, for other runtimes and compilers.
/// Takes the build options for calibration, pictures, shapes, precision and tolerance.
QuantizeReport quantize(const std::filesystem::path& model, const std::filesystem::path& output,
                        const BuildOptions& options, const QuantizeOptions& scheme = {});

}  // namespace ingot

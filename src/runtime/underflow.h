#pragma once

#include <atomic>
#include <cmath>

#include "onnx/import.h"
#include "runtime/settings.h"

namespace ingot::runtime {

/// The values of a float32 tensor in host memory. Any other gives none.
std::span<const float> host_floats(const Tensor& tensor);
/// The largest finite magnitude among those, or any that reaches `enough`.
float magnitude_of(const Tensor& tensor, float enough = INFINITY);

/// Notes, for each input, the least of its largest magnitudes in the samples. Zero stands for none.
void note_magnitudes(std::span<const Tensor> sample, std::vector<float>& least);

/// Tells inputs that are so much smaller than any checked so far that FP16 may lose their digits.
/// Safe from many threads.
class UnderflowGuard {
 public:
  explicit UnderflowGuard(size_t inputs) : floors_(inputs) {}

  /// Takes what `note_magnitudes` gave for inputs that were checked.
  void trust(std::span<const float> magnitudes);
  /// Reads each host tensor up to its first ordinary value, which is mostly the first of all.
  bool doubts(std::span<const Tensor> inputs) const;
  /// No longer doubts these inputs, nor somewhat smaller ones.
  void accept(std::span<const Tensor> inputs);

 private:
  std::vector<std::atomic<float>> floors_;
};

/// Whether a model with those settings misses its tolerance on host inputs, as the CPU simulates
/// it.
bool misses_tolerance(std::shared_ptr<const onnx::Importer> importer, Settings settings,
                      std::span<const Tensor> inputs, int threads);

}  // namespace ingot::runtime

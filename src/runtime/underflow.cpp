#include "runtime/underflow.h"

#include <algorithm>
#include <cmath>

#include "runtime/cases.h"
#include "runtime/engine_state.h"
#include "vision/detection_head.h"

namespace ingot::runtime {
namespace {

/// Above this share of a checked magnitude, even the squares of values keep their digits.
constexpr float kTrustedShare = 0x1p-9F;
/// Once values are small, the next loss may be near.
constexpr float kAcceptedShare = 0x1p-3F;

}  // namespace

std::span<const float> host_floats(const Tensor& tensor) {
  const bool is_readable = tensor.dtype() == DType::F32 && tensor.device() == Device();
  return is_readable ? tensor.values<const float>() : std::span<const float>();
}

float magnitude_of(const Tensor& tensor, float enough) {
  float largest = 0;
  for (const float value : host_floats(tensor)) {
    if (std::abs(value) <= largest || !std::isfinite(value)) continue;
    largest = std::abs(value);
    if (largest >= enough) break;
  }
  return largest;
}

void note_magnitudes(std::span<const Tensor> sample, std::vector<float>& least) {
  least.resize(sample.size());
  for (size_t i = 0; i < sample.size(); ++i) {
    const float magnitude = magnitude_of(sample[i]);
    if (magnitude > 0 && (least[i] == 0 || magnitude < least[i])) least[i] = magnitude;
  }
}

void UnderflowGuard::trust(std::span<const float> magnitudes) {
  for (size_t i = 0; i < std::min(magnitudes.size(), floors_.size()); ++i) {
    floors_[i] = kTrustedShare * magnitudes[i];
  }
}

bool UnderflowGuard::doubts(std::span<const Tensor> inputs) const {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const float floor = floors_[i];
    const float magnitude = floor > 0 ? magnitude_of(inputs[i], floor) : 0;
    if (magnitude > 0 && magnitude < floor) return true;
  }
  return false;
}

void UnderflowGuard::accept(std::span<const Tensor> inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const float magnitude = magnitude_of(inputs[i], floors_[i]);
    if (magnitude > 0 && magnitude < floors_[i]) floors_[i] = kAcceptedShare * magnitude;
  }
}

bool misses_tolerance(std::shared_ptr<const onnx::Importer> importer, Settings settings,
                      std::span<const Tensor> inputs, int threads) {
  onnx::Model model = importer->model();
  if (vision::end_at_raw_heads(model, settings.vision)) {
    settings.outputs.assign(model.graph.outputs.size(), {});
    importer = std::make_shared<onnx::Importer>(std::move(model));
  }
  const Placement placement{.threads = threads, .simulates_rounding = true};
  const Case sample = make_case(reference_engine(importer, settings.outputs, placement),
                                {inputs.begin(), inputs.end()}, nullptr);
  const double tolerance = settings.accuracy.tolerance;
  return error_on(scratch_engine(importer, std::move(settings), placement), sample) > tolerance;
}

}  // namespace ingot::runtime

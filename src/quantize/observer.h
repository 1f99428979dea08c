#pragma once

#include "quantize/survey.h"

namespace ingot::quantization {

/// An activation, seen as rows of channels.
struct Watch {
  std::string tensor;
  /// The axis of channels, whose extent must be fixed. Without one, each element is a row.
  std::optional<int> axis;
};

/// What one run showed of a watched tensor.
struct Glimpse {
  Tensor values;  // [rows, channels]
  /// How many of the tensor's rows each of `rows()` stands for.
  double count = 1;

  size_t channels() const { return values.shape()[1]; }
  /// Each channel's least value, and then each one's greatest.
  std::span<const float> extremes() const {
    return values.values<const float>().first(2 * channels());
  }
  std::span<const float> means() const {
    return values.values<const float>().subspan(2 * channels(), channels());
  }
  /// Drawn at random.
  std::span<const float> rows() const {
    return values.values<const float>().subspan(3 * channels());
  }
};

/// Runs a model, and reduces tensors on its device so that little is copied out.
class Observer {
 public:
  struct Result {
    std::vector<Tensor> outputs;
    std::vector<Glimpse> glimpses;
  };

  /// `model` is the surveyed one or its quantised form. It keeps its outputs if `settings` has any.
  Observer(const Survey& survey, onnx::Model model, std::vector<Watch> watches,
           runtime::Settings settings, const runtime::Placement& placement);

  /// The same seed draws the same rows.
  Result run(std::vector<Tensor> inputs, uint64_t seed) const;

 private:
  const Survey& survey_;
  std::vector<Watch> watches_;
  std::optional<Engine> engine_;
};

}  // namespace ingot::quantization

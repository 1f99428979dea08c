#pragma once

#include "quantize/ranges.h"
#include "quantize/survey.h"

/// The nodes of a model that are worth quantising.
namespace ingot::quantization {

struct Weight {
  Tensor values;
  int input = 1;  // Its position among the node's inputs.
  int output_axis = 0;
  /// The axis that meets the input's channels, unless there are groups.
  std::optional<int> input_axis;

  int64_t outputs() const { return values.shape()[output_axis]; }
};

/// A constant that is added to each channel of a layer's result: by its node, or by the next one.
struct Bias {
  size_t node = 0;
  int input = 2;
  std::vector<float> values;
};

struct Layer {
  std::string name;  // Its first output.
  size_t node = 0;
  /// The activations that it reads rounded. Without any, its weight is only stored in 8 bits.
  std::vector<std::string> inputs;
  /// For another compiler: its result, after a ReLU or Clip, if that must be rounded too.
  std::string result;
  std::optional<Weight> weight;
  std::optional<Bias> bias;
  bool is_convolution = false;
  bool is_padded = false;
  double flops = 0;

  /// Whether each result is a plain product of the input's channels at its own position.
  bool is_projection = false;
};

/// In running order, those that `types` lets be `precision`.
std::vector<Layer> find_layers(const Survey& survey, const Scheme& scheme,
                               const runtime::FloatTypes& types, Precision precision);

}  // namespace ingot::quantization

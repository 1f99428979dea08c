#pragma once

#include "vision/input.h"

namespace ingot::vision {

/// What a `Prediction` reads: one picture's share of each output, without the batch axis.
struct Outputs {
  std::vector<Tensor> tensors;
  std::vector<std::string> names;
  Placement placement;
  std::shared_ptr<const PictureInput> input;
  int threads = 1;

  std::string label(int class_index) const;
  /// Throws ModelError, saying what `task` `needs` and what the model gives.
  [[noreturn]] void refuse(std::string_view task, std::string_view needs) const;
};

/// The same values as float32. Shares the memory if they are so already.
Tensor as_floats(const Tensor& tensor);

void softmax(std::span<float> values);

}  // namespace ingot::vision

#pragma once

#include "vision/network.h"

namespace ingot::vision {

/// What a `Prediction` reads: one picture's share of each output, without the batch axis. Those
/// that need more work are still on the engine's device.
struct Outputs {
  std::shared_ptr<Network> network;
  std::vector<Tensor> tensors;
  std::vector<std::string> names;
  Placement placement{};
  int threads = 1;

  std::string label(int class_index) const;
  /// Throws ModelError if the engine has labels for another number of classes.
  void check_labels(int64_t classes) const;
  /// The values of one of the tensors as float32 in host memory, which they may share.
  Tensor floats(const Tensor& tensor) const;
  /// Throws ModelError, saying what `task` `needs` and what the model gives.
  [[noreturn]] void refuse(std::string_view task, std::string_view needs) const;
};

/// Whether one picture's output has a score for each class.
bool is_scores(DType dtype, const Shape& shape);

/// Empty unless the outputs are a DETR's.
std::optional<int64_t> detr_classes(const Outputs& outputs);

/// The routines that could read such outputs.
std::vector<Routine> map_routines(const Outputs& outputs);
std::vector<Routine> detection_routines(const Outputs& outputs);

}  // namespace ingot::vision

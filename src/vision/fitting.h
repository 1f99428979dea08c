#pragma once

#include "vision/input.h"
#include "vision/routines.h"

namespace ingot::vision {

/// Resizing, letterbox and normalisation as one kernel for a GPU: `PictureInput::write` as a graph.
class Fitting {
 public:
  explicit Fitting(const PictureInput& input);

  const Routine& routine() const { return routine_; }
  /// The picture and its filters' taps.
  std::vector<Tensor> inputs(const Image& image, const Placement& placement);
  std::vector<int64_t> sizes(std::span<const Tensor> inputs) const;

 private:
  Filter filter_;
  int run_;
  Routine routine_;
  LatestTables<Placement> tables_;
};

}  // namespace ingot::vision

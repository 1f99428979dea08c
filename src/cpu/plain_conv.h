#pragma once

#include "cpu/weights.h"

namespace ingot::cpu {

/// Runs a convolution term by term, for an input on which its own method would go wrong. Such
/// inputs are rare, so the weights are packed for it only when the first one comes.
class PlainConv {
 public:
  PlainConv(const Binding& binding, const Weights& weights)
      : schedule_(binding.schedule),
        group_(binding.group),
        threads_(binding.threads),
        weights_(weights.plain) {}

  void run(Frame& frame) const;

 private:
  const plan::Schedule& schedule_;
  const plan::Group& group_;
  int threads_;
  std::shared_ptr<PlainWeights> weights_;
};

}  // namespace ingot::cpu

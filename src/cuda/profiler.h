#pragma once

#include "cuda/executable.h"

namespace ingot::cuda {

/// Times each step of a plan as it runs among the others, in sequence. A kernel notes when its
/// inputs were ready, and is charged until the next one's are.
class Profiler {
 public:
  Profiler(const Context& context, const std::vector<Step>& steps, const Memory& memory,
           void* faults, bool overlap);

  void run(CUstream stream);
  /// The mean of the middle third of the runs.
  std::vector<double> durations_us() const;

 private:
  std::shared_ptr<uint64_t> start_times_;
  Graph graph_;
  std::vector<std::vector<uint64_t>> samples_;  // By step.
};

}  // namespace ingot::cuda

#pragma once

#include "cuda/executable.h"

namespace ingot::cuda {

/// Memory and a stream on which a schedule's kernels can be timed, with made-up inputs.
class Bench {
 public:
  /// Needs the context to be current while it lives.
  Bench(const Context& context, const plan::Schedule& schedule, ir::Bindings hints, bool overlap);

  /// A kernel reads what the earlier ones wrote, so they must all have run.
  void run(const LoadedKernel& kernel);
  /// Microseconds for each of several runs in a row.
  double time(const LoadedKernel& kernel, int rounds);
  double time(const Executable& executable, int rounds);
  /// Each step's microseconds, in each of several versions of the whole plan.
  std::vector<std::vector<double>> profile(const std::vector<std::vector<Step>>& trials,
                                           int rounds);

 private:
  double fastest_us(const Graph& graph, int rounds) const;

  const Context& context_;
  bool overlap_;
  plan::ArenaLayout layout_;
  std::vector<std::shared_ptr<void>> owned_;
  std::vector<void*> inputs_;
  std::vector<void*> outputs_;
  Memory memory_;
  void* faults_;
  std::shared_ptr<void> scratch_;
  int64_t scratch_bytes_ = 0;
  Timer timer_;
  std::shared_ptr<CUstream_st> stream_;
};

}  // namespace ingot::cuda

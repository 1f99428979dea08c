#pragma once

#include "cuda/launch.h"

namespace ingot::cuda {

/// How a plan's kernels follow one another. The tuner picks one for each plan.
struct Pacing {
  bool branches = false;       // Independent kernels run side by side.
  bool release_early = false;  // More than two kernels may be resident at once.
  bool prefetch = true;        // Each contraction brings the next one's weights into L2.

  std::string label() const;
  static std::vector<Pacing> all();
};

class Executable final : public plan::Executable {
 public:
  explicit Executable(plan::Schedule schedule) : schedule_(std::move(schedule)) {}
  const plan::Schedule& schedule() const override { return schedule_; }

  /// `start_times`, if not null, is device memory with a word for each kernel.
  std::vector<Launch> bind(const Memory& memory, void* faults,
                           uint64_t* start_times = nullptr) const;
  Dependencies dependencies(const Memory& memory) const;

  // By group.
  std::vector<LoadedKernel> kernels;
  std::vector<std::string> labels;
  Pacing pacing;

 private:
  plan::Schedule schedule_;
};

}  // namespace ingot::cuda

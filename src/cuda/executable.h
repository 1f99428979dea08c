#pragma once

#include "cuda/launch.h"

namespace ingot::cuda {

/// How a kernel meets its neighbours. Changing it needs no compiling.
struct Manner {
  /// When the next kernel may take its place on the GPU and start on its weights.
  enum class Release : uint8_t { AtOnce, WhenReady, AtEnd };

  Release release = Release::WhenReady;
  bool turns_back = true;  // Goes through memory in the opposite direction to the previous kernel.
};

/// One group's kernel.
struct Step {
  LoadedKernel loaded;
  std::string label;
  Manner manner;
  bool drops_input = false;  // No later step reads the buffer that it streams.
};

/// `start_times`, if not null, is device memory with a word for each step.
std::vector<Launch> bind_steps(const std::vector<Step>& steps, const Memory& memory, void* faults,
                               uint64_t* start_times = nullptr);

class Executable final : public plan::Executable {
 public:
  explicit Executable(plan::Schedule schedule) : schedule_(std::move(schedule)) {}
  const plan::Schedule& schedule() const override { return schedule_; }
  Dependencies dependencies(const Memory& memory) const;

  std::vector<Step> steps;
  bool has_branches = false;  // Independent steps run side by side.

 private:
  plan::Schedule schedule_;
};

}  // namespace ingot::cuda

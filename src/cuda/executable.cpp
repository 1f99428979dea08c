#include "cuda/executable.h"

#include <algorithm>

namespace ingot::cuda {

std::vector<Launch> bind_steps(const std::vector<Step>& steps, const Memory& memory, void* faults,
                               uint64_t* start_times) {
  constexpr int64_t kMostPrefetchedBytes = int64_t{8} << 20;
  std::vector<LaunchHeader> headers(steps.size());
  // Going backward, so that each contraction knows the next one's weights.
  LaunchHeader header{.faults = faults};

  for (size_t i = steps.size(); i-- > 0;) {
    const Step& step = steps[i];
    if (start_times != nullptr) header.start_time = start_times + i;
    header.release = static_cast<uint16_t>(step.manner.release);
    header.drops_input = step.drops_input ? 1 : 0;
    headers[i] = header;
    header.is_reversed ^= step.manner.turns_back ? 1 : 0;
    if (const ir::Value& weights = step.loaded.kernel.weights) {
      const int64_t bytes = (weights->size() * size_of(weights->dtype)).hint();
      header.prefetch = step.loaded.constants.at(weights->fingerprint).get();
      header.prefetch_bytes =
          static_cast<uint32_t>(std::min(bytes, kMostPrefetchedBytes) / 16 * 16);
    }
  }
  std::vector<Launch> launches;
  launches.reserve(steps.size());
  for (size_t i = 0; i < steps.size(); ++i)
    launches.emplace_back(steps[i].loaded, memory, headers[i]);
  return launches;
}

Dependencies Executable::dependencies(const Memory& memory) const {
  return has_branches ? by_hazards(schedule_, memory.layout, memory.arguments.bindings)
                      : in_sequence(steps.size());
}

}  // namespace ingot::cuda

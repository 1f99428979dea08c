#include "cuda/executable.h"

#include <algorithm>

namespace ingot::cuda {

std::string Pacing::label() const {
  return std::string(branches ? "branches" : "sequence") + (release_early ? " early" : "") +
         (prefetch ? " prefetch" : "");
}

std::vector<Pacing> Pacing::all() {
  std::vector<Pacing> pacings;
  for (const bool branches : {false, true}) {
    for (const bool release_early : {false, true}) {
      for (const bool prefetch : {true, false})
        pacings.push_back({branches, release_early, prefetch});
    }
  }
  return pacings;
}

std::vector<Launch> Executable::bind(const Memory& memory, void* faults,
                                     uint64_t* start_times) const {
  constexpr int64_t kMostPrefetchedBytes = int64_t{8} << 20;
  std::vector<LaunchHeader> headers(kernels.size());
  LaunchHeader header{.faults = faults, .release_early = pacing.release_early ? 1U : 0U};
  for (size_t i = kernels.size(); i-- > 0;) {
    if (start_times != nullptr) header.start_time = start_times + i;
    headers[i] = header;
    const ir::Value& weights = kernels[i].kernel.weights;
    if (!weights || !pacing.prefetch) continue;
    const int64_t bytes = (weights->size() * size_of(weights->dtype)).hint();
    header.prefetch = kernels[i].constants.at(weights->fingerprint).get();
    header.prefetch_bytes = static_cast<uint32_t>(std::min(bytes, kMostPrefetchedBytes) / 16 * 16);
  }
  std::vector<Launch> launches;
  launches.reserve(kernels.size());
  for (size_t i = 0; i < kernels.size(); ++i) launches.emplace_back(kernels[i], memory, headers[i]);
  return launches;
}

Dependencies Executable::dependencies(const Memory& memory) const {
  return pacing.branches ? by_hazards(schedule_, memory.layout, memory.arguments.bindings)
                         : in_sequence(kernels.size());
}

}  // namespace ingot::cuda

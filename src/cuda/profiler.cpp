#include "cuda/profiler.h"

#include <algorithm>
#include <numeric>

namespace ingot::cuda {
namespace {

/// The first kernel runs once more at the end, to mark when the last one is done.
std::vector<Launch> stamped(const std::vector<Step>& steps, const Memory& memory, void* faults,
                            uint64_t* start_times) {
  std::vector<Launch> launches = bind_steps(steps, memory, faults, start_times);
  launches.emplace_back(steps[0].loaded, memory, LaunchHeader{faults, start_times + steps.size()});
  return launches;
}

}  // namespace

Profiler::Profiler(const Context& context, const std::vector<Step>& steps, const Memory& memory,
                   void* faults, bool overlap)
    : start_times_(std::static_pointer_cast<uint64_t>(
          context.allocate((steps.size() + 1) * sizeof(uint64_t)))),
      graph_(context, stamped(steps, memory, faults, start_times_.get()),
             in_sequence(steps.size() + 1), overlap),
      samples_(steps.size()) {}

void Profiler::run(CUstream stream) {
  std::vector<uint64_t> starts(samples_.size() + 1);
  graph_.run(stream);
  copy_async(starts.data(), start_times_.get(), starts.size() * sizeof(uint64_t), stream);
  check(driver().cuStreamSynchronize(stream), "run kernels");
  for (size_t i = 0; i < samples_.size(); ++i) samples_[i].push_back(starts[i + 1] - starts[i]);
}

std::vector<double> Profiler::durations_us() const {
  std::vector<double> durations;
  for (std::vector<uint64_t> times : samples_) {
    std::ranges::sort(times);
    const auto outer = std::ssize(times) / 3;
    durations.push_back(std::accumulate(times.begin() + outer, times.end() - outer, 0.0) /
                        static_cast<double>(std::ssize(times) - 2 * outer) / 1000);
  }
  return durations;
}

}  // namespace ingot::cuda

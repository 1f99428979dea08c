#include "cuda/bench.h"

#include <algorithm>
#include <random>

#include "cuda/profiler.h"

namespace ingot::cuda {

Bench::Bench(const Context& context, const plan::Schedule& schedule, ir::Bindings hints,
             bool overlap)
    : context_(context),
      overlap_(overlap),
      layout_(lay_out_arena(schedule, hints)),
      owned_{context.allocate(layout_.bytes), context.allocate(64)},
      memory_{schedule, layout_, owned_[0].get()},
      faults_(owned_[1].get()),
      timer_(context),
      stream_(context.create_stream()) {
  // Zeros would draw less power than real data, and so run faster.
  std::vector<float> noise(size_t{1} << 18);
  std::minstd_rand random;  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  std::ranges::generate(noise,
                        [&] { return std::uniform_real_distribution<float>(-1, 1)(random); });
  const size_t noise_bytes = noise.size() * sizeof(float);

  for (const plan::Buffer& buffer : schedule.buffers) {
    const bool is_input = buffer.kind == plan::Buffer::Kind::Input;
    if (!is_input && buffer.kind != plan::Buffer::Kind::Output) continue;
    const size_t bytes = buffer.size.evaluate(hints) * size_of(buffer.dtype);
    auto* memory = static_cast<std::byte*>(owned_.emplace_back(context.allocate(bytes)).get());
    std::vector<void*>& addresses = is_input ? inputs_ : outputs_;
    addresses.resize(std::max<size_t>(addresses.size(), buffer.position + 1));
    addresses[buffer.position] = memory;
    if (!is_input || bytes == 0) continue;
    check(driver().cuMemsetD8Async(device_address(memory), 0, bytes, stream_.get()),
          "clear memory");
    for (size_t at = 0; buffer.dtype == DType::F32 && at < bytes; at += noise_bytes) {
      copy_async(memory + at, noise.data(), std::min(noise_bytes, bytes - at), stream_.get());
    }
  }
  check(driver().cuStreamSynchronize(stream_.get()), "fill inputs");
  memory_.arguments = {hints, inputs_, outputs_};
}

void Bench::run(const LoadedKernel& kernel) {
  Launch(kernel, memory_, {faults_}).run(stream_.get(), false);
}

double Bench::fastest_us(const Graph& graph, int rounds) const {
  double best = 1e30;
  // The first run also uploads the graph, and keeps the GPU busy while the next is queued.
  graph.run(stream_.get());
  for (int round = 0; round < rounds; ++round) {
    best = std::min(best, timer_.milliseconds(stream_.get(), [&] { graph.run(stream_.get()); }));
  }
  return 1000 * best;
}

double Bench::time(const LoadedKernel& kernel, int rounds) {
  const int64_t needed = kernel.kernel.scratch_bytes.hint();
  if (needed > scratch_bytes_) {
    scratch_ = context_.allocate(needed);
    scratch_bytes_ = needed;
    memory_.scratch = scratch_.get();
  }
  const Launch launch(kernel, memory_, {faults_});
  const double once_ms =
      timer_.milliseconds(stream_.get(), [&] { launch.run(stream_.get(), false); });
  const size_t repeats = once_ms > 0.4 ? 1 : once_ms > 0.05 ? 4 : 10;
  const std::vector<Launch> launches(repeats, launch);
  constexpr double kGraphLaunchUs = 4;
  const double total =
      fastest_us(Graph(context_, launches, in_sequence(repeats), overlap_), rounds);
  return (total - kGraphLaunchUs) / static_cast<double>(repeats);
}

double Bench::time(const Executable& executable, int rounds) {
  const std::vector<Launch> launches = bind_steps(executable.steps, memory_, faults_);
  return fastest_us(Graph(context_, launches, executable.dependencies(memory_), overlap_), rounds);
}

std::vector<std::vector<double>> Bench::profile(const std::vector<std::vector<Step>>& trials,
                                                int rounds) {
  std::vector<Profiler> profilers;
  profilers.reserve(trials.size());
  for (const std::vector<Step>& steps : trials)
    profilers.emplace_back(context_, steps, memory_, faults_, overlap_);
  // Taking turns evens out the drift of the clock.
  for (int round = 0; round < rounds; ++round) {
    for (Profiler& profiler : profilers) profiler.run(stream_.get());
  }
  std::vector<std::vector<double>> durations(trials.size());
  std::ranges::transform(profilers, durations.begin(), &Profiler::durations_us);
  return durations;
}

}  // namespace ingot::cuda

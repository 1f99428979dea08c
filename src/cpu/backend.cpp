#include "cpu/backend.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <fstream>
#include <list>
#include <utility>

#include "cpu/executable.h"
#include "cpu/simd/simd.h"
#include "cpu/steps.h"

namespace ingot::cpu {
namespace {

template <class Work>
double microseconds_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
      .count();
}

class Stream final : public plan::Stream {
 public:
  void launch(const std::shared_ptr<const plan::Executable>& executable,
              const plan::Arguments& arguments) override {
    for (const auto& step : prepare(executable, arguments).steps) step->run(frame_);
  }

  void upload(void* device, const void* host, size_t bytes) override {
    if (bytes > 0) std::memmove(device, host, bytes);
  }
  void download(void* host, const void* device, size_t bytes) override {
    upload(host, device, bytes);
  }
  plan::Faults wait() override {
    return {frame_.overflow.exchange(false), frame_.bad_index.exchange(false)};
  }

  double time(const std::function<void()>& enqueue) override {
    return microseconds_of(enqueue) / 1000;
  }

  std::vector<plan::KernelTiming> profile(const std::shared_ptr<const plan::Executable>& executable,
                                          const plan::Arguments& arguments) override {
    constexpr int kFewestRuns = 3;
    constexpr int kMostRuns = 25;
    constexpr double kEnoughMicroseconds = 1e6;
    const auto& steps = prepare(executable, arguments).steps;
    std::vector<std::vector<double>> samples(steps.size());
    double spent = 0;
    for (int run = 0; run < kMostRuns && (run < kFewestRuns || spent < kEnoughMicroseconds);
         ++run) {
      for (size_t i = 0; i < steps.size(); ++i) {
        spent += samples[i].emplace_back(microseconds_of([&] { steps[i]->run(frame_); }));
      }
    }
    std::vector<plan::KernelTiming> timings;
    double start = 0;
    for (size_t i = 0; i < steps.size(); ++i) {
      std::ranges::sort(samples[i]);
      timings.push_back({static_cast<const Executable&>(*executable).group_of(i), steps[i]->name(),
                         start, samples[i][samples[i].size() / 4]});
      start += timings.back().duration_us;
    }
    return timings;
  }

 private:
  struct CachedPlan {
    std::weak_ptr<const plan::Executable> executable;
    std::vector<int64_t> bindings;
    BoundPlan bound;
  };

  const BoundPlan& find_plan(const std::shared_ptr<const plan::Executable>& executable,
                             ir::Bindings bindings) {
    constexpr size_t kMostPlans = 64;
    const auto found = std::ranges::find_if(plans_, [&](const CachedPlan& cached) {
      return !cached.executable.owner_before(executable) &&
             !executable.owner_before(cached.executable) &&
             std::ranges::equal(cached.bindings, bindings);
    });
    if (found != plans_.end()) {
      plans_.splice(plans_.begin(), plans_, found);
    } else {
      plans_.remove_if([](const CachedPlan& cached) { return cached.executable.expired(); });
      if (plans_.size() == kMostPlans) plans_.pop_back();
      plans_.push_front({executable,
                         {bindings.begin(), bindings.end()},
                         static_cast<const Executable&>(*executable).bind(bindings)});
    }
    return plans_.front().bound;
  }

  /// Makes the frame ready for the steps.
  const BoundPlan& prepare(const std::shared_ptr<const plan::Executable>& shared,
                           const plan::Arguments& arguments) {
    const auto& executable = static_cast<const Executable&>(*shared);
    const BoundPlan& bound = find_plan(shared, arguments.bindings);
    const size_t bytes =
        bound.arena.bytes + bound.shared_bytes + executable.threads() * bound.scratch_bytes;
    if (bytes > memory_bytes_) {
      memory_bytes_ = 0;
      memory_.reset();
      memory_ = allocate_memory(bytes);
      memory_bytes_ = bytes;
    }
    executable.locate_buffers(bound, arguments, memory_.get(), buffers_);
    frame_.buffers = buffers_.data();
    frame_.bindings = arguments.bindings;
    frame_.shared = memory_.get() + bound.arena.bytes;
    frame_.scratch = frame_.shared + bound.shared_bytes;
    frame_.scratch_stride = bound.scratch_bytes;
    return bound;
  }

  std::list<CachedPlan> plans_;  // The latest first.
  std::shared_ptr<std::byte> memory_;
  size_t memory_bytes_ = 0;
  std::vector<void*> buffers_;
  Frame frame_;
};

std::string processor_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    const size_t separator = line.find(": ");
    if (line.starts_with("model name") && separator != std::string::npos) {
      return line.substr(separator + 2);
    }
  }
  return "CPU";
}

/// Whether a convolution is best run on a channels-first input as that lies.
bool reads_planes(const ir::Node& anchor, const plan::Operand& x) {
  const auto* conv = anchor.as<ir::prim::Conv>();
  return conv != nullptr && anchor.dtype == DType::F32 && anchor.inputs[1]->is_constant &&
         can_run_on_planes(*conv, anchor.inputs[1]->shape) && x.access.strides.end()[-2].is(1) &&
         x.shape.end()[-2].hint() >= kNarrowestPlane;
}

class Backend final : public plan::Backend {
 public:
  explicit Backend(plan::BackendOptions options)
      : threads_(options.threads > 0 ? std::min(options.threads, kMaxThreads)
                                     : available_threads()),
        weights_(std::move(options.evaluate)) {}

  Device device() const override { return {}; }
  std::string name() const override {
    return fmt::format("{} ({})", processor_name(), simd::contractions().instruction_set);
  }
  plan::Limits limits(DType /*operand_type*/) const override { return {}; }

  plan::Target target(std::function<DType(const ir::Node&)> float_type) const override {
    plan::Target target;
    if (float_type) target.float_type = std::move(float_type);
    target.parallel_rows = threads_;
    target.multiplies_8_bits = [](const ir::Node& anchor) {
      return narrow::has_kernel(anchor, anchor.inputs[0]->dtype);
    };
    target.accepts = [type_of = target.float_type](const ir::Node& anchor, int position,
                                                   const plan::Operand& operand) {
      return has_usable_strides(anchor.primitive, position, operand) ||
             (position == 0 && reads_planes(anchor, operand) && type_of(anchor) == DType::F32);
    };
    return target;
  }

  std::shared_ptr<const plan::Executable> compile(plan::Schedule schedule,
                                                  ir::Bindings hints) override {
    return std::make_shared<Executable>(std::move(schedule), hints, threads_, weights_);
  }
  size_t weight_bytes() const override { return weights_.bytes(); }

  std::unique_ptr<plan::Stream> make_stream(std::optional<uintptr_t> /*native*/) override {
    return std::make_unique<Stream>();
  }
  std::shared_ptr<void> allocate(size_t bytes) override { return allocate_memory(bytes); }
  std::shared_ptr<void> allocate_host(size_t bytes) override { return allocate_memory(bytes); }

 private:
  int threads_;
  WeightStore weights_;
};

}  // namespace

bool multiplies_bf16() { return narrow::multiplies_bf16(); }

DType fastest_type(const ir::Node& node, DType allowed) {
  return allowed == DType::BF16 && narrow::prefers_bf16(node) ? allowed : DType::F32;
}

std::shared_ptr<plan::Backend> make_backend(plan::BackendOptions options) {
  return std::make_shared<Backend>(std::move(options));
}

}  // namespace ingot::cpu

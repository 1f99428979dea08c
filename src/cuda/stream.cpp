#include "cuda/stream.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <list>

#include "cuda/executable.h"
#include "cuda/profiler.h"
#include "cuda/transfer.h"

namespace ingot::cuda {
namespace {

constexpr size_t kMostBoundPlans = 64;
constexpr uintptr_t kVectorAlignment = 16;

/// An executable, ready to launch for one set of shapes.
struct BoundPlan {
  std::shared_ptr<const Executable> executable;
  std::vector<int64_t> bindings;
  plan::ArenaLayout layout;
  std::vector<size_t> edge_launches;  // Those that touch an input or an output.
  std::vector<void*> inputs;
  std::vector<void*> outputs;
  std::vector<Launch> launches;
  std::optional<Graph> graph;
  int calls = 0;
};

/// As `Faults` in the kernels.
struct FaultFlags {
  volatile int overflow;
  volatile int bad_index;
};

class Stream final : public plan::Stream {
 public:
  Stream(const Context& context, const Hardware& hardware, const plan::BackendOptions& options,
         std::optional<uintptr_t> native)
      : context_(context),
        overlap_(hardware.dependent_launch),
        debug_sync_(options.debug_sync),
        owned_(native ? nullptr : context.create_stream()),
        stream_(native ? std::bit_cast<CUstream>(*native) : owned_.get()),
        faults_(std::static_pointer_cast<FaultFlags>(context.allocate_host(sizeof(FaultFlags)))),
        transfers_(context, stream_, options.threads),
        timer_(context) {
    faults_->overflow = 0;
    faults_->bad_index = 0;
  }

  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  ~Stream() override {
    const Context::Scope scope(context_);
    driver().cuStreamSynchronize(stream_);
  }

  void launch(const std::shared_ptr<const plan::Executable>& executable,
              const plan::Arguments& arguments) override {
    const Context::Scope scope(context_);
    const auto is_misaligned = [](void* address) {
      return device_address(address) % kVectorAlignment != 0;
    };
    if (std::ranges::any_of(arguments.inputs, is_misaligned) ||
        std::ranges::any_of(arguments.outputs, is_misaligned)) {
      launch_through_copies(executable, arguments);
      return;
    }
    BoundPlan& bound = bind(executable, arguments);
    if (is_capturing()) {
      // The caller's graph will use these for as long as it likes.
      captured_.insert({arena_, bound.executable});
      launch_directly(bound, false);
    } else if (debug_sync_ || bound.calls++ == 0 || bound.launches.size() < 2) {
      // Many shapes come only once, and a graph takes longer to build than to launch without one.
      launch_directly(bound, debug_sync_);
    } else {
      if (!bound.graph) {
        bound.graph.emplace(context_, bound.launches,
                            bound.executable->dependencies(memory_of(bound)), overlap_);
      }
      bound.graph->run(stream_);
    }
  }

  void upload(void* device, const void* host, size_t bytes) override {
    const Context::Scope scope(context_);
    transfers_.upload(device, host, bytes);
  }

  void download(void* host, const void* device, size_t bytes) override {
    const Context::Scope scope(context_);
    transfers_.download(host, device, bytes);
  }

  plan::Faults wait() override {
    const Context::Scope scope(context_);
    transfers_.finish();
    retired_.clear();
    const plan::Faults faults{faults_->overflow != 0, faults_->bad_index != 0};
    faults_->overflow = 0;
    faults_->bad_index = 0;
    return faults;
  }

  uintptr_t native() const override { return std::bit_cast<uintptr_t>(stream_); }

  bool is_capturing() const override {
    const Context::Scope scope(context_);
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    check(driver().cuStreamIsCapturing(stream_, &capture), "query a stream");
    return capture != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  double time(const std::function<void()>& enqueue) override {
    const Context::Scope scope(context_);
    return timer_.milliseconds(stream_, enqueue);
  }

  std::vector<plan::KernelTiming> profile(const std::shared_ptr<const plan::Executable>& executable,
                                          const plan::Arguments& arguments) override {
    constexpr int kRuns = 15;
    const Context::Scope scope(context_);
    BoundPlan& bound = bind(executable, arguments);
    const std::vector<Step>& steps = bound.executable->steps;
    if (steps.empty()) return {};
    Profiler profiler(context_, steps, memory_of(bound), faults_.get(), overlap_);
    for (int run = 0; run < kRuns; ++run) profiler.run(stream_);
    std::vector<plan::KernelTiming> timings;
    double elapsed = 0;
    for (const double duration : profiler.durations_us()) {
      const size_t group = timings.size();
      timings.push_back({static_cast<int>(group), steps[group].label, elapsed, duration});
      elapsed += duration;
    }
    return timings;
  }

 private:
  Memory memory_of(BoundPlan& bound) const {
    return {bound.executable->schedule(),
            bound.layout,
            arena_.get(),
            {bound.bindings, bound.inputs, bound.outputs}};
  }

  /// Before memory or code that queued work may use is let go.
  void drain() const { check(driver().cuStreamSynchronize(stream_), "run kernels"); }

  void reserve_arena(size_t bytes) {
    if (arena_ && bytes <= arena_bytes_) return;
    drain();
    for (BoundPlan& bound : plans_) {
      bound.launches.clear();
      bound.graph.reset();
    }
    arena_.reset();
    arena_ = context_.allocate(bytes);
    arena_bytes_ = bytes;
  }

  BoundPlan& find_or_add(const std::shared_ptr<const plan::Executable>& executable,
                         ir::Bindings bindings) {
    const auto found = std::ranges::find_if(plans_, [&](const BoundPlan& bound) {
      return bound.executable == executable && std::ranges::equal(bound.bindings, bindings);
    });
    if (found != plans_.end()) {
      plans_.splice(plans_.begin(), plans_, found);
      return plans_.front();
    }
    const plan::Schedule& schedule = executable->schedule();
    BoundPlan bound{std::static_pointer_cast<const Executable>(executable),
                    {bindings.begin(), bindings.end()},
                    lay_out_arena(schedule, bindings)};
    const auto is_edge = [&](int buffer) {
      return schedule.buffers[buffer].kind <= plan::Buffer::Kind::Output;
    };
    for (size_t i = 0; i < schedule.groups.size(); ++i) {
      if (std::ranges::any_of(buffers_read(schedule.groups[i]), is_edge) ||
          std::ranges::any_of(buffers_written(schedule.groups[i]), is_edge)) {
        bound.edge_launches.push_back(i);
      }
    }
    if (plans_.size() == kMostBoundPlans) {
      // The driver keeps a graph that is still running, but not its code or its weights.
      retired_.insert(plans_.back().executable);
      plans_.pop_back();
    }
    if (retired_.size() > kMostBoundPlans) {
      drain();
      retired_.clear();
    }
    return plans_.emplace_front(std::move(bound));
  }

  BoundPlan& bind(const std::shared_ptr<const plan::Executable>& executable,
                  const plan::Arguments& arguments) {
    BoundPlan& bound = find_or_add(executable, arguments.bindings);
    reserve_arena(bound.layout.bytes);
    const bool has_moved = !std::ranges::equal(bound.inputs, arguments.inputs) ||
                           !std::ranges::equal(bound.outputs, arguments.outputs);
    bound.inputs.assign(arguments.inputs.begin(), arguments.inputs.end());
    bound.outputs.assign(arguments.outputs.begin(), arguments.outputs.end());
    if (bound.launches.empty()) {
      bound.launches = bind_steps(bound.executable->steps, memory_of(bound), faults_.get());
    } else if (has_moved) {
      for (const size_t i : bound.edge_launches) {
        if (bound.launches[i].rebind(memory_of(bound)) && bound.graph)
          bound.graph->update(i, bound.launches[i]);
      }
    }
    return bound;
  }

  void launch_directly(const BoundPlan& bound, bool waits_for_each) const {
    for (size_t i = 0; i < bound.launches.size(); ++i) {
      bound.launches[i].run(stream_, overlap_ && i > 0);
      if (!waits_for_each) continue;
      const plan::Group& group = bound.executable->schedule().groups[i];
      check(driver().cuStreamSynchronize(stream_),
            fmt::format("run kernel {} ({}; {}; from '{}')", i, summary(group),
                        bound.executable->steps[i].label,
                        group.origins.empty() ? "" : group.origins[0]->name));
    }
  }

  /// Kernels use 16-byte accesses, so a tensor at any other address goes through aligned memory.
  void launch_through_copies(const std::shared_ptr<const plan::Executable>& executable,
                             const plan::Arguments& arguments) {
    std::vector<void*> inputs(arguments.inputs.begin(), arguments.inputs.end());
    std::vector<void*> outputs(arguments.outputs.begin(), arguments.outputs.end());
    std::vector<std::pair<int, size_t>> results;
    size_t next = 0;
    for (const plan::Buffer& buffer : executable->schedule().buffers) {
      if (buffer.kind > plan::Buffer::Kind::Output) continue;
      const bool is_input = buffer.kind == plan::Buffer::Kind::Input;
      void*& address = (is_input ? inputs : outputs)[buffer.position];
      if (device_address(address) % kVectorAlignment == 0) continue;
      const size_t bytes = buffer.size.evaluate(arguments.bindings) * size_of(buffer.dtype);
      if (next == aligned_.size()) aligned_.emplace_back();
      auto& [memory, capacity] = aligned_[next++];
      if (!memory || capacity < bytes) {
        // Queued work, or a caller's graph, may still use the smaller buffer. Doubling bounds the
        // waste.
        captured_.insert(memory);
        memory = context_.allocate(std::bit_ceil(bytes));
        capacity = std::bit_ceil(bytes);
      }
      if (is_input) {
        copy_async(memory.get(), address, bytes, stream_);
      } else {
        results.emplace_back(buffer.position, bytes);
      }
      address = memory.get();
    }
    launch(executable, {arguments.bindings, inputs, outputs});
    for (const auto& [position, bytes] : results) {
      copy_async(arguments.outputs[position], outputs[position], bytes, stream_);
    }
  }

  Context context_;
  bool overlap_;
  bool debug_sync_;
  std::shared_ptr<CUstream_st> owned_;
  CUstream stream_;
  std::shared_ptr<FaultFlags> faults_;
  Transfers transfers_;
  Timer timer_;
  std::shared_ptr<void> arena_;
  size_t arena_bytes_ = 0;
  std::list<BoundPlan> plans_;  // The most recently used first.
  std::unordered_set<std::shared_ptr<const Executable>> retired_;
  std::vector<std::pair<std::shared_ptr<void>, size_t>> aligned_;
  std::unordered_set<std::shared_ptr<const void>> captured_;
};

}  // namespace

std::unique_ptr<plan::Stream> make_stream(const Context& context, const Hardware& hardware,
                                          const plan::BackendOptions& options,
                                          std::optional<uintptr_t> native) {
  return std::make_unique<Stream>(context, hardware, options, native);
}

}  // namespace ingot::cuda

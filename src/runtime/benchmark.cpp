#include <ingot/benchmark.h>
#include <ingot/error.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <numeric>

#include "runtime/session.h"
#include "runtime/shapes.h"
#include "runtime/tensors.h"

namespace ingot {
namespace {

using namespace runtime;
using Clock = std::chrono::steady_clock;

double milliseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

/// The kernels of a call, which may take several launches.
struct Inventory {
  std::vector<Layer> layers;
  Footprint footprint;

  void add(const plan::Backend& backend, const plan::Executable& executable,
           ir::Bindings bindings) {
    const plan::Schedule& schedule = executable.schedule();
    footprint.kernels += executable.kernel_count();
    footprint.weight_bytes = backend.weight_bytes();
    footprint.context_bytes =
        std::max(footprint.context_bytes, plan::lay_out_arena(schedule, bindings).bytes);
    for (const plan::Group& group : schedule.groups) {
      const plan::Work work = plan::work_of(schedule, group, bindings);
      Layer& layer = layers.emplace_back(
          Layer{.summary = plan::summary(group), .flops = work.flops, .bytes = work.bytes});
      const plan::Limits limits = backend.limits(group.operand_type);
      const auto microseconds = [](double amount, double rate) {
        return rate > 0 ? 1e6 * amount / rate : 0;
      };
      layer.bound_us = std::max(microseconds(work.flops, limits.flops_per_s),
                                microseconds(work.bytes, limits.bytes_per_s));
      for (const auto& origin : group.origins) {
        if (!origin) continue;
        layer.nodes.push_back(origin->name);
        layer.op_types.push_back(origin->op_type);
      }
    }
  }
};

/// Passes everything on to a stream, and notes each launch.
class RecordingStream : public plan::Stream {
 public:
  RecordingStream(plan::Backend& backend, Inventory& inventory, bool profiles)
      : backend_(backend),
        inner_(backend.make_stream(std::nullopt)),
        inventory_(inventory),
        profiles_(profiles) {}

  void launch(const std::shared_ptr<const plan::Executable>& executable,
              const plan::Arguments& arguments) override {
    const size_t first = inventory_.layers.size();
    inventory_.add(backend_, *executable, arguments.bindings);
    if (profiles_) {
      const double start = end_us_;
      for (const plan::KernelTiming& timing : inner_->profile(executable, arguments)) {
        Layer& layer = inventory_.layers.at(first + timing.group);
        if (layer.kernel.empty()) layer.start_us = start + timing.start_us;
        layer.kernel += (layer.kernel.empty() ? "" : " + ") + timing.kernel;
        layer.duration_us += timing.duration_us;
        end_us_ = std::max(end_us_, start + timing.start_us + timing.duration_us);
      }
    }
    inner_->launch(executable, arguments);
  }
  void upload(void* device, const void* host, size_t bytes) override {
    inner_->upload(device, host, bytes);
  }
  void download(void* host, const void* device, size_t bytes) override {
    inner_->download(host, device, bytes);
  }
  plan::Faults wait() override { return inner_->wait(); }
  double time(const std::function<void()>& enqueue) override { return inner_->time(enqueue); }
  std::vector<plan::KernelTiming> profile(const std::shared_ptr<const plan::Executable>& executable,
                                          const plan::Arguments& arguments) override {
    return inner_->profile(executable, arguments);
  }

 private:
  plan::Backend& backend_;
  std::unique_ptr<plan::Stream> inner_;
  Inventory& inventory_;
  bool profiles_;
  double end_us_ = 0;
};

Inventory record(EngineState& engine, std::span<const Tensor> inputs, bool profiles) {
  Inventory inventory;
  Session(engine, std::make_unique<RecordingStream>(engine.backend(), inventory, profiles))
      .run(inputs);
  return inventory;
}

/// Runs nothing, unless the kernels depend on the data.
Inventory take_inventory(EngineState& engine, std::span<const Shape> shapes,
                         const std::function<std::vector<Tensor>()>& inputs) {
  check_count(engine.inputs(), shapes.size(), "input");
  for (size_t i = 0; i < shapes.size(); ++i) check_shape(engine.inputs()[i], shapes[i]);
  const Call call = engine.program()->bind(shapes);
  if (call.is_staged) return record(engine, inputs(), /*profiles=*/false);
  Inventory inventory;
  if (call.executable) inventory.add(engine.backend(), *call.executable, call.bindings);
  return inventory;
}

/// One stream with its own tensors.
class Lane {
 public:
  Lane(const Engine& engine, std::span<const Tensor> inputs, bool with_copies)
      : session_(*engine.state(), engine.state()->backend().make_stream(std::nullopt)),
        with_copies_(with_copies) {
    // This also settles an overflow, so that the plan which is timed gives the right result.
    const std::vector<Tensor> results = session_.run(inputs);
    for (const Tensor& input : inputs)
      inputs_.push_back(with_copies ? input : engine.to_device(input));
    if (with_copies) return;
    for (const Tensor& result : results) {
      outputs_.push_back(engine.allocate(result.dtype(), result.shape()));
    }
  }

  /// Calls `count` times, or else at least `least` times and until `budget_ms` have passed.
  std::vector<double> measure(std::optional<int> count, size_t least, double budget_ms) {
    std::vector<double> times;
    const Clock::time_point start = Clock::now();
    while (count ? std::ssize(times) < *count
                 : times.size() < least || milliseconds_since(start) < budget_ms) {
      times.push_back(time_call());
    }
    session_.wait();
    return times;
  }

 private:
  double time_call() {
    if (!with_copies_) return session_.stream().time([&] { session_.enqueue(inputs_, outputs_); });
    const Clock::time_point start = Clock::now();
    session_.run(inputs_);
    return milliseconds_since(start);
  }

  std::vector<Tensor> inputs_;
  std::vector<Tensor> outputs_;
  Session session_;
  bool with_copies_;
};

}  // namespace

Footprint Engine::footprint(const NamedShapes& shapes) const {
  return take_inventory(*state_,
                        complete_shapes(inputs(), shapes, state_->settings().example_shapes),
                        [&] { return random_inputs(shapes); })
      .footprint;
}

std::vector<Layer> layers(const Engine& engine, std::span<const Tensor> inputs) {
  return take_inventory(*engine.state(), shapes_of(inputs),
                        [&] { return std::vector(inputs.begin(), inputs.end()); })
      .layers;
}

Benchmark benchmark(const Engine& engine, std::span<const Tensor> inputs,
                    const BenchmarkOptions& options) {
  if (options.streams < 1 || options.iterations < 0 || options.warmup.value_or(0) < 0) {
    throw OptionError("a benchmark needs at least one stream, and counts that are not negative");
  }
  std::list<Lane> lanes;
  for (int i = 0; i < options.streams; ++i) {
    lanes.emplace_back(engine, inputs, options.with_copies)
        .measure(options.warmup, 1, 200.0 / options.streams);
  }
  std::optional<int> count;
  if (options.iterations > 0) count = (options.iterations + options.streams - 1) / options.streams;
  const Clock::time_point start = Clock::now();
  std::vector<std::future<std::vector<double>>> running;
  for (Lane& lane : lanes) {
    running.push_back(std::async(lanes.size() > 1 ? std::launch::async : std::launch::deferred,
                                 [&] { return lane.measure(count, 5, 1000); }));
  }
  std::vector<double> times;
  for (auto& lane : running) std::ranges::copy(lane.get(), std::back_inserter(times));
  const double elapsed_ms = milliseconds_since(start);
  lanes.clear();

  std::ranges::sort(times);
  const size_t calls = times.size();
  const double total_ms = std::accumulate(times.begin(), times.end(), 0.0);
  Inventory inventory = record(*engine.state(), inputs, options.per_layer);
  Benchmark result{.device = name_of(engine.device()),
                   .device_name = engine.device_name(),
                   .precision = engine.precision(),
                   .iterations = static_cast<int>(calls),
                   .streams = options.streams,
                   .with_copies = options.with_copies,
                   .min_ms = times.front(),
                   .median_ms = (times[(calls - 1) / 2] + times[calls / 2]) / 2,
                   .mean_ms = total_ms / static_cast<double>(calls),
                   .p99_ms = times[(calls * 99 + 99) / 100 - 1],
                   .throughput_per_s = 1000 * static_cast<double>(calls) / elapsed_ms,
                   .footprint = inventory.footprint};
  for (size_t i = 0; i < inputs.size(); ++i) {
    result.shapes[engine.inputs()[i].name] = inputs[i].shape();
  }
  for (const Layer& layer : inventory.layers) result.flops += layer.flops;
  if (options.per_layer) result.layers = std::move(inventory.layers);
  return result;
}

}  // namespace ingot

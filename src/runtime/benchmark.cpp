#include <ingot/benchmark.h>
#include <ingot/error.h>
#include <ingot/queue.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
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
      Layer& layer = layers.emplace_back(Layer{.summary = plan::summary(group),
                                               .flops = work.flops,
                                               .bytes = work.bytes,
                                               .operand_type = group.operand_type});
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

/// The tensors of one call. With no outputs, the call makes them on the host.
struct Lane {
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;

  Lane(const Engine& engine, std::span<const Tensor> given, std::span<const Tensor> results,
       bool with_copies) {
    for (const Tensor& input : given)
      inputs.push_back(with_copies ? input : engine.to_device(input));
    if (with_copies) return;
    for (const Tensor& result : results)
      outputs.push_back(engine.allocate(result.dtype(), result.shape()));
  }
};

/// `count` calls, or else at least `least` and as many as fit in `budget_ms`.
struct Duration {
  std::optional<int> count;
  int least = 0;
  double budget_ms = 0;

  bool allows(int calls, Clock::time_point start) const {
    return count ? calls < *count : calls < least || milliseconds_since(start) < budget_ms;
  }
};

struct Timings {
  std::vector<double> call_ms;
  double elapsed_ms = 0;
};

Timings time_alone(Session& session, const Lane& lane, const Duration& duration) {
  std::vector<double> times;
  const Clock::time_point start = Clock::now();
  for (int calls = 0; duration.allows(calls, start); ++calls) {
    if (lane.outputs.empty()) {
      const Clock::time_point called = Clock::now();
      session.run(lane.inputs);
      times.push_back(milliseconds_since(called));
    } else {
      times.push_back(session.stream().time([&] { session.enqueue(lane.inputs, lane.outputs); }));
    }
  }
  session.wait();
  return {std::move(times), milliseconds_since(start)};
}

/// Keeps one request of each lane in the queue.
Timings time_queue(Queue& queue, std::span<const Lane> lanes, const Duration& duration) {
  std::mutex mutex;
  std::condition_variable has_ended;
  std::vector<double> times;
  std::exception_ptr failure;
  int calls = 0;
  const Clock::time_point start = Clock::now();
  // Called under the lock. There is room for every lane, so submitting never blocks.
  std::function<void(const Lane&)> submit = [&](const Lane& lane) {
    if (failure || !duration.allows(calls, start)) return;
    try {
      queue.submit(
          lane.inputs, lane.outputs,
          [&, called = Clock::now()](const std::vector<Tensor>&, const std::exception_ptr& error) {
            const std::scoped_lock lock(mutex);
            times.push_back(milliseconds_since(called));
            if (error) failure = error;
            submit(lane);
            if (std::ssize(times) == calls) has_ended.notify_one();
          });
      ++calls;
    } catch (...) {
      failure = std::current_exception();
    }
  };
  std::unique_lock lock(mutex);
  for (const Lane& lane : lanes) submit(lane);
  has_ended.wait(lock, [&] { return std::ssize(times) == calls; });
  if (failure) std::rethrow_exception(failure);
  return {std::move(times), milliseconds_since(start)};
}

Timings time_calls(const Engine& engine, std::span<const Tensor> inputs,
                   const BenchmarkOptions& options) {
  const int streams = options.streams;
  // A context builds its graph on its second call.
  const Duration warmup{options.warmup, streams > 1 ? 3 * streams : 1, 200};
  const Duration timed{options.iterations > 0 ? std::optional(options.iterations) : std::nullopt, 5,
                       1000};
  Session session(*engine.state(), engine.state()->backend().make_stream(std::nullopt));
  // This also settles an overflow, so that the plan which is timed gives the right result.
  const std::vector<Tensor> results = session.run(inputs);
  std::vector<Lane> lanes;
  for (int i = 0; i < streams; ++i)
    lanes.emplace_back(engine, inputs, results, options.with_copies);
  if (streams == 1) {
    time_alone(session, lanes[0], warmup);
    return time_alone(session, lanes[0], timed);
  }
  Queue queue({engine}, {.contexts = streams, .capacity = streams, .max_batch_size = 1});
  time_queue(queue, lanes, warmup);
  return time_queue(queue, lanes, timed);
}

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
  auto [times, elapsed_ms] = time_calls(engine, inputs, options);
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

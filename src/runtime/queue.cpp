#include <fmt/format.h>
#include <ingot/error.h>
#include <ingot/queue.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <thread>
#include <utility>

#include "runtime/pace.h"
#include "runtime/session.h"
#include "runtime/tensors.h"

namespace ingot {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kUsualContexts = 4;
/// On a GPU, these join the usual ones while the pace is quick.
constexpr int kSpareContexts = 4;

struct Request {
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;  // The caller's, or none.
  Queue::Callback done;
  Clock::time_point deadline;
  /// The first extent of all its inputs, or 0 if it must run alone.
  int64_t rows = 0;
};

int64_t rows_of(std::span<const Tensor> tensors) {
  const auto first_extent = [](const Tensor& x) { return x.shape().empty() ? 0 : x.shape()[0]; };
  const int64_t rows = tensors.empty() ? 0 : first_extent(tensors[0]);
  return std::ranges::count(tensors, rows, first_extent) == std::ssize(tensors) ? rows : 0;
}

bool can_join(const Request& a, const Request& b) {
  const auto same_rows = [](const Tensor& x, const Tensor& y) {
    return std::ranges::equal(std::span(x.shape()).subspan(1), std::span(y.shape()).subspan(1));
  };
  return a.rows > 0 && b.rows > 0 && std::ranges::equal(a.inputs, b.inputs, same_rows);
}

Shape with_rows(Shape shape, int64_t rows) {
  shape[0] = rows;
  return shape;
}

/// One context, with the device memory in which it joins requests.
class Worker {
 public:
  explicit Worker(const Engine& engine)
      : engine_(engine),
        session_(std::make_unique<runtime::Session>(
            *engine.state(), engine.state()->backend().make_stream(std::nullopt))),
        joined_(engine.inputs().size()) {}

  void serve(std::span<Request> batch) {
    if (batch.size() > 1 && serve_together(batch)) return;
    for (Request& request : batch) {
      std::exception_ptr error;
      try {
        if (request.outputs.empty()) {
          request.outputs = session_->run(request.inputs);
        } else {
          session_->run(request.inputs, request.outputs);
        }
      } catch (...) {
        error = std::current_exception();
        request.outputs.clear();
      }
      request.done(std::move(request.outputs), error);
    }
  }

 private:
  /// Each part goes straight to its rows, so the host copies nothing that is page-locked.
  Tensor join(std::span<const Request> batch, size_t input, int64_t rows) {
    const Tensor& first = batch[0].inputs[input];
    const Shape shape = with_rows(first.shape(), rows);
    Tensor& memory = joined_[input];
    if (const size_t bytes = runtime::checked_bytes(first.dtype(), shape);
        !memory.data() || bytes > memory.bytes()) {
      memory = engine_.allocate(DType::U8, {static_cast<int64_t>(bytes)});
    }
    char* end = static_cast<char*>(memory.data());
    for (const Request& request : batch) {
      const Tensor& part = request.inputs[input];
      session_->stream().upload(end, part.data(), part.bytes());
      end += part.bytes();
    }
    return {first.dtype(), shape, memory.data(), memory.device()};
  }

  /// If this fails, the requests run one by one, so that an error reaches only the one at fault.
  bool serve_together(std::span<Request> batch) {
    int64_t rows = 0;
    for (const Request& request : batch) rows += request.rows;
    std::vector<std::vector<Tensor>> results(batch.size());
    try {
      std::vector<Tensor> inputs;
      for (size_t i = 0; i < joined_.size(); ++i) inputs.push_back(join(batch, i, rows));
      const std::vector<Tensor> outputs = session_->run(inputs);
      if (rows_of(outputs) != rows) return false;
      for (const Tensor& output : outputs) {
        const auto owner = std::make_shared<Tensor>(output);
        char* start = static_cast<char*>(output.data());
        for (size_t r = 0; r < batch.size(); ++r) {
          results[r].emplace_back(output.dtype(), with_rows(output.shape(), batch[r].rows), start,
                                  Device(), owner);
          start += results[r].back().bytes();
        }
      }
    } catch (const std::exception&) {
      return false;
    }
    for (size_t r = 0; r < batch.size(); ++r) batch[r].done(std::move(results[r]), nullptr);
    return true;
  }

  Engine engine_;
  std::unique_ptr<runtime::Session> session_;
  std::vector<Tensor> joined_;
};

void check_alike(const Engine& first, const Engine& other) {
  const auto same = [](const TensorInfo& a, const TensorInfo& b) {
    return a.name == b.name && a.dtype == b.dtype;
  };
  if (!std::ranges::equal(first.inputs(), other.inputs(), same) ||
      !std::ranges::equal(first.outputs(), other.outputs(), same)) {
    throw OptionError("the engines of a queue must have the same inputs and outputs");
  }
}

int64_t batch_limit(const Engine& engine, int64_t wanted) {
  const auto has_batch = [](const TensorInfo& info) {
    return !info.has_rank || (!info.shape.empty() && info.shape[0].is_free());
  };
  if (std::ranges::all_of(engine.inputs(), has_batch) &&
      std::ranges::all_of(engine.outputs(), has_batch)) {
    return std::max<int64_t>(wanted > 0 ? wanted : engine.state()->settings().max_batch_size, 1);
  }
  if (wanted > 1) throw OptionError("batching needs a free first axis on every input and output");
  return 1;
}

}  // namespace

class Queue::Shared {
 public:
  Shared(const std::vector<Engine>& engines, const QueueOptions& options)
      : engine_(engines[0]),
        common_device_(std::ranges::count(engines, engine_.device(), &Engine::device) ==
                               std::ssize(engines)
                           ? engine_.device()
                           : Device()),
        options_(options),
        most_rows_(batch_limit(engine_, options.max_batch_size)) {}

  void submit(std::vector<Tensor> inputs, std::vector<Tensor> outputs, Callback done) {
    if (getpid() != process_) throw Error("a queue does not survive fork; make one in the child");
    const bool reads_device = check_memory(engine_.inputs(), inputs, "input");
    const bool writes_device =
        !outputs.empty() && check_memory(engine_.outputs(), outputs, "output");
    for (size_t i = 0; i < inputs.size(); ++i) {
      runtime::check_shape(engine_.inputs()[i], inputs[i].shape());
    }
    // The workers' streams do not wait for the one on which most programs make their tensors.
    if (reads_device || writes_device)
      engine_.state()->borrow_session(/*on_default_stream=*/true)->stream().wait();
    const int64_t rows = outputs.empty() ? rows_of(inputs) : 0;
    std::unique_lock lock(mutex_);
    has_room_.wait(lock, [&] { return is_closed_ || std::ssize(waiting_) < options_.capacity; });
    if (is_closed_) throw Error("the queue is closed");
    waiting_.push_back({std::move(inputs), std::move(outputs), std::move(done),
                        Clock::now() + options_.max_delay, rows});
    has_work_.notify_all();
  }

  /// Empty once the queue is closed and drained.
  std::vector<Request> take_batch() {
    std::unique_lock lock(mutex_);
    std::vector<size_t> chosen;
    while (true) {
      has_work_.wait(lock, [&] { return is_closed_ || !waiting_.empty(); });
      if (waiting_.empty()) return {};
      const Clock::time_point deadline = waiting_.front().deadline;
      const bool is_full = choose(chosen) || std::ssize(waiting_) >= options_.capacity;
      if (is_full || is_closed_ || Clock::now() >= deadline) break;
      has_work_.wait_until(lock, deadline);
    }
    std::vector<Request> batch;
    for (const size_t position : chosen) {
      const auto request = waiting_.begin() + static_cast<ptrdiff_t>(position - batch.size());
      batch.push_back(std::move(*request));
      waiting_.erase(request);
    }
    has_room_.notify_all();
    return batch;
  }

  void add_thread(std::thread thread) { threads_.push_back(std::move(thread)); }
  runtime::Pace& add_pace() { return paces_.emplace_back(); }

  void close() {
    // A forked child has none of the threads. Their hold on this object keeps it from being
    // destroyed.
    if (getpid() != process_) return;
    std::unique_lock lock(mutex_);
    is_closed_ = true;
    std::vector<std::thread> threads = std::exchange(threads_, {});
    lock.unlock();
    has_work_.notify_all();
    has_room_.notify_all();
    for (runtime::Pace& pace : paces_) pace.stop();
    for (std::thread& thread : threads) {
      // A callback may drop the queue.
      thread.get_id() == std::this_thread::get_id() ? thread.detach() : thread.join();
    }
  }

 private:
  /// Says whether any of the tensors is on a GPU.
  bool check_memory(std::span<const TensorInfo> infos, std::span<const Tensor> tensors,
                    std::string_view role) const {
    runtime::check_count(infos, tensors.size(), role);
    bool is_on_gpu = false;
    for (size_t i = 0; i < tensors.size(); ++i) {
      runtime::check_type(infos[i], tensors[i].dtype(), role);
      if (!tensors[i].data() && tensors[i].size() > 0)
        throw InputError(fmt::format("the {} '{}' has no memory", role, infos[i].name));
      if (tensors[i].device() == Device()) continue;
      if (tensors[i].device() != common_device_) {
        throw InputError(
            fmt::format("the {} '{}' is on {}, where not all of the queue's engines run; give it "
                        "in host memory",
                        role, infos[i].name, name_of(tensors[i].device())));
      }
      is_on_gpu = true;
    }
    return is_on_gpu;
  }

  /// Picks the oldest request and those that can join it. Says whether no more could.
  bool choose(std::vector<size_t>& chosen) const {
    chosen.assign(1, 0);
    int64_t rows = waiting_[0].rows;
    for (size_t i = 1; i < waiting_.size() && rows < most_rows_; ++i) {
      if (!can_join(waiting_[0], waiting_[i]) || rows + waiting_[i].rows > most_rows_) continue;
      chosen.push_back(i);
      rows += waiting_[i].rows;
    }
    return rows == 0 || rows >= most_rows_;
  }

  Engine engine_;
  Device common_device_;
  pid_t process_ = getpid();
  QueueOptions options_;
  int64_t most_rows_;
  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable has_room_;
  std::deque<Request> waiting_;
  std::vector<std::thread> threads_;
  std::deque<runtime::Pace> paces_;  // One for each engine.
  bool is_closed_ = false;
};

Queue::Queue(const std::vector<Engine>& engines, const QueueOptions& options) {
  if (engines.empty() || options.contexts.value_or(1) < 1 || options.capacity < 1 ||
      options.max_batch_size < 0) {
    throw OptionError("a queue needs an engine, a context and room for a request");
  }
  shared_ = std::make_shared<Shared>(engines, options);
  try {
    for (const Engine& engine : engines) {
      check_alike(engines[0], engine);
      const int contexts = options.contexts.value_or(kUsualContexts);
      const int spares = options.contexts || engine.device() == Device() ? 0 : kSpareContexts;
      runtime::Pace& pace = shared_->add_pace();
      for (int i = 0; i < contexts + spares; ++i) {
        shared_->add_thread(std::thread(
            [shared = shared_, worker = Worker(engine), &pace, is_spare = i >= contexts]() mutable {
              while (!is_spare || pace.await_quick()) {
                std::vector<Request> batch = shared->take_batch();
                if (batch.empty()) return;
                worker.serve(batch);
                pace.note_call();
              }
            }));
      }
    }
  } catch (...) {
    close();
    throw;
  }
}

Queue::~Queue() { close(); }

std::future<std::vector<Tensor>> Queue::submit(std::vector<Tensor> inputs,
                                               std::vector<Tensor> outputs) {
  const auto promise = std::make_shared<std::promise<std::vector<Tensor>>>();
  auto future = promise->get_future();
  submit(std::move(inputs), std::move(outputs),
         [promise](std::vector<Tensor> results, const std::exception_ptr& error) {
           error ? promise->set_exception(error) : promise->set_value(std::move(results));
         });
  return future;
}

void Queue::submit(std::vector<Tensor> inputs, std::vector<Tensor> outputs, Callback done) {
  shared_->submit(std::move(inputs), std::move(outputs), std::move(done));
}

void Queue::close() { shared_->close(); }

}  // namespace ingot

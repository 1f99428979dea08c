#include <fmt/format.h>
#include <ingot/error.h>
#include <ingot/queue.h>

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <thread>
#include <utility>

#include "runtime/engine_state.h"
#include "runtime/tensors.h"

namespace ingot {
namespace {

using Clock = std::chrono::steady_clock;

struct Request {
  std::vector<Tensor> inputs;
  Queue::Callback done;
  Clock::time_point deadline;
  /// The first extent of all its inputs, or 0 if they differ, so that it must run alone.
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

/// One context, with the page-locked memory in which it joins requests.
class Worker {
 public:
  explicit Worker(const Engine& engine)
      : engine_(engine), context_(engine.context()), staging_(engine.inputs().size()) {}

  void serve(std::span<Request> batch) {
    if (batch.size() > 1 && serve_together(batch)) return;
    for (Request& request : batch) {
      std::vector<Tensor> outputs;
      std::exception_ptr error;
      try {
        outputs = context_.run(request.inputs);
      } catch (...) {
        error = std::current_exception();
      }
      request.done(std::move(outputs), error);
    }
  }

 private:
  Tensor join(std::span<const Request> batch, size_t input, int64_t rows) {
    const Tensor& first = batch[0].inputs[input];
    const Shape shape = with_rows(first.shape(), rows);
    Tensor& memory = staging_[input];
    if (const size_t bytes = runtime::checked_bytes(first.dtype(), shape);
        !memory.data() || bytes > memory.bytes()) {
      memory = engine_.allocate_host(DType::U8, {static_cast<int64_t>(bytes)});
    }
    char* end = static_cast<char*>(memory.data());
    for (const Request& request : batch) {
      const Tensor& part = request.inputs[input];
      end = std::copy_n(static_cast<const char*>(part.data()), part.bytes(), end);
    }
    return {first.dtype(), shape, memory.data()};
  }

  /// If this fails, the requests run one by one, so that an error reaches only the one at fault.
  bool serve_together(std::span<Request> batch) {
    int64_t rows = 0;
    for (const Request& request : batch) rows += request.rows;
    std::vector<std::vector<Tensor>> results(batch.size());
    try {
      std::vector<Tensor> inputs;
      for (size_t i = 0; i < staging_.size(); ++i) inputs.push_back(join(batch, i, rows));
      const std::vector<Tensor> outputs = context_.run(inputs);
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
  Context context_;
  std::vector<Tensor> staging_;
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
  Shared(const Engine& engine, const QueueOptions& options)
      : inputs_(engine.inputs()),
        options_(options),
        most_rows_(batch_limit(engine, options.max_batch_size)) {}

  void submit(std::vector<Tensor> inputs, Callback done) {
    runtime::check_count(inputs_, inputs.size(), "input");
    for (size_t i = 0; i < inputs.size(); ++i) {
      runtime::check_type(inputs_[i], inputs[i].dtype(), "input");
      runtime::check_shape(inputs_[i], inputs[i].shape());
      if (inputs[i].device() == Device()) continue;
      throw InputError(fmt::format("the input '{}' must be in host memory", inputs_[i].name));
    }
    const int64_t rows = rows_of(inputs);
    std::unique_lock lock(mutex_);
    has_room_.wait(lock, [&] { return is_closed_ || std::ssize(waiting_) < options_.capacity; });
    if (is_closed_) throw Error("the queue is closed");
    waiting_.push_back(
        {std::move(inputs), std::move(done), Clock::now() + options_.max_delay, rows});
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

  void close() {
    std::unique_lock lock(mutex_);
    is_closed_ = true;
    std::vector<std::thread> threads = std::exchange(threads_, {});
    lock.unlock();
    has_work_.notify_all();
    has_room_.notify_all();
    for (std::thread& thread : threads) {
      // A callback may drop the queue.
      thread.get_id() == std::this_thread::get_id() ? thread.detach() : thread.join();
    }
  }

 private:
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

  std::vector<TensorInfo> inputs_;
  QueueOptions options_;
  int64_t most_rows_;
  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable has_room_;
  std::deque<Request> waiting_;
  std::vector<std::thread> threads_;
  bool is_closed_ = false;
};

Queue::Queue(const std::vector<Engine>& engines, const QueueOptions& options) {
  if (engines.empty() || options.contexts < 1 || options.capacity < 1 ||
      options.max_batch_size < 0) {
    throw OptionError("a queue needs an engine, a context and room for a request");
  }
  shared_ = std::make_shared<Shared>(engines[0], options);
  try {
    for (const Engine& engine : engines) {
      check_alike(engines[0], engine);
      for (int i = 0; i < options.contexts; ++i) {
        shared_->add_thread(std::thread([shared = shared_, worker = Worker(engine)]() mutable {
          while (true) {
            std::vector<Request> batch = shared->take_batch();
            if (batch.empty()) return;
            worker.serve(batch);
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

std::future<std::vector<Tensor>> Queue::submit(std::vector<Tensor> inputs) {
  const auto promise = std::make_shared<std::promise<std::vector<Tensor>>>();
  auto future = promise->get_future();
  submit(std::move(inputs),
         [promise](std::vector<Tensor> outputs, const std::exception_ptr& error) {
           error ? promise->set_exception(error) : promise->set_value(std::move(outputs));
         });
  return future;
}

void Queue::submit(std::vector<Tensor> inputs, Callback done) {
  shared_->submit(std::move(inputs), std::move(done));
}

void Queue::close() { shared_->close(); }

}  // namespace ingot

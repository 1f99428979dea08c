#pragma once

#include <ingot/engine.h>

#include <chrono>
#include <functional>
#include <future>
#include <optional>

namespace ingot {

struct QueueOptions {
  /// Contexts for each engine. One's copies overlap another's kernels. By default there are 4, and
  /// on a GPU 8 while more than 4,000 calls end in a second.
  std::optional<int> contexts;
  /// Requests that may wait. With that many, `submit` blocks.
  int capacity = 64;
  /// Requests are joined along their first axis up to this extent, which is right only if the
  /// model treats rows independently. Zero takes the engine's `--max-batch-size`, or else 1.
  int64_t max_batch_size = 0;
  /// How long a request may wait for others to join it.
  std::chrono::microseconds max_delay{1000};
};

/// Runs requests on several contexts of one or more engines of the same model, which may be on
/// different devices. Safe from many threads.
class Queue {
 public:
  /// Is called on one of the queue's threads, with the outputs or an error. Must not throw.
  using Callback = std::function<void(std::vector<Tensor> outputs, std::exception_ptr error)>;

  explicit Queue(const std::vector<Engine>& engines, const QueueOptions& options = {});
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue();

  /// Takes tensors on the host, or on the device that all the engines share. They must stay as they
  /// are until the result is there. Throws InputError at once for an input that does not suit.
  /// A request that brings its own `outputs` is not joined with others.
  std::future<std::vector<Tensor>> submit(std::vector<Tensor> inputs,
                                          std::vector<Tensor> outputs = {});
  void submit(std::vector<Tensor> inputs, std::vector<Tensor> outputs, Callback done);

  /// Finishes what was submitted, and takes no more.
  void close();

 private:
  class Shared;
  std::shared_ptr<Shared> shared_;
};

}  // namespace ingot

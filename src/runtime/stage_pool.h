#pragma once

#include <ingot/tensor.h>

#include <algorithm>
#include <bit>
#include <mutex>
#include <unordered_map>
#include <utility>

namespace ingot::runtime {

/// Memory for the tensors between stages, or for results. It serves one stream, and must outlive
/// that one's work. A block can be handed out again while kernels still read it, since the stream
/// keeps their order. One that became a call's result may come back from any thread.
class StagePool {
 public:
  /// `make(size)` gives a new block, and must be alike in all calls.
  template <class Make>
  std::shared_ptr<void> allocate(size_t bytes, const Make& make) {
    // Four sizes to a power of two.
    const size_t step = std::max<size_t>(std::bit_floor(bytes) / 4, 256);
    const size_t size = (bytes + step - 1) / step * step;
    std::shared_ptr<Shelf>& shelf = shelves_[size];
    if (!shelf) shelf = std::make_shared<Shelf>();
    const std::scoped_lock lock(shelf->mutex);
    if (std::exchange(shelf->last_used, call_) != call_) shelf->taken = 0;
    shelf->most_taken = std::max(shelf->most_taken, ++shelf->taken);
    if (shelf->blocks.empty()) shelf->blocks.push_back(make(size));
    std::shared_ptr<void> block = std::move(shelf->blocks.back());
    shelf->blocks.pop_back();
    return {block.get(), [shelf, block](void*) {
              const std::scoped_lock returning(shelf->mutex);
              if (shelf->blocks.size() < shelf->most_taken) shelf->blocks.push_back(block);
            }};
  }

  /// Keeps host memory that queued work may touch.
  Tensor hold(Tensor on_host) { return held_.emplace_back(std::move(on_host)); }

  void start_call() { ++call_; }
  /// Whether so many calls were queued without a wait that memory may pile up.
  bool is_overdue() const { return call_ > settled_call_ + kMostQueuedCalls; }

  /// For when the stream is idle. Frees the sizes that recent calls did without.
  void settle() {
    held_.clear();
    if (std::exchange(settled_call_, call_) == call_) return;
    std::erase_if(shelves_, [&](const auto& entry) {
      return entry.second->last_used + kRecentCalls < call_;
    });
  }

 private:
  static constexpr size_t kRecentCalls = 8;
  static constexpr size_t kMostQueuedCalls = 64;

  struct Shelf {
    std::vector<std::shared_ptr<void>> blocks;
    size_t last_used = 0;
    size_t taken = 0;       // In that call.
    size_t most_taken = 0;  // In any one. No more are kept.
    std::mutex mutex;
  };
  std::unordered_map<size_t, std::shared_ptr<Shelf>> shelves_;
  std::vector<Tensor> held_;
  size_t call_ = 0;
  size_t settled_call_ = 0;
};

}  // namespace ingot::runtime

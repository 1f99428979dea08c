#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>

namespace ingot::runtime {

/// Tells whether an engine's calls end so often that the host's share of each matters. More
/// contexts then hide that share, whereas longer calls would only crowd each other out of the
/// GPU's cache. Safe from many threads.
class Pace {
 public:
  void note_call() {
    const std::scoped_lock lock(mutex_);
    if (++calls_ % kWindow != 0) return;
    const Clock::time_point now = Clock::now();
    is_quick_ = now - window_start_ < kWindow * kLongestGap;
    window_start_ = now;
    if (is_quick_) changed_.notify_all();
  }

  /// False once it is stopped.
  bool await_quick() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return is_quick_ || is_stopped_; });
    return !is_stopped_;
  }

  void stop() {
    const std::scoped_lock lock(mutex_);
    is_stopped_ = true;
    changed_.notify_all();
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr int64_t kWindow = 32;
  static constexpr std::chrono::microseconds kLongestGap{250};

  std::mutex mutex_;
  std::condition_variable changed_;
  int64_t calls_ = 0;
  Clock::time_point window_start_ = Clock::now();
  bool is_quick_ = false;
  bool is_stopped_ = false;
};

}  // namespace ingot::runtime

#pragma once

#include <sched.h>

#include <array>
#include <atomic>
#include <chrono>

#include "support/thread_pool.h"

namespace ingot {

/// In a virtual machine the kernel takes idle CPUs for busy ones, and wakes a thread on its
/// waker's. A whole pool can thus share one CPU for many milliseconds. This keeps its threads
/// apart, and leaves each free to move whenever it is awake.
class Seating {
 public:
  /// Notes the CPU of a thread that offers work.
  void note_caller() { note(0); }
  /// Moves this thread to a vacant CPU, if it shares one with the caller or an earlier worker.
  void keep_apart(int worker, std::chrono::steady_clock::time_point& last_move);

 private:
  int note(int seat);

  // One more than the CPU of the caller and of each worker, or 0 where that is unknown.
  std::array<std::atomic<int16_t>, kMaxThreads + 1> seats_{};
};

/// Holds this thread on one CPU for its lifetime, if the thread may use that CPU.
class Pin {
 public:
  explicit Pin(int cpu);
  Pin(const Pin&) = delete;
  Pin& operator=(const Pin&) = delete;
  ~Pin();

 private:
  cpu_set_t allowed_{};
  cpu_set_t only_{};
  bool holds_ = false;
};

}  // namespace ingot

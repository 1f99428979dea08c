#pragma once

#include <exception>
#include <functional>

namespace ingot::runtime {

/// While it lives, long work on this thread calls `poll` between its steps. To stop, `poll` throws.
class InterruptionScope {
 public:
  explicit InterruptionScope(std::function<void()> poll);
  InterruptionScope(const InterruptionScope&) = delete;
  InterruptionScope& operator=(const InterruptionScope&) = delete;
  ~InterruptionScope();

  /// Polls the thread's innermost scope, if it has one.
  static void check();

 private:
  std::function<void()> poll_;
  std::exception_ptr thrown_;  // Thrown again at each check, in case a step swallows it.
  InterruptionScope* outer_;
};

}  // namespace ingot::runtime

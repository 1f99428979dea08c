#pragma once

#include <cstdint>
#include <type_traits>

namespace ingot {

constexpr int kMaxThreads = 256;

/// How many threads the process may keep busy, given its affinity and its container's CPU limit.
int available_threads();

namespace detail {
using TaskFunction = void (*)(const void* body, int64_t task, int slot);
void run_tasks(int64_t count, int threads, TaskFunction function, const void* body);
}  // namespace detail

/// Calls `body(task)` or `body(task, slot)` for each task in [0, count), on the caller and on idle
/// workers of the process's pool: `threads` at most, where 0 means all that are available. Calls
/// that overlap have different slots, all below `threads`. Neighbouring tasks tend to share a
/// thread.
///
/// Safe from many threads, from inside a task and after `fork`. The first exception cancels the
/// tasks that have not begun, and is thrown again here.
template <class Body>
void parallel_for(int64_t count, int threads, const Body& body) {
  const detail::TaskFunction function = [](const void* erased, int64_t task,
                                           [[maybe_unused]] int slot) {
    if constexpr (std::is_invocable_v<const Body&, int64_t, int>) {
      (*static_cast<const Body*>(erased))(task, slot);
    } else {
      (*static_cast<const Body*>(erased))(task);
    }
  };
  detail::run_tasks(count, threads, function, &body);
}

}  // namespace ingot

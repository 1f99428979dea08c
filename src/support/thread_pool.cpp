#include "support/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cmath>
#include <exception>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <string>
#include <system_error>
#include <thread>

#include "support/seating.h"

#include "support/serial_scope.h"

namespace ingot {
namespace {

constexpr int kMaxRanges = 64;
// Long enough to bridge the gap between two kernels, and short against that between two requests.
constexpr std::chrono::microseconds kSpinTime{1000};

thread_local int serial_scopes = 0;

/// The CPUs' worth of time that one control group grants, in either version of the interface.
double quota_of(const std::filesystem::path& group) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : kMaxThreads;
}

int container_limit() {
  double limit = kMaxThreads;
  std::ifstream groups("/proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string path;
  while (std::getline(groups, id, ':') && std::getline(groups, controllers, ':') &&
         std::getline(groups, path)) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) {
      continue;
    }
    std::filesystem::path group = std::filesystem::path("/sys/fs/cgroup") / controllers;
    limit = std::min(limit, quota_of(group));
    for (const auto& part : std::filesystem::path(path).relative_path()) {
      limit = std::min(limit, quota_of(group /= part));
    }
  }
  return static_cast<int>(std::ceil(limit));
}

/// Whether `done` came true within the spin time.
template <class Done>
bool spin_until(const Done& done) {
  for (std::chrono::steady_clock::time_point deadline{};;) {
    for (int i = 0; i < 256; ++i) {
      if (done()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
    const auto now = std::chrono::steady_clock::now();
    if (deadline == decltype(deadline){}) deadline = now + kSpinTime;
    if (now > deadline) return false;
    std::this_thread::yield();  // The thread that we wait for may need this core.
  }
}

/// Each thread works through a range of its own, and then helps with the others'.
class Job {
 public:
  Job(int64_t count, int threads, detail::TaskFunction function, const void* body)
      : function_(function), body_(body), range_count_(std::min(threads, kMaxRanges)) {
    for (int i = 0; i < range_count_; ++i) {
      ranges_[i].next = count * i / range_count_;
      ranges_[i].end = count * (i + 1) / range_count_;
    }
  }

  void work(int slot) noexcept {
    try {
      for (int i = 0; i < range_count_; ++i) drain(ranges_[(slot + i) % range_count_], slot);
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  struct alignas(64) Range {
    int64_t next;
    int64_t end;
  };

  void drain(Range& range, int slot) {
    const std::atomic_ref next(range.next);
    while (next.load(std::memory_order_relaxed) < range.end &&
           !failed_.load(std::memory_order_relaxed)) {
      const int64_t task = next.fetch_add(1, std::memory_order_relaxed);
      if (task < range.end) function_(body_, task, slot);
    }
  }

  detail::TaskFunction function_;
  const void* body_;
  int range_count_;
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
  std::array<Range, kMaxRanges> ranges_;
};

/// A thread that one caller at a time may hire. An offer that it has not yet taken up can be
/// withdrawn, so a caller never waits for a worker that is asleep or has no core.
class alignas(64) Worker {
 public:
  bool offer(Job& job, int slot) {
    State idle = State::Idle;
    if (!state_.compare_exchange_strong(idle, State::Hired)) return false;
    job_ = &job;
    slot_ = slot;
    state_ = State::Offered;
    if (worker_sleeps_) state_.notify_all();
    return true;
  }

  void dismiss() {
    State offered = State::Offered;
    if (state_.compare_exchange_strong(offered, State::Idle)) return;
    while (!spin_for(State::Finished)) sleep_unless(State::Finished, caller_sleeps_);
    state_.store(State::Idle, std::memory_order_release);
  }

  [[noreturn]] void serve(Seating& seating, int index) {
    for (std::chrono::steady_clock::time_point last_move{};;) {
      seating.keep_apart(index, last_move);
      while (!spin_for(State::Offered)) {
        seating.keep_apart(index, last_move);
        {
          const Pin stay(sched_getcpu());
          sleep_unless(State::Offered, worker_sleeps_);
        }
        seating.keep_apart(index, last_move);
      }
      State offered = State::Offered;
      if (!state_.compare_exchange_strong(offered, State::Working)) continue;
      job_->work(slot_);
      state_ = State::Finished;
      if (caller_sleeps_) state_.notify_all();
    }
  }

 private:
  enum class State : int { Idle, Hired, Offered, Working, Finished };

  bool spin_for(State wanted) const {
    return spin_until([&] { return state_.load(std::memory_order_acquire) == wanted; });
  }

  /// Until the state changes.
  void sleep_unless(State wanted, std::atomic<bool>& sleeps) {
    sleeps = true;
    if (const State seen = state_; seen != wanted) state_.wait(seen);
    sleeps = false;
  }

  std::atomic<State> state_ = State::Idle;
  std::atomic<bool> worker_sleeps_ = false;
  std::atomic<bool> caller_sleeps_ = false;
  Job* job_ = nullptr;
  int slot_ = 0;
};

class Pool {
 public:
  /// Never destroyed, since its threads outlive `main`. A forked child has none of those threads,
  /// so it starts a pool of its own.
  static Pool& instance() {
    static Pool* pool = [] {
      pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
      return new Pool;
    }();
    return *pool;
  }

  void run(Job& job, int threads) {
    if (size_ < threads - 1) grow(threads - 1);
    seating_.note_caller();
    std::array<Worker*, kMaxThreads> hired;
    int count = 0;
    for (int i = 0, size = size_; i < size && count < threads - 1; ++i) {
      if (workers_[i].offer(job, count + 1)) hired[count++] = &workers_[i];
    }
    job.work(0);
    for (int i = 0; i < count; ++i) hired[i]->dismiss();
  }

 private:
  void grow(int size) {
    const std::scoped_lock lock(growing_);
    try {
      for (; size_ < size; ++size_) {
        std::thread(&Worker::serve, &workers_[size_], std::ref(seating_), size_.load()).detach();
      }
    } catch (const std::system_error&) {
      // The process may start no more threads. Those that exist do the work.
    }
  }

  std::array<Worker, kMaxThreads> workers_;
  std::atomic<int> size_ = 0;
  std::mutex growing_;
  alignas(64) Seating seating_;
};

}  // namespace

SerialScope::SerialScope() { ++serial_scopes; }
SerialScope::~SerialScope() { --serial_scopes; }

int available_threads() {
  static const int limit = container_limit();
  cpu_set_t allowed;
  const int cpus = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                       ? CPU_COUNT(&allowed)
                       : static_cast<int>(std::thread::hardware_concurrency());
  return std::clamp(cpus, 1, limit);
}

void detail::run_tasks(int64_t count, int threads, TaskFunction function, const void* body) {
  if (threads <= 0) threads = available_threads();
  threads = static_cast<int>(std::min<int64_t>({threads, count, kMaxThreads}));
  if (threads <= 1 || serial_scopes > 0) {
    for (int64_t task = 0; task < count; ++task) function(body, task, 0);
    return;
  }
  Job job(count, threads, function, body);
  Pool::instance().run(job, threads);
  job.rethrow();
}

}  // namespace ingot

#include "support/thread_pool.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <stdexcept>
#include <thread>
#include <vector>

namespace ingot {
namespace {

/// Returns only if two tasks run at the same time.
void meet() {
  std::atomic<int> arrived = 0;
  parallel_for(2, 2, [&](int64_t) {
    for (++arrived; arrived < 2;) std::this_thread::yield();
  });
}

TEST(ThreadPool, RunsEachTaskOnceInASlotOfItsOwn) {
  std::vector<std::atomic<int>> runs(1000);
  std::array<std::atomic<int>, 4> users{};
  parallel_for(1000, 4, [&](int64_t task, int slot) {
    EXPECT_EQ(users.at(slot)++, 0);
    ++runs[task];
    --users.at(slot);
  });
  for (const std::atomic<int>& count : runs) EXPECT_EQ(count, 1);
}

TEST(ThreadPool, NestsAndServesManyCallers) {
  std::atomic<int> total = 0;
  std::vector<std::jthread> callers;
  for (int i = 0; i < 4; ++i) {
    callers.emplace_back([&] {
      parallel_for(50, 3, [&](int64_t) { parallel_for(20, 3, [&](int64_t) { ++total; }); });
    });
  }
  callers.clear();
  EXPECT_EQ(total, 4 * 50 * 20);
}

TEST(ThreadPool, CarriesAnExceptionToTheCaller) {
  const auto fail_at_the_end = [](int64_t task) {
    if (task == 99) throw std::range_error("task 99");
  };
  EXPECT_THROW(parallel_for(100, 3, fail_at_the_end), std::range_error);
  meet();
}

TEST(ThreadPool, WorksInAForkedChild) {
  meet();
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    meet();
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(ThreadPool, TasksMayUseEveryCpuAfterTheWorkersHaveSlept) {
  const int cpus = available_threads();
  for (int round = 0; round < 3; ++round) {
    parallel_for(8, 4, [&](int64_t) {
      EXPECT_EQ(available_threads(), cpus);
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    });
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

}  // namespace
}  // namespace ingot

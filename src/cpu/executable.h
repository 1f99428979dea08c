#pragma once

#include "cpu/normalize.h"
#include "cpu/step.h"
#include "cpu/weights.h"
#include "plan/backend.h"

namespace ingot::cpu {

/// An executable's steps for one set of shapes. They refer to the executable, which must be alive
/// whenever they run.
struct BoundPlan {
  std::vector<std::unique_ptr<Step>> steps;
  plan::ArenaLayout arena;
  size_t scratch_bytes = 0;  // For each thread.
  size_t shared_bytes = 0;
};

class Executable final : public plan::Executable {
 public:
  Executable(plan::Schedule schedule, ir::Bindings hints, int threads, WeightStore& store);

  const plan::Schedule& schedule() const override { return schedule_; }
  size_t kernel_count() const override { return normalized_.sources.size(); }

  int threads() const { return threads_; }
  /// The group of `schedule()` that a step belongs to.
  int group_of(size_t step) const { return normalized_.sources[step]; }
  BoundPlan bind(ir::Bindings bindings) const;
  /// Sets the address of each buffer.
  void locate_buffers(const BoundPlan& bound, const plan::Arguments& arguments, std::byte* arena,
                      std::vector<void*>& buffers) const;

 private:
  plan::Schedule schedule_;
  NormalizedSchedule normalized_;
  int threads_;
  std::vector<std::shared_ptr<void>> constants_;  // By buffer.
  std::vector<std::optional<Weights>> weights_;   // By step.
};

}  // namespace ingot::cpu

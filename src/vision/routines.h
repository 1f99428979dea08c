#pragma once

#include <ingot/engine.h>

#include "ir/graph.h"
#include "plan/backend.h"
#include "vision/pool.h"

namespace ingot::vision {

/// A graph with one output, which runs before or after the network for pictures of any size.
struct Routine {
  /// Equal for routines that build the same graph.
  std::string name;
  /// The sizes that it is tuned for, none of them 1.
  std::vector<int64_t> usual_sizes;
  std::function<ir::Graph(std::span<const ir::Dim> sizes)> build;
};

/// Tensors on a device that keep their memory from one call to the next.
class Slots {
 public:
  explicit Slots(plan::Backend& backend) : backend_(backend) {}

  bool holds(size_t slot, size_t bytes) const;
  /// Uninitialised. Unless the slot `holds` it, no queued work may be using the slot.
  Tensor take(size_t slot, DType dtype, Shape shape);

 private:
  plan::Backend& backend_;
  std::vector<Tensor> blocks_;
};

/// Compiles routines for an engine's device, each once, and runs them. Safe from many threads.
class Routines {
 public:
  /// Calls that may be in flight on a GPU. They suffice to keep it busy during copies.
  static constexpr size_t kGpuLanes = 4;

  explicit Routines(plan::Backend& backend);

  void prepare(const Routine& routine) { plan_for(routine, routine.usual_sizes); }
  /// Queues the routine. Inputs in host memory go through `slots`, and must live until the stream
  /// has been waited for.
  void launch(const Routine& routine, std::span<const int64_t> sizes,
              std::span<const Tensor> inputs, void* output, plan::Stream& stream, Slots& slots);
  /// Gives the output in host memory.
  Tensor run(const Routine& routine, std::span<const int64_t> sizes,
             std::span<const Tensor> inputs);

 private:
  struct Plan {
    std::shared_ptr<ir::Symbols> symbols;
    ir::Value output;
    std::shared_ptr<const plan::Executable> executable;
  };
  struct Lane {
    Slots slots;
    std::unique_ptr<plan::Stream> stream;  // Last, since its destruction waits.
  };

  Plan compile(const Routine& routine, std::span<const int64_t> sizes) const;
  const Plan& plan_for(const Routine& routine, std::span<const int64_t> sizes);

  plan::Backend& backend_;
  std::mutex mutex_;
  std::multimap<std::string, Plan> plans_;
  Pool<Lane> lanes_;
};

/// Keeps the latest of some tables that follow from a key, since pictures often come in one size.
template <class Key>
class LatestTables {
 public:
  template <class Make>
  std::vector<Tensor> get(const Key& key, const Make& make) {
    if (const std::scoped_lock lock(mutex_); key_ == key) return tables_;
    std::vector<Tensor> tables = make();
    const std::scoped_lock lock(mutex_);
    key_ = key;
    return tables_ = std::move(tables);
  }

 private:
  std::mutex mutex_;
  std::optional<Key> key_;
  std::vector<Tensor> tables_;
};

}  // namespace ingot::vision

#pragma once

#include "cuda/store.h"

namespace ingot::cuda {

/// Where a schedule's buffers are for one call.
struct Memory {
  const plan::Schedule& schedule;
  const plan::ArenaLayout& layout;
  void* arena = nullptr;
  plan::Arguments arguments;
  void* scratch = nullptr;
};

/// A kernel bound to sizes and addresses. It refers to the loaded kernel.
class Launch {
 public:
  Launch(const LoadedKernel& loaded, const Memory& memory, const LaunchHeader& header);

  /// Takes new addresses for the inputs and outputs. Returns whether any that it uses has changed.
  bool rebind(const Memory& memory);
  /// With `overlap` it may start while the stream's previous kernel runs.
  void run(CUstream stream, bool overlap) const;
  /// Points into this object.
  CUDA_KERNEL_NODE_PARAMS node_parameters() const;

 private:
  const LoadedKernel* loaded_;
  unsigned blocks_;
  std::vector<std::byte> parameters_;
  std::vector<void*> map_addresses_;
  mutable void* argument_ = nullptr;
};

/// For each launch, the earlier ones that must end first.
using Dependencies = std::vector<std::vector<int>>;

Dependencies in_sequence(size_t launches);
/// Only what data and reused memory demand, so that independent branches run side by side.
Dependencies by_hazards(const plan::Schedule& schedule, const plan::ArenaLayout& layout,
                        ir::Bindings bindings);

/// Launches as one CUDA graph.
class Graph {
 public:
  Graph(const Context& context, std::span<const Launch> launches, const Dependencies& dependencies,
        bool overlap);

  void update(size_t index, const Launch& launch);
  void run(CUstream stream) const;

 private:
  std::shared_ptr<CUgraph_st> graph_;
  std::shared_ptr<CUgraphExec_st> instance_;
  std::vector<CUgraphNode> nodes_;
};

/// Measures the work between two points of a stream.
class Timer {
 public:
  explicit Timer(const Context& context);
  double milliseconds(CUstream stream, const std::function<void()>& enqueue) const;

 private:
  std::array<std::shared_ptr<CUevent_st>, 2> events_;
};

}  // namespace ingot::cuda

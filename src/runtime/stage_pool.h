#pragma once

#include <bit>
#include <unordered_map>

#include "plan/backend.h"

namespace ingot::runtime {

/// Memory for the tensors between stages, used by one stream at a time. A block can be handed out
/// again while kernels still read it, since the stream runs its work in order.
class StagePool {
 public:
  std::shared_ptr<void> allocate(plan::Backend& backend, size_t bytes) {
    // Four sizes to a power of two.
    const size_t step = std::max<size_t>(std::bit_floor(bytes) / 4, 256);
    const size_t size = (bytes + step - 1) / step * step;
    Shelf& shelf = shelves_[size];
    shelf.last_used = call_;
    if (shelf.blocks.empty()) shelf.blocks.push_back(backend.allocate(size));
    std::shared_ptr<void> block = std::move(shelf.blocks.back());
    shelf.blocks.pop_back();
    return {block.get(), [&shelf, block](void*) { shelf.blocks.push_back(block); }};
  }

  /// Frees the sizes that recent calls did without. All blocks must be back, and the stream idle.
  void end_call() {
    constexpr size_t kRecentCalls = 8;
    ++call_;
    std::erase_if(shelves_,
                  [&](const auto& entry) { return entry.second.last_used + kRecentCalls < call_; });
  }

 private:
  struct Shelf {
    std::vector<std::shared_ptr<void>> blocks;
    size_t last_used = 0;
  };
  std::unordered_map<size_t, Shelf> shelves_;
  size_t call_ = 0;
};

}  // namespace ingot::runtime

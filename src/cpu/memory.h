#pragma once

#include <cstddef>
#include <memory>

namespace ingot::cpu {

/// Uninitialised memory that starts on a cache line and, if large, lies in huge pages. Throws
/// OutOfMemory.
std::shared_ptr<std::byte> allocate_memory(size_t bytes);

/// Cuts long-lived blocks from large ones, so that those of middling size get huge pages too.
class Slabs {
 public:
  std::shared_ptr<std::byte> allocate(size_t bytes);

 private:
  std::weak_ptr<std::byte> slab_;
  size_t used_ = 0;
};

}  // namespace ingot::cpu

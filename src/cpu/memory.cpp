#include "cpu/memory.h"

#include <fmt/format.h>
#include <ingot/error.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

namespace ingot::cpu {
namespace {

constexpr size_t kCacheLine = 64;
constexpr size_t kHugePage = size_t{2} << 20;

size_t whole_lines(size_t bytes) { return (bytes + kCacheLine - 1) / kCacheLine * kCacheLine; }

}  // namespace

std::shared_ptr<std::byte> allocate_memory(size_t bytes) {
  if (bytes < kHugePage) {
    if (void* data = std::aligned_alloc(kCacheLine, whole_lines(std::max<size_t>(bytes, 1)))) {
      return {static_cast<std::byte*>(data), std::free};
    }
  } else {
    const size_t mapped = bytes + kHugePage;
    void* base = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base != MAP_FAILED) {
      void* data = base;
      size_t space = mapped;
      std::align(kHugePage, bytes, data, space);
      madvise(data, bytes, MADV_HUGEPAGE);
      return {static_cast<std::byte*>(data), [=](std::byte*) { munmap(base, mapped); }};
    }
  }
  throw OutOfMemory(fmt::format("cannot allocate {} bytes of host memory", bytes));
}

std::shared_ptr<std::byte> Slabs::allocate(size_t bytes) {
  constexpr size_t kSmallest = size_t{64} << 10;
  constexpr size_t kSlabBytes = size_t{64} << 20;
  if (bytes < kSmallest || bytes > kSlabBytes / 4) return allocate_memory(bytes);
  std::shared_ptr<std::byte> slab = slab_.lock();
  if (!slab || used_ + bytes > kSlabBytes) {
    slab_ = slab = allocate_memory(kSlabBytes);
    used_ = 0;
  }
  std::byte* data = slab.get() + used_;
  used_ += whole_lines(bytes);
  return {slab, data};
}

}  // namespace ingot::cpu

#pragma once

#include <cstddef>

/// Copies on up to `threads` threads, since one core moves far less than a bus does.
namespace ingot {

void copy_on_host(void* to, const void* from, size_t bytes, int threads);

/// Leaves the copy in main memory and not in the caches, from which a GPU reads more slowly. `to`
/// is aligned to 64 bytes.
void copy_for_device(void* to, const void* from, size_t bytes, int threads);

/// Makes the system give this memory its pages, and spoils its content.
void touch_pages(void* memory, size_t bytes, int threads);

void evict_from_caches(const void* memory, size_t bytes, int threads);

}  // namespace ingot

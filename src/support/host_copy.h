#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "support/thread_pool.h"

namespace ingot {

/// A memcpy on up to `threads` threads, since one core moves far less than a bus does.
inline void copy_on_host(void* to, const void* from, size_t bytes, int threads) {
  constexpr size_t kShare = size_t{128} << 10;
  parallel_for(static_cast<int64_t>((bytes + kShare - 1) / kShare), threads, [&](int64_t share) {
    const size_t at = share * kShare;
    std::memcpy(static_cast<std::byte*>(to) + at, static_cast<const std::byte*>(from) + at,
                std::min(kShare, bytes - at));
  });
}

}  // namespace ingot

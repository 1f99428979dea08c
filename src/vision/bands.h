#pragma once

#include <algorithm>

#include "support/thread_pool.h"

namespace ingot::vision {

/// Calls `body(first, end)` for a few bands that cover `rows`, on up to `threads` threads.
template <class Body>
void for_each_band(int rows, int threads, const Body& body) {
  constexpr int kFewestRows = 16;
  const int64_t bands = std::clamp(rows / kFewestRows, 1, threads);
  parallel_for(bands, threads, [&](int64_t band) {
    body(static_cast<int>(rows * band / bands), static_cast<int>(rows * (band + 1) / bands));
  });
}

}  // namespace ingot::vision

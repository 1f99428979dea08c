#include "support/host_copy.h"

#include <algorithm>
#include <cstring>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include "support/thread_pool.h"

namespace ingot {
namespace {

constexpr size_t kShare = size_t{16} << 10;
constexpr size_t kPage = size_t{4} << 10;
/// More would fill the bus no better, and each may have to be woken.
constexpr int kMostThreads = 8;

void copy_past_caches(std::byte* to, const std::byte* from, size_t bytes) {
  size_t at = 0;
#if defined(__x86_64__)
  for (; at + sizeof(__m128i) <= bytes; at += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
  }
  _mm_sfence();
#endif
  std::memcpy(to + at, from + at, bytes - at);
}

template <class Copy>
void copy_in_shares(void* to, const void* from, size_t bytes, int threads, const Copy& copy) {
  static const int available = available_threads();
  const auto shares = static_cast<int64_t>((bytes + kShare - 1) / kShare);
  parallel_for(shares, std::min(threads > 0 ? threads : available, kMostThreads),
               [&](int64_t share) {
                 const size_t at = share * kShare;
                 copy(static_cast<std::byte*>(to) + at, static_cast<const std::byte*>(from) + at,
                      std::min(kShare, bytes - at));
               });
}

}  // namespace

void copy_on_host(void* to, const void* from, size_t bytes, int threads) {
  copy_in_shares(to, from, bytes, threads, std::memcpy);
}

void copy_for_device(void* to, const void* from, size_t bytes, int threads) {
  copy_in_shares(to, from, bytes, threads, copy_past_caches);
}

void touch_pages(void* memory, size_t bytes, int threads) {
  copy_in_shares(memory, memory, bytes, threads, [](std::byte* to, const std::byte*, size_t count) {
    for (size_t at = 0; at < count; at += kPage) to[at] = {};
  });
}

}  // namespace ingot

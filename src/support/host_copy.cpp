#include "support/host_copy.h"

#include <algorithm>
#include <cstring>

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#endif

#include "support/thread_pool.h"

namespace ingot {
namespace {

constexpr size_t kShare = size_t{16} << 10;
constexpr size_t kPage = size_t{4} << 10;
/// More would fill the bus no better, and each may have to be woken.
constexpr int kMostThreads = 12;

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

#if defined(__x86_64__)
[[gnu::target("clflushopt")]] void evict_lines(const std::byte* memory, size_t bytes) {
  constexpr size_t kLine = 64;
  for (size_t at = 0; at < bytes; at += kLine) _mm_clflushopt(const_cast<std::byte*>(memory + at));
}

bool can_evict() {
  static const bool can = [] {
    unsigned unused = 0;
    unsigned features = 0;
    __get_cpuid_count(7, 0, &unused, &features, &unused, &unused);
    return (features & bit_CLFLUSHOPT) != 0;
  }();
  return can;
}
#else
void evict_lines(const std::byte* /*memory*/, size_t /*bytes*/) {}
bool can_evict() { return false; }
#endif

/// Calls `work(offset, count)` for each share.
template <class Work>
void in_shares(size_t bytes, int threads, const Work& work) {
  static const int available = available_threads();
  const auto shares = static_cast<int64_t>((bytes + kShare - 1) / kShare);
  parallel_for(shares, std::min(threads > 0 ? threads : available, kMostThreads),
               [&](int64_t share) {
                 const size_t at = share * kShare;
                 work(at, std::min(kShare, bytes - at));
               });
}

}  // namespace

void copy_on_host(void* to, const void* from, size_t bytes, int threads) {
  in_shares(bytes, threads, [&](size_t at, size_t count) {
    std::memcpy(static_cast<std::byte*>(to) + at, static_cast<const std::byte*>(from) + at, count);
  });
}

void copy_for_device(void* to, const void* from, size_t bytes, int threads) {
  in_shares(bytes, threads, [&](size_t at, size_t count) {
    copy_past_caches(static_cast<std::byte*>(to) + at, static_cast<const std::byte*>(from) + at,
                     count);
  });
}

void touch_pages(void* memory, size_t bytes, int threads) {
  in_shares(bytes, threads, [&](size_t at, size_t count) {
    for (size_t i = 0; i < count; i += kPage) static_cast<std::byte*>(memory)[at + i] = {};
  });
}

void evict_from_caches(const void* memory, size_t bytes, int threads) {
  if (!can_evict()) return;
  in_shares(bytes, threads, [&](size_t at, size_t count) {
    evict_lines(static_cast<const std::byte*>(memory) + at, count);
  });
}

}  // namespace ingot

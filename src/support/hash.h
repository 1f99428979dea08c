#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace ingot {

/// XXH3 of a block of memory. Stable across processes and releases.
uint64_t hash_bytes(const void* data, size_t size, uint64_t seed = 0);

inline uint64_t hash_text(std::string_view text, uint64_t seed = 0) {
  return hash_bytes(text.data(), text.size(), seed);
}

/// Folds one more word into a hash. The order of the words matters.
inline uint64_t hash_mix(uint64_t seed, uint64_t word) {
  return hash_bytes(&word, sizeof word, seed);
}

}  // namespace ingot

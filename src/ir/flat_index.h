#pragma once

#include <cstdint>
#include <stdexcept>
#include <utility>
#include <vector>

#include "ir/node.h"

namespace ingot::ir {

/// Numbers nodes, or their fingerprints, in the order in which they are added. A look-up touches
/// one cache line, where a standard map's touches three, and in a large graph each is a miss.
class FlatIndex {
 public:
  /// False if the key has a number already.
  bool add(uint64_t key) {
    if (2 * count_ >= std::ssize(entries_)) grow();
    Entry& entry = entries_[place_of(key)];
    if (entry.number >= 0) return false;
    entry = {key, count_++};
    return true;
  }
  bool contains(uint64_t key) const { return entries_[place_of(key)].number >= 0; }
  int at(uint64_t key) const {
    const int number = entries_[place_of(key)].number;
    if (number < 0) throw std::out_of_range("a node is not in the graph");
    return number;
  }

  bool add(const Node* node) { return add(reinterpret_cast<uintptr_t>(node)); }
  bool contains(const Node* node) const { return contains(reinterpret_cast<uintptr_t>(node)); }
  int at(const Node* node) const { return at(reinterpret_cast<uintptr_t>(node)); }

 private:
  struct Entry {
    uint64_t key = 0;
    int number = -1;
  };

  size_t place_of(uint64_t key) const {
    constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
    size_t place = (key * kGoldenRatio) >> (64 - bits_);
    while (entries_[place].number >= 0 && entries_[place].key != key) {
      place = (place + 1) & (entries_.size() - 1);
    }
    return place;
  }

  void grow() {
    for (const Entry& entry : std::exchange(entries_, std::vector<Entry>(size_t{1} << ++bits_))) {
      if (entry.number >= 0) entries_[place_of(entry.key)] = entry;
    }
  }

  int bits_ = 4;
  std::vector<Entry> entries_ = std::vector<Entry>(size_t{1} << bits_);
  int count_ = 0;
};

}  // namespace ingot::ir

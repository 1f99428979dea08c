#pragma once

#include <functional>

#include "ir/dim.h"

/// Reasoning about guards over whole ranges of shapes.
namespace ingot::ir {

using Guard = Symbols::Guard;

struct Interval {
  int64_t low = 0;
  int64_t high = 0;  // Included.
};

/// The dim, with `terms[i]` in place of symbol i.
Dim substitute(const Dim& dim, std::span<const Dim> terms);

Guard negation(const Guard& guard);
/// Whether the guard holds wherever each symbol lies in its interval. May err toward no.
bool always_holds(const Guard& guard, std::span<const Interval> box);

/// Equations, by which later dims are simplified: once a == b is known, a * c - b * c is 0.
class Equations {
 public:
  Dim simplify(const Dim& dim) const;
  /// Takes note that a simplified dim is zero.
  void add(const Dim& zero);

 private:
  std::vector<std::pair<uint64_t, Dim>> replacements_;  // By the hash of an atom.
};

/// Moves `point`, at which all guards but the last hold, to where that one holds too. It stays in
/// the box, and near `wanted`. False if there is no such place, or none was found in `steps`,
/// which counts down.
bool satisfy(std::span<const Guard> guards, std::span<const Interval> box, Bindings wanted,
             std::vector<int64_t>& point, int64_t& steps);

}  // namespace ingot::ir

#pragma once

#include "ir/bounds.h"
#include "ir/derivations.h"

/// Finding shapes that pass guards.
namespace ingot::ir {

/// The dim, with `terms[i]` in place of symbol i.
Dim substitute(const Dim& dim, std::span<const Dim> terms);
Derivation substitute(const Derivation& derivation, std::span<const Dim> terms);

Guard negation(const Guard& guard);
/// Encloses a derived symbol's values.
Bounds bounds_of(const Derivation& derivation, Box box);

/// Equations, by which later dims are simplified: once a == b is known, a * c - b * c is 0.
class Equations {
 public:
  Dim simplify(const Dim& dim) const;
  /// Takes note that a simplified dim is zero.
  void add(const Dim& zero);

 private:
  std::vector<std::pair<uint64_t, Dim>> replacements_;  // By the hash of an atom.
};

/// The values that some symbols can take.
struct Space {
  Box box;
  /// By ascending symbol.
  std::span<const Derivation> derivations;
  Bindings wanted;
};

/// Moves `point` to where all guards hold, changing few of its symbols, and those to values near
/// the wanted ones. False if there is no such place, or none was found in `steps`, which counts
/// down.
bool satisfy(std::span<const Guard> guards, const Space& space, std::vector<int64_t>& point,
             int64_t& steps);

}  // namespace ingot::ir

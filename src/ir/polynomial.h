#pragma once

#include "ir/dim.h"

/// The inside of a `Dim`. Fusion uses the same algebra for index maps, with two more kinds of atom.
namespace ingot::ir {

struct Atom {
  enum class Kind : uint8_t {
    Symbol,    // Binding `id`.
    Quotient,  // floor(numerator / denominator)
    Axis,      // The coordinate on loop axis `id`, below `extent`.
    Computed,  // An index below `extent` that a kernel computes as expression `id`.
  };

  Kind kind = Kind::Symbol;
  int id = 0;
  Dim numerator;
  Dim denominator;
  Dim extent;
  std::string name;
  std::weak_ptr<Symbols> owner;

  uint64_t hash = 0;
  int64_t hint = 0;
  std::optional<int64_t> lowest;  // Known only if it is not negative.
  bool is_index = false;          // Holds an Axis or Computed atom.
};

struct Term {
  int64_t coefficient = 0;
  std::vector<std::shared_ptr<const Atom>> atoms;  // By hash.

  bool is_index() const;
};

struct Polynomial {
  std::vector<Term> terms;  // Highest degree first.
  uint64_t hash = 0;
};

std::vector<Term> terms_of(const Dim& dim);
/// The sum of the terms, in canonical form.
Dim sum_of(std::vector<Term> terms);

/// Zero if the extent is 1.
Dim axis_index(int axis, const Dim& extent);
Dim computed_index(int expression, const Dim& extent);

/// a / b, if that leaves no remainder for any shapes.
std::optional<Dim> exact_quotient(const Dim& a, const Dim& b);

}  // namespace ingot::ir

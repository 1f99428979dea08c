#include "ir/solve.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "ir/polynomial.h"
#include "support/hash.h"

namespace ingot::ir {
namespace {

using Relation = Symbols::Relation;
using Box = std::span<const Interval>;

/// `replace` may give what stands for an atom. The parts of other quotients are searched too.
Dim replace_atoms(const Dim& dim, const std::function<std::optional<Dim>(const Atom&)>& replace) {
  if (dim.is_static()) return dim;
  Dim total;
  for (const Term& term : dim.polynomial()->terms) {
    Dim value = term.coefficient;
    for (const auto& atom : term.atoms) {
      if (const std::optional<Dim> other = replace(*atom)) {
        value = value * *other;
      } else if (atom->kind == Atom::Kind::Quotient) {
        value = value * (replace_atoms(atom->numerator, replace) /
                         replace_atoms(atom->denominator, replace));
      } else {
        value = value * sum_of({{1, {atom}}});
      }
    }
    total = total + value;
  }
  return total;
}

/// Whether the predicate holds for some atom, at any depth.
template <class Predicate>
bool has_atom(const Dim& dim, const Predicate& predicate) {
  if (dim.is_static()) return false;
  for (const Term& term : dim.polynomial()->terms) {
    for (const auto& atom : term.atoms) {
      if (predicate(*atom) || has_atom(atom->numerator, predicate) ||
          has_atom(atom->denominator, predicate)) {
        return true;
      }
    }
  }
  return false;
}

template <class Visit>
void for_each_symbol(const Dim& dim, const Visit& visit) {
  has_atom(dim, [&](const Atom& atom) {
    if (atom.kind == Atom::Kind::Symbol) visit(atom.id);
    return false;
  });
}

/// Holds every 64-bit integer, and products of them do not wrap.
using Wide = long double;
constexpr Wide kEndless = std::numeric_limits<Wide>::infinity();

struct Bounds {
  Wide low = 0;
  Wide high = 0;
};

Bounds span_of(std::initializer_list<Wide> values) { return {std::min(values), std::max(values)}; }

Bounds times(const Bounds& a, const Bounds& b) {
  return span_of({a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high});
}

Bounds bounds_of(const Dim& dim, Box box);

Bounds bounds_of(const Atom& atom, Box box) {
  if (atom.kind == Atom::Kind::Symbol) {
    return {static_cast<Wide>(box[atom.id].low), static_cast<Wide>(box[atom.id].high)};
  }
  const Bounds a = bounds_of(atom.numerator, box);
  const Bounds b = bounds_of(atom.denominator, box);
  if (b.low == 0 && b.high == 0) return {};
  if (b.low <= 0 && b.high >= 0) {
    const Wide most = std::max(-a.low, a.high);
    return {-most, most};
  }
  const Bounds exact = span_of({a.low / b.low, a.low / b.high, a.high / b.low, a.high / b.high});
  return {std::floor(exact.low), std::floor(exact.high)};
}

Bounds bounds_of(const Dim& dim, Box box) {
  if (dim.is_static()) return {static_cast<Wide>(dim.hint()), static_cast<Wide>(dim.hint())};
  Bounds total;
  for (const Term& term : dim.polynomial()->terms) {
    Bounds value{static_cast<Wide>(term.coefficient), static_cast<Wide>(term.coefficient)};
    for (const auto& atom : term.atoms) value = times(value, bounds_of(*atom, box));
    total = {total.low + value.low, total.high + value.high};
  }
  return total;
}

/// Whether the relation holds for all values within the bounds or for none, if either is so.
std::optional<bool> verdict(Relation relation, const Bounds& bounds) {
  if (relation == Relation::Negative || relation == Relation::NonNegative) {
    if (bounds.low < 0 && bounds.high >= 0) return std::nullopt;
    return (bounds.high < 0) == (relation == Relation::Negative);
  }
  if (bounds.low > 0 || bounds.high < 0) return relation == Relation::NonZero;
  return bounds.low == bounds.high ? std::optional(relation == Relation::Zero) : std::nullopt;
}

/// Whether the guards that differ from the last in sign and a constant alone leave it no value.
/// Bisection would have to walk along all of a boundary such as a < b to see that.
bool is_contradictory(std::span<const Guard* const> guards) {
  const Dim& subject = guards.back()->expression;
  Bounds allowed{-kEndless, kEndless};
  std::vector<Wide> excluded;
  for (const Guard* guard : guards) {
    const bool is_opposite = (guard->expression + subject).is_static();
    const Dim offset = is_opposite ? guard->expression + subject : subject - guard->expression;
    if (!offset.is_static()) continue;
    const auto root = static_cast<Wide>(offset.hint());  // Of the guard's expression.
    const Wide strict = guard->relation == Relation::Negative ? 1 : 0;
    const bool is_equation = guard->relation == Relation::Zero;
    const bool is_upper = (guard->relation == Relation::Negative) != is_opposite;
    if (guard->relation == Relation::NonZero) {
      excluded.push_back(root);
      continue;
    }
    if (is_equation || is_upper) allowed.high = std::min(allowed.high, root - strict);
    if (is_equation || !is_upper) allowed.low = std::max(allowed.low, root + strict);
  }
  while (std::ranges::count(excluded, allowed.low) > 0) ++allowed.low;
  return allowed.low > allowed.high;
}

/// The guards that share a symbol with the last one, directly or through others, and end in it.
std::vector<const Guard*> connected(std::span<const Guard> guards, std::vector<bool>& is_involved) {
  std::vector<const Guard*> found;
  std::vector<bool> is_taken(guards.size());
  for (bool has_grown = true; has_grown;) {
    has_grown = false;
    for (size_t i = guards.size(); i-- > 0;) {
      const auto involves = [&](const Atom& atom) {
        return atom.kind == Atom::Kind::Symbol && is_involved[atom.id];
      };
      if (is_taken[i] || !(found.empty() || has_atom(guards[i].expression, involves))) continue;
      is_taken[i] = has_grown = true;
      found.push_back(&guards[i]);
      for_each_symbol(guards[i].expression, [&](int id) { is_involved[id] = true; });
    }
  }
  std::ranges::reverse(found);
  return found;
}

/// Halves the box until all guards hold in it.
class Bisection {
 public:
  Bisection(std::vector<Interval> box, Bindings wanted, int64_t& steps)
      : box_(std::move(box)), wanted_(wanted), steps_(steps) {}

  bool search(std::span<const Guard* const> guards) {
    if (--steps_ < 0) return false;
    std::vector<const Guard*> open;
    for (const Guard* guard : guards) {
      const std::optional<bool> holds =
          verdict(guard->relation, bounds_of(guard->expression, box_));
      if (holds == false) return false;
      if (!holds) open.push_back(guard);
    }
    if (open.empty()) return true;

    // What failed for some values of the other symbols will fail for the rest of them too.
    const auto width = [&](int id) { return box_[id].high - box_[id].low; };
    uint64_t key = 0;
    int widest = -1;
    for (const Guard* guard : open) {
      key = hash_mix(key, reinterpret_cast<uintptr_t>(guard));
      for_each_symbol(guard->expression, [&](int id) {
        key = hash_mix(hash_mix(key, box_[id].low), box_[id].high);
        if (guard == open.back() && (widest < 0 || width(id) > width(widest))) widest = id;
      });
    }
    if (!tried_.insert(key).second) return false;

    const Interval whole = box_[widest];
    const int64_t middle = whole.low + width(widest) / 2;
    std::array<Interval, 2> halves = {{{whole.low, middle}, {middle + 1, whole.high}}};
    if (wanted_[widest] > middle) std::swap(halves[0], halves[1]);
    for (const Interval& half : halves) {
      box_[widest] = half;
      if (search(open)) return true;
    }
    box_[widest] = whole;
    return false;
  }

  int64_t value(size_t id) const { return std::clamp(wanted_[id], box_[id].low, box_[id].high); }

 private:
  std::vector<Interval> box_;
  Bindings wanted_;
  int64_t& steps_;
  std::unordered_set<uint64_t> tried_;
};

}  // namespace

Dim substitute(const Dim& dim, std::span<const Dim> terms) {
  return replace_atoms(dim, [&](const Atom& atom) {
    return atom.kind == Atom::Kind::Symbol ? std::optional(terms[atom.id]) : std::nullopt;
  });
}

Guard negation(const Guard& guard) {
  constexpr std::array kOpposites = {Relation::NonZero, Relation::Zero, Relation::NonNegative,
                                     Relation::Negative};
  return {guard.expression, kOpposites.at(static_cast<size_t>(guard.relation))};
}

bool always_holds(const Guard& guard, std::span<const Interval> box) {
  return verdict(guard.relation, bounds_of(guard.expression, box)) == true;
}

Dim Equations::simplify(const Dim& dim) const {
  Dim result = dim;
  for (const auto& [hash, replacement] : replacements_) {
    if (!has_atom(result, [&](const Atom& atom) { return atom.hash == hash; })) continue;
    result = replace_atoms(result, [&](const Atom& atom) {
      return atom.hash == hash ? std::optional(replacement) : std::nullopt;
    });
  }
  return result;
}

void Equations::add(const Dim& zero) {
  for (const Term& term : terms_of(zero)) {
    if (term.atoms.size() != 1 || (term.coefficient != 1 && term.coefficient != -1)) continue;
    const uint64_t hash = term.atoms[0]->hash;
    const Dim rest = zero - sum_of({term});
    if (has_atom(rest, [&](const Atom& atom) { return atom.hash == hash; })) continue;
    replacements_.emplace_back(hash, rest * -term.coefficient);
    return;
  }
}

bool satisfy(std::span<const Guard> guards, std::span<const Interval> box, Bindings wanted,
             std::vector<int64_t>& point, int64_t& steps) {
  std::vector<bool> is_involved(box.size());
  const std::vector<const Guard*> relevant = connected(guards, is_involved);
  Bisection bisection({box.begin(), box.end()}, wanted, steps);
  if (is_contradictory(relevant) || !bisection.search(relevant)) return false;
  for (size_t id = 0; id < box.size(); ++id) {
    if (is_involved[id]) point[id] = bisection.value(id);
  }
  return true;
}

}  // namespace ingot::ir

#include "ir/polynomial.h"

#include <algorithm>
#include <compare>
#include <numeric>

#include "support/hash.h"

namespace ingot::ir {
namespace {

using AtomPtr = std::shared_ptr<const Atom>;

// Models can hold any integers, so arithmetic wraps where it would otherwise be undefined.
int64_t wrapping_add(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
}

int64_t wrapping_multiply(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
}

int64_t floor_divide(int64_t a, int64_t b) {
  if (b == 0) return 0;
  if (b == -1) return wrapping_multiply(a, -1);
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

bool by_hash(const AtomPtr& a, const AtomPtr& b) { return a->hash < b->hash; }

/// A graded order of monomials, which long division needs.
std::strong_ordering compare_monomials(const Term& a, const Term& b) {
  if (a.atoms.size() != b.atoms.size()) return b.atoms.size() <=> a.atoms.size();
  for (size_t i = 0; i < a.atoms.size(); ++i) {
    if (a.atoms[i]->hash != b.atoms[i]->hash) return a.atoms[i]->hash <=> b.atoms[i]->hash;
  }
  return std::strong_ordering::equal;
}

Dim dim_of(Atom atom) { return sum_of({{1, {std::make_shared<const Atom>(std::move(atom))}}}); }

Dim index_atom(Atom::Kind kind, int id, const Dim& extent) {
  if (extent.is(1)) return 0;
  Atom atom;
  atom.kind = kind;
  atom.id = id;
  atom.extent = extent;
  atom.hash = hash_mix(hash_mix(static_cast<uint64_t>(kind), id), extent.hash());
  atom.lowest = 0;
  atom.is_index = true;
  return dim_of(std::move(atom));
}

bool is_index(const Dim& dim) {
  return !dim.is_static() && std::ranges::any_of(dim.polynomial()->terms, &Term::is_index);
}

std::optional<int64_t> lowest(const Dim& dim) {
  if (dim.is_static()) return dim.hint();
  int64_t total = 0;
  for (const Term& term : dim.polynomial()->terms) {
    if (term.coefficient < 0 && !term.atoms.empty()) return std::nullopt;
    int64_t value = term.coefficient;
    for (const AtomPtr& atom : term.atoms) {
      if (!atom->lowest) return std::nullopt;
      value = wrapping_multiply(value, *atom->lowest);
    }
    total = wrapping_add(total, value);
  }
  return total;
}

/// The largest value over all loop positions, in terms of shapes.
std::optional<Dim> highest(const Dim& dim) {
  Dim total;
  for (const Term& term : terms_of(dim)) {
    if (!term.is_index()) {
      total = total + sum_of({term});
      continue;
    }
    Dim value = std::max<int64_t>(term.coefficient, 0);
    for (const AtomPtr& atom : term.atoms) {
      if (!atom->lowest) return std::nullopt;
      if (!atom->is_index) {
        value = value * sum_of({{1, {atom}}});
      } else if (atom->kind != Atom::Kind::Quotient) {
        value = value * (atom->extent - 1);
      } else if (const auto numerator = highest(atom->numerator)) {
        value = value * (*numerator / atom->denominator);
      } else {
        return std::nullopt;
      }
    }
    total = total + value;
  }
  return total;
}

Dim quotient_atom(const Dim& numerator, const Dim& denominator) {
  if (numerator.is(0)) return 0;
  const auto low = lowest(numerator);
  const bool nonnegative = low && *low >= 0 && (is_index(numerator) || is_nonnegative(denominator));
  if (nonnegative) {
    const auto high = highest(numerator);
    if (high && is_nonnegative(denominator - 1 - *high)) return 0;
  }
  Atom atom;
  atom.kind = Atom::Kind::Quotient;
  atom.numerator = numerator;
  atom.denominator = denominator;
  atom.hash =
      hash_mix(hash_mix(static_cast<uint64_t>(atom.kind), numerator.hash()), denominator.hash());
  atom.hint = floor_divide(numerator.hint(), denominator.hint());
  atom.is_index = is_index(numerator);
  if (nonnegative) atom.lowest = denominator.is_static() ? *low / denominator.hint() : 0;
  return dim_of(std::move(atom));
}

Dim divide_by_constant(const Dim& a, int64_t divisor) {
  std::vector<Term> whole;
  std::vector<Term> rest;
  int64_t common = divisor;
  int64_t constant = 0;
  for (const Term& term : terms_of(a)) {
    const int64_t times = floor_divide(term.coefficient, divisor);
    const int64_t left = wrapping_add(term.coefficient, wrapping_multiply(times, -divisor));
    whole.push_back({times, term.atoms});
    if (term.atoms.empty()) {
      constant = left;
    } else if (left != 0) {
      rest.push_back({left, term.atoms});
      common = std::gcd(common, left);
    }
  }
  if (rest.empty()) return sum_of(std::move(whole));
  for (Term& term : rest) term.coefficient /= common;
  constant /= common;
  divisor /= common;

  // (x / c + k) / d is (x + k c) / (c d), which keeps chains of strided layers flat.
  const Atom& first = *rest[0].atoms[0];
  if (rest.size() == 1 && rest[0].coefficient == 1 && rest[0].atoms.size() == 1 &&
      first.kind == Atom::Kind::Quotient && first.denominator.is_static()) {
    return sum_of(std::move(whole)) +
           (first.numerator + constant * first.denominator) / (first.denominator * divisor);
  }
  return sum_of(std::move(whole)) + quotient_atom(sum_of(std::move(rest)) + constant, divisor);
}

struct Division {
  Dim quotient;
  Dim remainder;
};

Division long_division(const Dim& a, const Dim& b, bool indices_only) {
  const Term lead = terms_of(b).front();
  Division result{0, a};
  for (bool reduced = true; reduced;) {
    reduced = false;
    for (const Term& term : terms_of(result.remainder)) {
      const int64_t times = floor_divide(term.coefficient, lead.coefficient);
      if ((indices_only && !term.is_index()) ||
          wrapping_multiply(times, lead.coefficient) != term.coefficient ||
          !std::ranges::includes(term.atoms, lead.atoms, by_hash)) {
        continue;
      }
      Term factor{times, {}};
      std::ranges::set_difference(term.atoms, lead.atoms, std::back_inserter(factor.atoms),
                                  by_hash);
      const Dim step = sum_of({factor});
      result = {result.quotient + step, result.remainder - step * b};
      reduced = true;
      break;
    }
  }
  return result;
}

}  // namespace

bool Term::is_index() const {
  return std::ranges::any_of(atoms, [](const AtomPtr& atom) { return atom->is_index; });
}

std::vector<Term> terms_of(const Dim& dim) {
  if (!dim.is_static()) return dim.polynomial()->terms;
  if (dim.is(0)) return {};
  return {{dim.hint(), {}}};
}

Dim sum_of(std::vector<Term> terms) {
  std::ranges::sort(terms,
                    [](const Term& a, const Term& b) { return compare_monomials(a, b) < 0; });
  Polynomial sum;
  for (Term& term : terms) {
    if (!sum.terms.empty() && compare_monomials(sum.terms.back(), term) == 0) {
      sum.terms.back().coefficient = wrapping_add(sum.terms.back().coefficient, term.coefficient);
    } else {
      sum.terms.push_back(std::move(term));
    }
  }
  std::erase_if(sum.terms, [](const Term& term) { return term.coefficient == 0; });

  int64_t hint = 0;
  for (const Term& term : sum.terms) {
    int64_t value = term.coefficient;
    sum.hash = hash_mix(sum.hash + 1, term.coefficient);
    for (const AtomPtr& atom : term.atoms) {
      value = wrapping_multiply(value, atom->hint);
      sum.hash = hash_mix(sum.hash, atom->hash);
    }
    hint = wrapping_add(hint, value);
  }
  if (sum.terms.empty() || sum.terms.front().atoms.empty()) return hint;
  return {std::make_shared<const Polynomial>(std::move(sum)), hint};
}

Dim axis_index(int axis, const Dim& extent) { return index_atom(Atom::Kind::Axis, axis, extent); }

Dim computed_index(int expression, const Dim& extent) {
  return index_atom(Atom::Kind::Computed, expression, extent);
}

std::optional<Dim> exact_quotient(const Dim& a, const Dim& b) {
  if (b.is(0)) return std::nullopt;
  const Division division = long_division(a, b, false);
  if (!division.remainder.is(0)) return std::nullopt;
  return division.quotient;
}

Dim operator+(const Dim& a, const Dim& b) {
  if (a.is_static() && b.is_static()) return wrapping_add(a.hint(), b.hint());
  if (a.is(0)) return b;
  if (b.is(0)) return a;
  std::vector<Term> terms = terms_of(a);
  std::ranges::move(terms_of(b), std::back_inserter(terms));
  return sum_of(std::move(terms));
}

Dim operator*(const Dim& a, const Dim& b) {
  if (a.is_static() && b.is_static()) return wrapping_multiply(a.hint(), b.hint());
  if (a.is(1)) return b;
  if (b.is(1)) return a;
  std::vector<Term> terms;
  const std::vector<Term> rights = terms_of(b);
  for (const Term& left : terms_of(a)) {
    for (const Term& right : rights) {
      Term& term = terms.emplace_back();
      term.coefficient = wrapping_multiply(left.coefficient, right.coefficient);
      std::ranges::merge(left.atoms, right.atoms, std::back_inserter(term.atoms), by_hash);
    }
  }
  return sum_of(std::move(terms));
}

Dim operator/(const Dim& a, const Dim& b) {
  if (b.is_static()) {
    if (a.is_static() || b.is(0)) return floor_divide(a.hint(), b.hint());
    if (b.hint() == INT64_MIN) return floor_divide(a.specialize(), b.hint());
    return b.hint() > 0 ? divide_by_constant(a, b.hint()) : divide_by_constant(-a, -b.hint());
  }
  if (auto exact = exact_quotient(a, b)) return *exact;
  const Division division = long_division(a, b, true);
  return division.quotient + quotient_atom(division.remainder, b);
}

bool is_nonnegative(const Dim& a) {
  const auto low = lowest(a);
  return low && *low >= 0;
}

int64_t Dim::evaluate(Bindings bindings) const {
  if (is_static()) return hint_;
  int64_t total = 0;
  for (const Term& term : polynomial_->terms) {
    int64_t value = term.coefficient;
    for (const AtomPtr& atom : term.atoms) {
      value = wrapping_multiply(value, atom->kind == Atom::Kind::Symbol
                                           ? bindings[atom->id]
                                           : floor_divide(atom->numerator.evaluate(bindings),
                                                          atom->denominator.evaluate(bindings)));
    }
    total = wrapping_add(total, value);
  }
  return total;
}

}  // namespace ingot::ir

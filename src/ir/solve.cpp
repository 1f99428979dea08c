#include "ir/solve.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <ranges>
#include <set>
#include <utility>

#include "ir/polynomial.h"

namespace ingot::ir {
namespace {

using Relation = Symbols::Relation;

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

bool holds(const Guard& guard, Bindings point) {
  return verdict({guard.expression.evaluate(point), guard.relation}, {}) == true;
}

/// Those nearest to a value come first.
std::vector<Bounds> parts_of(const Bounds& whole, Wide value) {
  constexpr Wide kNear = 256;
  if (value - kNear > whole.low && value + kNear < whole.high) {
    return {{value - kNear, value + kNear},
            {value + kNear + 1, whole.high},
            {whole.low, value - kNear - 1}};
  }
  const Wide middle = std::floor((whole.low + whole.high) / 2);
  const Bounds lower{whole.low, middle};
  const Bounds upper{middle + 1, whole.high};
  return value > middle ? std::vector{upper, lower} : std::vector{lower, upper};
}

/// Finds a point for a few guards. Goes through the cases of the symbols that are one dim or
/// another, and of what must not be zero, and then halves the box until a point of it passes.
class Solver {
 public:
  Solver(const Space& space, int64_t& steps)
      : space_(space), box_(space.box.begin(), space.box.end()), steps_(steps) {
    derivation_of_.resize(box_.size());
    for (const Derivation& derivation : space.derivations) {
      derivation_of_[derivation.symbol] = &derivation;
    }
  }

  /// Sets the symbols that the guards involve.
  bool solve(const std::vector<Guard>& guards, std::vector<int64_t>& point) {
    std::set<int> involved;
    for (const Guard& guard : guards) add_symbols(guard.expression, involved);
    involved_.assign(involved.begin(), involved.end());
    std::ranges::copy(space_.box, box_.begin());
    point_ = point;
    choose_point();
    wanted_ = point_;
    if (!split(guards)) return false;
    point = point_;
    return true;
  }

 private:
  /// With those that they are derived from.
  void add_symbols(const Dim& dim, std::set<int>& symbols) const {
    for_each_symbol(dim, [&](int id) {
      const Derivation* derivation = derivation_of_[id];
      if (!symbols.insert(id).second || derivation == nullptr) return;
      const auto add = [&](const Dim& part) { add_symbols(part, symbols); };
      if (derivation->formula) for_each_dim(*derivation->formula, add);
      add(derivation->condition);
      add(derivation->if_negative);
      add(derivation->otherwise);
    });
  }

  /// False if one of the guards fails in all of the box. Drops those that hold there.
  bool may_hold(std::vector<Guard>& guards) {
    bool fails = --steps_ < 0;
    std::erase_if(guards, [&](const Guard& guard) {
      const std::optional<bool> answer = verdict(guard, box_);
      fails |= answer == false;
      return answer.has_value();
    });
    return !fails && !are_contradictory(guards, box_);
  }

  bool split(std::vector<Guard> guards) {
    if (!may_hold(guards)) return false;
    int last_choice = -1;
    for (const Guard& guard : guards) {
      for_each_symbol(guard.expression, [&](int id) {
        const Derivation* derivation = derivation_of_[id];
        if (derivation != nullptr && !derivation->formula) last_choice = std::max(last_choice, id);
      });
    }
    if (last_choice >= 0) return split_choice(guards, *derivation_of_[last_choice]);

    Equations equations;
    for (const auto& [expression, relation] : guards) {
      if (relation == Relation::Zero) equations.add(equations.simplify(expression));
    }
    const auto unequal = std::ranges::find(guards, Relation::NonZero, &Guard::relation);
    if (unequal == guards.end()) return bisect(guards);
    const Dim subject = unequal->expression;
    if (equations.simplify(subject).is(0)) return false;
    const bool prefers_negative = subject.evaluate(wanted_) < 0;
    return std::ranges::any_of(std::array{prefers_negative, !prefers_negative}, [&](bool below) {
      *unequal = {below ? subject : -subject, Relation::Negative};
      return split(guards);
    });
  }

  bool split_choice(const std::vector<Guard>& guards, const Derivation& choice) {
    const bool prefers_negative = choice.condition.evaluate(wanted_) < 0;
    return std::ranges::any_of(std::array{prefers_negative, !prefers_negative}, [&](bool below) {
      const auto settle = [&](const Atom& atom) {
        const bool is_it =
            atom.kind == Atom::Kind::Symbol && std::cmp_equal(atom.id, choice.symbol);
        return is_it ? std::optional(below ? choice.if_negative : choice.otherwise) : std::nullopt;
      };
      std::vector<Guard> settled = {
          {choice.condition, below ? Relation::Negative : Relation::NonNegative}};
      for (const auto& [expression, relation] : guards) {
        settled.push_back({replace_atoms(expression, settle), relation});
      }
      return split(std::move(settled));
    });
  }

  /// The wanted point, or the nearest one in the box. Also brings derived symbols' bounds in line.
  void choose_point() {
    for (const int id : involved_) {
      if (const Derivation* derivation = derivation_of_[id]) {
        box_[id] = bounds_of(*derivation, box_);
        point_[id] = derivation->evaluate(point_);
      } else {
        point_[id] = static_cast<int64_t>(
            std::clamp(static_cast<Wide>(space_.wanted[id]), box_[id].low, box_[id].high));
      }
    }
  }

  bool bisect(std::vector<Guard> guards) {
    choose_point();
    if (!may_hold(guards)) return false;
    const auto failing =
        std::ranges::find_if(guards, [&](const Guard& guard) { return !holds(guard, point_); });
    if (failing == guards.end()) return true;

    std::set<int> symbols;
    add_symbols(failing->expression, symbols);
    const int widest = std::ranges::max(symbols, {}, [&](int id) {
      return derivation_of_[id] != nullptr ? -1 : box_[id].high - box_[id].low;
    });
    const Bounds whole = box_[widest];
    if (whole.low == whole.high) return false;  // The guard's value has wrapped.
    for (const Bounds& part : parts_of(whole, static_cast<Wide>(point_[widest]))) {
      box_[widest] = part;
      if (bisect(guards)) return true;
    }
    box_[widest] = whole;
    choose_point();
    return false;
  }

  const Space& space_;
  std::vector<Bounds> box_;
  int64_t& steps_;
  std::vector<const Derivation*> derivation_of_;
  std::vector<int> involved_;
  std::vector<int64_t> point_;
  std::vector<int64_t> wanted_;  // With its derived symbols.
};

}  // namespace

Dim substitute(const Dim& dim, std::span<const Dim> terms) {
  return replace_atoms(dim, [&](const Atom& atom) {
    return atom.kind == Atom::Kind::Symbol ? std::optional(terms[atom.id]) : std::nullopt;
  });
}

Derivation substitute(const Derivation& derivation, std::span<const Dim> terms) {
  const auto replace = [&](const Dim& dim) { return substitute(dim, terms); };
  return {derivation.symbol, derivation.formula ? with_dims(derivation.formula, replace) : nullptr,
          replace(derivation.condition), replace(derivation.if_negative),
          replace(derivation.otherwise)};
}

Guard negation(const Guard& guard) {
  constexpr std::array kOpposites = {Relation::NonZero, Relation::Zero, Relation::NonNegative,
                                     Relation::Negative};
  return {guard.expression, kOpposites.at(static_cast<size_t>(guard.relation))};
}

Bounds bounds_of(const Derivation& derivation, Box box) {
  if (derivation.formula) {
    return bounds_of(*derivation.formula, [&](const Dim& dim) { return bounds_of(dim, box); });
  }
  const Bounds a = bounds_of(derivation.if_negative, box);
  const Bounds b = bounds_of(derivation.otherwise, box);
  if (const auto is_negative = verdict({derivation.condition, Relation::Negative}, box)) {
    return *is_negative ? a : b;
  }
  const Dim difference = derivation.if_negative - derivation.otherwise;
  const bool is_smaller = same(derivation.condition, difference);
  const bool is_larger = same(derivation.condition, -difference);
  return {is_larger ? std::max(a.low, b.low) : std::min(a.low, b.low),
          is_smaller ? std::min(a.high, b.high) : std::max(a.high, b.high)};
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

bool satisfy(std::span<const Guard> guards, const Space& space, std::vector<int64_t>& point,
             int64_t& steps) {
  // Most guards have nothing to do with the matter, so one is taken on only once it is in the way.
  Solver solver(space, steps);
  std::vector<Guard> taken;
  while (true) {
    for (const Derivation& each : space.derivations) point[each.symbol] = each.evaluate(point);
    const auto latest_first = guards | std::views::reverse;
    const auto failing =
        std::ranges::find_if(latest_first, [&](const Guard& each) { return !holds(each, point); });
    if (failing == latest_first.end()) return true;
    // The algebra takes x / x for 1, and so may be wrong where a divisor is 0.
    if (std::ranges::any_of(taken, [&](const Guard& each) { return !holds(each, point); })) {
      steps = -1;
      return false;
    }
    taken.push_back(*failing);
    if (!solver.solve(taken, point)) return false;
  }
}

}  // namespace ingot::ir

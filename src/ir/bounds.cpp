#include "ir/bounds.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numeric>
#include <set>

#include "ir/polynomial.h"
#include "support/hash.h"

namespace ingot::ir {
namespace {

using Relation = Symbols::Relation;

Bounds span_of(std::initializer_list<Wide> values) { return {std::min(values), std::max(values)}; }

Bounds times(const Bounds& a, const Bounds& b) {
  return span_of({a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high});
}

Bounds bounds_of(const Atom& atom, Box box) {
  if (atom.kind == Atom::Kind::Symbol) return box[atom.id];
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

/// Without the coefficient.
Bounds bounds_of(const Term& term, Box box) {
  Bounds value{1, 1};
  for (const auto& atom : term.atoms) value = times(value, bounds_of(*atom, box));
  return value;
}

/// Linear inequalities over integers, in which each product of atoms is an unknown of its own.
/// Fourier-Motzkin elimination refutes them. A row that is dropped only makes that less likely.
class Inequalities {
 public:
  explicit Inequalities(Box box) : box_(box) {}

  void require_nonnegative(const Dim& dim) {
    Row row;
    Wide constant = 0;
    for (const Term& term : terms_of(dim)) {
      const Bounds bounds = bounds_of(term, box_);
      if (bounds.low == bounds.high) {
        constant += bounds.low * static_cast<Wide>(term.coefficient);
      } else {
        row[unknown_for(term, bounds)] = term.coefficient;
      }
    }
    add(std::move(row), constant);
  }

  bool are_refuted() {
    while (!is_refuted_ && !rows_.empty()) eliminate(cheapest_unknown());
    return is_refuted_;
  }

 private:
  /// Coefficients by unknown. Their sum and the row's constant is at least 0.
  using Row = std::map<uint64_t, int64_t>;

  static constexpr int64_t kLargestCoefficient = int64_t{1} << 30;
  static constexpr Wide kLargestConstant = 0x1p62L;
  static constexpr size_t kMostRows = 256;

  uint64_t unknown_for(const Term& term, const Bounds& bounds) {
    uint64_t unknown = 0;
    for (const auto& atom : term.atoms) unknown = hash_mix(unknown, atom->hash);
    if (!unknowns_.insert(unknown).second) return unknown;
    add({{unknown, 1}}, -bounds.low);
    add({{unknown, -1}}, bounds.high);
    const Atom& atom = *term.atoms[0];
    if (term.atoms.size() == 1 && atom.kind == Atom::Kind::Quotient &&
        bounds_of(atom.denominator, box_).low > 0) {
      const Dim remainder = atom.numerator - sum_of({{1, term.atoms}}) * atom.denominator;
      require_nonnegative(remainder);
      require_nonnegative(atom.denominator - 1 - remainder);
    }
    return unknown;
  }

  void add(Row row, Wide constant) {
    std::erase_if(row, [](const auto& entry) { return entry.second == 0; });
    if (std::abs(constant) > kLargestConstant) return;
    is_refuted_ |= row.empty() && constant < 0;
    if (row.empty() || rows_.size() >= kMostRows) return;
    int64_t divisor = 0;
    for (const auto& [unknown, coefficient] : row) {
      if (coefficient > kLargestCoefficient || coefficient < -kLargestCoefficient) return;
      divisor = std::gcd(divisor, coefficient);
    }
    for (auto& [unknown, coefficient] : row) coefficient /= divisor;
    constant = std::floor(constant / static_cast<Wide>(divisor));
    Wide& tightest = rows_.try_emplace(std::move(row), constant).first->second;
    tightest = std::min(tightest, constant);
  }

  uint64_t cheapest_unknown() const {
    std::map<uint64_t, std::array<int, 2>> signs;
    for (const auto& [row, constant] : rows_) {
      for (const auto& [unknown, coefficient] : row) ++signs[unknown].at(coefficient > 0 ? 1 : 0);
    }
    const auto pairs = [](const auto& entry) { return entry.second[0] * entry.second[1]; };
    return std::ranges::min_element(signs, {}, pairs)->first;
  }

  void eliminate(uint64_t unknown) {
    std::vector<std::pair<Row, Wide>> lower;
    std::vector<std::pair<Row, Wide>> upper;
    std::erase_if(rows_, [&](const auto& entry) {
      const auto found = entry.first.find(unknown);
      if (found != entry.first.end()) (found->second > 0 ? lower : upper).push_back(entry);
      return found != entry.first.end();
    });
    for (const auto& [below, below_constant] : lower) {
      for (const auto& [above, above_constant] : upper) {
        const int64_t below_factor = -above.at(unknown);
        const int64_t above_factor = below.at(unknown);
        const Wide first = below_constant * static_cast<Wide>(below_factor);
        const Wide second = above_constant * static_cast<Wide>(above_factor);
        if (std::abs(first) > kLargestConstant) continue;
        Row sum;
        for (const auto& [other, coefficient] : below) sum[other] += coefficient * below_factor;
        for (const auto& [other, coefficient] : above) sum[other] += coefficient * above_factor;
        add(std::move(sum), first + second);
      }
    }
  }

  Box box_;
  std::set<uint64_t> unknowns_;
  std::map<Row, Wide> rows_;
  bool is_refuted_ = false;
};

}  // namespace

Bounds bounds_of(const Dim& dim, Box box) {
  if (dim.is_static()) return {static_cast<Wide>(dim.hint()), static_cast<Wide>(dim.hint())};
  Bounds total;
  for (const Term& term : dim.polynomial()->terms) {
    const auto coefficient = static_cast<Wide>(term.coefficient);
    const Bounds value = times({coefficient, coefficient}, bounds_of(term, box));
    total = {total.low + value.low, total.high + value.high};
  }
  return total;
}

std::optional<bool> verdict(const Guard& guard, Box box) {
  const Bounds bounds = bounds_of(guard.expression, box);
  const Relation relation = guard.relation;
  if (relation == Relation::Negative || relation == Relation::NonNegative) {
    if (bounds.low < 0 && bounds.high >= 0) return std::nullopt;
    return (bounds.high < 0) == (relation == Relation::Negative);
  }
  if (bounds.low > 0 || bounds.high < 0) return relation == Relation::NonZero;
  return bounds.low == bounds.high ? std::optional(relation == Relation::Zero) : std::nullopt;
}

bool are_contradictory(std::span<const Guard> guards, Box box) {
  Inequalities system(box);
  for (const auto& [expression, relation] : guards) {
    if (relation == Relation::Negative) system.require_nonnegative(-expression - 1);
    if (relation == Relation::Zero) system.require_nonnegative(-expression);
    if (relation == Relation::Zero || relation == Relation::NonNegative) {
      system.require_nonnegative(expression);
    }
  }
  return system.are_refuted();
}

}  // namespace ingot::ir

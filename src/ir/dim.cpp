#include "ir/dim.h"

#include <algorithm>

#include "ir/polynomial.h"
#include "support/hash.h"

namespace ingot::ir {
namespace {

using Relation = Symbols::Relation;

std::shared_ptr<Symbols> owner_of(const Dim& dim) {
  if (dim.is_static()) return nullptr;
  const Atom& atom = *dim.polynomial()->terms.front().atoms.front();
  if (atom.kind != Atom::Kind::Quotient) return atom.owner.lock();
  return owner_of(atom.numerator.is_static() ? atom.denominator : atom.numerator);
}

void record(const Dim& expression, Relation relation) {
  if (const auto owner = owner_of(expression)) owner->guard(expression, relation);
}

/// Whether `limit` is one of the huge numbers that models use for "to the end", and `extent` a
/// count of something, which no shapes can bring near it.
bool is_out_of_reach(const Dim& limit, const Dim& extent) {
  constexpr int64_t kReach = int64_t{1} << 40;
  return limit.is_static() && (limit.hint() >= kReach || limit.hint() <= -kReach) &&
         is_nonnegative(extent + kReach / 2);
}

bool holds(int64_t value, Relation relation) {
  switch (relation) {
    case Relation::Zero:
      return value == 0;
    case Relation::NonZero:
      return value != 0;
    case Relation::Negative:
      return value < 0;
    case Relation::NonNegative:
      break;
  }
  return value >= 0;
}

std::string text_of(const Atom& atom) {
  switch (atom.kind) {
    case Atom::Kind::Symbol:
      return atom.name;
    case Atom::Kind::Axis:
      return "i" + std::to_string(atom.id);
    case Atom::Kind::Computed:
      return "e" + std::to_string(atom.id);
    case Atom::Kind::Quotient:
      break;
  }
  const auto wrapped = [](const Dim& dim) {
    const std::string text = dim.text();
    return text.find_first_of("+-*") == std::string::npos ? text : "(" + text + ")";
  };
  return "floor(" + wrapped(atom.numerator) + "/" + wrapped(atom.denominator) + ")";
}

}  // namespace

int64_t Dim::specialize() const {
  if (!is_static()) record(*this - hint_, Relation::Zero);
  return hint_;
}

uint64_t Dim::hash() const {
  return is_static() ? static_cast<uint64_t>(hint_) : polynomial_->hash;
}

std::string Dim::text() const {
  if (is_static()) return std::to_string(hint_);
  std::string result;
  for (const Term& term : polynomial_->terms) {
    std::string factors;
    if (term.coefficient != 1 || term.atoms.empty()) factors = std::to_string(term.coefficient);
    for (const auto& atom : term.atoms) factors += (factors.empty() ? "" : "*") + text_of(*atom);
    result += (result.empty() || term.coefficient < 0 ? "" : "+") + factors;
  }
  return result;
}

Dim operator-(const Dim& a) { return a * -1; }
Dim operator-(const Dim& a, const Dim& b) { return a + -b; }
Dim operator%(const Dim& a, const Dim& b) { return a - a / b * b; }
Dim ceil_div(const Dim& a, const Dim& b) {
  return b.is_static() && b.hint() > 0 && !a.is_static() ? (a + b - 1) / b : -(-a / b);
}

bool operator==(const Dim& a, const Dim& b) {
  const bool equal = a.hint() == b.hint();
  if (same(a, b) || (a.is_static() && b.is_static())) return equal;
  if (is_out_of_reach(a, b) || is_out_of_reach(b, a)) return equal;
  const Dim difference = a - b;
  if (equal) {
    record(difference, Relation::Zero);
  } else if (!is_nonnegative(difference - 1) && !is_nonnegative(-difference - 1)) {
    record(difference, Relation::NonZero);
  }
  return equal;
}

bool operator<(const Dim& a, const Dim& b) {
  const bool less = a.hint() < b.hint();
  if (a.is_static() && b.is_static()) return less;
  if (is_out_of_reach(a, b) || is_out_of_reach(b, a)) return less;
  const Dim difference = a - b;
  if (less != (difference.hint() < 0)) return a.specialize() < b.specialize();  // It wrapped.
  if (!is_nonnegative(less ? -difference - 1 : difference)) {
    record(difference, less ? Relation::Negative : Relation::NonNegative);
  }
  return less;
}

bool same(const Dim& a, const Dim& b) {
  return a.is_static() == b.is_static() && a.hash() == b.hash();
}

bool is_multiple(const Dim& a, const Dim& factor) {
  if (a.is_static() && factor.is_static()) return !factor.is(0) && (a % factor).is(0);
  return exact_quotient(a, factor).has_value();
}

Dim product(std::span<const Dim> dims) {
  Dim result = 1;
  for (const Dim& dim : dims) result = result * dim;
  return result;
}

bool same(const Shape& a, const Shape& b) {
  return std::ranges::equal(a, b, [](const Dim& x, const Dim& y) { return same(x, y); });
}

Shape to_shape(std::span<const int64_t> extents) { return {extents.begin(), extents.end()}; }

std::vector<int64_t> evaluate(const Shape& shape, Bindings bindings) {
  std::vector<int64_t> extents(shape.size());
  std::ranges::transform(shape, extents.begin(),
                         [&](const Dim& dim) { return dim.evaluate(bindings); });
  return extents;
}

std::vector<int64_t> specialize(const Shape& shape) {
  std::vector<int64_t> extents(shape.size());
  std::ranges::transform(shape, extents.begin(), &Dim::specialize);
  return extents;
}

std::string text(const Shape& shape) {
  std::string result;
  for (const Dim& dim : shape) result += (result.empty() ? "" : ", ") + dim.text();
  return "[" + result + "]";
}

Dim Symbols::add(std::string name, int64_t hint, Range range) {
  const bool positive = range == Range::Extent && hint > 0;
  Atom atom;
  atom.id = static_cast<int>(hints_.size());
  atom.name = std::move(name);
  atom.owner = weak_from_this();
  atom.hash = hash_mix(static_cast<uint64_t>(atom.kind), atom.id);
  atom.hint = hint;
  if (positive) atom.lowest = 1;
  hints_.push_back(hint);

  Dim symbol = sum_of({{1, {std::make_shared<const Atom>(std::move(atom))}}});
  if (positive) guard(symbol - 1, Relation::NonNegative);
  return range == Range::Extent && !positive ? symbol.specialize() : symbol;
}

void Symbols::guard(const Dim& expression, Relation relation) {
  if (sealed_ || expression.is_static()) return;
  if (known_guards_.insert(hash_mix(expression.hash(), static_cast<uint64_t>(relation))).second) {
    guards_.push_back({expression, relation});
  }
}

bool Symbols::admits(Bindings bindings) const {
  return bindings.size() == size() && std::ranges::all_of(guards_, [&](const Guard& guard) {
           return holds(guard.expression.evaluate(bindings), guard.relation);
         });
}

std::string Symbols::describe_guards() const {
  static constexpr const char* kRelations[] = {" == 0\n", " != 0\n", " < 0\n", " >= 0\n"};
  std::string result;
  for (const Guard& guard : guards_) {
    result += guard.expression.text() + kRelations[static_cast<int>(guard.relation)];
  }
  return result;
}

}  // namespace ingot::ir

#include "ir/derivations.h"

#include <algorithm>

#include "ir/formula.h"
#include "support/hash.h"

namespace ingot::ir {
namespace {

using Range = Symbols::Range;

/// 1, 0, or -1 if it may be anything.
int lowest_of(const Dim& x) { return is_nonnegative(x - 1) ? 1 : is_nonnegative(x) ? 0 : -1; }

/// Whether it is one of the numbers that models use for "no limit", which a guard serves better.
bool is_far(const Dim& x) {
  constexpr int64_t kFar = int64_t{1} << 24;
  return x.is_static() && (x.hint() >= kFar || x.hint() <= -kFar);
}

}  // namespace

int64_t Derivation::evaluate(Bindings bindings) const {
  if (!formula)
    return (condition.evaluate(bindings) < 0 ? if_negative : otherwise).evaluate(bindings);
  const auto point = [&](const Dim& dim) {
    const auto value = static_cast<Wide>(dim.evaluate(bindings));
    return Bounds{value, value};
  };
  return static_cast<int64_t>(bounds_of(*formula, point).low);
}

Dim Derivations::add(Derivation derivation, Range range) {
  uint64_t key = derivation.formula ? derivation.formula->hash : 0;
  for (const Dim* part : {&derivation.condition, &derivation.if_negative, &derivation.otherwise}) {
    key = hash_mix(key, part->hash());
  }
  const auto [entry, is_new] = known_.try_emplace(key);
  if (!is_new) return entry->second;
  derivation.symbol = symbols_->size();
  const int64_t value = derivation.evaluate(symbols_->hints());
  entry->second = symbols_->add("derived_" + std::to_string(derivation.symbol), value,
                                value > 0 ? range : Range::Value);
  derivations_.push_back(std::move(derivation));
  return entry->second;
}

Dim Derivations::value_of(FormulaPtr formula) {
  const bool is_truth = formula->dtype == DType::Bool;
  const Dim value = add({.formula = std::move(formula)}, is_truth ? Range::Value : Range::Extent);
  return is_truth ? Dim(value != 0 ? 1 : 0) : value;
}

Dim Derivations::select(const Dim& condition, const Dim& if_negative, const Dim& otherwise,
                        int lowest, bool is_general) {
  if (!is_general || is_nonnegative(condition) || is_nonnegative(-condition - 1)) {
    return condition < 0 ? if_negative : otherwise;
  }
  // An extent is at least 1, so a number that may be 0 is one less than its symbol.
  const int shift = lowest == 0 ? 1 : 0;
  const Derivation choice{
      .condition = condition, .if_negative = if_negative + shift, .otherwise = otherwise + shift};
  return add(choice, lowest < 0 ? Range::Value : Range::Extent) - shift;
}

Dim Derivations::select(const Dim& condition, const Dim& if_negative, const Dim& otherwise) {
  return select(condition, if_negative, otherwise, -1, is_general_);
}

Dim Derivations::smaller(const Dim& a, const Dim& b, bool is_general) {
  if (is_far(a) || is_far(b)) return b < a ? b : a;
  if (is_nonnegative(a - b)) return b;
  return select(b - a, b, a, std::min(lowest_of(a), lowest_of(b)), is_general || is_general_);
}

Dim Derivations::larger(const Dim& a, const Dim& b) {
  if (is_far(a) || is_far(b)) return a < b ? b : a;
  if (is_nonnegative(b - a)) return b;
  return select(a - b, b, a, std::max(lowest_of(a), lowest_of(b)), is_general_);
}

bool Derivations::complete(std::vector<int64_t>& bindings) const {
  for (const Derivation& derivation : derivations_) {
    if (derivation.symbol > bindings.size()) return false;
    bindings.insert(bindings.begin() + static_cast<ptrdiff_t>(derivation.symbol),
                    derivation.evaluate(bindings));
  }
  return true;
}

}  // namespace ingot::ir

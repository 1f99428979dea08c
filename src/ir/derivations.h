#pragma once

#include <unordered_map>

#include "ir/dim.h"

namespace ingot::ir {

struct Formula;

/// What a derived symbol stands for: a formula, or else one of two dims, by the sign of a third.
struct Derivation {
  size_t symbol = 0;
  std::shared_ptr<const Formula> formula;
  Dim condition;
  Dim if_negative;
  Dim otherwise;

  int64_t evaluate(Bindings bindings) const;
};

/// Integers that follow from a lowering's symbols, but not as a dim can. Each gets a symbol of its
/// own, which is computed for a call. So one plan serves all shapes.
class Derivations {
 public:
  /// A lowering that `is_general` derives what others guard: which side of a clamp holds. It serves
  /// more shapes, but knows less about them, and so may make slower kernels.
  explicit Derivations(std::shared_ptr<Symbols> symbols, bool is_general = false)
      : symbols_(std::move(symbols)), is_general_(is_general) {}

  bool is_general() const { return is_general_; }

  /// Of a formula that gives an integer or a Bool.
  Dim value_of(std::shared_ptr<const Formula> formula);
  /// `if_negative` where the condition is below zero.
  Dim select(const Dim& condition, const Dim& if_negative, const Dim& otherwise);
  /// `is_general` asks for that in any lowering.
  Dim smaller(const Dim& a, const Dim& b, bool is_general = false);
  Dim larger(const Dim& a, const Dim& b);
  /// The symbol for a derivation, which is new unless an equal one has been added.
  Dim add(Derivation derivation, Symbols::Range range);

  /// By ascending symbol.
  std::span<const Derivation> all() const { return derivations_; }
  /// Inserts the derived symbols' values among those of the others. False if there are too few.
  bool complete(std::vector<int64_t>& bindings) const;

 private:
  /// `lowest` is what the result is known to reach, if that is not negative.
  Dim select(const Dim& condition, const Dim& if_negative, const Dim& otherwise, int lowest,
             bool is_general);

  std::shared_ptr<Symbols> symbols_;
  bool is_general_;
  std::vector<Derivation> derivations_;
  std::unordered_map<uint64_t, Dim> known_;
};

}  // namespace ingot::ir

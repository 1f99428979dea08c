#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_set>
#include <vector>

namespace ingot::ir {

struct Polynomial;

/// The value of every symbol for one call, in the order that `Symbols::add` made them.
using Bindings = std::span<const int64_t>;

/// An integer that may depend on the shapes of a call: a polynomial over symbols and floor
/// divisions, together with its value for the shapes at hand.
///
/// The comparison operators and `specialize` answer for the shapes at hand and, unless the answer
/// holds for all shapes, record a guard. Code that uses them is thus always right, but each guard
/// narrows the shapes that one lowering serves. Prefer `is` and `same` where the general case
/// also covers the special one.
class Dim {
 public:
  Dim() = default;
  template <std::integral T>
  Dim(T value) : hint_(static_cast<int64_t>(value)) {}  // NOLINT(google-explicit-constructor)
  Dim(std::shared_ptr<const Polynomial> polynomial, int64_t hint)
      : hint_(hint), polynomial_(std::move(polynomial)) {}

  bool is_static() const { return !polynomial_; }
  /// Whether this is that constant for all shapes. Records no guard.
  bool is(int64_t value) const { return is_static() && hint_ == value; }
  /// The value for the shapes at hand. Records no guard: for static dims and heuristics only.
  int64_t hint() const { return hint_; }
  /// The value for the shapes at hand, guarded to stay so.
  int64_t specialize() const;
  int64_t evaluate(Bindings bindings) const;

  uint64_t hash() const;
  std::string text() const;
  const Polynomial* polynomial() const { return polynomial_.get(); }

 private:
  int64_t hint_ = 0;
  std::shared_ptr<const Polynomial> polynomial_;
};

Dim operator+(const Dim& a, const Dim& b);
Dim operator-(const Dim& a, const Dim& b);
Dim operator-(const Dim& a);
Dim operator*(const Dim& a, const Dim& b);
/// Rounds toward minus infinity, as do `%` and `ceil_div`. Division by zero gives zero.
Dim operator/(const Dim& a, const Dim& b);
Dim operator%(const Dim& a, const Dim& b);
Dim ceil_div(const Dim& a, const Dim& b);

bool operator==(const Dim& a, const Dim& b);
bool operator<(const Dim& a, const Dim& b);
inline bool operator>(const Dim& a, const Dim& b) { return b < a; }
inline bool operator<=(const Dim& a, const Dim& b) { return !(b < a); }
inline bool operator>=(const Dim& a, const Dim& b) { return !(a < b); }

// These three hold for all shapes when they say yes, and record no guard.
bool same(const Dim& a, const Dim& b);
bool is_nonnegative(const Dim& a);
bool is_multiple(const Dim& a, const Dim& factor);

using Shape = std::vector<Dim>;

Dim product(std::span<const Dim> dims);
bool same(const Shape& a, const Shape& b);
Shape to_shape(std::span<const int64_t> extents);
std::vector<int64_t> evaluate(const Shape& shape, Bindings bindings);
std::vector<int64_t> specialize(const Shape& shape);
/// Such as "[batch, 3, 224, 224]".
std::string text(const Shape& shape);

/// The symbols of one lowering, and the guards that it has relied on. Own it by `shared_ptr`.
class Symbols : public std::enable_shared_from_this<Symbols> {
 public:
  /// Extents are at least 1 and below 2^40. Values, which come from a tensor's content, are any.
  enum class Range : uint8_t { Extent, Value };
  enum class Relation : uint8_t { Zero, NonZero, Negative, NonNegative };
  struct Guard {
    Dim expression;
    Relation relation;
  };

  /// A new symbol. An extent whose hint is 0 becomes the guarded constant 0.
  Dim add(std::string name, int64_t hint, Range range = Range::Extent);
  size_t size() const { return hints_.size(); }
  Bindings hints() const { return hints_; }

  void guard(const Dim& expression, Relation relation);
  /// In the order in which they were recorded.
  std::span<const Guard> guards() const { return guards_; }
  /// Ends the recording of guards, after which any thread may use the dims.
  void seal() { sealed_ = true; }
  /// Whether the lowering is also right for these values.
  bool admits(Bindings bindings) const;
  /// One line a guard, for diagnostics.
  std::string describe_guards() const;

 private:
  std::vector<int64_t> hints_;
  std::vector<Guard> guards_;
  std::unordered_set<uint64_t> known_guards_;
  bool sealed_ = false;
};

}  // namespace ingot::ir

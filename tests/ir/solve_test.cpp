#include "ir/solve.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>

namespace ingot::ir {
namespace {

using Relation = Symbols::Relation;

constexpr int kReach = 6;

/// Random guards on three symbols, and on some that are derived from them.
class Puzzle {
 public:
  explicit Puzzle(int seed) : random_(seed) {
    for (int i = 0; i < 3; ++i) {
      dims_.push_back(symbols_->add("free", 0, Symbols::Range::Value));
      box_.push_back({-kReach, kReach});
    }
    dims_.push_back(derivations_.smaller(term(), term()));
    dims_.push_back(derivations_.larger(term(), term()));
    const FormulaPtr real = formula_of(ScalarOp::Cast, {formula_of(dims_[pick(5)])}, DType::F32);
    const FormulaPtr scaled = formula_of(pick(2) == 0 ? ScalarOp::Mul : ScalarOp::Div,
                                         {formula_of(7.5, DType::F32), real}, DType::F32);
    dims_.push_back(derivations_.add({.formula = formula_of(ScalarOp::Cast, {scaled}, DType::I8)},
                                     Symbols::Range::Value));
    for (const Derivation& each : derivations_.all()) box_.push_back(bounds_of(each, box_));
    for (int i = 0; i < 4; ++i)
      guards_.push_back({term() - term(), static_cast<Relation>(pick(4))});
  }

  bool passes(std::vector<int64_t> point) const {
    point.resize(3);
    derivations_.complete(point);
    return std::ranges::all_of(guards_, [&](const Guard& guard) {
      return verdict({guard.expression.evaluate(point), guard.relation}, {}) == true;
    });
  }

  bool has_solution() const {
    constexpr int kSide = 2 * kReach + 1;
    for (int i = 0; i < kSide * kSide * kSide; ++i) {
      if (passes({i % kSide - kReach, i / kSide % kSide - kReach, i / kSide / kSide - kReach})) {
        return true;
      }
    }
    return false;
  }

  std::optional<std::vector<int64_t>> solve() const {
    std::vector<int64_t> point(box_.size());
    int64_t steps = 1 << 20;
    const bool is_solved =
        satisfy(guards_, {box_, derivations_.all(), symbols_->hints()}, point, steps);
    return is_solved ? std::optional(point) : std::nullopt;
  }

 private:
  int pick(size_t count) { return static_cast<int>(random_() % count); }

  Dim term() {
    const Dim a = dims_[pick(dims_.size())];
    const Dim b = dims_[pick(dims_.size())];
    const std::array forms = {a,           a + b, a * b,           a * 3 + 1,
                              (a + b) / 3, a % 4, a / (b * b + 1), Dim(2)};
    return forms.at(pick(forms.size()));
  }

  std::mt19937 random_;
  std::shared_ptr<Symbols> symbols_ = std::make_shared<Symbols>();
  Derivations derivations_{symbols_, /*is_general=*/true};
  std::vector<Dim> dims_;
  std::vector<Bounds> box_;
  std::vector<Guard> guards_;
};

TEST(Solve, AgreesWithTryingEveryPoint) {
  int solved = 0;
  for (int seed = 0; seed < 600; ++seed) {
    const Puzzle puzzle(seed);
    const auto point = puzzle.solve();
    EXPECT_TRUE(point ? puzzle.passes(*point) : !puzzle.has_solution()) << seed;
    solved += point ? 1 : 0;
  }
  EXPECT_GT(solved, 100);
  EXPECT_LT(solved, 500);
}

TEST(Solve, RefutesClampsWithoutWalkingTheirRange) {
  const auto symbols = std::make_shared<Symbols>();
  Derivations derivations(symbols, /*is_general=*/true);
  const Dim a = symbols->add("a", 0, Symbols::Range::Value);
  const Dim b = symbols->add("b", 0, Symbols::Range::Value);
  const Dim excess = derivations.larger(a, b) - (a + b) / 2;
  const std::vector<Bounds> box(symbols->size(), {-1e9, 1e9});
  std::vector<int64_t> point(box.size());
  int64_t steps = 10;
  EXPECT_FALSE(satisfy({{{excess, Relation::Negative}}}, {box, derivations.all(), symbols->hints()},
                       point, steps));
  EXPECT_GE(steps, 0);
}

}  // namespace
}  // namespace ingot::ir

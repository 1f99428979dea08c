#include "runtime/rehearsal.h"

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <set>
#include <utility>

#include "support/hash.h"
#include "support/log.h"

namespace ingot::runtime {
namespace {

using Relation = ir::Symbols::Relation;

/// Whether the guard holds a size that nothing bounds against a vast number, such as the limit of
/// a 32-bit index. Plans for the far side would take gigabytes to tune, and hardly ever run.
bool turns_only_when_vast(const ir::Guard& guard, ir::Box box) {
  constexpr int64_t kVast = (int64_t{1} << 24) - 1;
  constexpr ir::Wide kUnbounded = 0x1p30L;
  const int64_t limit = guard.expression.evaluate(std::vector<int64_t>(box.size()));
  if (limit > -kVast && limit < kVast) return false;
  std::vector<ir::Bounds> bounded;
  for (const auto& [low, high] : box) {
    bounded.push_back({std::clamp(-kUnbounded, low, high), std::clamp(kUnbounded, low, high)});
  }
  const ir::Bounds all = bounds_of(guard.expression, box);
  const ir::Bounds some = bounds_of(guard.expression, bounded);
  return all.low != some.low || all.high != some.high;
}

}  // namespace

ir::Dim Trial::choose(int64_t low, const ir::Dim& high, int64_t usual) {
  if (high.is(low)) return low;
  if (guards_taken_ < symbols_->guards().size()) decide({});
  const size_t place = box_.size();
  const int64_t most = std::max(low, high.hint());
  int64_t value = place < given_values_.size() ? given_values_[place] : draw(low, most, usual);
  value = std::clamp(value, low, most);
  constexpr ir::Wide kLargestExtent = 0x1p40L;
  box_.push_back(
      {static_cast<ir::Wide>(low), std::min(bounds_of(high, box_).high, kLargestExtent)});
  usual_.push_back(usual);
  ir::Dim choice =
      symbols_->add("choice_" + std::to_string(place), value, ir::Symbols::Range::Value);
  terms_.push_back(choice);
  choice_end_ = terms_.size();
  if (!high.is_static()) {
    symbols_->guard(high - choice, Relation::NonNegative);
    decide({.is_given = true});
  }
  return choice;
}

/// Guards turn mostly at the ends of a range, at small or round sizes, and at equal ones.
int64_t Trial::draw(int64_t low, int64_t high, int64_t usual) {
  if (random_ == nullptr) return usual;
  constexpr int64_t kNear = 1024;
  usual = std::clamp<int64_t>(usual, 0, INT32_MAX);
  const auto between = [&](int64_t first, int64_t last) {
    return first + static_cast<int64_t>((*random_)() % (last - first + 1));
  };
  const int64_t middle = std::clamp(usual, low, high);
  const int64_t least = std::max(low, middle - kNear);
  const int64_t most = middle + std::min(high - middle, kNear);
  const int64_t any = between(least, most);
  const int64_t earlier = box_.empty() ? any : symbols_->hints()[between(0, std::ssize(box_) - 1)];
  const std::array kinds = {any,  any / 32 * 32, between(0, 3),     least,
                            most, earlier,       between(0, usual), usual};
  return kinds.at(between(0, kinds.size() - 1));
}

ir::Dim Trial::derive(const ir::Derivation& derivation) {
  const ir::Bounds bounds = bounds_of(derivation, box_);
  if (bounds.low == bounds.high) return static_cast<int64_t>(bounds.low);
  if (!derivation.formula) {
    const ir::Dim condition = equations_.simplify(derivation.condition);
    if (const auto is_negative = verdict({condition, Relation::Negative}, box_)) {
      return *is_negative ? derivation.if_negative : derivation.otherwise;
    }
  }
  return add(derivation);
}

ir::Dim Trial::add(const ir::Derivation& derivation) {
  ir::Dim symbol = derivations_.add(derivation, ir::Symbols::Range::Value);
  if (terms_.size() < symbols_->size()) {
    terms_.push_back(symbol);
    usual_.push_back(0);
    box_.push_back(bounds_of(derivation, box_));
  }
  return symbol;
}

std::vector<ir::Dim> Trial::follow(const ir::Symbols& symbols, const ir::Derivations& derivations,
                                   std::vector<ir::Dim> terms) {
  for (const ir::Derivation& derivation : derivations.all()) {
    const ir::Dim term = derive(ir::substitute(derivation, terms));
    terms.insert(terms.begin() + static_cast<ptrdiff_t>(derivation.symbol), term);
  }
  for (const auto& [expression, relation] : symbols.guards()) {
    symbols_->guard(ir::substitute(expression, terms), relation);
  }
  return terms;
}

void Trial::reach(const ir::Symbols& plan) {
  decide({.plan = &plan});
  plans_.push_back(&plan);
}

void Trial::fail(uint64_t place) { decide({.failure = place}); }

bool Trial::needs_equal(const ir::Dim& a, const ir::Dim& b) const {
  return equations_.simplify(a - b).is(0);
}

void Trial::decide(Decision decision) {
  for (const ir::Guard& guard : symbols_->guards().subspan(guards_taken_)) {
    const ir::Guard simpler{equations_.simplify(guard.expression), guard.relation};
    if (verdict(simpler, box_).has_value() || verdict(guard, box_).has_value()) continue;
    if (turns_only_when_vast(simpler, box_)) continue;
    if (guard.relation == Relation::Zero) equations_.add(simpler.expression);
    guards_.push_back(simpler);
  }
  guards_taken_ = symbols_->guards().size();
  decision.guard_count = guards_.size();
  decision.choice_end = choice_end_;
  decision.symbol_count = box_.size();
  decision.plan_count = plans_.size();
  decisions_.push_back(decision);
}

/// The paths through a model's stages are too many to try, so only a trial that meets something new
/// has its decisions varied, and random trials look for what that misses. Nothing depends on time
/// or chance, so equal builds make equal engines.
class Search {
 public:
  explicit Search(const std::function<void(Trial&)>& attempt) : attempt_(attempt) {}

  Rehearsal run(const Rehearsal* earlier) {
    if (earlier != nullptr) {
      for (const TrialScript& script : earlier->trials) attempt(trial_of(script), 0);
      if (result_.digest == earlier->digest) return *earlier;
    }
    attempt(Trial(), 0);
    std::mt19937_64 random;  // NOLINT(cert-msc32-c,cert-msc51-cpp)
    for (int fruitless = 0; may_go_on();) {
      if (!open_.empty()) {
        vary(open_.front());
        open_.pop_front();
        fruitless = 0;
      } else if (has_stages_ && fruitless++ < kRandomTrials) {
        attempt(Trial({}, {}, &random), 0);
      } else {
        break;
      }
    }
    log::debug("{} trials met {} plans, after {} steps of solving", trial_count_, plans_.size(),
               step_count_);
    return result_;
  }

 private:
  static constexpr size_t kMostPlans = 1024;
  static constexpr size_t kMostTrials = 16384;
  static constexpr int64_t kMostSteps = 1 << 22;
  // For one decision. A model that needs more is tied to each single size.
  static constexpr size_t kMostOutcomes = 48;
  static constexpr size_t kMostVariations = 512;
  static constexpr int64_t kStepsToSolve = 1 << 15;
  static constexpr int kRandomTrials = 256;
  static constexpr int kMostSecondLooks = 4;

  struct NewTrial {
    Trial trial;
    size_t first_open = 0;
    size_t new_end = 0;  // Past the last decision that no trial had met before.
  };

  struct Plan {
    size_t number = 0;
    int second_looks = 0;
  };

  Trial trial_of(const TrialScript& script) const {
    std::vector<const ir::Symbols*> plans;
    for (const size_t number : script.plans) {
      plans.push_back(number < plans_in_order_.size() ? plans_in_order_[number] : nullptr);
    }
    return Trial(script.values, std::move(plans));
  }

  TrialScript script_of(const Trial& trial) const {
    const ir::Bindings values = trial.symbols_->hints().first(trial.choice_end_);
    TrialScript script{{values.begin(), values.end()}};
    for (const ir::Symbols* plan : trial.plans_) script.plans.push_back(plans_.at(plan).number);
    return script;
  }

  /// Whether no trial has met the decision's outcome before.
  bool note(const Trial::Decision& decision) {
    if (decision.failure != 0) return failures_.insert(decision.failure).second;
    if (decision.plan == nullptr || plans_.contains(decision.plan)) return false;
    plans_[decision.plan] = {plans_in_order_.size()};
    plans_in_order_.push_back(decision.plan);
    for (const auto& [expression, relation] : decision.plan->guards()) {
      result_.digest = hash_mix(result_.digest + static_cast<int>(relation), expression.hash());
    }
    result_.digest = hash_mix(result_.digest, plans_.size());
    return true;
  }

  /// The decisions before `first_open` are being varied already.
  Trial attempt(Trial trial, size_t first_open) {
    try {
      attempt_(trial);
    } catch (const Trial::Unforeseeable& stop) {
      result_.shortfall = stop.what;
    }
    trial.decide({});
    has_stages_ |= trial.plans_.size() > 1;
    size_t new_end = ++trial_count_ == 1 ? trial.decisions_.size() : 0;
    for (size_t position = 0; position < trial.decisions_.size(); ++position) {
      if (note(trial.decisions_[position])) new_end = std::max(new_end, position + 1);
    }
    if (new_end == 0) return trial;
    result_.trials.push_back(script_of(trial));
    open_.push_back({trial, first_open, new_end});
    return trial;
  }

  bool may_go_on(bool is_within_own_limits = true) {
    if (is_within_own_limits && plans_.size() < kMostPlans && trial_count_ < kMostTrials &&
        step_count_ < kMostSteps) {
      return true;
    }
    result_.shortfall = "the model has too many cases to go through";
    return false;
  }

  void vary(NewTrial& subject) {
    auto& [trial, first_open, new_end] = subject;
    std::vector<ir::Guard> known;
    for (size_t position = 0; position < trial.decisions_.size(); ++position) {
      outcomes_.clear();
      variations_ = 0;
      // What comes before something new may combine with it. The rest is worth a few more looks.
      const Trial::Decision& decision = trial.decisions_[position];
      if (position >= first_open && !decision.is_given &&
          (position < new_end || decision.plan == nullptr ||
           ++plans_[decision.plan].second_looks <= kMostSecondLooks)) {
        vary(trial, trial, position, known);
      }
      std::ranges::copy(guards_of(trial, position), std::back_inserter(known));
    }
  }

  static std::span<const ir::Guard> guards_of(const Trial& trial, size_t position) {
    return std::span(trial.guards_)
        .first(trial.decisions_[position].guard_count)
        .subspan(position == 0 ? 0 : trial.decisions_[position - 1].guard_count);
  }

  /// A decision's guards in the symbols of the `subject`, a trial that came the same way up to it.
  static std::vector<ir::Guard> guards_for(Trial& subject, const Trial& trial, size_t position) {
    const std::span<const ir::Guard> own = guards_of(trial, position);
    std::vector<ir::Guard> guards(own.begin(), own.end());
    const Trial::Decision& decision = trial.decisions_[position];
    if (&subject == &trial || decision.choice_end == decision.symbol_count) return guards;
    std::vector<ir::Dim> terms = subject.terms_;
    terms.resize(decision.choice_end);
    for (const ir::Derivation& derivation : trial.derivations_.all()) {
      if (derivation.symbol < terms.size() || derivation.symbol >= decision.symbol_count) continue;
      terms.push_back(subject.add(ir::substitute(derivation, terms)));
    }
    for (ir::Guard& guard : guards) guard.expression = ir::substitute(guard.expression, terms);
    return guards;
  }

  /// Choices that pass the guards, if there are any. The search starts from the given ones.
  std::optional<std::vector<int64_t>> solve(std::span<const ir::Guard> guards, const Trial& subject,
                                            ir::Bindings start) {
    std::vector<int64_t> values(start.begin(), start.end());
    values.resize(subject.box_.size());
    int64_t steps = kStepsToSolve;
    const bool is_solved = ir::satisfy(
        guards, {subject.box_, subject.derivations_.all(), subject.usual_}, values, steps);
    step_count_ += kStepsToSolve - steps;
    values.resize(start.size());
    if (is_solved) return values;
    if (steps < 0) {
      log::debug("no trial was found, nor ruled out, for the guard on {}",
                 guards.back().expression.text());
      result_.shortfall = "the model's sizes depend on one another in ways too hard to solve";
    }
    return std::nullopt;
  }

  static bool have_one_way(const Trial& a, const Trial& b, size_t position) {
    const auto is_same = [](const Trial::Decision& x, const Trial::Decision& y) {
      return x.plan == y.plan && x.symbol_count == y.symbol_count;
    };
    return position < b.decisions_.size() &&
           a.decisions_[position].choice_end == b.decisions_[position].choice_end &&
           std::ranges::equal(std::span(a.decisions_).first(position),
                              std::span(b.decisions_).first(position), is_same);
  }

  /// Covers the choices that pass the `known` guards, as the trial's do, but not this decision's.
  /// Those fall into one part for each guard: the choices that fail it first.
  void vary(Trial& subject, const Trial& trial, size_t position, std::vector<ir::Guard>& known) {
    const size_t known_count = known.size();
    const Trial::Decision& decision = trial.decisions_[position];
    const auto way = std::span(trial.plans_).first(decision.plan_count);
    outcomes_.insert(decision.plan);
    for (const ir::Guard& guard : guards_for(subject, trial, position)) {
      if (!may_go_on()) break;
      known.push_back(ir::negation(guard));
      if (auto values = solve(known, subject, trial.symbols_->hints().first(decision.choice_end))) {
        if (!may_go_on(outcomes_.size() < kMostOutcomes && ++variations_ < kMostVariations)) break;
        const Trial other =
            attempt(Trial(std::move(*values), {way.begin(), way.end()}), position + 1);
        if (have_one_way(subject, other, position)) vary(subject, other, position, known);
      }
      known.back() = guard;
    }
    known.erase(known.begin() + static_cast<ptrdiff_t>(known_count), known.end());
  }

  const std::function<void(Trial&)>& attempt_;
  Rehearsal result_;
  std::deque<NewTrial> open_;
  std::map<const ir::Symbols*, Plan> plans_;
  std::vector<const ir::Symbols*> plans_in_order_;
  std::set<uint64_t> failures_;
  size_t trial_count_ = 0;
  int64_t step_count_ = 0;
  bool has_stages_ = false;
  // Of the decision that is being varied.
  std::set<const ir::Symbols*> outcomes_;
  size_t variations_ = 0;
};

Rehearsal rehearse(const std::function<void(Trial&)>& attempt, const Rehearsal* earlier) {
  return Search(attempt).run(earlier);
}

}  // namespace ingot::runtime

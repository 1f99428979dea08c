#include "runtime/rehearsal.h"

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <random>
#include <set>
#include <utility>

#include "support/log.h"

namespace ingot::runtime {

ir::Dim Trial::choose(ir::Interval range, int64_t usual) {
  if (range.low == range.high) return range.low;
  if (guards_taken_ < symbols_->guards().size()) decide({});
  const size_t choice = ranges_.size();
  ranges_.push_back(range);
  usual_.push_back(usual);
  if (choice == values_.size()) values_.push_back(usual);
  values_[choice] = std::clamp(values_[choice], range.low, range.high);
  return symbols_->add("choice_" + std::to_string(choice), values_[choice],
                       ir::Symbols::Range::Value);
}

std::vector<ir::Dim> Trial::follow(const ir::Symbols& symbols, const onnx::Derivations& derivations,
                                   std::vector<ir::Dim> terms, ir::Bindings bindings) {
  for (const size_t position : derivations.positions()) {
    terms.insert(terms.begin() + static_cast<ptrdiff_t>(position), bindings[position]);
    is_approximate_ = true;
  }
  for (const auto& [expression, relation] : symbols.guards()) {
    symbols_->guard(ir::substitute(expression, terms), relation);
  }
  return terms;
}

void Trial::reach(const ir::Symbols& plan) { decide({.plan = &plan}); }
void Trial::fail(uint64_t place) { decide({.failure = place}); }

void Trial::decide(Decision decision) {
  for (const auto& [expression, relation] : symbols_->guards().subspan(guards_taken_)) {
    const ir::Guard guard{equations_.simplify(expression), relation};
    if (guard.expression.is_static() || ir::always_holds(guard, ranges_)) continue;
    if (relation == ir::Symbols::Relation::Zero) equations_.add(guard.expression);
    guards_.push_back(guard);
  }
  guards_taken_ = symbols_->guards().size();
  decision.guard_count = guards_.size();
  decision.choice_count = ranges_.size();
  decisions_.push_back(decision);
}

/// The paths through a model's stages are too many to try, so only a trial that meets something new
/// has its decisions varied. Nothing depends on time or chance: a loaded engine makes the same
/// plans as its build did, and finds their kernels in its file.
class Search {
 public:
  explicit Search(const std::function<void(Trial&)>& attempt) : attempt_(attempt) {}

  std::optional<std::string> run() {
    const Trial first = attempt({}, 0);
    bool has_sampled = false;
    while (may_go_on()) {
      if (is_approximate_ && !std::exchange(has_sampled, true)) sample(first);
      if (open_.empty()) break;
      vary(open_.front());
      open_.pop_front();
    }
    log::debug("{} trials met {} plans, after {} steps of solving", trial_count_, plans_.size(),
               step_count_);
    return shortfall_;
  }

 private:
  static constexpr size_t kMostPlans = 512;
  static constexpr size_t kMostTrials = 4096;
  static constexpr int64_t kMostSteps = 1 << 21;
  // For one decision. A model that needs more is tied to each single size.
  static constexpr size_t kMostOutcomes = 48;
  static constexpr size_t kMostVariations = 512;
  static constexpr int64_t kStepsToSolve = 1 << 15;
  static constexpr int kSamples = 512;
  static constexpr int kMostSecondLooks = 4;

  struct NewTrial {
    Trial trial;
    size_t first_open = 0;
    size_t new_end = 0;  // Past the last decision that no trial had met before.
  };

  /// The decisions before `first_open` are being varied already.
  Trial attempt(std::vector<int64_t> values, size_t first_open) {
    Trial trial(std::move(values));
    try {
      attempt_(trial);
    } catch (const Trial::Unforeseeable& stop) {
      shortfall_ = stop.what;
    }
    trial.decide({});
    ++trial_count_;
    is_approximate_ |= trial.is_approximate_;
    size_t new_end = trial_count_ == 1 ? trial.decisions_.size() : 0;
    for (size_t position = 0; position < trial.decisions_.size(); ++position) {
      const Trial::Decision& decision = trial.decisions_[position];
      if ((decision.plan != nullptr && plans_.try_emplace(decision.plan).second) ||
          (decision.failure != 0 && failures_.insert(decision.failure).second)) {
        new_end = std::max(new_end, position + 1);
      }
    }
    if (new_end > 0) open_.push_back({trial, first_open, new_end});
    return trial;
  }

  bool may_go_on(bool is_within_own_limits = true) {
    if (is_within_own_limits && plans_.size() < kMostPlans && trial_count_ < kMostTrials &&
        step_count_ < kMostSteps) {
      return true;
    }
    shortfall_ = "the model has too many cases to go through";
    return false;
  }

  void vary(const NewTrial& subject) {
    const auto& [trial, first_open, new_end] = subject;
    std::vector<ir::Guard> known;
    for (size_t position = 0; position < trial.decisions_.size(); ++position) {
      outcomes_.clear();
      variations_ = 0;
      // What comes before something new may combine with it. The rest is worth a few more looks.
      const ir::Symbols* plan = trial.decisions_[position].plan;
      if (position >= first_open &&
          (position < new_end || plan == nullptr || ++plans_[plan] <= kMostSecondLooks)) {
        vary(trial, position, known);
      }
      std::ranges::copy(guards_of(trial, position), std::back_inserter(known));
    }
  }

  static std::span<const ir::Guard> guards_of(const Trial& trial, size_t position) {
    return std::span(trial.guards_)
        .first(trial.decisions_[position].guard_count)
        .subspan(position == 0 ? 0 : trial.decisions_[position - 1].guard_count);
  }

  /// Covers the choices that pass the `known` guards, as the trial's do, but not this decision's.
  /// Those fall into one part for each guard: the choices that fail it first.
  void vary(const Trial& trial, size_t position, std::vector<ir::Guard>& known) {
    const size_t known_count = known.size();
    const size_t choices = trial.decisions_[position].choice_count;
    outcomes_.insert(trial.decisions_[position].plan);
    for (const ir::Guard& guard : guards_of(trial, position)) {
      known.push_back(ir::negation(guard));
      std::vector<int64_t> values = trial.values_;
      values.resize(choices);
      if (!may_go_on()) break;
      int64_t steps = kStepsToSolve;
      const bool is_solved =
          ir::satisfy(known, std::span(trial.ranges_).first(choices), trial.usual_, values, steps);
      step_count_ += kStepsToSolve - steps + std::ssize(known);
      if (is_solved) {
        if (!may_go_on(outcomes_.size() < kMostOutcomes && ++variations_ < kMostVariations)) break;
        const Trial other = attempt(std::move(values), position + 1);
        // An approximate trial may have gone another way before this decision.
        if (position < other.decisions_.size() &&
            other.decisions_[position].choice_count == choices) {
          vary(other, position, known);
        }
      } else if (steps < 0) {
        is_approximate_ = true;
      }
      known.back() = guard;
    }
    known.erase(known.begin() + static_cast<ptrdiff_t>(known_count), known.end());
  }

  /// Where guards cannot be solved, tries input shapes from all over their ranges.
  void sample(const Trial& first) {
    std::mt19937_64 random;  // NOLINT(cert-msc32-c,cert-msc51-cpp): loads must repeat it.
    for (int count = 0; count < kSamples && may_go_on(); ++count) {
      std::vector<int64_t> values;
      for (const auto& [low, high] :
           std::span(first.ranges_).first(first.decisions_[0].choice_count)) {
        // Guards turn mostly at the ends of a range, at round sizes and at equal ones.
        const auto any = low + static_cast<int64_t>(random() % (high - low + 1));
        const std::array kinds = {any,           any, any,  any,
                                  any / 32 * 32, low, high, values.empty() ? any : values.back()};
        values.push_back(kinds.at(random() % kinds.size()));
      }
      attempt(std::move(values), 0);
    }
  }

  const std::function<void(Trial&)>& attempt_;
  std::deque<NewTrial> open_;
  /// With the second looks that each has had.
  std::map<const ir::Symbols*, int> plans_;
  std::set<uint64_t> failures_;
  size_t trial_count_ = 0;
  int64_t step_count_ = 0;
  bool is_approximate_ = false;
  std::optional<std::string> shortfall_;
  // Of the decision that is being varied.
  std::set<const ir::Symbols*> outcomes_;
  size_t variations_ = 0;
};

std::optional<std::string> rehearse(const std::function<void(Trial&)>& attempt) {
  return Search(attempt).run();
}

}  // namespace ingot::runtime

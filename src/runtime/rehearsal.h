#pragma once

#include <functional>
#include <random>

#include "ir/solve.h"
#include "runtime/settings.h"

/// Finding every plan that a range of shapes needs.
///
/// A trial goes through a call without computing anything. It chooses the inputs' free extents, and
/// whatever the host would read from the device. Each plan that it meets is a decision, which holds
/// under guards on those choices. The search then solves for choices that no known outcome of a
/// decision covers, and tries those, until none are left.
namespace ingot::runtime {

class Trial {
 public:
  /// Ends a trial that meets what no choice can stand for.
  struct Unforeseeable {
    std::string what;
  };

  /// The first symbols take these values, and the others random ones if there is a generator.
  explicit Trial(std::vector<int64_t> values = {}, std::vector<const ir::Symbols*> plans = {},
                 std::mt19937_64* random = nullptr)
      : given_values_(std::move(values)), given_plans_(std::move(plans)), random_(random) {}

  /// The plan to take next if several would serve, or null.
  const ir::Symbols* preferred_plan() const {
    return plans_.size() < given_plans_.size() ? given_plans_[plans_.size()] : nullptr;
  }
  /// A number from `low` to `high`, which is `usual` unless the search wants another. Comparing it
  /// guards the next decision.
  ir::Dim choose(int64_t low, const ir::Dim& high, int64_t usual);
  /// Takes on the guards of a lowering, given the terms of its symbols that are not derived. Gives
  /// the terms of all.
  std::vector<ir::Dim> follow(const ir::Symbols& symbols, const ir::Derivations& derivations,
                              std::vector<ir::Dim> terms);

  // These end a decision.
  void reach(const ir::Symbols& plan);
  /// `place` tells failures apart.
  void fail(uint64_t place);

  /// Whether the decisions so far need the two to be equal.
  bool needs_equal(const ir::Dim& a, const ir::Dim& b) const;

 private:
  friend class Search;

  struct Decision {
    size_t guard_count = 0;  // Its own, and all before.
    size_t choice_end = 0;   // Past the last symbol that was chosen before it.
    size_t symbol_count = 0;
    size_t plan_count = 0;  // Before it.
    const ir::Symbols* plan = nullptr;
    uint64_t failure = 0;
    /// Its guards hold in every call.
    bool is_given = false;
  };

  void decide(Decision decision);
  ir::Dim derive(const ir::Derivation& derivation);
  ir::Dim add(const ir::Derivation& derivation);
  int64_t draw(int64_t low, int64_t high, int64_t usual);

  std::vector<int64_t> given_values_;
  std::vector<const ir::Symbols*> given_plans_;
  std::mt19937_64* random_;
  std::shared_ptr<ir::Symbols> symbols_ = std::make_shared<ir::Symbols>();
  ir::Derivations derivations_{symbols_};
  size_t guards_taken_ = 0;
  ir::Equations equations_;
  std::vector<ir::Guard> guards_;
  std::vector<Decision> decisions_;
  std::vector<const ir::Symbols*> plans_;
  size_t choice_end_ = 0;
  // By symbol.
  std::vector<ir::Dim> terms_;
  std::vector<int64_t> usual_;
  std::vector<ir::Bounds> box_;
};

/// Calls `attempt`, which makes and keeps the plans that it lacks, on trials that meet them all.
/// The trials of an `earlier` search come first, and suffice if they meet the plans they met then.
Rehearsal rehearse(const std::function<void(Trial&)>& attempt, const Rehearsal* earlier);

}  // namespace ingot::runtime

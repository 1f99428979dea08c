#pragma once

#include <functional>

#include "ir/solve.h"
#include "onnx/derivations.h"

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

  /// The first choices take these values.
  explicit Trial(std::vector<int64_t> values) : values_(std::move(values)) {}

  /// A number in a range, which is `usual` unless the search wants another. Comparing it guards
  /// the next decision.
  ir::Dim choose(ir::Interval range, int64_t usual);
  /// Takes on the guards of a lowering, given the terms of its symbols that are not derived. Gives
  /// the terms of all.
  std::vector<ir::Dim> follow(const ir::Symbols& symbols, const onnx::Derivations& derivations,
                              std::vector<ir::Dim> terms, ir::Bindings bindings);

  // These end a decision.
  void reach(const ir::Symbols& plan);
  /// `place` tells failures apart.
  void fail(uint64_t place);

 private:
  friend class Search;

  struct Decision {
    size_t guard_count = 0;   // Its own, and all before.
    size_t choice_count = 0;  // Made before it.
    const ir::Symbols* plan = nullptr;
    uint64_t failure = 0;
  };

  void decide(Decision decision);

  std::shared_ptr<ir::Symbols> symbols_ = std::make_shared<ir::Symbols>();
  size_t guards_taken_ = 0;
  ir::Equations equations_;
  std::vector<ir::Guard> guards_;
  std::vector<Decision> decisions_;
  /// Some guard is on a derived symbol, and the trial has had to take that for a constant.
  bool is_approximate_ = false;
  // By choice.
  std::vector<int64_t> values_;
  std::vector<int64_t> usual_;
  std::vector<ir::Interval> ranges_;
};

/// Calls `attempt`, which makes and keeps the plans that it lacks, on trials that meet them all.
/// Says why if it has to stop short.
std::optional<std::string> rehearse(const std::function<void(Trial&)>& attempt);

}  // namespace ingot::runtime

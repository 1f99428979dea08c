// A Loop that runs from the host.
//
// Its first rounds are launched one by one. If they turn out to be one small graph each, the rest
// go in batches: one graph of several rounds, whose counter stays on the device, so that every
// launch has the same arguments and a GPU replays it. A counted loop never waits. One that data
// ends reads a batch's conditions at once, and goes back if the batch ran past the end.

#include <ingot/error.h>

#include <algorithm>
#include <map>
#include <utility>

#include "ir/ops.h"
#include "onnx/fail.h"
#include "onnx/ops/control.h"
#include "runtime/stage_run.h"
#include "support/log.h"

namespace ingot::runtime {
namespace {

using onnx::ElementType;
using onnx::Slot;
using Kind = Slot::Kind;

constexpr int64_t kBatchRounds = 8;
/// Beside more kernels than this, a launch and a wait cost little.
constexpr size_t kMostBatchedKernels = 32;
/// Looking ahead may waste a batch, which a loop this short would not repay.
constexpr int64_t kRoundsBeforeLookingAhead = 4;
/// A trial varies the first rounds, and then runs enough to meet batches and what follows them.
constexpr int64_t kVariedRounds = 3;
constexpr int64_t kTrialRounds = kRoundsBeforeLookingAhead + 2 * kBatchRounds + 2;

Slot number(int64_t value) { return Slot::of_integers(ElementType::I64, {}, {&value, 1}); }

/// As one row of a taller tensor.
Slot as_row(Slot slot) {
  std::vector<int64_t> shape = slot.tensor.shape();
  shape.insert(shape.begin(), 1);
  slot.tensor = slot.tensor.reshaped(std::move(shape));
  slot.free <<= 1;
  if (!slot.terms.empty()) slot.terms.insert(slot.terms.begin(), 1);
  return slot;
}

/// In a trial, gives a slot other numbers.
void set_terms(Slot& slot, std::vector<ir::Dim> terms) {
  std::vector<int64_t> values;
  for (const ir::Dim& term : terms) values.push_back(term.hint());
  slot.tensor = slot.kind == Kind::Stored
                    ? Tensor(slot.tensor.dtype(), values, nullptr, slot.tensor.device())
                    : Slot::of_integers(slot.type, slot.tensor.shape(), values).tensor;
  slot.terms = std::move(terms);
}

}  // namespace

class LoopRun {
 public:
  LoopRun(StageRun& run, const onnx::Step& step)
      : run_(run), step_(step), layout_(step), rows_(layout_.carried + layout_.scanned) {}

  std::vector<Slot> run() {
    const Slot trip_count = run_.get(step_.inputs[0]);
    const Slot condition = run_.get(step_.inputs[1]);
    const ir::Dim rounds = trip_count.kind == Kind::Nothing ? INT64_MAX : run_.integer(trip_count);
    goes_on_ = condition.kind == Kind::Nothing || run_.integer(condition) != 0;
    for (size_t i = 0; i < layout_.carried; ++i) {
      state_.push_back(carried(run_.get(step_.inputs[2 + i]), {}));
    }
    const std::vector<Slot> first_state = state_;

    if (run_.trial_ != nullptr) {
      rehearse(rounds);
    } else {
      run_until(rounds.hint());
    }

    std::vector<Slot> results = state_;
    results.resize(rows_.size());
    for (size_t i = 0; i < rows_.size(); ++i) {
      if (!rows_[i].empty()) {
        results[i] = joined(rows_[i], /*is_scan=*/i >= layout_.carried);
      } else if (i >= layout_.carried) {
        const onnx::Item none = layout_.empty_scan(i - layout_.carried);
        results[i] = Slot::of_constant(none.type, none.tensor);
      }
    }
    if (run_.trial_ != nullptr && round_ > kVariedRounds) generalize(results, first_state, rounds);
    return results;
  }

 private:
  /// Frees whatever may change between rounds, so that one compiled body serves them all.
  Slot carried(Slot slot, const Slot& before) {
    constexpr int64_t kMaxIntegers = 8;
    if (slot.kind == Kind::Constant) {
      const bool is_counter =
          !is_float(slot.constant->dtype) && slot.constant->size() <= kMaxIntegers;
      slot = is_counter ? run_.integers(slot) : run_.stored(slot);
    }
    if (slot.kind == Kind::Integers) slot.free = Slot::kAllFree;
    const std::vector<int64_t>& shape = slot.tensor.shape();
    if (slot.kind == Kind::Stored && before.kind == Kind::Stored &&
        shape.size() == before.tensor.shape().size()) {
      slot.free |= before.free;
      for (size_t axis = 0; axis < shape.size(); ++axis) {
        if (shape[axis] != before.tensor.shape()[axis]) slot.free |= uint64_t{1} << axis;
      }
    }
    return slot;
  }

  /// Takes on the carried and the scanned outputs of some rounds.
  void advance(std::span<const Slot> outputs, int64_t rounds, bool are_stacked) {
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (i >= layout_.carried) {
        const Slot rows = run_.stored(outputs[i]);
        rows_[i].push_back(are_stacked ? rows : as_row(rows));
      } else if (step_.only_grows[i]) {
        // It is collected like a scan output, and from now on the body appends to nothing. So its
        // arguments stay the same, and no row is copied in every round.
        const Slot& rows = rows_[i].emplace_back(run_.stored(outputs[i]));
        if (round_ == 0)
          state_[i] = Slot::of_constant(rows.type, ir::full({0}, 0, rows.tensor.dtype()));
      } else {
        state_[i] = carried(outputs[i], state_[i]);
      }
    }
    round_ += rounds;
  }

  void run_until(int64_t end) {
    while (goes_on_ && round_ < end) {
      const bool may_batch = suits_batches_ && end - round_ >= kBatchRounds &&
                             (is_counted_ || round_ >= kRoundsBeforeLookingAhead);
      if (may_batch && run_batch()) continue;
      const Slot condition = run_round();
      if (round_ < end) goes_on_ = run_.integer(condition) != 0;
    }
  }

  /// Gives the condition.
  Slot run_round() {
    const StageRun::Counts before = run_.counts_;
    std::vector<Slot> inputs = {number(round_), yes_};
    if (late_round_) set_terms(inputs[0], {*late_round_});
    inputs.insert(inputs.end(), state_.begin(), state_.end());
    const std::vector<Slot> outputs = run_.run_block(layout_.body, std::move(inputs));
    advance(std::span(outputs).subspan(1), 1, /*are_stacked=*/false);
    counter_.reset();

    const StageRun::Counts& after = run_.counts_;
    const auto is_tensor = [](const Slot& slot) {
      return slot.kind != Kind::Nothing && slot.kind != Kind::Sequence;
    };
    // A condition that the host works out by itself needs neither a wait nor a batch.
    is_counted_ = outputs[0].kind == Kind::Constant;
    suits_batches_ =
        !has_given_up_batches_ &&
        (is_counted_ || (outputs[0].kind == Kind::Stored && run_.shared_.looks_ahead)) &&
        after.stages == before.stages + 1 && after.draws == before.draws &&
        after.kernels > before.kernels && after.kernels - before.kernels <= kMostBatchedKernels &&
        std::ranges::all_of(state_, is_tensor);
    return outputs[0];
  }

  std::optional<BoundStage> find_batch() {
    const onnx::Block& batch = *step_.batch;
    StageResources& shared = run_.shared_;
    if (const std::scoped_lock lock(shared.mutex); shared.unusable_batches.contains(&batch)) {
      return std::nullopt;
    }
    std::vector<Slot> inputs = {batch_settings_,
                                counter_ ? *counter_ : run_.stored(number(round_))};
    for (const Slot& slot : state_) {
      inputs.push_back(slot.kind == Kind::Integers ? run_.stored(slot) : slot);
    }
    run_.set_inputs(batch, std::move(inputs));
    try {
      return run_.find_stage(onnx::Progress(batch));
    } catch (const ModelError&) {
      // Most likely, the body takes a size from a counter. If it is at fault, a round will say so.
      // The state of a trial's late round is only a guess.
      const std::scoped_lock lock(shared.mutex);
      if (!late_round_) shared.unusable_batches.insert(&batch);
      return std::nullopt;
    }
  }

  /// False if these rounds must run one by one.
  bool run_batch() {
    std::optional<BoundStage> bound = find_batch();
    has_given_up_batches_ = true;
    if (!bound) return false;
    const std::vector<Slot> outputs = run_.run_stage(std::move(*bound));
    int64_t due = kBatchRounds;
    if (!is_counted_) {
      try {
        const Slot conditions = run_.integers(outputs[0]);
        const auto end = std::ranges::find(conditions.numbers(), 0);
        goes_on_ = end == conditions.numbers().end();
        if (!goes_on_) due = end - conditions.numbers().begin() + 1;
      } catch (const plan::Faults&) {
        return false;  // They may come from rounds past the end, which do not count.
      }
    }
    if (due < kBatchRounds) {
      for (int64_t i = 0; i < due; ++i) run_round();
      return true;
    }
    advance(std::span(outputs).subspan(2, rows_.size()), kBatchRounds, /*are_stacked=*/true);
    counter_ = outputs.back();
    has_given_up_batches_ = false;
    return true;
  }

  /// The rows of all parts, one below the other.
  Slot joined(std::vector<Slot> parts, bool is_scan) {
    const auto is_empty = [](const Slot& part) { return part.tensor.size() == 0; };
    if (!is_scan) {
      // As in a Concat, an empty part may have any shape.
      if (std::ranges::all_of(parts, is_empty)) return parts.back();
      std::erase_if(parts, is_empty);
    }
    Slot result = parts[0];
    ir::Dim height = 0;
    std::vector<int64_t> shape = result.tensor.shape();
    for (const Slot& part : parts) {
      const std::vector<int64_t>& own = part.tensor.shape();
      if (part.tensor.dtype() != result.tensor.dtype() || own.size() != shape.size() ||
          !std::equal(own.begin() + 1, own.end(), shape.begin() + 1)) {
        onnx::fail("{} its shape or type between rounds",
                   is_scan ? "a scan output changes" : "what its body appends changes");
      }
      height = height + part.term(0);
      result.free |= part.free | 1;
    }
    shape[0] = height.hint();
    result.tensor = run_.allocate(result.tensor.dtype(), shape);
    if (run_.trial_ != nullptr) {
      result.terms = parts[0].all_terms();
      result.terms[0] = height;
      return result;
    }
    auto* target = static_cast<std::byte*>(result.tensor.data());
    for (const Slot& part : parts) {
      if (!is_empty(part)) run_.stream_->upload(target, part.tensor.data(), part.tensor.bytes());
      target += part.tensor.bytes();
    }
    return result;
  }

  // Trials.

  void rehearse(const ir::Dim& rounds) {
    std::vector<Slot> before;
    while (goes_on_ && round_ < kVariedRounds && round_ < rounds) {
      before = state_;
      const Slot condition = run_round();
      goes_on_ = round_ < rounds && run_.integer(condition) != 0;
      if (suits_batches_ && is_counted_ && round_ + kBatchRounds <= rounds) break;
    }
    if (!goes_on_ || round_ >= rounds) return;
    // Up to here, loops differ in whether they come to a batch, and whether a round follows that.
    const bool is_short = rounds <= kRoundsBeforeLookingAhead + kBatchRounds + 1;
    const int64_t end = is_short ? rounds.specialize() : std::min(rounds.hint(), kTrialRounds);
    const std::vector<Slot> early = state_;
    const int64_t early_round = round_;
    const bool was_choosing = std::exchange(run_.is_choosing_, false);
    run_until(end);
    run_.is_choosing_ = was_choosing;
    if (!was_choosing || !goes_on_ || is_short) return;
    try {
      LoopRun(*this).try_late_round(rounds, before, early, early_round);
    } catch (const ModelError& error) {
      log::debug("a late round fails: {}", error.what());  // The loop may end before it.
    }
  }

  /// Runs a round whose number is a choice, since a body may change its course at any time.
  /// `before` and `early` are the states around the last varied round. What has since grown as it
  /// did then is taken to go on so.
  void try_late_round(const ir::Dim& rounds, const std::vector<Slot>& before,
                      const std::vector<Slot>& early, int64_t early_round) {
    const bool is_endless = rounds.is_static() && rounds.hint() > StageRun::kLargestChoice;
    const ir::Dim round = is_endless ? run_.guess(early_round, StageRun::kLargestChoice, round_)
                                     : run_.trial_->choose(early_round, rounds - 1, round_);
    std::map<int64_t, ir::Dim> guesses;
    for (size_t i = 0; i < state_.size(); ++i) {
      std::vector<ir::Dim> terms = state_[i].all_terms();
      const std::vector<ir::Dim> second = before[i].all_terms();
      const std::vector<ir::Dim> third = early[i].all_terms();
      if (terms.empty() || state_[i].kind != before[i].kind || terms.size() != second.size() ||
          terms.size() != third.size()) {
        continue;
      }
      for (size_t at = 0; at < terms.size(); ++at) {
        const ir::Dim growth = third[at] - second[at];
        terms[at] = same(terms[at], third[at] + growth * (round_ - early_round))
                        ? third[at] + growth * (round - early_round)
                        : guess_like(terms[at].hint(), guesses);
      }
      set_terms(state_[i], std::move(terms));
    }
    round_ = round.hint();
    late_round_ = round;
    if (suits_batches_ && round + kBatchRounds <= rounds) LoopRun(*this).run_batch();
    run_round();
    // That one may have changed the state's structure.
    late_round_ = round + 1;
    if (*late_round_ < rounds) run_round();
  }

  /// Numbers that are equal now are taken to stay so.
  ir::Dim guess_like(int64_t value, std::map<int64_t, ir::Dim>& guesses) {
    if (!guesses.contains(value)) {
      guesses[value] =
          run_.guess(std::min<int64_t>(value, 1), std::max(value, StageRun::kLargestChoice), value);
    }
    return guesses[value];
  }

  /// A trial has cut the loop short, so whatever grew in it might have come to anything.
  void generalize(std::vector<Slot>& results, const std::vector<Slot>& first_state,
                  const ir::Dim& rounds) {
    if (!run_.is_choosing_) return;
    std::map<int64_t, ir::Dim> chosen;
    if (is_counted_) chosen[round_] = rounds;
    for (size_t i = 0; i < results.size(); ++i) {
      const std::span<const int64_t> numbers = results[i].numbers();
      if (numbers.empty()) continue;
      const bool is_joined = !rows_[i].empty();
      const std::span<const int64_t> first = is_joined ? numbers : first_state[i].numbers();
      std::vector<ir::Dim> terms;
      for (const int64_t value : numbers) {
        const size_t at = terms.size();
        const bool has_changed = is_joined ? at == 0 && value > 0
                                           : first.size() == numbers.size() && first[at] != value &&
                                                 first_state[i].kind == results[i].kind;
        terms.push_back(has_changed ? guess_like(value, chosen) : results[i].term(at));
      }
      set_terms(results[i], std::move(terms));
    }
  }

  StageRun& run_;
  const onnx::Step& step_;
  const onnx::LoopLayout layout_;
  const Slot yes_ = Slot::of_constant(ElementType::Bool, ir::scalar(1, DType::Bool));
  const Slot batch_settings_ = Slot::of_constant(
      ElementType::I64, ir::dims({kBatchRounds, run_.shared_.stores_narrow ? 1 : 0}, {2}));

  int64_t round_ = 0;
  bool goes_on_ = true;
  std::vector<Slot> state_;
  /// For each result that is joined at the end, its parts.
  std::vector<std::vector<Slot>> rows_;

  bool is_counted_ = false;
  bool suits_batches_ = false;
  bool has_given_up_batches_ = false;
  /// `round_` on the device, as the latest batch has left it.
  std::optional<Slot> counter_;
  /// In a trial, what `round_` stands for.
  std::optional<ir::Dim> late_round_;
};

std::vector<Slot> StageRun::run_loop(const onnx::Step& step) { return LoopRun(*this, step).run(); }

}  // namespace ingot::runtime

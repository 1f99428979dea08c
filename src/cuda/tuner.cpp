#include "cuda/tuner.h"

#include <algorithm>
#include <deque>

#include "cuda/bench.h"
#include "cuda/jit.h"
#include "cuda/source.h"
#include "support/hash.h"
#include "support/log.h"

namespace ingot::cuda {
namespace {

struct Effort {
  size_t probes;     // Candidates timed with a stand-in epilogue.
  size_t finalists;  // Candidates compiled and timed as they are.
  int rounds;
};

Effort effort_at(int level) {
  static constexpr std::array<Effort, 6> kEfforts = {
      {{0, 1, 0}, {6, 1, 1}, {16, 2, 2}, {40, 3, 2}, {80, 5, 3}, {1000, 10, 5}}};
  return kEfforts.at(std::clamp(level, 0, 5));
}

/// Groups that would get the same kernels share one choice.
struct Choice {
  std::string key;
  int group = 0;  // The first of them.
  std::vector<Candidate> shortlist;
  bool is_settled = false;
};

class Tuner {
 public:
  Tuner(plan::Schedule schedule, ir::Bindings hints, const Hardware& hardware,
        const plan::BackendOptions& options, Store& store)
      : executable_(std::make_shared<Executable>(std::move(schedule))),
        schedule_(executable_->schedule()),
        hints_(hints),
        hardware_(hardware),
        options_(options),
        effort_(effort_at(options.optimization_level)),
        store_(store) {}

  std::shared_ptr<const Executable> build(const std::optional<Context>& context) {
    gather_choices();
    const std::string pacing_key = fmt::format("pacing-{:016x}", plan_hash_);
    const std::optional<std::string> pacing = recall(pacing_key);
    for (const Pacing& known : Pacing::all()) {
      if (pacing == known.label()) executable_->pacing = known;
    }
    if (!context || options_.optimization_level == 0 ||
        (pacing && std::ranges::all_of(choices_, &Choice::is_settled))) {
      load_winners();
    } else {
      const Context::Scope scope(*context);
      Bench bench(*context, schedule_, hints_, hardware_.dependent_launch);
      load_winners(false);
      run_heat(bench, &Candidate::generate_probe, effort_.probes);
      run_heat(bench, &Candidate::generate, effort_.finalists);
      load_winners();
      choose_pacing(bench);
    }
    if (context && options_.cache && options_.optimization_level > 0) {
      for (const Choice& choice : choices_)
        options_.cache->insert(choice.key, choice.shortlist[0].label, true);
      options_.cache->insert(pacing_key, executable_->pacing.label(), true);
    }
    return executable_;
  }

 private:
  std::optional<std::string> recall(const std::string& key) const {
    if (!options_.cache || options_.optimization_level == 0) return std::nullopt;
    return options_.cache->find(key);
  }

  std::string key_of(const Kernel& kernel) const {
    uint64_t hash = hash_mix(hardware_.multiprocessors, options_.optimization_level);
    hash = hash_mix(hash_mix(hash, kernel.blocks.hint()), hardware_.dependent_launch ? 1 : 0);
    for (const Dim& integer : kernel.integers) hash = hash_mix(hash, integer.hint());
    return fmt::format("choice-{}-{:016x}", cubin_key(kernel.source, hardware_.architecture), hash);
  }

  void gather_choices() {
    std::unordered_map<std::string, size_t> known;
    for (const plan::Group& group : schedule_.groups) {
      const std::vector<Candidate>& candidates = candidates_.emplace_back(
          candidates_for(problems_.emplace_back(Problem::of(schedule_, group, hardware_))));
      const std::string key = key_of(candidates.at(0).generate());
      plan_hash_ = hash_text(key, plan_hash_);
      const auto [entry, is_new] = known.try_emplace(key, choices_.size());
      choice_of_.push_back(entry->second);
      if (!is_new) continue;
      Choice choice{key, static_cast<int>(candidates_.size()) - 1, candidates};
      const auto recalled =
          std::ranges::find(candidates, recall(key).value_or(""), &Candidate::label);
      if (recalled != candidates.end()) choice.shortlist = {*recalled};
      choice.is_settled = choice.shortlist.size() == 1;
      choices_.push_back(std::move(choice));
    }
  }

  void load_winners(bool keep = true) {
    std::vector<Kernel> kernels;
    executable_->labels.clear();
    for (size_t group = 0; group < candidates_.size(); ++group) {
      const std::vector<Candidate>& candidates = candidates_[group];
      auto winner = std::ranges::find(candidates, choices_[choice_of_[group]].shortlist[0].label,
                                      &Candidate::label);
      if (winner == candidates.end()) winner = candidates.begin();
      kernels.push_back(winner->generate());
      executable_->labels.push_back(winner->label);
    }
    executable_->kernels = store_.load(std::move(kernels), schedule_, keep);
  }

  /// Times the first `entrants` of each open shortlist, and leaves those, the fastest first.
  void run_heat(Bench& bench, std::function<Kernel()> Candidate::* generate, size_t entrants) {
    std::vector<Kernel> kernels;
    std::vector<Choice*> open(schedule_.groups.size());
    for (Choice& choice : choices_) {
      if (choice.is_settled || !(choice.shortlist[0].*generate)) continue;
      // Kernels that have no probes are small, and quick to compile.
      const size_t wanted = choice.shortlist[0].generate_probe ? entrants : 2 * entrants;
      choice.shortlist.resize(std::min(wanted, choice.shortlist.size()));
      if (choice.shortlist.size() == 1) continue;
      open[choice.group] = &choice;
      for (const Candidate& candidate : choice.shortlist)
        kernels.push_back((candidate.*generate)());
    }
    const std::vector<LoadedKernel> loaded = store_.load(std::move(kernels), schedule_, false);
    auto next = loaded.begin();
    for (size_t group = 0; group < open.size(); ++group) {
      bench.run(executable_->kernels[group]);
      if (open[group] == nullptr) continue;
      std::string report;
      for (Candidate& candidate : open[group]->shortlist) {
        const double rating = candidate.estimate_us;
        candidate.estimate_us = bench.time(*next++, effort_.rounds);
        append(report, "  {:8.2f} us (rated {:.2f})  {}", candidate.estimate_us, rating,
               candidate.label);
      }
      log::debug("timed {}:\n{}", summary(schedule_.groups[group]), report);
      std::ranges::stable_sort(open[group]->shortlist, {}, &Candidate::estimate_us);
    }
  }

  void choose_pacing(Bench& bench) {
    std::pair<double, Pacing> best = {1e30, {}};
    for (const Pacing& pacing : Pacing::all()) {
      executable_->pacing = pacing;
      const double time = bench.time(*executable_, 2 * effort_.rounds);
      log::debug("{:8.1f} us with {}", time, pacing.label());
      if (time < 0.995 * best.first) best = {time, pacing};
    }
    executable_->pacing = best.second;
  }

  std::shared_ptr<Executable> executable_;
  const plan::Schedule& schedule_;
  ir::Bindings hints_;
  const Hardware& hardware_;
  const plan::BackendOptions& options_;
  Effort effort_;
  Store& store_;
  // By group.
  std::deque<Problem> problems_;
  std::vector<std::vector<Candidate>> candidates_;
  std::vector<size_t> choice_of_;
  std::vector<Choice> choices_;
  uint64_t plan_hash_ = 0;
};

}  // namespace

std::shared_ptr<const Executable> build_executable(plan::Schedule schedule, ir::Bindings hints,
                                                   const std::optional<Context>& context,
                                                   const Hardware& hardware,
                                                   const plan::BackendOptions& options,
                                                   Store& store) {
  return Tuner(std::move(schedule), hints, hardware, options, store).build(context);
}

}  // namespace ingot::cuda

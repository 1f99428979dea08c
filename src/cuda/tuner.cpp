#include "cuda/tuner.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>
#include <set>

#include "cuda/bench.h"
#include "cuda/in_place.h"
#include "cuda/jit.h"
#include "cuda/source.h"
#include "cuda/sparse.h"
#include "support/hash.h"
#include "support/log.h"

namespace ingot::cuda {
namespace {

using Release = Manner::Release;

struct Effort {
  size_t probes;     // Candidates timed alone, with a stand-in epilogue.
  size_t finalists;  // Candidates compiled as they are, and timed within the whole plan.
  int rounds;
  int sweeps;
};

Effort effort_at(int level) {
  static constexpr std::array<Effort, 6> kEfforts = {
      {{0, 1, 0, 0}, {4, 1, 3, 1}, {10, 2, 5, 1}, {18, 4, 6, 2}, {50, 8, 9, 2}, {1000, 16, 15, 3}}};
  return kEfforts.at(std::clamp(level, 0, 5));
}

/// A candidate, by its place in a shortlist, and a manner.
struct Setting {
  size_t candidate = 0;
  Manner manner;
};

/// Groups that would get the same kernels share one choice.
struct Choice {
  std::string key;
  std::vector<size_t> groups;
  std::vector<Candidate> shortlist;
  Setting setting;
  bool is_settled = false;
  double weight = 1;

  void keep_best(size_t usual_count) {
    const auto count = static_cast<size_t>(std::ceil(weight * static_cast<double>(usual_count)));
    shortlist.resize(std::min(count, shortlist.size()));
  }

  std::string text() const {
    return fmt::format("{}{}{}", static_cast<int>(setting.manner.release),
                       static_cast<int>(setting.manner.turns_back),
                       shortlist[setting.candidate].label);
  }

  void settle_on(const std::string& text) {
    if (text.size() < 2) return;
    const auto found = std::ranges::find(shortlist, text.substr(2), &Candidate::label);
    if (found == shortlist.end()) return;
    shortlist = {*found};
    setting = {0, {static_cast<Release>(text[0] - '0'), text[1] == '1'}};
    is_settled = true;
  }
};

class Tuner {
 public:
  Tuner(plan::Schedule schedule, ir::Bindings hints, const Hardware& hardware,
        const plan::BackendOptions& options, Store& store)
      : executable_(std::make_shared<Executable>(std::move(schedule))),
        schedule_(executable_->schedule()),
        last_readers_(last_readers(schedule_)),
        hints_(hints),
        hardware_(hardware),
        options_(options),
        cache_(options.optimization_level > 0 ? options.cache.get() : nullptr),
        level_(options.optimization_level),
        effort_(effort_at(level_)),
        store_(store) {}

  std::shared_ptr<const Executable> build(const std::optional<Context>& context) {
    gather_choices();
    const std::string plan_key = fmt::format("branches-{:016x}", plan_hash_);
    const std::string branches = recall(plan_key);
    executable_->has_branches = branches == "yes";
    const bool is_known = !branches.empty() && std::ranges::all_of(choices_, &Choice::is_settled);
    const bool tunes = context && level_ > 0 && !is_known && !choices_.empty();
    executable_->steps = load_chosen(!tunes);
    if (tunes) tune(*context);
    if (tunes && options_.sparse) report_sparsity();
    if (context && cache_ != nullptr) {
      for (const Choice& choice : choices_) cache_->insert(choice.key, choice.text(), true);
      cache_->insert(plan_key, executable_->has_branches ? "yes" : "no", true);
    }
    return executable_;
  }

 private:
  void report_sparsity() const {
    const auto is_sparse = [](const Step& step) { return step.label.starts_with("sparse"); };
    log::info("{} layers have 2:4 weights, and {} of them are faster on sparse tensor cores",
              std::ranges::count(problems_, true, &Problem::is_sparse),
              std::ranges::count_if(executable_->steps, is_sparse));
  }

  std::string recall(const std::string& key) const {
    return cache_ != nullptr ? cache_->find(key).value_or("") : "";
  }

  std::string key_of(const Kernel& kernel) const {
    uint64_t hash = hash_mix(hash_mix(hardware_.multiprocessors, level_), kernel.blocks.hint());
    for (const Dim& integer : kernel.integers) hash = hash_mix(hash, integer.hint());
    return fmt::format("choice-{}-{:016x}", cubin_key(kernel.source, hardware_.architecture), hash);
  }

  void gather_choices() {
    std::unordered_map<std::string, size_t> known;
    for (const plan::Group& group : schedule_.groups) {
      Problem& problem = problems_.emplace_back(Problem::of(schedule_, group, hardware_));
      problem.is_sparse = options_.sparse && has_sparse_weights(group, options_.evaluate);
      const std::vector<Candidate>& candidates = candidates_.emplace_back(candidates_for(problem));
      const std::string key =
          key_of(candidates.at(0).generate()) + (problem.is_sparse ? "-sparse" : "");
      plan_hash_ = hash_text(key, plan_hash_);
      const auto [entry, is_new] = known.try_emplace(key, choices_.size());
      if (is_new)
        choices_.emplace_back(key, std::vector<size_t>(), candidates).settle_on(recall(key));
      choices_[entry->second].groups.push_back(choice_of_.size());
      choice_of_.push_back(entry->second);
    }
  }

  /// The group's own version of a candidate of its choice.
  const Candidate& candidate_of(size_t group, size_t place) const {
    const std::vector<Candidate>& own = candidates_[group];
    const auto found = std::ranges::find(own, choices_[choice_of_[group]].shortlist[place].label,
                                         &Candidate::label);
    return found != own.end() ? *found : own[0];
  }

  Step step_of(size_t group, LoadedKernel loaded, std::string label) const {
    const int streamed = loaded.kernel.streamed_buffer;
    return {std::move(loaded), std::move(label), choices_[choice_of_[group]].setting.manner,
            streamed >= 0 && last_readers_[streamed] == group};
  }

  std::vector<Step> load_chosen(bool keep) {
    const auto chosen = [&](size_t group) -> const Candidate& {
      return candidate_of(group, choices_[choice_of_[group]].setting.candidate);
    };
    std::vector<Kernel> kernels;
    for (size_t group = 0; group < choice_of_.size(); ++group)
      kernels.push_back(chosen(group).generate());
    std::vector<LoadedKernel> loaded = store_.load(std::move(kernels), schedule_, keep);
    std::vector<Step> steps;
    for (size_t group = 0; group < loaded.size(); ++group)
      steps.push_back(step_of(group, std::move(loaded[group]), chosen(group).label));
    return steps;
  }

  void tune(const Context& context) {
    const Context::Scope scope(context);
    Bench bench(context, schedule_, hints_, hardware_.dependent_launch);
    weigh_choices(bench);
    rank_by_probes(bench);
    load_finalists();
    const std::vector<std::vector<Choice*>> batches = independent_batches();
    for (int sweep = 0; sweep < effort_.sweeps; ++sweep) {
      for (const std::vector<Choice*>& batch : batches) {
        improve(bench, batch, &Tuner::other_candidates);
        improve(bench, batch, &Tuner::other_manners);
      }
    }
    executable_->steps = load_chosen(true);
    executable_->has_branches = false;
    const double in_sequence = bench.time(*executable_, effort_.rounds);
    executable_->has_branches = true;
    const double side_by_side = bench.time(*executable_, effort_.rounds);
    executable_->has_branches = side_by_side < 0.995 * in_sequence;
    log::debug("tuned: {:.1f} us in sequence, {:.1f} us with branches", in_sequence, side_by_side);
  }

  void rank_by_probes(Bench& bench) {
    std::vector<Kernel> kernels;
    std::vector<std::string> keys;
    const auto is_probed = [](const Choice& choice) {
      return !choice.is_settled && choice.shortlist[0].generate_probe;
    };
    for (Choice& choice : choices_) {
      if (!is_probed(choice)) continue;
      choice.keep_best(effort_.probes);
      for (const Candidate& candidate : choice.shortlist) {
        keys.push_back(key_of(kernels.emplace_back(candidate.generate_probe())));
      }
    }
    const std::vector<LoadedKernel> probes = store_.load(std::move(kernels), schedule_, false);
    std::unordered_map<std::string, double> times;
    size_t next = 0;
    for (size_t group = 0; group < choice_of_.size(); ++group) {
      bench.run(executable_->steps[group].loaded);
      Choice& choice = choices_[choice_of_[group]];
      if (!is_probed(choice) || choice.groups[0] != group) continue;
      std::string report;
      for (Candidate& candidate : choice.shortlist) {
        double& time = times[keys[next]];
        if (time == 0) time = bench.time(probes[next], 2);
        ++next;
        append(report, "  {:8.2f} us (rated {:.2f})  {}", time, candidate.estimate_us,
               candidate.label);
        candidate.estimate_us = time;
      }
      log::debug("timed {}:\n{}", summary(schedule_.groups[group]), report);
      std::ranges::stable_sort(choice.shortlist, {}, &Candidate::estimate_us);
    }
  }

  /// Choices that take more of the plan's time get more of the effort.
  void weigh_choices(Bench& bench) {
    const std::vector<double> durations = bench.profile({executable_->steps}, 3)[0];
    const double total = std::accumulate(durations.begin(), durations.end(), 1e-3);
    for (Choice& choice : choices_) {
      double share = 0;
      for (const size_t group : choice.groups) share += durations[group] / total;
      choice.weight = std::clamp(std::sqrt(30 * share), 0.3, 2.5);
    }
  }

  void load_finalists() {
    for (Choice& choice : choices_) {
      // Kernels without probes have had no first round.
      const size_t extra = choice.shortlist[0].generate_probe ? 0 : effort_.finalists / 2;
      choice.keep_best(effort_.finalists + extra);
    }
    std::vector<Kernel> kernels;
    for (size_t group = 0; group < choice_of_.size(); ++group) {
      first_finalist_.push_back(kernels.size());
      for (size_t place = 0; place < choices_[choice_of_[group]].shortlist.size(); ++place) {
        kernels.push_back(candidate_of(group, place).generate());
      }
    }
    finalists_ = store_.load(std::move(kernels), schedule_, false);
  }

  /// The groups whose times a choice affects: its own and their neighbours.
  std::set<size_t> reach_of(const Choice& choice) const {
    std::set<size_t> reach;
    for (const size_t group : choice.groups) {
      reach.insert(
          {std::max<size_t>(group, 1) - 1, group, std::min(group + 1, choice_of_.size() - 1)});
    }
    return reach;
  }

  /// Sets of open choices that are far enough apart to be tried in the same runs.
  std::vector<std::vector<Choice*>> independent_batches() {
    std::vector<std::vector<Choice*>> batches;
    std::vector<std::set<size_t>> reached;
    for (Choice& choice : choices_) {
      if (choice.is_settled) continue;
      const std::set<size_t> reach = reach_of(choice);
      const auto is_free = [&](const std::set<size_t>& taken) {
        return std::ranges::none_of(reach, [&](size_t group) { return taken.contains(group); });
      };
      const size_t batch = std::ranges::find_if(reached, is_free) - reached.begin();
      batches.resize(std::max(batches.size(), batch + 1));
      reached.resize(batches.size());
      batches[batch].push_back(&choice);
      reached[batch].insert(reach.begin(), reach.end());
    }
    return batches;
  }

  static std::vector<Setting> other_candidates(const Choice& choice) {
    std::vector<Setting> settings;
    for (size_t place = 0; place < choice.shortlist.size(); ++place) {
      if (place != choice.setting.candidate) settings.push_back({place, choice.setting.manner});
    }
    return settings;
  }

  static std::vector<Setting> other_manners(const Choice& choice) {
    const auto [candidate, manner] = choice.setting;
    std::vector<Setting> settings = {{candidate, {manner.release, !manner.turns_back}}};
    for (const Release release : {Release::AtOnce, Release::WhenReady, Release::AtEnd}) {
      if (release != manner.release) settings.push_back({candidate, {release, manner.turns_back}});
    }
    return settings;
  }

  /// Runs the plan as it is and with each alternative, and keeps whatever is clearly faster.
  void improve(Bench& bench, const std::vector<Choice*>& batch,
               std::vector<Setting> (*alternatives_to)(const Choice&)) {
    std::vector<std::vector<Setting>> options;
    size_t count = 1;
    for (const Choice* choice : batch) {
      std::vector<Setting>& settings = options.emplace_back(alternatives_to(*choice));
      settings.insert(settings.begin(), choice->setting);
      count = std::max(count, settings.size());
    }
    if (count == 1) return;
    std::vector<std::vector<Step>> trials(count);
    for (size_t trial = 0; trial < count; ++trial) {
      for (size_t i = 0; i < batch.size(); ++i)
        batch[i]->setting = options[i][trial % options[i].size()];
      for (size_t group = 0; group < choice_of_.size(); ++group) {
        const Setting& setting = choices_[choice_of_[group]].setting;
        trials[trial].push_back(
            step_of(group, finalists_[first_finalist_[group] + setting.candidate], ""));
      }
    }
    const std::vector<std::vector<double>> durations = bench.profile(trials, effort_.rounds);
    for (size_t i = 0; i < batch.size(); ++i) {
      Choice& choice = *batch[i];
      std::vector<double> costs(options[i].size());
      std::string report;
      for (size_t trial = 0; trial < costs.size(); ++trial) {
        for (const size_t group : reach_of(choice)) costs[trial] += durations[trial][group];
        choice.setting = options[i][trial];
        append(report, "  {:8.2f} us  {}", costs[trial] / static_cast<double>(choice.groups.size()),
               choice.text());
      }
      log::debug("with its neighbours, {}:\n{}", summary(schedule_.groups[choice.groups[0]]),
                 report);
      costs[0] *= 0.996;
      choice.setting = options[i][std::ranges::min_element(costs) - costs.begin()];
    }
  }

  std::shared_ptr<Executable> executable_;
  const plan::Schedule& schedule_;
  std::vector<size_t> last_readers_;
  ir::Bindings hints_;
  const Hardware& hardware_;
  const plan::BackendOptions& options_;
  plan::BlobCache* cache_;
  int level_;
  Effort effort_;
  Store& store_;
  std::vector<Choice> choices_;
  std::vector<LoadedKernel> finalists_;
  uint64_t plan_hash_ = 0;
  // By group.
  std::deque<Problem> problems_;
  std::vector<std::vector<Candidate>> candidates_;
  std::vector<size_t> choice_of_;
  std::vector<size_t> first_finalist_;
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

#include "runtime/layer_search.h"

#include <deque>

#include "support/log.h"

namespace ingot::runtime {

// Starts with all layers wide, and narrows them again in ever smaller runs of neighbours.
std::optional<WideLayers> search_wide_layers(
    std::span<const std::string> layers,
    const std::function<std::optional<double>(const std::set<std::string>&)>& error_with) {
  constexpr int kMostTrials = 24;  // Enough to find one layer among thousands.
  std::set<std::string> wide(layers.begin(), layers.end());
  std::optional<WideLayers> best;
  std::deque<std::span<const std::string>> runs;
  const auto split = [&](std::span<const std::string> run) {
    if (run.size() < 2) return;
    runs.insert(runs.end(), {run.first(run.size() / 2), run.subspan(run.size() / 2)});
  };
  split(layers);
  for (int trial = 0; trial < kMostTrials && !runs.empty(); ++trial, runs.pop_front()) {
    std::set<std::string> fewer = wide;
    for (const std::string& layer : runs.front()) fewer.erase(layer);
    const std::optional<double> error = error_with(fewer);
    log::debug("{} wide layers are {}", fewer.size(), error ? "enough" : "too few");
    if (error) {
      best = {fewer, *error};
      wide = std::move(fewer);
    } else {
      split(runs.front());
    }
  }
  return best;
}

std::string name_some(const std::set<std::string>& layers) {
  constexpr size_t kMostNamed = 8;
  std::string names;
  size_t count = 0;
  for (const std::string& layer : layers) {
    if (count == kMostNamed) return fmt::format("{} and {} more", names, layers.size() - count);
    names += (count++ > 0 ? ", " : "") + layer;
  }
  return names;
}

}  // namespace ingot::runtime

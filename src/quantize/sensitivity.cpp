#include "quantize/sensitivity.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "support/log.h"

namespace ingot::quantization {
namespace {

constexpr int kMostSplits = 8;
/// An infinite error would hide the others.
constexpr double kLargestError = 1e6;

/// Neighbouring layers, and the squared error that they cause together.
struct Run {
  std::span<const Suspect> layers;
  double error = 0;
};

double noise_of(std::span<const Suspect> layers) {
  double sum = 0;
  for (const Suspect& layer : layers) sum += layer.noise;
  return sum;
}

}  // namespace

// Rounding errors are nearly independent, so their squares add up. The worst run is measured in
// halves, again and again, and the guesses share out what a run causes among its layers.
std::vector<std::string> rank_by_harm(
    std::span<const Suspect> suspects,
    const std::function<double(const std::set<std::string>&)>& squared_error_of) {
  const auto measured = [&](std::span<const Suspect> layers) {
    std::set<std::string> names;
    for (const Suspect& layer : layers) names.insert(layer.name);
    const double error = std::min(squared_error_of(names), kLargestError);
    log::debug("{} layers from '{}' on cause an error of {:.2g}", layers.size(), layers[0].name,
               std::sqrt(error));
    return Run{layers, error};
  };
  std::vector<Run> runs = {{suspects, kLargestError}};
  for (int split = 0; split < kMostSplits; ++split) {
    Run& worst = *std::ranges::max_element(
        runs, {}, [](const Run& run) { return run.layers.size() > 1 ? run.error : -1; });
    const std::span<const Suspect> layers = worst.layers;
    if (layers.size() < 2) break;
    worst = measured(layers.first(layers.size() / 2));
    runs.push_back(measured(layers.subspan(layers.size() / 2)));
  }

  std::multimap<double, std::string, std::greater<>> by_harm;
  for (const Run& run : runs) {
    const double error_per_noise = run.error / noise_of(run.layers);
    for (const Suspect& layer : run.layers) {
      by_harm.emplace(error_per_noise * layer.noise / layer.cost, layer.name);
    }
  }
  std::vector<std::string> names;
  for (const auto& entry : by_harm) names.push_back(entry.second);
  return names;
}

}  // namespace ingot::quantization

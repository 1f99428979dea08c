#include "quantize/bias_correction.h"

#include <algorithm>

#include "quantize/smoothing.h"
#include "runtime/judge.h"
#include "support/log.h"

namespace ingot::quantization {
namespace {

using namespace runtime;

constexpr size_t kLeastCases = 8;
constexpr int kMostRounds = 16;
/// All layers move at once, so a full step would count an early layer's shift again in later ones.
constexpr float kStep = 0.25F;
constexpr double kWorthwhile = 0.98;

struct Measurement {
  std::vector<ChannelStatistics> layers;
  double error = 0;
};

/// Even cases give the means. With settings to judge by, odd ones give the error, which thus shows
/// what holds for new inputs.
Measurement measure(const Observer& observer, std::span<const Case> cases, const Settings* judged) {
  Measurement result;
  int compared = 0;
  for (size_t i = 0; i < cases.size(); i += judged ? 1 : 2) {
    const Observer::Result seen = observer.run(cases[i].inputs, i);
    result.layers.resize(seen.glimpses.size());
    if (i % 2 == 0) {
      for (size_t l = 0; l < seen.glimpses.size(); ++l) result.layers[l].add(seen.glimpses[l]);
      continue;
    }
    for (const Deviation& deviation : judge_outputs(judged->judge, judged->outputs, seen.outputs,
                                                    cases[i].expected, cases[i].parts)) {
      result.error += deviation.error;
      ++compared;
    }
  }
  result.error /= std::max(compared, 1);
  return result;
}

}  // namespace

void correct_biases(const Survey& survey, std::span<Layer> layers, std::span<const Case> cases,
                    std::optional<int> most_rounds, const Settings& settings,
                    const Placement& placement, const std::function<onnx::Model()>& quantized) {
  std::vector<Bias*> biases;
  std::vector<Watch> watches;
  for (Layer& layer : layers) {
    if (!layer.bias) continue;
    biases.push_back(&*layer.bias);
    const std::string& result = survey.node(layer.bias->node).outputs[0];
    const int last = static_cast<int>(survey.shape(result).size()) - 1;
    watches.push_back({result, layer.is_convolution ? 1 : last});
  }
  if (biases.empty() || cases.size() < kLeastCases || most_rounds == 0) return;

  const Measurement wanted =
      measure(Observer(survey, survey.model(), watches, {}, placement), cases, nullptr);
  const auto measure_quantized = [&] {
    return measure(Observer(survey, quantized(), watches, settings, placement), cases, &settings);
  };
  Measurement best = measure_quantized();
  for (int round = 1; round <= most_rounds.value_or(kMostRounds); ++round) {
    std::vector<Bias> before;
    for (size_t l = 0; l < biases.size(); ++l) {
      before.push_back(*biases[l]);
      const std::vector<float> goal = wanted.layers[l].means();
      const std::vector<float> got = best.layers[l].means();
      for (size_t c = 0; c < goal.size(); ++c) biases[l]->values[c] += kStep * (goal[c] - got[c]);
    }
    Measurement next = measure_quantized();
    log::info("bias correction {}: the mean error goes from {:.3g} to {:.3g}", round, best.error,
              next.error);
    if (!(next.error < best.error)) {
      for (size_t l = 0; l < biases.size(); ++l) *biases[l] = std::move(before[l]);
      return;
    }
    if (!most_rounds && next.error > kWorthwhile * best.error) return;
    best = std::move(next);
  }
}

}  // namespace ingot::quantization

#include "quantize/calibrate.h"

#include <algorithm>
#include <numeric>

#include "quantize/histogram.h"
#include "quantize/progress.h"
#include "quantize/smoothing.h"
#include "support/log.h"
#include "support/thread_pool.h"

namespace ingot::quantization {
namespace {

using namespace runtime;

constexpr size_t kSmoothingSamples = 16;
/// Fewer tell too little of a channel's mean or of its extremes.
constexpr size_t kLeastRows = 32;
/// Of a tensor that hardly varies.
constexpr double kMostNoise = 1e12;

// The share of the error that must remain at most, for a refinement to be worth its cost.
constexpr double kSmoothingGain = 0.7;
constexpr double kZeroPointGain = 0.6;
constexpr double kPaddedZeroPointGain = 0.35;

/// The values of a tensor, with each channel divided by its factor if there are any.
struct Distribution {
  std::vector<float> factors;
  std::vector<double> gains;
  Histogram histogram;

  void add(std::span<const float> values, double count) {
    std::vector<float> divided(values.begin(), values.end());
    for (size_t row = 0; !factors.empty() && row < divided.size(); row += factors.size()) {
      for (size_t c = 0; c < factors.size(); ++c) divided[row + c] /= factors[c];
    }
    histogram.add(divided, gains, count);
  }
};

/// All that is gathered about one tensor.
class Record {
 public:
  Record(const Survey& survey, const std::string& tensor, std::span<const Layer> layers)
      : watch_{tensor} {
    const Shape& shape = survey.shape(tensor);
    for (const Layer& layer : layers) {
      if (!layer.weight || layer.inputs.empty() || layer.inputs[0] != tensor) continue;
      is_padded_ |= layer.is_padded;
      const int axis = layer.is_convolution ? 1 : static_cast<int>(shape.size()) - 1;
      if (!layer.weight->input_axis && !layer.is_convolution) continue;
      if (!watch_.axis) watch_.axis = axis;
      if (watch_.axis == axis && layer.weight->input_axis) readers_.push_back(&*layer.weight);
    }
    weights_ = WeightSketch(watch_.axis ? shape[*watch_.axis] : 1);
  }

  const Watch& watch() const { return watch_; }

  void sketch_weights() {
    for (const Weight* weight : readers_) weights_.add(*weight);
    plain_.gains = weights_.gains({});
  }

  void add_to_statistics(const Glimpse& glimpse) { statistics_.add(glimpse); }

  void consider_smoothing() {
    if (statistics_.drawn_rows() < kLeastRows) return;
    std::vector<float> factors = propose_factors(statistics_, weights_);
    if (!factors.empty()) smoothed_ = {factors, weights_.gains(factors)};
  }

  void add_to_histograms(const Glimpse& glimpse) {
    for (Distribution* distribution : {&plain_, smoothed_ ? &*smoothed_ : nullptr}) {
      if (!distribution) continue;
      // Drawn rows miss the rare large values, which decide the range.
      distribution->add(glimpse.extremes(), 1);
      distribution->add(glimpse.rows(), glimpse.count);
    }
  }

  Calibrated conclude(const Scheme& scheme) const {
    Choice choice = choose(plain_, scheme);
    Calibrated result{choice.range};
    if (smoothed_) {
      const Choice smoothed = choose(*smoothed_, scheme);
      if (smoothed.error < kSmoothingGain * choice.error) {
        choice = smoothed;
        result.factors = smoothed_->factors;
        result.smoothed_range = smoothed.range;
      }
    }
    if (!readers_.empty() && statistics_.drawn_rows() >= kLeastRows) {
      result.channel_means = statistics_.means();
    }
    const std::vector<double> variances = statistics_.variances();
    const double energy =
        statistics_.all_rows() *
        std::inner_product(variances.begin(), variances.end(), plain_.gains.begin(), 0.0);
    if (energy > 0) result.noise = static_cast<float>(std::min(choice.error / energy, kMostNoise));
    log::debug("'{}' takes {:.3g} to {:.3g}; {} gives {:.3g} to {:.3g}{}, and an error of {:.2g}",
               watch_.tensor, plain_.histogram.seen().low, plain_.histogram.seen().high,
               choice.method, choice.range.low, choice.range.high,
               result.factors.empty() ? "" : " once smoothed", std::sqrt(result.noise));
    return result;
  }

 private:
  /// Its error includes that of the weights.
  Choice choose(const Distribution& distribution, const Scheme& scheme) const {
    const Histogram& histogram = distribution.histogram;
    Choice choice = histogram.best_range(scheme, scheme.symmetric);
    if (scheme.is_for_engine() && histogram.seen().low < 0) {
      const Choice symmetric = histogram.best_range(scheme, true);
      const double gain = is_padded_ ? kPaddedZeroPointGain : kZeroPointGain;
      if (choice.error >= gain * symmetric.error) choice = symmetric;
    }
    choice.error += statistics_.all_rows() *
                    weights_.rounding_error(statistics_.variances(), distribution.factors);
    return choice;
  }

  Watch watch_;
  std::vector<const Weight*> readers_;
  bool is_padded_ = false;
  WeightSketch weights_{1};
  ChannelStatistics statistics_;
  Distribution plain_;
  std::optional<Distribution> smoothed_;
};

}  // namespace

Samples spread(const Samples& samples, size_t most) {
  const size_t count = std::min(samples.count, most);
  return {count, [samples, count](size_t i) { return samples.at(i * samples.count / count); }};
}

Ranges calibrate(const Survey& survey, std::span<const Layer> layers, const Sites& sites,
                 const std::set<std::string>& tensors, const Samples& samples, const Scheme& scheme,
                 const Placement& placement) {
  std::vector<Record> records;
  std::vector<Watch> watches;
  for (const std::string& tensor : tensors) {
    watches.push_back(records.emplace_back(survey, tensor, layers).watch());
  }
  const auto for_each_record = [&](const auto& visit) {
    parallel_for(std::ssize(records), placement.threads, [&](int64_t i) { visit(records[i], i); });
  };
  for_each_record([](Record& record, size_t) { record.sketch_weights(); });
  const Observer observer(survey, survey.model(), std::move(watches), {}, placement);
  Progress progress("calibrating", samples.count);
  const auto observe = [&](size_t sample) {
    std::vector<Glimpse> glimpses = observer.run(samples.at(sample), sample).glimpses;
    for_each_record([&](Record& record, size_t i) { record.add_to_statistics(glimpses[i]); });
    progress.step();
    return glimpses;
  };

  // A few samples decide the smoothing, and are kept until the histograms can take them. The others
  // show whether it holds.
  std::map<size_t, std::vector<Glimpse>> early;
  const size_t early_count = std::min(samples.count / 2, kSmoothingSamples);
  for (size_t i = 0; i < early_count; ++i) {
    const size_t sample = i * samples.count / early_count;
    early[sample] = observe(sample);
  }
  for_each_record([&](Record& record, size_t) {
    const auto site = sites.find(record.watch().tensor);
    if (site != sites.end() && site->second.may_be_smoothed) record.consider_smoothing();
  });
  for (size_t sample = 0; sample < samples.count; ++sample) {
    const auto kept = early.extract(sample);
    const std::vector<Glimpse> glimpses = kept ? std::move(kept.mapped()) : observe(sample);
    for_each_record([&](Record& record, size_t i) { record.add_to_histograms(glimpses[i]); });
  }

  std::vector<Calibrated> results(records.size());
  for_each_record([&](Record& record, size_t i) { results[i] = record.conclude(scheme); });
  Ranges ranges;
  for (size_t i = 0; i < records.size(); ++i) {
    ranges[records[i].watch().tensor] = std::move(results[i]);
  }
  return ranges;
}

}  // namespace ingot::quantization

#pragma once

#include <ingot/options.h>

#include <cmath>

#include "quantize/qdq.h"

namespace ingot::quantization {

/// Takes a model through the steps of quantisation, in the order of these methods.
class Quantizer {
 public:
  /// `settings` say how the result runs, and `placement` where it is tried. `samples` may be empty.
  Quantizer(std::shared_ptr<const onnx::Importer> source, const Scheme& scheme, Precision precision,
            runtime::Settings settings, runtime::Placement placement, runtime::Samples samples);

  size_t layer_count() const { return layers_.size(); }

  /// From the cache if it exists, and else into it. With `everywhere`, also of the tensors that no
  /// layer needs.
  const Ranges& find_ranges(const std::filesystem::path& cache, bool everywhere);
  /// With `keeps_means`, the biases make up for what that takes from the mean of each channel.
  void round_weights(bool keeps_means);
  /// Notes what FP32 gives for some of the samples, which the remaining steps judge by.
  void choose_cases(const runtime::Samples& samples);
  /// Moves the biases against the shifts that remain, while that helps.
  void correct_biases(std::optional<int> most_rounds);
  /// Leaves as few layers unrounded as it takes, and gives the error.
  double meet_tolerance();

  onnx::Model model() const { return model_with(wide_); }
  const std::set<std::string>& wide_layers() const { return wide_; }
  /// With the layers that had to become FP32.
  const runtime::Settings& settings() const { return settings_; }

 private:
  using Names = std::set<std::string>;

  bool is_narrow(size_t node) const;
  std::vector<const Layer*> layers_without(const Names& wide) const;
  Sites sites_of(std::span<const Layer* const> layers) const;
  void read_cache(const std::filesystem::path& cache, const Sites& sites);
  WeightRounding rounding_of(const Layer& layer, bool keeps_means) const;
  void tie_scales(bool keeps_means);
  onnx::Model model_with(const Names& wide) const;
  Engine engine_with(const Names& wide) const;
  /// The largest error on the cases, or the first beyond `enough`. Puts the hardest cases first.
  double measure(double enough = INFINITY);
  void widen_floats_if_needed(double limit, const Names& all);
  std::vector<std::string> rank_layers(const Names& all) const;

  Scheme scheme_;
  Precision precision_;
  runtime::Settings settings_;
  runtime::Placement placement_;
  runtime::Samples samples_;
  Survey survey_;
  runtime::FloatTypes types_;
  std::vector<Layer> layers_;
  Ranges ranges_;
  RoundedWeights weights_;
  std::vector<runtime::Case> cases_;
  Names wide_;
};

}  // namespace ingot::quantization

#pragma once

#include <ingot/engine.h>

#include <set>

namespace ingot::runtime {

/// The shape of each input, by position.
using InputShapes = std::vector<Shape>;

/// The input shapes from `low` to `high`, axis by axis.
struct Profile {
  InputShapes low;
  InputShapes best;
  InputShapes high;
};

/// What it takes to repeat a trial. See `runtime/rehearsal.h`.
struct TrialScript {
  /// Of its first symbols.
  std::vector<int64_t> values;
  /// The first plans that it meets, numbered as the search has met them.
  std::vector<size_t> plans;
};

/// What the search of one profile has found.
struct Rehearsal {
  /// Those that met something new.
  std::vector<TrialScript> trials;
  /// Of the guards of the plans that they met.
  uint64_t digest = 0;
  /// Why some calls will still compile, if any will.
  std::string shortfall;
};

/// The layers that run in FP32 whatever the options say.
struct Widening {
  bool everything = false;
  std::set<std::string> layers;  // By their first output.
};

/// The values that a float32 input took in calibration, and zero.
struct InputRange {
  size_t input = 0;
  float low = 0;
  float high = 0;
  /// The least of the samples' largest magnitudes, leaving out zero.
  float least_magnitude = 0;
};

/// What an engine file holds besides the graph and the kernels: the options that last, and the
/// decisions that took data or time.
struct Settings {
  std::string name;
  Precision precision = Precision::Fp32;
  std::vector<LayerPrecision> pins;
  Widening widening;
  Accuracy accuracy;
  std::optional<Judge> judge;  // Empty for the outputs.
  /// Of the inputs that the check saw, as `note_magnitudes` gives them.
  std::optional<std::vector<float>> checked_magnitudes;
  /// Of an engine that the builder rounded to 8 bits.
  std::optional<std::vector<InputRange>> calibrated_inputs;
  std::vector<Selector> disabled_ops;
  int min_subgraph_size = 3;
  int64_t max_batch_size = 0;
  int optimization_level = 3;
  std::optional<bool> sparse;  // Older files lack it.
  uint64_t workspace_size = 0;

  std::vector<TensorInfo> outputs;
  /// Each gets a plan of its own.
  std::vector<InputShapes> tuned_shapes;
  /// All their shapes get plans. Older files lack them.
  std::optional<std::vector<Profile>> profiles;
  /// One for each profile. Older files lack them.
  std::optional<std::vector<Rehearsal>> rehearsals;
  /// Shapes that the model is known to take.
  std::optional<InputShapes> example_shapes;

  std::string vision;
  /// The name of the device, and Ingot's version, at the build.
  std::string built_for;
  std::string built_by;
};

std::string to_json(const Settings& settings);
/// Throws ModelError.
Settings parse_settings(std::string_view json);

}  // namespace ingot::runtime

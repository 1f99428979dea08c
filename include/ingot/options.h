#pragma once

#include <ingot/vision_options.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ingot {

/// The narrowest type that layers may use.
enum class Precision : uint8_t { Fp32, Tf32, Fp16, Bf16, Int8, Int16, Fp8 };

/// Such as "fp16".
std::string_view name_of(Precision precision);
/// Throws OptionError.
Precision parse_precision(std::string_view name);

/// What the tolerance applies to: every output's values, or the boxes that a detector's queries
/// stand for.
enum class Judge : uint8_t { Outputs, Detections };

using Shape = std::vector<int64_t>;
using NamedShapes = std::map<std::string, Shape>;

/// Shapes of one input to prepare for. Kernels are tuned for `best`.
struct ShapeRange {
  Shape low;
  Shape best;
  Shape high;
};

/// A selector is an op type, a node name or an output tensor name, in which `*` stands for any
/// text.
struct Selector {
  std::string pattern;
  bool may_match_nothing = false;
};

struct LayerPrecision {
  Selector selector;
  Precision precision = Precision::Fp32;
};

/// How an engine runs in this process. None of it is stored in the engine's file.
struct LoadOptions {
  /// "auto" (a usable GPU, or else the CPU), "cpu", "cuda" or "cuda:N".
  std::string device = "auto";
  /// CPU threads. Zero takes as many as the process may use.
  int threads = 0;
  /// Synchronise after each kernel, and name one that fails.
  bool debug_sync = false;
  /// Ignore the GPU code in an engine's file, and compile it anew.
  bool recompile = false;
  /// Kernels read and write host tensors in mapped memory, with no transfer. Empty does so on an
  /// integrated GPU, whose memory is the host's.
  std::optional<bool> zero_copy;
};

/// The options of `ingot build`, which docs/cli.md explains.
struct BuildOptions : LoadOptions {
  std::string target;
  std::optional<Precision> precision;
  std::optional<double> tolerance;
  Judge judge = Judge::Outputs;
  std::vector<LayerPrecision> layer_precision;
  NamedShapes shape;
  /// The nth range of each input forms profile n.
  std::map<std::string, std::vector<ShapeRange>> profile;
  int64_t max_batch_size = 0;
  std::filesystem::path calibration;
  int calibration_frames = 0;
  std::optional<int> calibration_iterations;
  std::filesystem::path calibration_cache;
  uint64_t workspace_size = 0;
  int optimization_level = 3;
  bool sparse = false;
  std::vector<Selector> disable_ops;
  int min_subgraph_size = 3;
  VisionOptions vision;
  /// The engine's name. Empty takes the stem of the model's file.
  std::string model_name;
  /// Look for the finished engine in the cache folder, and keep it there.
  bool cache = false;
  /// Use nothing that the cache folder holds.
  bool rebuild = false;

  /// Sets an option from its text on the command line, such as `set("shape", "x=1x3x8x8")`.
  /// Throws OptionError.
  void set(std::string_view name, std::string_view value);
};

/// The options of a TOML file's `[defaults]`, and then those of its `[models."NAME"]`. Throws
/// OptionError, for a missing table only if it is `required`.
BuildOptions read_config(const std::filesystem::path& file, const std::string& model_name,
                         bool required = true);

}  // namespace ingot

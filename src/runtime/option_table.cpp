#include "runtime/option_table.h"

#include <fmt/format.h>
#include <ingot/error.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <ranges>

#include "runtime/devices.h"
#include "runtime/tensors.h"

namespace ingot {
namespace {

using Text = std::string_view;

constexpr std::array<Text, 7> kPrecisions = {"fp32", "tf32",  "fp16", "bf16",
                                             "int8", "int16", "fp8"};

[[noreturn]] void refuse(Text text, Text wanted) {
  throw OptionError(fmt::format("'{}' is not {}", text, wanted));
}

Text trim(Text text) {
  const size_t start = text.find_first_not_of(' ');
  return start == Text::npos ? "" : text.substr(start, text.find_last_not_of(' ') + 1 - start);
}

std::vector<Text> split(Text text, char separator) {
  std::vector<Text> parts;
  for (const auto part : std::views::split(text, separator)) {
    parts.push_back(trim({part.begin(), part.end()}));
  }
  return parts;
}

template <class T>
T number(Text text, T least, T most = std::numeric_limits<T>::max()) {
  T value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error == std::errc() && end == text.end() && value >= least && value <= most) return value;
  std::string wanted = std::is_integral_v<T> ? "a whole number" : "a number";
  if (most < std::numeric_limits<T>::max())
    refuse(text, fmt::format("{} from {} to {}", wanted, least, most));
  if (least > std::numeric_limits<T>::lowest()) wanted += fmt::format(" of at least {}", least);
  refuse(text, wanted);
}

/// Also takes a fraction, such as 1/255.
float real(Text text) {
  constexpr float kAny = std::numeric_limits<float>::lowest();
  const std::vector<Text> parts = split(text, '/');
  const float value =
      parts.size() == 2 ? number(parts[0], kAny) / number(parts[1], kAny) : number(text, kAny);
  if (!std::isfinite(value)) refuse(text, "a finite number");
  return value;
}

std::array<float, 3> colour(Text text) {
  const std::vector<Text> parts = split(text, ',');
  if (parts.size() == 1) return {real(parts[0]), real(parts[0]), real(parts[0])};
  if (parts.size() != 3) refuse(text, "three numbers, as R,G,B");
  return {real(parts[0]), real(parts[1]), real(parts[2])};
}

bool flag(Text text) {
  if (text != "true" && text != "false") refuse(text, "true or false");
  return text == "true";
}

Shape shape(Text text) {
  Shape extents;
  for (const Text part : split(text, text.find(',') == Text::npos ? 'x' : ',')) {
    extents.push_back(number<int64_t>(part, 0));
  }
  return extents;
}

/// The name may itself hold `=`.
std::pair<std::string, Text> named(Text text, Text form) {
  const size_t equals = text.rfind('=');
  if (equals == Text::npos || equals == 0) refuse(text, fmt::format("of the form {}", form));
  return {std::string(text.substr(0, equals)), text.substr(equals + 1)};
}

void set_device(BuildOptions& options, Text text) {
  if (text != "auto") runtime::parse_device(text);
  options.device = text;
}

void set_target(BuildOptions& options, Text text) {
  if (!text.starts_with("sm_")) refuse(text, "a GPU architecture, such as sm_90");
  options.target = text;
}

void set_judge(BuildOptions& options, Text text) {
  if (text != "outputs" && text != "detections") refuse(text, "outputs or detections");
  options.judge = text == "outputs" ? Judge::Outputs : Judge::Detections;
}

void add_pin(BuildOptions& options, Text text) {
  const auto [pattern, type] = named(text, "SELECTOR=TYPE");
  options.layer_precision.push_back({{pattern}, parse_precision(type)});
}

void add_shape(BuildOptions& options, Text text) {
  const auto [name, extents] = named(text, "NAME=1x3x224x224");
  options.shape[name] = shape(extents);
}

void add_profile(BuildOptions& options, Text text) {
  const auto [name, ranges] = named(text, "NAME=MIN:OPT:MAX");
  const std::vector<Text> parts = split(ranges, ':');
  if (parts.empty() || parts.size() % 3 != 0) refuse(text, "of the form NAME=MIN:OPT:MAX");
  for (size_t i = 0; i < parts.size(); i += 3) {
    options.profile[name].push_back({shape(parts[i]), shape(parts[i + 1]), shape(parts[i + 2])});
  }
}

void add_disabled_ops(BuildOptions& options, Text text) {
  for (const Text pattern : split(text, ',')) options.disable_ops.push_back({std::string(pattern)});
}

using runtime::Option;

// clang-format off
const Option kOptions[] = {
  {"device", "DEVICE", "auto, cpu, cuda or cuda:N", set_device, Option::kAtLoad},
  {"threads", "N", "CPU threads (default: all that the process may use)",
   [](BuildOptions& o, Text t) { o.threads = number(t, 0, 4096); }, Option::kAtLoad},
  {"debug_sync", "", "Synchronise after each kernel, and name one that fails",
   [](BuildOptions& o, Text t) { o.debug_sync = flag(t); }, Option::kAtLoad},
  {"recompile", "", "Ignore the GPU code in an engine's file, and compile it anew",
   [](BuildOptions& o, Text t) { o.recompile = flag(t); }, Option::kAtLoad},
  {"zero_copy", "true|false", "Kernels reach host tensors in mapped memory (default: on an integrated GPU)",
   [](BuildOptions& o, Text t) { o.zero_copy = flag(t); }, Option::kAtLoad},
  {"target", "sm_XX", "Build for that GPU on a machine without one", set_target},
  {"precision", "TYPE", "fp32, tf32, fp16, bf16, int8, int16 or fp8 (default: fp16 on a GPU, else fp32)",
   [](BuildOptions& o, Text t) { o.precision = parse_precision(t); }},
  {"tolerance", "X", "The largest relative error of an output against FP32",
   [](BuildOptions& o, Text t) { o.tolerance = number(t, 0.0); }},
  {"judge", "WHAT", "outputs, or the detections that a DETR's logits and boxes stand for", set_judge},
  {"layer_precision", "SELECTOR=TYPE", "Pin layers by op type, node name or output name, with *",
   add_pin, Option::kRepeats},
  {"shape", "NAME=1x3x224x224", "Fix an input's shape", add_shape, Option::kRepeats},
  {"profile", "NAME=MIN:OPT:MAX", "Prepare this range of shapes, and tune for OPT", add_profile,
   Option::kRepeats},
  {"max_batch_size", "N", "Short for a profile over the first axis",
   [](BuildOptions& o, Text t) { o.max_batch_size = number<int64_t>(t, 1); }},
  {"calibration", "PATH", "Real inputs: a folder of images, .npy or .npz files, or one .npz",
   [](BuildOptions& o, Text t) { o.calibration = t; }, Option::kPath},
  {"calibration_frames", "N", "Samples to use (default: all)",
   [](BuildOptions& o, Text t) { o.calibration_frames = number(t, 1); }},
  {"calibration_iterations", "N", "In 8 bits: the most rounds of bias correction",
   [](BuildOptions& o, Text t) { o.calibration_iterations = number(t, 0); }},
  {"calibration_cache", "FILE", "In 8 bits: read ranges from it, or write it if it is absent",
   [](BuildOptions& o, Text t) { o.calibration_cache = t; }, Option::kPath},
  {"workspace_size", "SIZE", "Refuse shapes that need more scratch memory, such as 4G",
   [](BuildOptions& o, Text t) { o.workspace_size = runtime::parse_size(t, "the size"); }},
  {"optimization_level", "0..5", "How long to tune (default: 3)",
   [](BuildOptions& o, Text t) { o.optimization_level = number(t, 0, 5); }},
  {"sparse", "", "Use sparse tensor cores for weights that are already 2:4",
   [](BuildOptions& o, Text t) { o.sparse = flag(t); }},
  {"disable_ops", "SELECTOR,...", "Run these nodes unfused, in FP32, on the CPU", add_disabled_ops,
   Option::kRepeats},
  {"min_subgraph_size", "N", "GPU islands of fewer nodes join the disabled ones (default: 3)",
   [](BuildOptions& o, Text t) { o.min_subgraph_size = number(t, 0); }},
  {"mean", "R,G,B", "Image input is (pixel * scale - mean) / std",
   [](BuildOptions& o, Text t) { o.vision.mean = colour(t); }},
  {"std", "R,G,B", "See --mean", [](BuildOptions& o, Text t) { o.vision.std = colour(t); }},
  {"scale", "X", "See --mean (default: 1/255)",
   [](BuildOptions& o, Text t) { o.vision.scale = real(t); }},
  {"channels", "ORDER", "rgb or bgr", [](BuildOptions& o, Text t) { o.vision.channels = t; }},
  {"resize", "MODE", "stretch, letterbox, crop or none",
   [](BuildOptions& o, Text t) { o.vision.resize = t; }},
  {"interpolation", "FILTER", "bilinear, bicubic or nearest",
   [](BuildOptions& o, Text t) { o.vision.interpolation = t; }},
  {"no_antialias", "", "Shrink pictures without antialiasing",
   [](BuildOptions& o, Text t) { o.vision.antialias = !flag(t); }},
  {"preprocess", "PRESET", "imagenet, yolo or depth-anything",
   [](BuildOptions& o, Text t) { o.vision.preprocess = t; }},
  {"preprocessor_config", "FILE", "Take the image settings from a preprocessor_config.json",
   [](BuildOptions& o, Text t) { o.vision.preprocessor_config = t; }, Option::kPath},
  {"detection_head", "FILE", "Attach the decoding and NMS that a tidl_yolo prototxt describes",
   [](BuildOptions& o, Text t) { o.vision.detection_head = t; }, Option::kPath},
  {"labels", "FILE", "Class names, one a line",
   [](BuildOptions& o, Text t) { o.vision.labels = t; }, Option::kPath},
  {"config", "FILE", "A TOML file of these options, under [defaults] and [models.\"NAME\"]",
   nullptr, Option::kCommand},
  {"model_name", "NAME", "The engine's name, and its table in the config (default: the file's stem)",
   [](BuildOptions& o, Text t) { o.model_name = t; }, Option::kCommand},
  {"rebuild", "", "Ignore the cache", [](BuildOptions& o, Text t) { o.rebuild = flag(t); }},
};
// clang-format on

}  // namespace

std::string_view name_of(Precision precision) {
  return kPrecisions.at(static_cast<size_t>(precision));
}

Precision parse_precision(std::string_view name) {
  const auto* found = std::ranges::find(kPrecisions, name);
  if (found == kPrecisions.end())
    refuse(name, "one of fp32, tf32, fp16, bf16, int8, int16 and fp8");
  return static_cast<Precision>(found - kPrecisions.begin());
}

void BuildOptions::set(std::string_view name, std::string_view value) {
  const Option& option = runtime::find_option(name);
  try {
    if (!option.set) throw OptionError("call read_config for this");
    option.set(*this, value);
  } catch (const OptionError& error) {
    throw OptionError(fmt::format("{}: {}", flag_of(option), error.what()));
  }
}

namespace runtime {

std::span<const Option> option_table() { return kOptions; }

const Option& find_option(std::string_view name) {
  std::string key(name);
  std::ranges::replace(key, '-', '_');
  std::vector<std::string> names;
  for (const Option& option : kOptions) {
    if (option.name == key) return option;
    names.emplace_back(option.name);
  }
  throw OptionError(fmt::format("there is no option '{}'{}", name, suggest(key, names)));
}

std::string flag_of(const Option& option) {
  std::string flag = fmt::format("--{}", option.name);
  std::ranges::replace(flag, '_', '-');
  return flag;
}

void apply(BuildOptions& options, std::span<const Setting> settings) {
  // Lists from a later source replace earlier ones, and so do its shapes for the same input.
  BuildOptions later;
  for (const auto& [name, value] : settings) later.set(name, value);
  if (!later.disable_ops.empty()) options.disable_ops.clear();
  const auto is_replaced = [&](const auto& entry) {
    return later.shape.contains(entry.first) || later.profile.contains(entry.first);
  };
  std::erase_if(options.shape, is_replaced);
  std::erase_if(options.profile, is_replaced);
  for (const auto& [name, value] : settings) options.set(name, value);
}

BuildOptions resolve_options(std::span<const Setting> settings,
                             const std::filesystem::path& model) {
  std::optional<std::string> config;
  std::optional<std::string> name;
  std::vector<Setting> rest;
  for (const Setting& setting : settings) {
    if (setting.first == "model_name") name = setting.second;
    if (setting.first == "config") {
      config = setting.second;
    } else {
      rest.push_back(setting);
    }
  }
  BuildOptions options;
  if (config) options = read_config(*config, name.value_or(model.stem()), name.has_value());
  runtime::apply(options, rest);
  return options;
}

uint64_t parse_size(std::string_view text, std::string_view source) {
  double value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  std::string unit(trim({end, text.end()}));
  std::ranges::transform(unit, unit.begin(), [](unsigned char c) { return std::toupper(c); });
  for (const std::string prefix : {"", "K", "M", "G", "T"}) {
    const bool is_unit = unit == prefix || unit == prefix + "B" || unit == prefix + "IB";
    if (is_unit && error == std::errc() && value >= 1 && value < 0x1p63) {
      return static_cast<uint64_t>(value);
    }
    value *= 1024;
  }
  throw OptionError(
      fmt::format("{} '{}' is not a number of bytes, such as 512M or 4G", source, text));
}

}  // namespace runtime
}  // namespace ingot

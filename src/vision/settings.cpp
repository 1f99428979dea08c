#include "vision/settings.h"

#include <fmt/ranges.h>
#include <ingot/error.h>

#include <algorithm>
#include <cmath>

#include "support/checked_json.h"
#include "support/mapped_file.h"
#include "vision/files.h"
#include "vision/hugging_face.h"
#include "vision/yolo_head.h"

namespace ingot::vision {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Filter, interpolation, antialias)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Settings, mean, std, scale, bgr, resize, filter,
                                                crop_share, height, width, short_side, long_side,
                                                multiple, scales_least, has_cubic_depth, labels,
                                                detection_head, detection_threshold)

namespace {

using Json = CheckedJson;

constexpr std::array kImagenetMean{0.485F, 0.456F, 0.406F};
constexpr std::array kImagenetStd{0.229F, 0.224F, 0.225F};

/// The position of `value` among `choices`.
size_t choose(std::string_view option, const std::string& value,
              std::initializer_list<std::string_view> choices) {
  const auto* found = std::ranges::find(choices, value);
  if (found == choices.end()) {
    throw OptionError(
        fmt::format("{} is '{}', but must be one of {}", option, value, fmt::join(choices, ", ")));
  }
  return found - choices.begin();
}

Settings preset(const std::string& name) {
  const std::array<Settings, 3> presets{{
      {.mean = kImagenetMean,
       .std = kImagenetStd,
       .resize = Resize::Crop,
       .height = 224,
       .width = 224},
      {.resize = Resize::Letterbox, .filter = {.antialias = false}, .height = 640, .width = 640},
      {.mean = kImagenetMean,
       .std = kImagenetStd,
       .filter = {Interpolation::Bicubic, false},
       .short_side = 518,
       .long_side = 4 * 518,
       .multiple = 14},
  }};
  return presets[choose("preprocess", name, {"imagenet", "yolo", "depth-anything"})];
}

/// Calls `read` on a file's text, and names the file in any error.
void read_text_file(const std::filesystem::path& path,
                    const std::function<void(std::string_view)>& read) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  const SharedBytes file = map_file(path);
  try {
    read(file.bytes.substr(file.bytes.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0));
  } catch (const std::exception& error) {
    throw ModelError(fmt::format("{}: {}", path.string(), error.what()));
  }
}

std::vector<std::string> labels_of_lines(std::string_view text) {
  std::vector<std::string> labels;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(line.size());
    text.remove_prefix(text.starts_with("\r\n") ? 2 : text.empty() ? 0 : 1);
    labels.emplace_back(line.substr(0, line.find_last_not_of(" \t") + 1));
  }
  while (!labels.empty() && labels.back().empty()) labels.pop_back();
  for (size_t i = 0; i < labels.size(); ++i) {
    // To skip it or to count it might give every later class the wrong name.
    if (labels[i].empty()) {
      throw ModelError(fmt::format(
          "line {} is blank; remove it, or write - if it stands for a class with no name", i + 1));
    }
    try {
      static_cast<void>(Json(labels[i]).dump());
    } catch (const Json::type_error&) {
      throw ModelError(fmt::format("line {} is not UTF-8 text; save the file as UTF-8", i + 1));
    }
  }
  return labels;
}

/// What is wrong with the settings, or nothing.
std::string_view fault_of(const Settings& settings) {
  const auto finite = [](float value) { return std::isfinite(value); };
  const auto usable = [](float value) { return std::isnormal(value); };
  if (!std::ranges::all_of(settings.mean, finite)) return "mean must be finite";
  if (!std::ranges::all_of(settings.std, usable)) return "std must be finite and not zero";
  if (!usable(settings.scale)) return "scale must be finite and not zero";
  if (settings.crop_share < 0.1 || settings.crop_share > 1)
    return "a crop must keep from 0.1 to all of the resized picture";
  if (std::min({settings.height, settings.width, settings.short_side, settings.long_side}) < 0 ||
      settings.multiple < 1)
    return "sizes must be positive";
  if (settings.resize > Resize::None || settings.filter.interpolation > Interpolation::Nearest)
    return "the way to resize is unknown";
  return {};
}

}  // namespace

std::string resolve_settings(const VisionOptions& options) {
  Settings settings = options.preprocess ? preset(*options.preprocess) : Settings{};
  if (!options.preprocessor_config.empty()) {
    read_text_file(options.preprocessor_config, [&](std::string_view text) {
      apply_preprocessor_config(text, settings);
      if (!fault_of(settings).empty()) throw ModelError(std::string(fault_of(settings)));
    });
  }
  settings.mean = options.mean.value_or(settings.mean);
  settings.std = options.std.value_or(settings.std);
  settings.scale = options.scale.value_or(settings.scale);
  settings.filter.antialias = options.antialias.value_or(settings.filter.antialias);
  if (options.channels) settings.bgr = choose("channels", *options.channels, {"rgb", "bgr"}) == 1;
  if (options.resize) {
    const auto resize = static_cast<Resize>(
        choose("resize", *options.resize, {"stretch", "letterbox", "crop", "none"}));
    if (resize != settings.resize) settings.crop_share = 1;
    settings.resize = resize;
  }
  if (options.interpolation) {
    settings.filter.interpolation = static_cast<Interpolation>(
        choose("interpolation", *options.interpolation, {"bilinear", "bicubic", "nearest"}));
  }
  if (!fault_of(settings).empty()) throw OptionError(std::string(fault_of(settings)));

  if (!options.labels.empty()) {
    read_text_file(options.labels, [&](std::string_view text) {
      settings.labels =
          format_of(options.labels) == "json" ? labels_of_config(text) : labels_of_lines(text);
      if (settings.labels.empty()) throw ModelError("the file holds no labels");
    });
  }
  if (!options.detection_head.empty()) {
    read_text_file(options.detection_head, [&](std::string_view text) {
      const YoloHead head = parse_yolo_head(text);
      check_labels(settings, head.classes, options.labels.string());
      settings.detection_head = text;
      settings.detection_threshold =
          options.detection_threshold.value_or(head.confidence_threshold);
      if (settings.height == 0 && settings.short_side == 0) {
        settings.height = head.input_height;
        settings.width = head.input_width;
      }
    });
  }
  return Json(settings).dump(-1, ' ', false, Json::error_handler_t::replace);
}

void check_labels(const Settings& settings, int64_t classes, std::string_view source) {
  if (settings.labels.empty() || std::ssize(settings.labels) == classes) return;
  throw ModelError(
      fmt::format("the model has {} classes, but {} names {}; --labels needs one name for each "
                  "class, from class 0 on, with no heading, and - for a class with no name",
                  classes, source, settings.labels.size()));
}

Settings parse_settings(std::string_view text) {
  try {
    Settings settings = text.empty() ? Settings{} : Json::parse(text).get<Settings>();
    if (fault_of(settings).empty()) return settings;
    throw ModelError(std::string(fault_of(settings)));
  } catch (const std::exception& error) {
    throw ModelError(fmt::format("the engine's picture settings are damaged: {}", error.what()));
  }
}

}  // namespace ingot::vision

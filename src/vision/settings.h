#pragma once

#include <ingot/vision_options.h>

#include <string_view>
#include <vector>

#include "vision/resample.h"

namespace ingot::vision {

enum class Resize : uint8_t { Stretch, Letterbox, Crop, None };

/// `VisionOptions` with the presets applied and the files read.
struct Settings {
  std::array<float, 3> mean{0, 0, 0};
  std::array<float, 3> std{1, 1, 1};
  float scale = 1.0F / 255;
  bool bgr = false;
  Resize resize = Resize::Stretch;
  Filter filter;
  /// The share of the scaled picture's side that a crop keeps.
  double crop_share = 1;

  /// For a model whose height and width are free: either this size, or that of the picture scaled
  /// to `short_side` but to no more than `long_side`, or, with all of these 0, the picture's own.
  int height = 0;
  int width = 0;
  int short_side = 0;
  int long_side = 0;
  int multiple = 1;
  /// The long side takes the place of the short one where that is the smaller change of scale.
  bool scales_least = false;

  /// As transformers' depth models do, bring a map to the picture's size with a bicubic filter.
  bool has_cubic_depth = false;

  std::vector<std::string> labels;
  std::string detection_head;  // The text of the prototxt.
  float detection_threshold = 0;
};

/// The text that an engine stores. It covers the content of the files, and not their names. Throws
/// OptionError for a bad value and ModelError for a bad file.
std::string resolve_settings(const VisionOptions& options);

/// Throws ModelError if `source` gave labels, but not one for each class. A line too many or too
/// few would give every later class the wrong name.
void check_labels(const Settings& settings, int64_t classes, std::string_view source);

/// Throws ModelError. An empty text gives the defaults.
Settings parse_settings(std::string_view text);

}  // namespace ingot::vision

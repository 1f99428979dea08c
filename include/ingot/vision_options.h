#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <string>

namespace ingot {

/// How pictures become inputs and outputs become answers. An engine keeps these, with the content
/// of the files. What is set here wins over `preprocessor_config`, and that over `preprocess`.
struct VisionOptions {
  /// A sample becomes (pixel * scale - mean) / std. In RGB order, whatever `channels` says.
  std::optional<std::array<float, 3>> mean;
  std::optional<std::array<float, 3>> std;
  std::optional<float> scale;
  std::optional<std::string> channels;       ///< rgb or bgr.
  std::optional<std::string> resize;         ///< stretch, letterbox, crop or none.
  std::optional<std::string> interpolation;  ///< bilinear, bicubic or nearest.
  std::optional<bool> antialias;             ///< As in Pillow if true, else as in OpenCV.
  std::optional<std::string> preprocess;     ///< imagenet, yolo or depth-anything.
  /// A Hugging Face preprocessor_config.json.
  std::filesystem::path preprocessor_config;
  /// Class names, one a line, or a Hugging Face config.json.
  std::filesystem::path labels;
  /// A prototxt in TI's tidl_yolo format.
  std::filesystem::path detection_head;
  /// Replaces the confidence threshold of `detection_head`.
  std::optional<float> detection_threshold;
};

}  // namespace ingot

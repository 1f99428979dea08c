#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <string>

namespace ingot {

/// How pictures become a model's input, and how its outputs are read.
struct VisionOptions {
  std::optional<std::array<float, 3>> mean;
  std::optional<std::array<float, 3>> std;
  std::optional<float> scale;
  std::optional<std::string> channels;
  std::optional<std::string> resize;
  std::optional<std::string> interpolation;
  std::optional<std::string> preprocess;
  std::optional<bool> antialias;
  std::filesystem::path labels;
  std::filesystem::path detection_head;
  std::filesystem::path preprocessor_config;
};

}  // namespace ingot

#pragma once

#include "vision/settings.h"

namespace ingot::vision {

// These read the text of Hugging Face's files, and throw ModelError with the key at fault.

/// The `id2label` of a config.json. A class that it leaves out has an empty name.
std::vector<std::string> labels_of_config(std::string_view text);

void apply_preprocessor_config(std::string_view text, Settings& settings);

}  // namespace ingot::vision

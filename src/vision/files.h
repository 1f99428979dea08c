#pragma once

#include <filesystem>
#include <string>

namespace ingot::vision {

/// The extension in lower case without its dot, and "jpg" for "jpeg".
std::string format_of(const std::filesystem::path& path);

/// Whether the file begins as a picture does. Throws InputError if it cannot be read.
bool is_image_file(const std::filesystem::path& path);

}  // namespace ingot::vision

#pragma once

#include <ingot/image.h>

#include <functional>
#include <string>

namespace ingot::vision {

/// The extension in lower case without its dot, and "jpg" for "jpeg".
std::string format_of(const std::filesystem::path& path);

/// Gives an uninitialised picture, and throws as `Image` does.
using ImageMaker = std::function<Image(int64_t width, int64_t height)>;

/// Hands out the memory of earlier pictures, since that of the system faults page by page.
ImageMaker recycling_maker(size_t most_idle);

Image read_image_with(const std::filesystem::path& path, const ImageMaker& make);

/// Replaces the file in one step. It does not wait for the disk, which takes longer than most
/// networks do.
void write_result(const std::filesystem::path& path, std::string_view bytes);

/// Whether the file begins as a picture does. Throws InputError if it cannot be read.
bool is_image_file(const std::filesystem::path& path);

}  // namespace ingot::vision

#pragma once

#include <ingot/tensor.h>

#include <filesystem>
#include <string_view>
#include <vector>

namespace ingot {

/// An 8-bit RGB picture in host memory. Copies share the pixels.
class Image {
 public:
  /// A larger picture is refused from its header, before any memory is taken.
  static constexpr int64_t kMaxPixels = 128'000'000;

  /// The pixels are uninitialised. Throws InputError for no pixels or too many.
  Image(int64_t width, int64_t height);
  /// Shares a uint8 tensor of height x width x 3. Throws InputError for any other.
  explicit Image(Tensor pixels);

  int width() const { return static_cast<int>(pixels_.shape()[1]); }
  int height() const { return static_cast<int>(pixels_.shape()[0]); }
  const Tensor& pixels() const { return pixels_; }
  uint8_t* row(int64_t y) const { return static_cast<uint8_t*>(pixels_.data()) + y * width() * 3; }
  Image clone() const;

 private:
  Tensor pixels_;
};

/// Decodes JPEG, PNG, WebP, PPM or PGM, recognised by content, and turns it upright by EXIF.
/// Alpha is dropped and colour profiles are ignored. Throws InputError.
Image decode_image(std::string_view bytes);
Image read_image(const std::filesystem::path& path);

/// Writes PNG, JPEG or PPM, by the path's extension.
void write_image(const std::filesystem::path& path, const Image& image);

/// The pictures directly in a folder, by extension, in sorted order and without dot-files.
std::vector<std::filesystem::path> list_images(const std::filesystem::path& folder);

}  // namespace ingot

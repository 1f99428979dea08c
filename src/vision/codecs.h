#pragma once

#include <ingot/image.h>

#include <string>

#include "vision/files.h"

/// One decoder and encoder per file format. All throw InputError, without naming a file.
namespace ingot::vision {

/// A picture as it is stored, and the EXIF orientation that says how to turn it.
struct StoredImage {
  Image image;
  int orientation = 1;
};

StoredImage decode_jpeg(std::string_view bytes, const ImageMaker& make);
StoredImage decode_png(std::string_view bytes, const ImageMaker& make);
StoredImage decode_webp(std::string_view bytes, const ImageMaker& make);
StoredImage decode_netpbm(std::string_view bytes, const ImageMaker& make);

std::string encode_jpeg(const Image& image);
/// From uint8 of height x width x 3, or from uint16 of height x width.
std::string encode_png(const Tensor& samples);
std::string encode_ppm(const Image& image);

}  // namespace ingot::vision

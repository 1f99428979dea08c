#pragma once

#include <ingot/image.h>

namespace ingot::vision {

/// What stands before EXIF data in a JPEG file, and sometimes in others.
constexpr std::string_view kExifPrefix{"Exif\0\0", 6};

/// The orientation, from 1 to 8, in EXIF data. Data that is damaged or has none gives 1.
int exif_orientation(std::string_view exif);

Image turn_upright(const Image& stored, int orientation);

}  // namespace ingot::vision

#include "vision/exif.h"

#include <algorithm>
#include <cstring>

namespace ingot::vision {

int exif_orientation(std::string_view exif) {
  constexpr size_t kOrientationTag = 0x112, kEntryBytes = 12, kLongType = 4;
  if (exif.starts_with(kExifPrefix)) exif.remove_prefix(kExifPrefix.size());
  const bool big_endian = exif.starts_with("MM");
  if (!big_endian && !exif.starts_with("II")) return 1;
  const auto number = [&](size_t offset, size_t bytes) {
    size_t value = 0;
    if (offset + bytes > exif.size()) return value;
    for (size_t i = 0; i < bytes; ++i) {
      value = value << 8 | static_cast<uint8_t>(exif[offset + (big_endian ? i : bytes - 1 - i)]);
    }
    return value;
  };
  const size_t directory = number(4, 4);
  for (size_t i = 0; i < number(directory, 2); ++i) {
    const size_t entry = directory + 2 + i * kEntryBytes;
    if (number(entry, 2) != kOrientationTag) continue;
    const size_t value = number(entry + 8, number(entry + 2, 2) == kLongType ? 4 : 2);
    return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
  }
  return 1;
}

Image turn_upright(const Image& stored, int orientation) {
  if (orientation == 1) return stored;
  const bool transposed = orientation >= 5;
  const bool from_right = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool from_bottom =
      orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  const int width = stored.width(), height = stored.height();
  const Image upright = transposed ? Image(height, width) : Image(width, height);
  const ptrdiff_t along = from_right ? -3 : 3;
  const ptrdiff_t down = (from_bottom ? -3 : 3) * ptrdiff_t{width};
  const uint8_t* corner =
      stored.row(from_bottom ? height - 1 : 0) + (from_right ? 3 * (width - 1) : 0);
  const ptrdiff_t x_step = transposed ? down : along, y_step = transposed ? along : down;
  // A narrow strip of columns reads rows that stay in the cache.
  const ptrdiff_t columns = upright.width(), strip = transposed ? 64 : columns;
  for (ptrdiff_t first = 0; first < columns; first += strip) {
    uint8_t* row = upright.row(0);
    for (ptrdiff_t y = 0, rows = upright.height(); y < rows; ++y, row += 3 * columns) {
      for (ptrdiff_t x = first, end = std::min(first + strip, columns); x < end; ++x)
        std::memcpy(row + 3 * x, corner + y * y_step + x * x_step, 3);
    }
  }
  return upright;
}

}  // namespace ingot::vision

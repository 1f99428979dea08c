#include <fmt/format.h>
#include <ingot/error.h>

#include <algorithm>
#include <cctype>
#include <charconv>

#include "vision/codecs.h"

namespace ingot::vision {
namespace {

constexpr const char* kDamaged = "the PPM or PGM data is truncated or unusable";

/// Takes the next decimal number, after any space and comments.
uint32_t take_number(std::string_view& text) {
  while (!text.empty() && (text[0] == '#' || std::isspace(static_cast<uint8_t>(text[0])) != 0)) {
    text.remove_prefix(text[0] == '#' ? std::min(text.find_first_of("\r\n"), text.size()) : 1);
  }
  uint32_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc()) throw InputError(kDamaged);
  text.remove_prefix(end - text.data());
  return value;
}

uint32_t take_big_endian(std::string_view& bytes, size_t count) {
  uint32_t value = 0;
  for (const char byte : bytes.substr(0, count)) value = value << 8 | static_cast<uint8_t>(byte);
  bytes.remove_prefix(count);
  return value;
}

}  // namespace

StoredImage decode_netpbm(std::string_view bytes, const ImageMaker& make) {
  const bool as_text = bytes[1] == '2' || bytes[1] == '3';
  const bool grey = bytes[1] == '2' || bytes[1] == '5';
  bytes.remove_prefix(2);
  const uint32_t width = take_number(bytes), height = take_number(bytes),
                 white = take_number(bytes);
  if (white == 0 || white > 0xFFFF) throw InputError(kDamaged);
  // No pixel takes less than a byte, so a header alone cannot claim memory.
  const uint64_t pixels = uint64_t{width} * height;
  if (pixels <= Image::kMaxPixels && pixels > bytes.size()) throw InputError(kDamaged);
  const Image image = make(width, height);
  const size_t copies = grey ? 3 : 1, samples = image.pixels().bytes() / copies;
  const size_t sample_bytes = white > 255 ? 2 : 1;
  if (!as_text) {
    const size_t needed = samples * sample_bytes;
    if (bytes.size() <= needed) throw InputError(kDamaged);
    // One space ends the header, or CRLF if the size of the file says so.
    bytes.remove_prefix(bytes.starts_with("\r\n") && bytes.size() == needed + 2 ? 2 : 1);
  }

  uint8_t* target = image.row(0);
  if (!as_text && !grey && white == 255) {
    bytes.copy(reinterpret_cast<char*>(target), samples);
    return {image};
  }
  for (size_t i = 0; i < samples; ++i) {
    const uint32_t value = as_text ? take_number(bytes) : take_big_endian(bytes, sample_bytes);
    const uint32_t level = grey && white == 0xFFFF ? value >> 8 : (value * 255 + white / 2) / white;
    if (value > white) throw InputError(kDamaged);
    target = std::fill_n(target, copies, level);
  }
  return {image};
}

std::string encode_ppm(const Image& image) {
  return fmt::format("P6\n{} {}\n255\n", image.width(), image.height())
      .append(reinterpret_cast<char*>(image.row(0)), image.pixels().bytes());
}

}  // namespace ingot::vision

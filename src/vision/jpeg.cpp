// Each of libjpeg's headers needs the one before it.
// clang-format off
#include <cstdio>
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include <ingot/error.h>

#include <cstdlib>

#include "vision/codecs.h"
#include "vision/exif.h"

namespace ingot::vision {
namespace {

constexpr int kExifMarker = JPEG_APP0 + 1;
constexpr int kQuality = 92;

[[noreturn]] void fail(j_common_ptr codec) {
  char message[JMSG_LENGTH_MAX];
  codec->err->format_message(codec, message);
  throw InputError(std::string("the JPEG data is truncated or unusable: ") + message);
}

/// libjpeg would paint the missing part of a picture grey, and merely warn.
void fail_on_missing_data(j_common_ptr codec, int /*level*/) {
  const int code = codec->err->msg_code;
  if (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER) fail(codec);
}

/// A compressor or decompressor that throws its errors.
template <class State>
struct Codec : State {
  Codec() : State{} {
    this->err = jpeg_std_error(&errors);
    errors.error_exit = fail;
    errors.emit_message = fail_on_missing_data;
  }
  Codec(const Codec&) = delete;
  ~Codec() { jpeg_destroy(reinterpret_cast<j_common_ptr>(static_cast<State*>(this))); }

  jpeg_error_mgr errors{};
};

int find_orientation(const jpeg_decompress_struct& jpeg) {
  for (auto* marker = jpeg.marker_list; marker != nullptr; marker = marker->next) {
    const std::string_view data(reinterpret_cast<char*>(marker->data), marker->data_length);
    if (data.starts_with(kExifPrefix)) return exif_orientation(data);
  }
  return 1;
}

/// Files hold the inks inverted, as Adobe's programs write them.
void inks_to_rgb(std::span<const uint8_t> inks, uint8_t* rgb) {
  for (size_t i = 0; i < inks.size(); i += 4) {
    for (size_t c = 0; c < 3; ++c) *rgb++ = (inks[i + c] * inks[i + 3] + 127) / 255;
  }
}

}  // namespace

StoredImage decode_jpeg(std::string_view bytes, const ImageMaker& make) {
  Codec<jpeg_decompress_struct> jpeg;
  jpeg_create_decompress(&jpeg);
  jpeg_mem_src(&jpeg, reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
  jpeg_save_markers(&jpeg, kExifMarker, 0xFFFF);
  jpeg_read_header(&jpeg, TRUE);
  StoredImage stored{make(jpeg.image_width, jpeg.image_height), find_orientation(jpeg)};
  const bool cmyk = jpeg.num_components == 4;
  jpeg.out_color_space = cmyk ? JCS_CMYK : JCS_RGB;
  jpeg_start_decompress(&jpeg);
  std::vector<uint8_t> inks(cmyk ? size_t{4} * jpeg.image_width : 0);
  for (int y = 0; y < stored.image.height(); ++y) {
    uint8_t* row = cmyk ? inks.data() : stored.image.row(y);
    jpeg_read_scanlines(&jpeg, &row, 1);
    inks_to_rgb(inks, stored.image.row(y));
  }
  return stored;
}

std::string encode_jpeg(const Image& image) {
  uint8_t* buffer = nullptr;
  unsigned long size = 0;
  const std::shared_ptr<void> release(nullptr, [&](void*) { std::free(buffer); });
  Codec<jpeg_compress_struct> jpeg;
  jpeg_create_compress(&jpeg);
  jpeg_mem_dest(&jpeg, &buffer, &size);
  jpeg.image_width = image.width();
  jpeg.image_height = image.height();
  jpeg.input_components = 3;
  jpeg.in_color_space = JCS_RGB;
  jpeg_set_defaults(&jpeg);
  jpeg_set_quality(&jpeg, kQuality, TRUE);
  jpeg_start_compress(&jpeg, TRUE);
  for (int y = 0; y < image.height(); ++y) {
    uint8_t* row = image.row(y);
    jpeg_write_scanlines(&jpeg, &row, 1);
  }
  jpeg_finish_compress(&jpeg);
  return {reinterpret_cast<char*>(buffer), size};
}

}  // namespace ingot::vision

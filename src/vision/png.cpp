#include <ingot/error.h>
#include <png.h>

#include "vision/codecs.h"
#include "vision/exif.h"

namespace ingot::vision {
namespace {

[[noreturn]] void fail(png_structp /*png*/, const char* message) {
  throw InputError(std::string("the PNG data is unusable: ") + message);
}

void ignore_warning(png_structp /*png*/, const char* /*message*/) {}

void read_bytes(png_structp png, uint8_t* target, size_t count) {
  auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(png));
  if (count > rest.size()) throw InputError("the PNG data is truncated");
  rest.remove_prefix(rest.copy(reinterpret_cast<char*>(target), count));
}

void append_bytes(png_structp png, uint8_t* source, size_t count) {
  static_cast<std::string*>(png_get_io_ptr(png))->append(reinterpret_cast<char*>(source), count);
}

std::vector<uint8_t*> row_pointers(const Tensor& samples) {
  std::vector<uint8_t*> rows(samples.shape()[0]);
  const size_t stride = samples.bytes() / rows.size();
  for (size_t y = 0; y < rows.size(); ++y)
    rows[y] = static_cast<uint8_t*>(samples.data()) + y * stride;
  return rows;
}

}  // namespace

StoredImage decode_png(std::string_view bytes, const ImageMaker& make) {
  png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, nullptr, fail, ignore_warning);
  png_infop info = png_create_info_struct(png);
  const std::shared_ptr<void> release(
      nullptr, [&](void*) { png_destroy_read_struct(&png, &info, nullptr); });
  if (info == nullptr) throw std::bad_alloc();
  png_set_read_fn(png, &bytes, read_bytes);
  png_read_info(png, info);
  StoredImage stored{make(png_get_image_width(png, info), png_get_image_height(png, info))};
  png_set_expand(png);
  png_set_strip_16(png);
  png_set_strip_alpha(png);
  png_set_gray_to_rgb(png);
  png_set_interlace_handling(png);
  png_read_update_info(png, info);
  png_read_image(png, row_pointers(stored.image.pixels()).data());
  png_read_end(png, info);
  uint8_t* exif = nullptr;
  if (uint32_t size = 0; png_get_eXIf_1(png, info, &size, &exif) != 0) {
    stored.orientation = exif_orientation({reinterpret_cast<char*>(exif), size});
  }
  return stored;
}

std::string encode_png(const Tensor& samples) {
  png_structp png = png_create_write_struct(PNG_LIBPNG_VER_STRING, nullptr, fail, ignore_warning);
  png_infop info = png_create_info_struct(png);
  const std::shared_ptr<void> release(nullptr,
                                      [&](void*) { png_destroy_write_struct(&png, &info); });
  if (info == nullptr) throw std::bad_alloc();
  std::string bytes;
  png_set_write_fn(png, &bytes, append_bytes, [](png_structp) {});
  const bool grey = samples.dtype() == DType::U16;
  png_set_IHDR(png, info, samples.shape()[1], samples.shape()[0], grey ? 16 : 8,
               grey ? PNG_COLOR_TYPE_GRAY : PNG_COLOR_TYPE_RGB, PNG_INTERLACE_NONE,
               PNG_COMPRESSION_TYPE_DEFAULT, PNG_FILTER_TYPE_DEFAULT);
  // The default search for the smallest file takes longer than most networks do.
  png_set_filter(png, PNG_FILTER_TYPE_BASE, PNG_FILTER_UP);
  png_set_compression_level(png, 1);
  std::vector<uint8_t*> rows = row_pointers(samples);
  png_set_rows(png, info, rows.data());
  png_write_png(png, info, PNG_TRANSFORM_SWAP_ENDIAN, nullptr);
  return bytes;
}

}  // namespace ingot::vision

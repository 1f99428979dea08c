#include <fmt/ranges.h>
#include <ingot/error.h>
#include <ingot/image.h>

#include <algorithm>
#include <cstring>

#include "runtime/files.h"
#include "support/mapped_file.h"
#include "vision/codecs.h"
#include "vision/exif.h"
#include "vision/files.h"
#include "vision/pool.h"

namespace ingot {
namespace {

namespace fs = std::filesystem;

std::vector<int64_t> checked_shape(int64_t width, int64_t height) {
  if (width <= 0 || height <= 0) throw InputError("the picture has no pixels");
  if (width > Image::kMaxPixels / height) {
    throw InputError(fmt::format("a picture of {}x{} is over the limit of {} megapixels", width,
                                 height, Image::kMaxPixels / 1'000'000));
  }
  return {height, width, 3};
}

using Decoder = vision::StoredImage (*)(std::string_view, const vision::ImageMaker&);

Decoder decoder_for(std::string_view bytes) {
  if (bytes.starts_with("\xFF\xD8\xFF")) return vision::decode_jpeg;
  if (bytes.starts_with("\x89PNG")) return vision::decode_png;
  if (bytes.starts_with("RIFF") && bytes.size() >= 12 && bytes.substr(8, 4) == "WEBP")
    return vision::decode_webp;
  for (const char* magic : {"P2", "P3", "P5", "P6"}) {
    if (bytes.starts_with(magic)) return vision::decode_netpbm;
  }
  return nullptr;
}

Image new_image(int64_t width, int64_t height) { return {width, height}; }

Image decode(std::string_view bytes, const vision::ImageMaker& make) {
  const Decoder decoder = decoder_for(bytes);
  if (decoder == nullptr) throw InputError("not a JPEG, PNG, WebP, PPM or PGM picture");
  const auto [stored, orientation] = decoder(bytes, make);
  return vision::turn_upright(stored, orientation);
}

SharedBytes map_input(const fs::path& path) {
  try {
    return map_file(path);
  } catch (const ModelError& error) {
    throw InputError(error.what());
  }
}

}  // namespace

Image::Image(int64_t width, int64_t height) : pixels_(DType::U8, checked_shape(width, height)) {}

Image::Image(Tensor pixels) : pixels_(std::move(pixels)) {
  const std::vector<int64_t>& shape = pixels_.shape();
  if (pixels_.dtype() != DType::U8 || shape.size() != 3 || shape[2] != 3 ||
      pixels_.device().kind != Device::Kind::Cpu) {
    throw InputError(
        fmt::format("a picture is uint8 of height x width x 3 in host memory, not {} of {}",
                    name_of(pixels_.dtype()), fmt::join(shape, "x")));
  }
  checked_shape(shape[1], shape[0]);
}

Image Image::clone() const {
  Image copy(width(), height());
  std::memcpy(copy.row(0), row(0), pixels_.bytes());
  return copy;
}

Image decode_image(std::string_view bytes) { return decode(bytes, new_image); }

Image read_image(const fs::path& path) { return vision::read_image_with(path, new_image); }

void write_image(const fs::path& path, const Image& image) {
  const std::string format = vision::format_of(path);
  if (format != "png" && format != "jpg" && format != "ppm") {
    throw OptionError(fmt::format("{}: pictures are written as .png, .jpg or .ppm", path.string()));
  }
  vision::write_result(path, format == "png"   ? vision::encode_png(image.pixels())
                             : format == "jpg" ? vision::encode_jpeg(image)
                                               : vision::encode_ppm(image));
}

std::vector<fs::path> list_images(const fs::path& folder) {
  constexpr std::array kFormats{"jpg", "png", "webp", "ppm", "pgm", "pnm"};
  std::vector<fs::path> found;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    std::error_code unreadable;  // Such a file is listed, so that reading it names the cause.
    if (entry.path().filename().string().starts_with('.') || entry.is_directory(unreadable))
      continue;
    if (std::ranges::count(kFormats, vision::format_of(entry.path())) != 0)
      found.push_back(entry.path());
  }
  if (error) throw InputError(fmt::format("{}: {}", folder.string(), error.message()));
  std::ranges::sort(found);
  return found;
}

namespace vision {

std::string format_of(const fs::path& path) {
  std::string format = path.extension().string();
  format.erase(0, 1);
  std::ranges::transform(format, format.begin(),
                         [](uint8_t letter) { return std::tolower(letter); });
  return format == "jpeg" ? "jpg" : format;
}

ImageMaker recycling_maker(size_t most_idle) {
  const Pool<Tensor> pool(SIZE_MAX, most_idle, [] {
    return std::make_unique<Tensor>(DType::U8, std::vector<int64_t>{0});
  });
  return [pool](int64_t width, int64_t height) {
    std::vector<int64_t> shape = checked_shape(width, height);
    const int64_t bytes = 3 * width * height;
    const std::shared_ptr<Tensor> block = pool.borrow();
    if (block->size() < bytes || block->size() > 4 * bytes)
      *block = Tensor(DType::U8, {bytes + bytes / 8});
    return Image(Tensor(DType::U8, std::move(shape), block->data(), {}, block));
  };
}

Image read_image_with(const fs::path& path, const ImageMaker& make) {
  const SharedBytes file = map_input(path);
  try {
    return decode(file.bytes, make);
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", path.string(), error.what()));
  }
}

void write_result(const fs::path& path, std::string_view bytes) {
  runtime::AtomicFile file(path);
  file.write(bytes);
  file.commit(/*durable=*/false);
}

bool is_image_file(const fs::path& path) { return decoder_for(map_input(path).bytes) != nullptr; }

}  // namespace vision
}  // namespace ingot

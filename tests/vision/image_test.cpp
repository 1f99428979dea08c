#include <gtest/gtest.h>
#include <ingot/error.h>

#include <algorithm>
#include <random>

#include "vision/codecs.h"
#include "vision/exif.h"
#include "vision/input.h"

namespace ingot::vision {
namespace {

using namespace std::string_view_literals;

Image noise(int width, int height) {
  Image image(width, height);
  std::minstd_rand random(1);
  for (uint8_t& sample : image.pixels().values<uint8_t>()) sample = random() >> 8;
  return image;
}

std::vector<uint8_t> samples(const Image& image) {
  const std::span<uint8_t> values = image.pixels().values<uint8_t>();
  return {values.begin(), values.end()};
}

TEST(Codecs, LosslessFormatsKeepEverySample) {
  const Image image = noise(13, 7);
  EXPECT_EQ(samples(decode_image(encode_png(image.pixels()))), samples(image));
  EXPECT_EQ(samples(decode_image(encode_ppm(image))), samples(image));
}

TEST(Codecs, RefuseEveryTruncation) {
  const Image image = noise(13, 7);
  for (const std::string& bytes :
       {encode_png(image.pixels()), encode_ppm(image), encode_jpeg(image)}) {
    // The last two bytes of a JPEG file only mark its end.
    for (size_t size = 0; size + 2 < bytes.size(); ++size) {
      EXPECT_THROW(decode_image(bytes.substr(0, size)), InputError) << size;
    }
  }
}

TEST(Codecs, ReadTextAndDeepNetpbm) {
  EXPECT_EQ(samples(decode_image("P2\r\n# grey\r\n2 1\r\n15\r\n0 5\r\n")),
            (std::vector<uint8_t>{0, 0, 0, 85, 85, 85}));
  EXPECT_EQ(samples(decode_image("P5 1 1 65535 \x12\xFF")), (std::vector<uint8_t>{18, 18, 18}));
  EXPECT_THROW(decode_image("P2 1 1 15 16"), InputError);
}

TEST(Codecs, RefuseAHugePictureFromItsHeader) {
  EXPECT_THROW(decode_image("P6 4000000000 4000000000 255 "), InputError);
  EXPECT_THROW(decode_image("P6 0 1 255 "), InputError);
}

TEST(Exif, ReadsBothByteOrdersAndSurvivesTruncation) {
  constexpr auto kLittle = "II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0"sv;
  EXPECT_EQ(exif_orientation(kLittle), 6);
  EXPECT_EQ(exif_orientation("MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x08"sv), 8);
  for (size_t size = 0; size < kLittle.size(); ++size)
    EXPECT_EQ(exif_orientation(kLittle.substr(0, size)), 1);
}

TEST(PictureInput, FillsTheInputWhateverThePicturesShape) {
  for (const Resize resize : {Resize::Stretch, Resize::Letterbox, Resize::Crop}) {
    for (const Interpolation interpolation :
         {Interpolation::Bilinear, Interpolation::Bicubic, Interpolation::Nearest}) {
      for (const auto& [width, height] : {std::pair{1, 1}, {1, 900}, {900, 1}, {49, 47}}) {
        const Settings settings{.resize = resize, .filter = {interpolation, width < height}};
        const PictureInput input({"x", DType::U8, {{1}, {10}, {7}, {3}}}, settings);
        const Image image(width, height);
        std::ranges::fill(image.pixels().values<uint8_t>(), 114);
        const Placement placement = input.place(image);
        const Tensor tensor(DType::U8, input.shape(placement, 1));
        input.write(image, placement, tensor, 0);
        EXPECT_EQ(std::ranges::count(tensor.values<uint8_t>(), 114), 10 * 7 * 3);
      }
    }
  }
}

TEST(PictureInput, DepthAnythingKeepsTheAspectRatioInPatches) {
  const Settings settings = parse_settings(resolve_settings({.preprocess = "depth-anything"}));
  const PictureInput input({"rgb", DType::F32, {{}, {3}, {}, {}}}, settings);
  EXPECT_EQ(input.shape(input.place(Image(1920, 1080)), 1), (Shape{1, 3, 518, 924}));
  EXPECT_EQ(input.shape(input.place(Image(1, 9000)), 1), (Shape{1, 3, 2072, 14}));
}

}  // namespace
}  // namespace ingot::vision

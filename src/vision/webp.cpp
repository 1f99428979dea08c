#include <ingot/error.h>
#include <webp/demux.h>

#include <cstring>
#include <utility>

#include "vision/codecs.h"
#include "vision/exif.h"

namespace ingot::vision {

StoredImage decode_webp(std::string_view bytes, const ImageMaker& make) {
  constexpr const char* kDamaged = "the WebP data is truncated or unusable";
  const WebPData data{reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()};
  int width = 0, height = 0;
  if (WebPGetInfo(data.bytes, data.size, &width, &height) == 0) throw InputError(kDamaged);
  StoredImage stored{make(width, height)};

  // This decoder reads stills too, as an animation's first frame.
  const std::unique_ptr<WebPAnimDecoder, decltype(&WebPAnimDecoderDelete)> decoder(
      WebPAnimDecoderNew(&data, nullptr), WebPAnimDecoderDelete);
  WebPAnimInfo canvas;
  uint8_t* rgba = nullptr;
  int timestamp = 0;
  if (WebPAnimDecoderGetInfo(decoder.get(), &canvas) == 0 ||
      std::cmp_not_equal(canvas.canvas_width, width) ||
      std::cmp_not_equal(canvas.canvas_height, height) ||
      WebPAnimDecoderGetNext(decoder.get(), &rgba, &timestamp) == 0) {
    throw InputError(kDamaged);
  }
  uint8_t* rgb = stored.image.row(0);
  for (int64_t i = 0; i < int64_t{width} * height; ++i) std::memcpy(rgb + 3 * i, rgba + 4 * i, 3);

  WebPChunkIterator exif;
  if (WebPDemuxGetChunk(WebPAnimDecoderGetDemuxer(decoder.get()), "EXIF", 1, &exif) != 0) {
    stored.orientation =
        exif_orientation({reinterpret_cast<const char*>(exif.chunk.bytes), exif.chunk.size});
    WebPDemuxReleaseChunkIterator(&exif);
  }
  return stored;
}

}  // namespace ingot::vision

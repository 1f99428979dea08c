#include "vision/input.h"

#include <fmt/format.h>
#include <ingot/error.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "vision/bands.h"

namespace ingot::vision {
namespace {

/// The picture as the model sees it, at the input's size.
Image fit(const Image& image, const Placement& placement, Filter filter, int threads) {
  const auto& [x, y] = placement;
  Image scaled = resample(image, x.visible(), y.visible(), filter, threads);
  if (scaled.width() == x.input && scaled.height() == y.input) return scaled;
  Image padded(x.input, y.input);
  std::ranges::fill(padded.pixels().values<uint8_t>(), kLetterboxGrey);
  for (int row = 0; row < scaled.height(); ++row) {
    std::memcpy(padded.row(y.offset + row) + 3 * x.offset, scaled.row(row),
                size_t{3} * scaled.width());
  }
  return padded;
}

uint8_t luma(const uint8_t* rgb) {
  return std::inner_product(kLumaWeights.begin(), kLumaWeights.end(), rgb, 0x8000) >> 16;
}

template <class T>
void write_samples(const Image& image, const Settings& settings, int channels, bool channels_last,
                   T* target, int threads) {
  std::array<std::array<T, 256>, 3> tables;
  for (int colour = 0; colour < 3; ++colour) {
    for (int level = 0; level < 256; ++level) {
      const double value =
          (level * double{settings.scale} - settings.mean[colour]) / settings.std[colour];
      tables[colour][level] = static_cast<T>(std::is_integral_v<T> ? level : value);
    }
  }
  const int64_t width = image.width(), step = channels_last ? channels : 1;
  for_each_band(image.height(), threads, [&](int first, int end) {
    const uint8_t* pixels = image.row(0);
    for (int channel = 0; channel < channels; ++channel) {
      const int colour = settings.bgr && channels == 3 ? 2 - channel : channel;
      T* plane = target + channel * (channels_last ? 1 : width * image.height());
      if (channels == 1) {
        for (int64_t i = first * width; i < end * width; ++i)
          plane[i] = tables[0][luma(pixels + 3 * i)];
      } else {
        for (int64_t i = first * width; i < end * width; ++i)
          plane[i * step] = tables[colour][pixels[3 * i + colour]];
      }
    }
  });
}

bool normalises(const Settings& settings) {
  const Settings plain;
  return settings.mean != plain.mean || settings.std != plain.std ||
         (settings.scale != plain.scale && settings.scale != 1);
}

}  // namespace

PictureInput::PictureInput(TensorInfo info, Settings settings)
    : info_(std::move(info)), settings_(std::move(settings)) {
  const auto refuse = [&](std::string_view reason) {
    throw InputError(fmt::format("input '{}' cannot take a picture: {}", info_.name, reason));
  };
  const std::vector<Axis>& axes = info_.shape;
  if (axes.size() != 4) refuse("it needs the four axes NCHW or NHWC");
  const auto is_channels = [&](size_t axis) {
    return axes[axis].extent == 3 || axes[axis].extent == 1;
  };
  channels_last_ = !is_channels(1) && is_channels(3);
  const Axis& channels = axes[channels_last_ ? 3 : 1];
  if (!is_channels(1) && !channels_last_ && !channels.is_free()) refuse("it needs 3 channels or 1");
  channels_ = channels.extent == 1 ? 1 : 3;
  height_ = axes[channels_last_ ? 1 : 2];
  width_ = axes[channels_last_ ? 2 : 3];
  if (axes[0].extent == 0 || height_.extent == 0 || width_.extent == 0) refuse("it is empty");
  if (info_.dtype == DType::U8) {
    if (normalises(settings_)) refuse("it is uint8, so mean, std and scale do not apply");
  } else if (info_.dtype != DType::F32 && info_.dtype != DType::F16) {
    refuse(fmt::format("it is {}, not float32, float16 or uint8", name_of(info_.dtype)));
  }
}

bool PictureInput::has_one_size() const {
  return (!height_.is_free() && !width_.is_free()) ||
         (settings_.height > 0 && settings_.resize != Resize::None);
}

std::pair<int64_t, int64_t> PictureInput::width_and_height(const Image& image) const {
  const bool resized = settings_.resize != Resize::None;
  const auto [low, high] = std::minmax<double>({1.0 * image.width(), 1.0 * image.height()});
  double short_side = low;
  if (settings_.short_side > 0) {
    short_side = std::min<double>(settings_.short_side, settings_.long_side * low / high);
    const double other = settings_.short_side * low / high;
    if (settings_.scales_least && std::abs(low - other) < std::abs(low - short_side))
      short_side = other;
  }
  const auto extent = [&](const Axis& axis, int preferred, int own) -> int64_t {
    if (!axis.is_free()) return axis.extent;
    if (!resized) return own;
    if (preferred > 0) return preferred;
    const double exact = short_side * own / low;
    // As in transformers, the long side is truncated where the short one is rounded.
    if (settings_.multiple == 1 && own > low) return static_cast<int64_t>(exact);
    return std::max(std::lrint(exact / settings_.multiple), 1L) * settings_.multiple;
  };
  return {extent(width_, settings_.width, image.width()),
          extent(height_, settings_.height, image.height())};
}

Placement PictureInput::place(const Image& image) const {
  const auto [width, height] = width_and_height(image);
  if (settings_.resize == Resize::None && (width != image.width() || height != image.height())) {
    throw InputError(
        fmt::format("the picture is {}x{} and resize is 'none', but input '{}' takes {}x{}",
                    image.width(), image.height(), info_.name, width, height));
  }
  const auto zoom_to = [&](int64_t input, int own) {
    return std::floor(static_cast<double>(input) / settings_.crop_share + 1e-6) / own;
  };
  double x_zoom = zoom_to(width, image.width()), y_zoom = zoom_to(height, image.height());
  if (settings_.resize == Resize::Letterbox) x_zoom = y_zoom = std::min(x_zoom, y_zoom);
  if (settings_.resize == Resize::Crop) x_zoom = y_zoom = std::max(x_zoom, y_zoom);
  // YOLO's letterbox rounds the scaled size, and torchvision's crop truncates it.
  const auto centred = [&](int own, double zoom, int64_t input) {
    const double exact = own * zoom;
    const int64_t scaled = std::max<int64_t>(settings_.resize == Resize::Letterbox
                                                 ? std::lrint(exact)
                                                 : static_cast<int64_t>(exact + 1e-6),
                                             1);
    return AxisPlacement{own, scaled, (input - scaled) / 2, input};
  };
  return {centred(image.width(), x_zoom, width), centred(image.height(), y_zoom, height)};
}

Shape PictureInput::shape(const Placement& placement, int64_t batch) const {
  const int64_t height = placement.y.input, width = placement.x.input;
  return channels_last_ ? Shape{batch, height, width, channels_}
                        : Shape{batch, channels_, height, width};
}

void PictureInput::write(const Image& image, const Placement& placement, const Tensor& batch,
                         int64_t index, int threads) const {
  const Image fitted = fit(image, placement, settings_.filter, threads);
  const auto write_as = [&]<class T>(std::span<T> values) {
    write_samples(fitted, settings_, channels_, channels_last_,
                  values.data() + index * (batch.size() / batch.shape()[0]), threads);
  };
  if (batch.dtype() == DType::F32) write_as(batch.values<float>());
  if (batch.dtype() == DType::F16) write_as(batch.values<_Float16>());
  if (batch.dtype() == DType::U8) write_as(batch.values<uint8_t>());
}

Tensor load_input(const std::filesystem::path& path, const TensorInfo& input,
                  std::string_view settings) {
  const Image image = read_image(path);
  try {
    const PictureInput target(input, parse_settings(settings));
    const Placement placement = target.place(image);
    const int64_t batch = std::max<int64_t>(input.shape[0].extent, 1);
    Tensor tensor(input.dtype, target.shape(placement, batch));
    for (int64_t index = 0; index < batch; ++index) target.write(image, placement, tensor, index);
    return tensor;
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", path.string(), error.what()));
  }
}

}  // namespace ingot::vision

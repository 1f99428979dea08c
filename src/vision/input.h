#pragma once

#include <ingot/engine.h>

#include "vision/files.h"
#include "vision/settings.h"

namespace ingot::vision {

/// How one axis of a picture lies in a model's input.
struct AxisPlacement {
  int picture;     // The picture's own extent,
  int64_t scaled;  // its extent once scaled,
  int64_t offset;  // and where that begins in the input: negative if it is cropped.
  int64_t input;

  double to_picture(double position) const {
    return (position - static_cast<double>(offset)) * picture / static_cast<double>(scaled);
  }
  double to_input(double position) const {
    return position * static_cast<double>(scaled) / picture + static_cast<double>(offset);
  }
  /// The part of the scaled picture that the input holds.
  Extract visible() const {
    return {scaled, std::max<int64_t>(-offset, 0), static_cast<int>(std::min(scaled, input))};
  }
  bool operator==(const AxisPlacement&) const = default;
};

struct Placement {
  AxisPlacement x;
  AxisPlacement y;

  bool operator==(const Placement&) const = default;
};

constexpr uint8_t kLetterboxGrey = 114;
/// ITU-R BT.601, in Pillow's 16 bits.
constexpr std::array<int, 3> kLumaWeights{19595, 38470, 7471};

/// A model's input that takes pictures: NCHW or NHWC, with three channels or one.
class PictureInput {
 public:
  /// Throws InputError if the input cannot take pictures.
  PictureInput(TensorInfo info, Settings settings);

  const TensorInfo& info() const { return info_; }
  const Settings& settings() const { return settings_; }
  int channels() const { return channels_; }
  bool channels_last() const { return channels_last_; }
  /// Whether every picture gives a tensor of the same shape.
  bool has_one_size() const;

  Placement place(const Image& image) const;
  Shape shape(const Placement& placement, int64_t batch) const;
  /// Writes the picture as entry `index` of a tensor of that shape.
  void write(const Image& image, const Placement& placement, const Tensor& batch, int64_t index,
             int threads = 1) const;

 private:
  std::pair<int64_t, int64_t> width_and_height(const Image& image) const;

  TensorInfo info_;
  Settings settings_;
  bool channels_last_ = false;
  int channels_ = 3;
  Axis height_;
  Axis width_;
};

/// Reads a picture as a value for `input`, repeated over a fixed batch. `settings` is the text of
/// `resolve_settings`. Throws InputError.
Tensor load_input(const std::filesystem::path& path, const TensorInfo& input,
                  std::string_view settings);

}  // namespace ingot::vision

#include "vision/hugging_face.h"

#include <fmt/format.h>
#include <ingot/error.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

namespace ingot::vision {
namespace {

using nlohmann::json;

/// A value with the key that led to it. In these files null stands for absent.
class Entry {
 public:
  Entry(const json& value, std::string key) : value_(value), key_(std::move(key)) {}

  const json& value() const { return value_; }
  bool exists() const { return !value_.is_null(); }

  Entry operator[](const std::string& key) const {
    static const json absent;
    return {value_.contains(key) ? value_[key] : absent, key_.empty() ? key : key_ + "." + key};
  }

  bool flag(bool otherwise) const {
    if (exists() && !value_.is_boolean()) refuse("true or false");
    return exists() ? value_.get<bool>() : otherwise;
  }

  std::string text() const {
    if (!value_.is_string()) refuse("a string");
    return value_;
  }

  double number() const {
    if (!value_.is_number()) refuse("a number");
    return value_;
  }

  int pixels() const {
    constexpr int kMost = 1'000'000;
    const double count = value_.is_number() ? number() : 0;
    if (count != std::floor(count) || count < 1 || count > kMost)
      refuse(fmt::format("a whole number from 1 to {}", kMost));
    return static_cast<int>(count);
  }
  int pixels(int otherwise) const { return exists() ? pixels() : otherwise; }

  std::pair<int, int> height_and_width() const {
    if (value_.is_number()) return {pixels(), pixels()};
    if (value_.is_array() && value_.size() == 2) return {at(0).pixels(), at(1).pixels()};
    if (!value_.is_object()) refuse("a number, or a height and a width");
    return {(*this)["height"].pixels(), (*this)["width"].pixels()};
  }

  std::array<float, 3> per_channel() const {
    if (value_.is_array() ? value_.size() != 1 && value_.size() != 3 : !value_.is_number())
      refuse("one number, or a list of three");
    const auto channel = [&](size_t i) {
      return static_cast<float>(value_.is_array() ? at(i % value_.size()).number() : number());
    };
    return {channel(0), channel(1), channel(2)};
  }

  [[noreturn]] void refuse(std::string_view wanted) const {
    // A list or an object may be of any length and depth.
    const std::string given = value_.is_array()    ? fmt::format("a list of {}", value_.size())
                              : value_.is_object() ? "an object"
                              : exists()           ? value_.dump()
                                                   : "missing";
    throw ModelError(fmt::format("{} is {}, but must be {}", key_, given, wanted));
  }

 private:
  Entry at(size_t index) const { return {value_[index], fmt::format("{}[{}]", key_, index)}; }

  const json& value_;
  std::string key_;
};

json parse_object(std::string_view text) {
  try {
    json file = json::parse(text);
    if (!file.is_object()) Entry(file, "its content").refuse("an object");
    return file;
  } catch (const json::exception& error) {
    const std::string_view message = error.what();  // It begins with the library's code for it.
    throw ModelError(fmt::format("it is not JSON:{}", message.substr(message.find(']') + 1)));
  }
}

void apply_size(const Entry& config, Settings& settings) {
  constexpr int kUncroppedConvNextSide = 384;
  const Entry size = config["size"], shortest_edge = size["shortest_edge"];
  const bool cropped = config["do_center_crop"].flag(false);
  const bool by_short_side = size.value().is_number()
                                 ? cropped || config.value().contains("max_size")
                                 : shortest_edge.exists();
  const auto [height, width] = (shortest_edge.exists() ? shortest_edge : size).height_and_width();
  settings.resize = Resize::Stretch;
  settings.height = height;
  settings.width = width;
  settings.short_side = settings.long_side = 0;
  settings.multiple = config["ensure_multiple_of"].pixels(1);
  if (cropped) {
    std::tie(settings.height, settings.width) = config["crop_size"].height_and_width();
    // The crop is cut from a picture that was stretched, or scaled by its short side.
    settings.resize = by_short_side ? Resize::Crop : Resize::Stretch;
    settings.crop_share = static_cast<double>(settings.height) / height;
  } else if (config["crop_pct"].exists()) {
    if (height >= kUncroppedConvNextSide) return;
    settings.resize = Resize::Crop;
    settings.crop_share = config["crop_pct"].number();
  } else if (by_short_side || config["keep_aspect_ratio"].flag(false)) {
    settings.height = settings.width = 0;
    settings.short_side = height;
    settings.scales_least = !by_short_side;
    settings.long_side = size["longest_edge"].pixels(config["max_size"].pixels(4 * height));
  }
}

/// By Pillow's numbers.
Interpolation interpolation_of(const Entry& resample) {
  if (resample.value() == 0) return Interpolation::Nearest;
  if (resample.value() == 3) return Interpolation::Bicubic;
  if (resample.exists() && resample.value() != 2)
    resample.refuse("0 (nearest), 2 (bilinear) or 3 (bicubic)");
  return Interpolation::Bilinear;
}

bool is_dpt(const Entry& config) {
  for (const char* key : {"image_processor_type", "feature_extractor_type"}) {
    if (config[key].exists()) return config[key].text().starts_with("DPT");
  }
  return false;
}

}  // namespace

std::vector<std::string> labels_of_config(std::string_view text) {
  constexpr size_t kMostClasses = 1'000'000;
  const json file = parse_object(text);
  const Entry names = Entry(file, "")["id2label"];
  if (!names.value().is_object()) names.refuse("an object of names by class");
  std::vector<std::string> labels;
  for (const auto& item : names.value().items()) {
    const std::string& key = item.key();
    size_t index = 0;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), index);
    if (error != std::errc() || end != key.data() + key.size() || index >= kMostClasses) {
      throw ModelError(fmt::format("id2label has the key '{}', but a class is a number below {}",
                                   key, kMostClasses));
    }
    labels.resize(std::max(labels.size(), index + 1));
    labels[index] = names[key].text();
  }
  return labels;
}

void apply_preprocessor_config(std::string_view text, Settings& settings) {
  const json file = parse_object(text);
  const Entry config(file, "");
  const bool normalised = config["do_normalize"].flag(config["image_mean"].exists());
  settings.mean = normalised ? config["image_mean"].per_channel() : Settings().mean;
  settings.std = normalised ? config["image_std"].per_channel() : Settings().std;
  settings.scale = 1;
  if (config["do_rescale"].flag(true)) {
    const Entry factor = config["rescale_factor"];
    settings.scale = factor.exists() ? static_cast<float>(factor.number()) : Settings().scale;
  }
  settings.bgr = config["do_flip_channel_order"].flag(false);
  settings.filter = {interpolation_of(config["resample"]), true};
  settings.has_cubic_depth = is_dpt(config);
  if (config["do_resize"].flag(true)) {
    apply_size(config, settings);
  } else {
    settings.resize = Resize::None;
  }
}

}  // namespace ingot::vision

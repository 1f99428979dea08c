#pragma once

#include <ingot/engine.h>
#include <ingot/image.h>

#include <array>
#include <functional>

namespace ingot {

namespace vision {
class Network;
struct Outputs;
}  // namespace vision

struct Classification {
  int class_index = 0;
  float score = 0;    ///< A probability.
  std::string label;  ///< Empty if the engine has no name for the class.
};

struct Detection : Classification {
  std::array<float, 4> box{};  ///< x1, y1, x2, y2 in the picture's pixels, clipped to it.
};

/// A model's outputs for one picture, which stay on its device for as long as this lives. Each
/// method reads them for one task, and throws ModelError if their shapes do not suit it.
class Prediction {
 public:
  explicit Prediction(std::shared_ptr<const vision::Outputs> outputs)
      : outputs_(std::move(outputs)) {}

  /// Best first. Applies softmax unless the output already is one.
  std::vector<Classification> classes(int top_k = 5) const;
  /// Best first. The threshold is 0.25 by default, or that of the engine's detection head. Throws
  /// OptionError for one below the head's.
  std::vector<Detection> detections(std::optional<float> threshold = std::nullopt) const;
  /// int32 of the picture's height x width: each pixel's class, or -1 where a crop hid it.
  Tensor segmentation() const;
  /// float32 of the picture's height x width, in the model's units, or NaN where a crop hid it.
  Tensor depth() const;

 private:
  std::shared_ptr<const vision::Outputs> outputs_;
};

/// Runs an engine on pictures, with the preprocessing that it was built with. Safe from many
/// threads.
class VisionModel {
 public:
  /// Throws InputError unless the engine has one input, which can take a picture.
  explicit VisionModel(Engine engine);

  Prediction predict(const Image& image) const;

  using OnResult = std::function<void(size_t index, const Image&, const Prediction&)>;
  using OnError = std::function<void(size_t index, const std::string& message)>;

  /// Decodes the files on the engine's number of threads while the device works, in batches if
  /// the engine takes them. Each file leads to one callback, from any thread and in any order. An
  /// InputError goes to `on_error` and spares the other files; any other error ends the call.
  void predict_files(std::span<const std::filesystem::path> files, const OnResult& on_result,
                     const OnError& on_error) const;

 private:
  std::shared_ptr<vision::Network> network_;
};

/// A segmentation in the colours of PASCAL VOC, where class 0 is black. Hidden pixels are white.
Image draw_segmentation(const Tensor& classes);
/// The picture, tinted with the colours of every class but 0.
Image draw_overlay(const Image& picture, const Tensor& classes);
/// From dark blue at the map's lowest value to yellow at its highest. Hidden pixels are black.
Image draw_depth(const Tensor& depth);
/// A copy of the picture with labelled boxes.
Image draw_detections(const Image& picture, std::span<const Detection> detections);

}  // namespace ingot

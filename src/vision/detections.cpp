#include <fmt/format.h>
#include <ingot/error.h>
#include <ingot/vision.h>

#include <algorithm>
#include <cmath>

#include "vision/detection_head.h"
#include "vision/outputs.h"

namespace ingot {
namespace {

constexpr float kDefaultThreshold = 0.25F;
// Ultralytics' own values for its decoded exports.
constexpr float kIouThreshold = 0.45F;
constexpr size_t kMostBoxes = 300;

using Box = std::array<float, 4>;
using Detections = std::vector<Detection>;

/// A float matrix, read by rows or, if `transposed`, by columns.
class Rows {
 public:
  explicit Rows(const Tensor& matrix, bool transposed = false)
      : matrix_(vision::as_floats(matrix)), transposed_(transposed) {}

  int64_t count() const { return matrix_.shape()[transposed_ ? 1 : 0]; }
  int64_t width() const { return matrix_.shape()[transposed_ ? 0 : 1]; }
  float at(int64_t row, int64_t column) const {
    return static_cast<float*>(
        matrix_.data())[transposed_ ? column * count() + row : row * width() + column];
  }
  /// The corners of the box whose centre and size begin the row.
  Box centred_box(int64_t row, float x_unit = 1, float y_unit = 1) const {
    const float x = at(row, 0), y = at(row, 1), reach_x = at(row, 2) / 2, reach_y = at(row, 3) / 2;
    return {(x - reach_x) * x_unit, (y - reach_y) * y_unit, (x + reach_x) * x_unit,
            (y + reach_y) * y_unit};
  }

 private:
  Tensor matrix_;
  bool transposed_;
};

float area(const Box& box) {
  return std::max(box[2] - box[0], 0.0F) * std::max(box[3] - box[1], 0.0F);
}

bool overlap(const Box& a, const Box& b) {
  const float shared = area(
      {std::max(a[0], b[0]), std::max(a[1], b[1]), std::min(a[2], b[2]), std::min(a[3], b[3])});
  return shared > kIouThreshold * (area(a) + area(b) - shared);
}

void sort_best_first(Detections& found) {
  std::ranges::stable_sort(found, std::greater(), &Detection::score);
}

Detections from_head(const Rows& rows, float threshold) {
  Detections found;
  for (int64_t i = 0; i < rows.count(); ++i) {
    if (!(rows.at(i, 4) > threshold)) continue;
    found.push_back({{static_cast<int>(rows.at(i, 5)), rows.at(i, 4)},
                     {rows.at(i, 0), rows.at(i, 1), rows.at(i, 2), rows.at(i, 3)}});
  }
  return found;
}

/// YOLOv5 gives a box a row: centre, size, objectness, classes. YOLOv8 gives it a column, and no
/// objectness.
Detections from_decoded_yolo(const Tensor& output, float threshold) {
  const bool v8 = output.shape()[0] < output.shape()[1];
  const Rows rows(output, v8);
  const int first_class = v8 ? 4 : 5;
  Detections candidates;
  for (int64_t i = 0; i < rows.count(); ++i) {
    const float objectness = v8 ? 1 : rows.at(i, 4);
    if (!(objectness > threshold)) continue;
    int best = first_class;
    for (int column = first_class; column < rows.width(); ++column) {
      if (rows.at(i, column) > rows.at(i, best)) best = column;
    }
    const float score = objectness * rows.at(i, best);
    if (score > 1.001F)
      throw ModelError(
          "detect found a score above 1, so the output holds raw logits; describe them with "
          "--detection-head");
    if (score > threshold) candidates.push_back({{best - first_class, score}, rows.centred_box(i)});
  }
  sort_best_first(candidates);
  Detections kept;
  for (const Detection& candidate : candidates) {
    const auto hides = [&](const Detection& better) {
      return better.class_index == candidate.class_index && overlap(better.box, candidate.box);
    };
    if (kept.size() < kMostBoxes && std::ranges::none_of(kept, hides)) kept.push_back(candidate);
  }
  return kept;
}

/// The last class stands for no object, and boxes are fractions of the input.
Detections from_detr(const Rows& logits, const Rows& boxes, const vision::Placement& placement,
                     float threshold) {
  Detections found;
  std::vector<float> scores(logits.width());
  for (int64_t i = 0; i < logits.count(); ++i) {
    for (int64_t column = 0; column < logits.width(); ++column)
      scores[column] = logits.at(i, column);
    vision::softmax(scores);
    const auto best = std::max_element(scores.begin(), scores.end() - 1);
    if (!(*best > threshold)) continue;
    found.push_back({{static_cast<int>(best - scores.begin()), *best},
                     boxes.centred_box(i, static_cast<float>(placement.x.input),
                                       static_cast<float>(placement.y.input))});
  }
  return found;
}

/// Boxes in the input's pixels, from whichever kind of output the model has.
Detections decode(const vision::Outputs& outputs, float threshold) {
  const auto is_matrix = [&](size_t i) {
    return i < outputs.tensors.size() && outputs.tensors[i].shape().size() == 2 &&
           is_float(outputs.tensors[i].dtype());
  };
  const auto shape = [&](size_t i) { return outputs.tensors[i].shape(); };
  if (is_matrix(0) && outputs.names[0] == vision::kDetections && shape(0)[1] == 6) {
    return from_head(Rows(outputs.tensors[0]), threshold);
  }
  if (is_matrix(0) && is_matrix(1) && shape(0)[0] == shape(1)[0]) {
    const size_t boxes = shape(1)[1] == 4 ? 1 : 0, logits = 1 - boxes;
    // Scores that are not logits, as SSD gives them, come with boxes of another kind.
    const bool named_so = outputs.names[logits].find("logits") != std::string::npos;
    if (named_so && shape(boxes)[1] == 4 && shape(logits)[1] > 1) {
      return from_detr(Rows(outputs.tensors[logits]), Rows(outputs.tensors[boxes]),
                       outputs.placement, threshold);
    }
  } else if (is_matrix(0) && shape(0)[0] >= 5 && shape(0)[1] >= 6) {
    return from_decoded_yolo(outputs.tensors[0], threshold);
  }
  outputs.refuse(
      "detect",
      "--detection-head, a decoded YOLOv5 or YOLOv8 output, or DETR's 'logits' and boxes");
}

}  // namespace

std::vector<Detection> Prediction::detections(std::optional<float> threshold) const {
  const vision::Settings& settings = outputs_->input->settings();
  const bool has_head = !settings.detection_head.empty();
  const float lowest =
      threshold.value_or(has_head ? settings.detection_threshold : kDefaultThreshold);
  if (!(lowest >= 0 && lowest <= 1))
    throw OptionError(fmt::format("the threshold is {}, but must lie between 0 and 1", lowest));
  if (lowest < settings.detection_threshold) {
    throw OptionError(
        fmt::format("the threshold is {}, but the engine drops scores up to {}; lower "
                    "confidence_threshold in the prototxt and build again",
                    lowest, settings.detection_threshold));
  }
  Detections found = decode(*outputs_, lowest);
  sort_best_first(found);
  for (Detection& detection : found) {
    detection.label = outputs_->label(detection.class_index);
    for (size_t i = 0; i < 4; ++i) {
      const vision::AxisPlacement& axis =
          i % 2 == 0 ? outputs_->placement.x : outputs_->placement.y;
      detection.box[i] = static_cast<float>(
          std::clamp<double>(axis.to_picture(detection.box[i]), 0, axis.picture));
    }
  }
  // What lay wholly in a letterbox's padding is not in the picture.
  std::erase_if(found, [](const Detection& detection) { return !(area(detection.box) > 0); });
  return found;
}

}  // namespace ingot

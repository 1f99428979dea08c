#include <fmt/format.h>
#include <ingot/error.h>
#include <ingot/vision.h>

#include <algorithm>

#include "onnx/ops/boxes.h"
#include "onnx/ops/tools.h"
#include "vision/detection_head.h"
#include "vision/outputs.h"

namespace ingot {
namespace vision {
namespace {

using ir::Dim;
using ir::ReduceOp;
using ir::Value;

constexpr float kDefaultThreshold = 0.25F;
// Ultralytics' own values for its decoded exports.
constexpr float kIouThreshold = 0.45F;
constexpr size_t kMostBoxes = 300;
constexpr int64_t kMostCandidates = 30'000;
/// Seldom do more of a picture's boxes pass a threshold.
constexpr int64_t kFirstCandidates = 512;

using Detections = std::vector<Detection>;

/// Every kind of model ends in rows that begin so.
enum Column : uint8_t { kScore = 4, kClass = 5, kIsKept = 6 };

/// From the centre and size that begin each row.
Value corners_of(const Value& rows) {
  const Value centre = slice(rows, 1, 0, 2), reach = slice(rows, 1, 2, 2) * 0.5;
  return ir::concat({centre - reach, centre + reach}, 1);
}

/// YOLOv5 gives a box a row: centre, size, objectness, classes. YOLOv8 gives it a column, and no
/// objectness.
struct DecodedYolo {
  Tensor output;

  bool is_v8() const { return output.shape()[0] < output.shape()[1]; }
  int64_t boxes() const { return std::ranges::max(output.shape()); }
  int64_t fields() const { return std::ranges::min(output.shape()); }
  int first_class() const { return is_v8() ? 4 : 5; }
  int64_t class_count() const { return fields() - first_class(); }

  /// The `count` most promising of all boxes, best first, with whether NMS keeps them. The last
  /// row ends in a ceiling on the scores of all the others.
  ir::Graph best_rows(const Dim& all, const Dim& count) const {
    const Value input =
        ir::input(0, output.dtype(), is_v8() ? ir::Shape{fields(), all} : ir::Shape{all, fields()});
    const Value rows = cast(is_v8() ? transpose(input, {1, 0}) : input, DType::F32);
    const auto classes = [&](const Value& x) { return slice(x, 1, first_class(), class_count()); };
    const auto scores_of = [&](const Value& x) {
      const Value likelihood = reduce(ReduceOp::Max, classes(x), {1});
      return is_v8() ? likelihood : likelihood * slice(x, 1, 4, 1);
    };
    const auto order_by = [&](const Value& column) {
      return slice(arg_sort(onnx::squeeze(column, 1), true), 0, 0, count);
    };
    // No score exceeds its objectness, which is much less to read.
    const Value promise = is_v8() ? scores_of(rows) : slice(rows, 1, 4, 1);
    const Value order = order_by(promise);
    Value best = onnx::take(rows, order, 0);
    if (!is_v8()) best = onnx::take(best, order_by(scores_of(best)), 0);
    const Value corners = corners_of(best);
    const Value labels = reduce(ReduceOp::ArgMax, classes(best), {1});
    const Value kept =
        onnx::suppress_by_class(onnx::unsqueeze(corners, 0), reshape(labels, {1, count}),
                                ir::iota(class_count()), ir::scalar(kIouThreshold));
    return {
        {input},
        {ir::concat({corners, scores_of(best), cast(labels, DType::F32),
                     cast(reshape(kept, {count, 1}), DType::F32), onnx::take(promise, order, 0)},
                    1)}};
  }

  Routine routine() const {
    return {fmt::format("YOLOv{} of {} {}", is_v8() ? 8 : 5, fields(), name_of(output.dtype())),
            {25200, kFirstCandidates},
            [*this](std::span<const Dim> sizes) { return best_rows(sizes[0], sizes[1]); }};
  }
};

/// The last class stands for no object, and boxes are fractions of the input.
struct Detr {
  Tensor logits;
  Tensor boxes;

  int64_t class_count() const { return logits.shape()[1] - 1; }

  ir::Graph rows(const Dim& queries) const {
    const std::vector inputs{ir::input(0, logits.dtype(), {queries, logits.shape()[1]}),
                             ir::input(1, boxes.dtype(), {queries, 4})};
    const Value scores =
        slice(onnx::softmax(cast(inputs[0], DType::F32), {1}), 1, 0, class_count());
    return {
        inputs,
        {ir::concat({corners_of(cast(inputs[1], DType::F32)), reduce(ReduceOp::Max, scores, {1}),
                     cast(reduce(ReduceOp::ArgMax, scores, {1}), DType::F32)},
                    1)}};
  }

  Routine routine() const {
    return {fmt::format("DETR of {} {} and {}", logits.shape()[1], name_of(logits.dtype()),
                        name_of(boxes.dtype())),
            {100},
            [*this](std::span<const Dim> sizes) { return rows(sizes[0]); }};
  }
};

struct Head {
  Tensor rows;
};

using Detector = std::variant<std::monostate, Head, DecodedYolo, Detr>;

Detector recognize(const Outputs& outputs) {
  const std::vector<Tensor>& tensors = outputs.tensors;
  const auto is_matrix = [&](size_t i) {
    return i < tensors.size() && tensors[i].shape().size() == 2 && is_float(tensors[i].dtype());
  };
  const auto shape = [&](size_t i) { return tensors[i].shape(); };
  if (!is_matrix(0)) return {};
  if (outputs.names[0] == kDetections && shape(0)[1] == 6) return Head{tensors[0]};
  if (is_matrix(1) && shape(0)[0] == shape(1)[0]) {
    const size_t boxes = shape(1)[1] == 4 ? 1 : 0, logits = 1 - boxes;
    // Scores that are not logits, as SSD gives them, come with boxes of another kind.
    const bool named_so = outputs.names[logits].find("logits") != std::string::npos;
    if (named_so && shape(0)[0] > 0 && shape(boxes)[1] == 4 && shape(logits)[1] > 1)
      return Detr{tensors[logits], tensors[boxes]};
  } else if (shape(0)[0] >= 5 && shape(0)[1] >= 6) {
    return DecodedYolo{tensors[0]};
  }
  return {};
}

Detections above(float threshold, const Tensor& rows, float x_unit = 1, float y_unit = 1) {
  Detections found;
  const int64_t width = rows.shape()[1];
  for (int64_t i = 0; i < rows.shape()[0]; ++i) {
    const std::span<const float> row = rows.values<float>().subspan(i * width, width);
    if (!(row[kScore] > threshold) || (width > kIsKept && row[kIsKept] == 0)) continue;
    found.push_back({{static_cast<int>(row[kClass]), row[kScore]},
                     {row[0] * x_unit, row[1] * y_unit, row[2] * x_unit, row[3] * y_unit}});
  }
  return found;
}

/// NMS of the best boxes does not depend on the others, so more are taken only if they can matter.
Detections from_decoded_yolo(const DecodedYolo& yolo, Routines& routines, float threshold) {
  const int64_t most = std::min(yolo.boxes(), kMostCandidates);
  for (int64_t count = kFirstCandidates;; count *= 8) {
    count = std::min(count, most);
    const Tensor rows =
        routines.run(yolo.routine(), std::array{yolo.boxes(), count}, {&yolo.output, 1});
    Detections found = above(threshold, rows);
    if (!found.empty() && found[0].score > 1.001F) {
      throw ModelError(
          "detect found a score above 1, so the output holds raw logits; describe them with "
          "--detection-head");
    }
    found.resize(std::min(found.size(), kMostBoxes));
    const float to_beat = found.size() == kMostBoxes ? found.back().score : threshold;
    if (count == most || rows.values<float>().back() <= to_beat) return found;
  }
}

/// Boxes in the input's pixels, from whichever kind of output the model has.
Detections decode(const Outputs& outputs, float threshold) {
  const Detector detector = recognize(outputs);
  Routines& routines = outputs.network->routines();
  if (const auto* head = std::get_if<Head>(&detector))
    return above(threshold, outputs.floats(head->rows));
  if (const auto* yolo = std::get_if<DecodedYolo>(&detector)) {
    outputs.check_labels(yolo->class_count());
    return from_decoded_yolo(*yolo, routines, threshold);
  }
  if (const auto* detr = std::get_if<Detr>(&detector)) {
    outputs.check_labels(detr->class_count());
    const Tensor rows = routines.run(detr->routine(), std::array{detr->logits.shape()[0]},
                                     std::array{detr->logits, detr->boxes});
    return above(threshold, rows, static_cast<float>(outputs.placement.x.input),
                 static_cast<float>(outputs.placement.y.input));
  }
  outputs.refuse(
      "detect",
      "--detection-head, a decoded YOLOv5 or YOLOv8 output, or DETR's 'logits' and boxes");
}

}  // namespace

std::optional<int64_t> detr_classes(const Outputs& outputs) {
  const Detector detector = recognize(outputs);
  const auto* detr = std::get_if<Detr>(&detector);
  return detr != nullptr ? std::optional(detr->class_count()) : std::nullopt;
}

std::vector<Routine> detection_routines(const Outputs& outputs) {
  const Detector detector = recognize(outputs);
  if (const auto* yolo = std::get_if<DecodedYolo>(&detector)) return {yolo->routine()};
  if (const auto* detr = std::get_if<Detr>(&detector)) return {detr->routine()};
  return {};
}

}  // namespace vision

std::vector<Detection> Prediction::detections(std::optional<float> threshold) const {
  const vision::Settings& settings = outputs_->network->input().settings();
  const bool has_head = !settings.detection_head.empty();
  const float lowest =
      threshold.value_or(has_head ? settings.detection_threshold : vision::kDefaultThreshold);
  if (!(lowest >= 0 && lowest <= 1))
    throw OptionError(fmt::format("the threshold is {}, but must lie between 0 and 1", lowest));
  if (lowest < settings.detection_threshold) {
    throw OptionError(
        fmt::format("the threshold is {}, but the engine drops scores up to {}; lower "
                    "confidence_threshold in the prototxt and build again",
                    lowest, settings.detection_threshold));
  }
  std::vector<Detection> found = vision::decode(*outputs_, lowest);
  std::ranges::stable_sort(found, std::greater(), &Detection::score);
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
  std::erase_if(found, [](const Detection& detection) {
    return !(detection.box[0] < detection.box[2] && detection.box[1] < detection.box[3]);
  });
  return found;
}

}  // namespace ingot

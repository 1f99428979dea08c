#include "vision/yolo_head.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "vision/prototxt.h"

namespace ingot::vision {
namespace {

constexpr int kLargestCount = 1'000'000;

void allow_only(const TextField& message, std::initializer_list<std::string_view> names) {
  for (const TextField& field : message.fields) {
    if (std::ranges::find(names, field.name) == names.end()) {
      field.fail(fmt::format("is not supported in {}", message.name));
    }
  }
}

int integer(const TextField& field, int lowest = 1) {
  const double value = field.number();
  if (value != std::floor(value) || value < lowest || value > kLargestCount) {
    field.fail(fmt::format("must be a whole number from {} to {}", lowest, kLargestCount));
  }
  return static_cast<int>(value);
}

float fraction(const TextField& field) {
  const double value = field.number();
  if (value < 0 || value > 1) field.fail("must lie between 0 and 1");
  return static_cast<float>(value);
}

YoloHead::Code code_of(const TextField& field) {
  if (field.value == "CODE_TYPE_YOLO_V5") return YoloHead::Code::YoloV5;
  if (field.value == "CODE_TYPE_YOLO_X") return YoloHead::Code::YoloX;
  field.fail(
      fmt::format("{} is not supported; CODE_TYPE_YOLO_V5 and CODE_TYPE_YOLO_X are", field.value));
}

YoloHead::Level level_of(const TextField& message) {
  allow_only(message, {"input", "anchor_width", "anchor_height"});
  const auto widths = message.all("anchor_width"), heights = message.all("anchor_height");
  if (widths.empty() || widths.size() != heights.size()) {
    message.fail("needs an anchor_width and an anchor_height for each anchor");
  }
  YoloHead::Level level{.tensor = message.require("input").value};
  for (size_t i = 0; i < widths.size(); ++i) {
    for (const TextField* side : {widths[i], heights[i]}) {
      if (side->number() <= 0) side->fail("must be positive");
      level.anchors.push_back(static_cast<float>(side->number()));
    }
  }
  return level;
}

}  // namespace

YoloHead parse_yolo_head(std::string_view prototxt) {
  const TextField file = parse_prototxt(prototxt);
  allow_only(file, {"name", "tidl_yolo"});
  const TextField& yolo = file.require("tidl_yolo");
  const TextField& output = yolo.require("detection_output_param");
  YoloHead head{.code = code_of(output.require("code_type"))};
  const TextField& nms = output.require("nms_param");
  allow_only(yolo, {"yolo_param", "detection_output_param", "name", "in_width", "in_height",
                    "output", "framework"});
  allow_only(output, {"num_classes", "share_location", "background_label_id", "nms_param",
                      "code_type", "keep_top_k", "confidence_threshold"});
  allow_only(nms, {"nms_threshold", "top_k"});

  for (const TextField* level : yolo.all("yolo_param")) head.levels.push_back(level_of(*level));
  if (head.levels.empty()) yolo.fail("has no yolo_param");
  head.classes = integer(output.require("num_classes"));
  head.keep_top_k = integer(output.require("keep_top_k"));
  head.confidence_threshold = fraction(output.require("confidence_threshold"));
  head.iou_threshold = fraction(nms.require("nms_threshold"));
  head.top_k = integer(nms.require("top_k"));
  if (const TextField* field = output.find("background_label_id"))
    head.background_class = integer(*field, -1);
  if (const TextField* field = output.find("share_location");
      field != nullptr && field->value != "true" && field->value != "True" && field->value != "1") {
    field->fail("must be true");
  }
  if (const TextField* field = yolo.find("in_width")) head.input_width = integer(*field);
  if (const TextField* field = yolo.find("in_height")) head.input_height = integer(*field);
  return head;
}

}  // namespace ingot::vision

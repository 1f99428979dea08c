#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace ingot::vision {

/// What a prototxt in TI's tidl_yolo format says about a detector's raw outputs.
struct YoloHead {
  enum class Code : unsigned char { YoloV5, YoloX };

  /// One map of N x (anchors * (5 + classes)) x H x W logits.
  struct Level {
    std::string tensor;
    std::vector<float> anchors;  // The width and height of each in turn, in input pixels.
  };

  Code code = Code::YoloV5;
  std::vector<Level> levels;
  int classes = 0;
  int background_class = -1;
  int top_k = 0;       // Boxes that enter NMS.
  int keep_top_k = 0;  // Boxes that leave it.
  float iou_threshold = 0;
  float confidence_threshold = 0;
  int input_width = 0;  // 0 if the file does not say.
  int input_height = 0;
};

/// Throws ModelError, naming the line.
YoloHead parse_yolo_head(std::string_view prototxt);

}  // namespace ingot::vision

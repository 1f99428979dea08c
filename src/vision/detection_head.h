#pragma once

#include "onnx/model.h"

namespace ingot::vision {

/// The name of the output that a detection head makes.
constexpr std::string_view kDetections = "detections";
/// The selector of the nodes that it adds.
constexpr std::string_view kHeadNodes = "detection_head/*";

/// If the text of `resolve_settings` holds a detection head, cuts the model at the head's tensors
/// and adds decoding and NMS as ONNX nodes. Throws ModelError.
void attach_detection_head(onnx::Model& model, std::string_view settings);

/// Makes a head's raw tensors the model's outputs, and says whether the settings hold a head.
/// Accuracy is judged on those, since the least rounding reorders the rows that NMS gives.
bool end_at_raw_heads(onnx::Model& model, std::string_view settings);

}  // namespace ingot::vision

#pragma once

#include "onnx/model.h"

namespace ingot::vision {

/// The name of the output that a detection head makes.
constexpr std::string_view kDetections = "detections";

/// If the text of `resolve_settings` holds a detection head, cuts the model at the head's tensors
/// and adds decoding and NMS as ONNX nodes. Throws ModelError.
void attach_detection_head(onnx::Model& model, std::string_view settings);

}  // namespace ingot::vision

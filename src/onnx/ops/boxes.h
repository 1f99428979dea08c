#pragma once

#include "ir/node.h"

namespace ingot::onnx {

/// Non-maximum suppression within each class, in fixed shapes. `boxes` [b, n, 4] are lower and
/// upper corners, best first, and `labels` [b, n] are each one of `classes` [c] or else left out.
/// Gives Bool [b, n]: the boxes that stay.
ir::Value suppress_by_class(const ir::Value& boxes, const ir::Value& labels,
                            const ir::Value& classes, const ir::Value& iou_threshold);

}  // namespace ingot::onnx

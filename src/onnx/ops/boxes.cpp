#include "onnx/ops/boxes.h"

#include "onnx/ops/tools.h"

namespace ingot::onnx {

Value suppress_by_class(const Value& boxes, const Value& labels, const Value& classes,
                        const Value& iou_threshold) {
  const Value members = equal(unsqueeze(with_rank(labels, 2), 1), along(classes, 1, 3));
  const Value repeated =
      broadcast(unsqueeze(with_rank(boxes, 3), 1), joined({members->shape, {4}}));
  const Value kept = suppress(merge_axes(repeated, 0, 2), merge_axes(members, 0, 2), iou_threshold);
  const Value count = sum(cast(reshape(kept, members->shape), DType::F32), {1});
  return squeeze(less(like(0, count), count), 1);
}

}  // namespace ingot::onnx

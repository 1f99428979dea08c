#pragma once

#include "ir/axes.h"

namespace ingot::passes {

/// A tensor that is `data` with its axes regrouped and reordered: what any chain of reshapes and
/// transposes amounts to. Undoing such a chain costs no nodes, and work on the tensor can be done
/// on `data` instead.
class Arrangement {
 public:
  Arrangement() = default;
  explicit Arrangement(ir::Value data);

  const ir::Value& data() const { return data_; }
  const ir::Shape& shape() const { return shape_; }
  /// The axes of the data that make up one of the tensor, outermost first. Axes of extent 1 need
  /// have no parts, nor be one.
  const std::vector<int>& parts(int axis) const { return parts_[axis]; }
  /// Whether the elements lie in another order than row-major.
  bool is_permuted() const;

  /// The tensor itself, as views of the data.
  ir::Value value() const;
  /// The tensor, or one that broadcasts to the same shape, in the axes of the data of `frame`. The
  /// axis `free_axis`, if any, has one part in `frame` and keeps its own extent.
  ir::Value in_frame_of(const Arrangement& frame, int free_axis = -1) const;

  void transpose(const std::vector<int>& order);
  void reshape(const ir::Shape& shape);
  /// Gives an axis exactly one part. Parts that lie apart cost a transpose.
  void isolate(int axis);
  /// Other data whose axes play the same roles. A new last axis becomes the tensor's last.
  Arrangement with_data(ir::Value data, ir::Shape shape) const;

 private:
  bool is_long(int part) const { return !data_->shape[part].is(1); }
  std::vector<int> long_parts(const std::vector<int>& axes) const;
  void regroup(const std::vector<ir::AxisGroup>& groups, const ir::Shape& shape);
  void join(const std::vector<int>& axes);
  void reorder_data(const std::vector<int>& order);

  ir::Value data_;
  ir::Shape shape_;
  std::vector<std::vector<int>> parts_;
};

}  // namespace ingot::passes

#include "passes/arrangement.h"

#include <algorithm>
#include <utility>

#include "ir/ops.h"

namespace ingot::passes {

using namespace ir;

namespace {

/// A piece of a part, and the axis that it goes to.
struct Piece {
  Dim extent;
  int axis;
};

/// Cuts each of the extents so that the pieces, in order, make up the given axes of a shape.
std::optional<std::vector<std::vector<Piece>>> deal(const Shape& extents,
                                                    const std::vector<int>& axes,
                                                    const Shape& shape) {
  std::vector<std::vector<Piece>> pieces(extents.size());
  size_t part = 0;
  Dim available = extents[0];
  for (int axis : axes) {
    if (extents.size() == 1) {
      pieces[0].push_back({shape[axis], axis});
      continue;
    }
    const bool takes_the_rest = axis == axes.back();
    for (Dim wanted = shape[axis]; takes_the_rest ? part < extents.size() : !wanted.is(1);) {
      if (part == extents.size()) return std::nullopt;
      if (takes_the_rest || is_multiple(wanted, available)) {
        pieces[part].push_back({available, axis});
        if (!takes_the_rest) wanted = wanted / available;
        if (++part < extents.size()) available = extents[part];
      } else if (is_multiple(available, wanted)) {
        pieces[part].push_back({wanted, axis});
        available = available / wanted;
        wanted = 1;
      } else {
        return std::nullopt;
      }
    }
  }
  return pieces;
}

}  // namespace

Arrangement::Arrangement(Value data) : data_(std::move(data)), shape_(data_->shape) {
  for (int axis = 0; axis < data_->rank(); ++axis) parts_.push_back({axis});
}

std::vector<int> Arrangement::long_parts(const std::vector<int>& axes) const {
  std::vector<int> result;
  for (int axis : axes) {
    std::ranges::copy_if(parts_[axis], std::back_inserter(result),
                         [&](int part) { return is_long(part); });
  }
  return result;
}

bool Arrangement::is_permuted() const {
  int previous = -1;
  for (const std::vector<int>& parts : parts_) {
    for (int part : parts) {
      if (is_long(part) && std::exchange(previous, part) > part) return true;
    }
  }
  return false;
}

Value Arrangement::value() const {
  if (!is_permuted()) return ir::reshape(data_, shape_);
  std::vector<int> order;
  for (const std::vector<int>& parts : parts_)
    order.insert(order.end(), parts.begin(), parts.end());
  for (int part = data_->rank() - 1; part >= 0; --part) {
    if (std::ranges::count(order, part) == 0) order.insert(order.begin(), part);
  }
  return ir::reshape(ir::transpose(data_, order), shape_);
}

Value Arrangement::in_frame_of(const Arrangement& frame, int free_axis) const {
  Shape shape(frame.data_->rank(), 1);
  std::vector<AxisGroup> groups;
  for (int axis = 0; axis < std::ssize(shape_); ++axis) {
    if (shape_[axis].is(1)) continue;
    const std::vector<int> parts =
        axis == free_axis ? frame.parts_[axis] : frame.long_parts({axis});
    for (int part : parts)
      shape[part] = axis == free_axis ? shape_[axis] : frame.data_->shape[part];
    groups.push_back({{axis}, parts});
  }
  if (parts_ == frame.parts_ && same(data_->shape, shape)) return data_;
  Arrangement result = *this;
  result.regroup(groups, shape);
  return result.value();
}

void Arrangement::transpose(const std::vector<int>& order) {
  shape_ = permuted(shape_, order);
  parts_ = permuted(parts_, order);
}

void Arrangement::reshape(const Shape& shape) { regroup(reshape_groups(shape_, shape), shape); }

void Arrangement::regroup(const std::vector<AxisGroup>& groups, const Shape& shape) {
  const auto extents_of = [&](const AxisGroup& group) {
    return permuted(data_->shape, long_parts(group.from));
  };
  for (const AxisGroup& group : groups) {
    const Shape extents = extents_of(group);
    if (!extents.empty() && !group.to.empty() && !deal(extents, group.to, shape)) join(group.from);
  }

  // A side of a group is empty where a guard says that a symbol is 1.
  std::vector<std::vector<Piece>> pieces(data_->rank());
  std::vector<std::vector<std::pair<int, int>>> places(shape.size());
  for (const AxisGroup& group : groups) {
    const std::vector<int> parts = long_parts(group.from);
    if (parts.empty() || group.to.empty()) continue;
    auto dealt = *deal(extents_of(group), group.to, shape);
    for (size_t i = 0; i < parts.size(); ++i) {
      pieces[parts[i]] = std::move(dealt[i]);
      for (int piece = 0; piece < std::ssize(pieces[parts[i]]); ++piece) {
        places[pieces[parts[i]][piece].axis].emplace_back(parts[i], piece);
      }
    }
  }

  // A batch of 1 stays, so that the data mostly keeps its shape.
  Shape data_shape;
  if (data_->rank() > 0 && !is_long(0)) data_shape.emplace_back(1);
  std::vector<int> first_piece;
  for (const std::vector<Piece>& of_part : pieces) {
    first_piece.push_back(static_cast<int>(data_shape.size()));
    for (const Piece& piece : of_part) data_shape.push_back(piece.extent);
  }
  parts_.assign(shape.size(), {});
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    for (const auto& [part, piece] : places[axis])
      parts_[axis].push_back(first_piece[part] + piece);
  }
  data_ = ir::reshape(data_, data_shape);
  shape_ = shape;
}

void Arrangement::reorder_data(const std::vector<int>& order) {
  std::vector<int> long_order = order;
  std::erase_if(long_order, [&](int part) { return !is_long(part); });
  data_ = std::ranges::is_sorted(long_order) ? ir::reshape(data_, permuted(data_->shape, order))
                                             : ir::transpose(data_, order);
  const std::vector<int> position = inverse_order(order);
  for (std::vector<int>& parts : parts_) {
    for (int& part : parts) part = position[part];
  }
}

/// Merges the parts of these axes into one, which the first axis gets. It lies where the outermost
/// of them did.
void Arrangement::join(const std::vector<int>& axes) {
  const std::vector<int> joined = long_parts(axes);
  const int first = std::ranges::min(joined);
  const auto count = static_cast<int>(joined.size());
  std::vector<int> order = identity_order(data_->rank());
  std::erase_if(order, [&](int part) { return std::ranges::count(joined, part) > 0; });
  order.insert(order.begin() + first, joined.begin(), joined.end());
  reorder_data(order);

  Shape shape = data_->shape;
  shape[first] = product(std::span(shape).subspan(first, count));
  shape.erase(shape.begin() + first + 1, shape.begin() + first + count);
  data_ = ir::reshape(data_, shape);
  for (std::vector<int>& parts : parts_) {
    for (int& part : parts) part -= part > first ? count - 1 : 0;
  }
  for (int axis : axes) parts_[axis].clear();
  parts_[axes[0]] = {first};
}

void Arrangement::isolate(int axis) {
  if (parts_[axis].size() == 1) return;
  if (!long_parts({axis}).empty()) return join({axis});

  // An axis of extent 1 goes right after the one before it.
  const std::vector<int> earlier = long_parts(identity_order(axis));
  const int position = earlier.empty() ? 0 : earlier.back() + 1;
  Shape shape = data_->shape;
  shape.insert(shape.begin() + position, shape_[axis]);
  data_ = ir::reshape(data_, shape);
  for (std::vector<int>& parts : parts_) {
    for (int& part : parts) part += part >= position ? 1 : 0;
  }
  parts_[axis] = {position};
}

Arrangement Arrangement::with_data(Value data, Shape shape) const {
  Arrangement result;
  result.parts_ = parts_;
  if (shape.size() > shape_.size()) result.parts_.push_back({data_->rank()});
  result.data_ = std::move(data);
  result.shape_ = std::move(shape);
  return result;
}

}  // namespace ingot::passes

// Rules that spare concatenations of slices their copies.

#include "passes/match.h"
#include "passes/rules.h"

namespace ingot::passes {

using namespace ir;

namespace {

/// A range of `whole` along one axis.
struct Cut {
  Value whole;
  Dim start;
  Dim count;

  explicit operator bool() const { return whole != nullptr; }
  bool is_of_same(const Cut& other) const { return whole->fingerprint == other.whole->fingerprint; }
};

/// What a Slice does to other axes becomes part of the whole.
Cut cut_along(const Value& x, int axis) {
  const auto* bounds = x->as<prim::Slice>();
  if (!bounds || bounds->steps[axis] != 1) return {};
  const Value& source = x->inputs[0];
  return {slice(source, with_extent(bounds->starts, axis, 0), bounds->steps,
                with_extent(x->shape, axis, source->shape[axis])),
          bounds->starts[axis], x->shape[axis]};
}

bool is_suffix(const Cut& cut, int axis) {
  return same(cut.start + cut.count, cut.whole->shape[axis]);
}

}  // namespace

Value join_adjacent_slices(const Value& node, const Rewriter& /*context*/) {
  if (!node->is<prim::Concat>()) return nullptr;
  const int axis = node->as<prim::Concat>()->axis;
  std::vector<Value> parts;
  for (const Value& part : node->inputs) {
    const Cut previous = parts.empty() ? Cut() : cut_along(parts.back(), axis);
    const Cut next = cut_along(part, axis);
    if (previous && next && previous.is_of_same(next) &&
        same(previous.start + previous.count, next.start)) {
      parts.back() = slice(next.whole, axis, previous.start, previous.count + next.count);
    } else {
      parts.push_back(part);
    }
  }
  return parts.size() < node->inputs.size() ? concat(parts, axis) : nullptr;
}

Value slice_of_one_part(const Value& node, const Rewriter& /*context*/) {
  const auto* bounds = node->as<prim::Slice>();
  if (!bounds || !node->inputs[0]->is<prim::Concat>()) return nullptr;
  const Value& whole = node->inputs[0];
  const int axis = whole->as<prim::Concat>()->axis;
  if (bounds->steps[axis] != 1) return nullptr;
  Dim start = bounds->starts[axis];
  for (const Value& part : whole->inputs) {
    if (!is_nonnegative(start)) break;
    if (is_nonnegative(part->shape[axis] - start - node->shape[axis])) {
      return slice(part, with_extent(bounds->starts, axis, start), bounds->steps, node->shape);
    }
    start = start - part->shape[axis];
  }
  return nullptr;
}

Value rotate_by_views(const Value& node, const Rewriter& /*context*/) {
  if (!node->is<prim::Concat>() || node->inputs.size() != 2) return nullptr;
  const int axis = node->as<prim::Concat>()->axis;
  const Cut tail = cut_along(node->inputs[0], axis);
  const Cut head = cut_along(node->inputs[1], axis);
  if (!tail || !head || axis == node->rank() - 1 || !tail.is_of_same(head) ||
      !is_suffix(tail, axis) || !head.start.is(0)) {
    return nullptr;
  }
  const Value& x = tail.whole;

  // The end of x and then its start lie in the middle of x repeated twice.
  Shape single = x->shape;
  single.insert(single.begin() + axis, 1);
  const Value twice = reshape(broadcast(reshape(x, single), with_extent(single, axis, 2)),
                              with_extent(x->shape, axis, x->shape[axis] * 2));
  return slice(twice, axis, tail.start, node->shape[axis]);
}

Value concat_whole_producer(const Value& node, const Rewriter& context) {
  const int last = node->rank() - 1;
  if (!node->is<prim::Concat>() || node->as<prim::Concat>()->axis != last) return nullptr;
  // A kernel can write all of its result into a concatenation, but not some of its columns.
  for (const bool is_first : {true, false}) {
    std::vector<Value> parts = node->inputs;
    Value& part = is_first ? parts.front() : parts.back();
    const Cut cut = cut_along(part, last);
    if (!cut || !cut.whole->is<prim::Map, prim::MatMul, prim::Conv>() ||
        !context.is_noisy(cut.whole) || context.has_one_user(cut.whole) ||
        !(is_first ? is_suffix(cut, last) : cut.start.is(0)) ||
        2 * cut.count.hint() < cut.whole->shape[last].hint()) {
      continue;
    }
    part = cut.whole;
    return slice(concat(parts, last), last, cut.start, node->shape[last]);
  }
  return nullptr;
}

}  // namespace ingot::passes

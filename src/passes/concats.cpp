// Rules that spare concatenations of slices their copies.

#include "passes/match.h"
#include "passes/rules.h"

namespace ingot::passes {

using namespace ir;

namespace {

std::optional<Band> band_along(const Value& x, int axis) {
  std::optional<Band> band = band_of(*x);
  return band && band->axis == axis ? band : std::nullopt;
}

bool is_suffix(const Band& band, const Value& whole) {
  return same(band.start + band.count, whole->shape[band.axis]);
}

}  // namespace

Value join_adjacent_slices(const Value& node, const Rewriter& /*context*/) {
  if (!node->is<prim::Concat>()) return nullptr;
  const int axis = node->as<prim::Concat>()->axis;
  std::vector<Value> parts;
  for (const Value& part : node->inputs) {
    const auto previous = parts.empty() ? std::nullopt : band_along(parts.back(), axis);
    const auto next = band_along(part, axis);
    if (previous && next && parts.back()->inputs[0] == part->inputs[0] &&
        same(previous->start + previous->count, next->start)) {
      parts.back() = slice(part->inputs[0], axis, previous->start, previous->count + next->count);
    } else {
      parts.push_back(part);
    }
  }
  return parts.size() < node->inputs.size() ? concat(parts, axis) : nullptr;
}

Value rotate_by_views(const Value& node, const Rewriter& /*context*/) {
  if (!node->is<prim::Concat>() || node->inputs.size() != 2) return nullptr;
  const int axis = node->as<prim::Concat>()->axis;
  const auto tail = band_along(node->inputs[0], axis);
  const auto head = band_along(node->inputs[1], axis);
  if (!tail || !head || axis == node->rank() - 1) return nullptr;
  const Value& x = node->inputs[0]->inputs[0];
  if (node->inputs[1]->inputs[0] != x || !is_suffix(*tail, x) || !head->start.is(0)) return nullptr;

  // The end of x and then its start lie in the middle of x repeated twice.
  Shape single = x->shape;
  single.insert(single.begin() + axis, 1);
  const Value twice = reshape(broadcast(reshape(x, single), with_extent(single, axis, 2)),
                              with_extent(x->shape, axis, x->shape[axis] * 2));
  return slice(twice, axis, tail->start, node->shape[axis]);
}

Value concat_whole_producer(const Value& node, const Rewriter& context) {
  const int last = node->rank() - 1;
  if (!node->is<prim::Concat>() || node->as<prim::Concat>()->axis != last) return nullptr;
  // A kernel can write all of its result into a concatenation, but not some of its columns.
  for (const bool is_first : {true, false}) {
    std::vector<Value> parts = node->inputs;
    Value& part = is_first ? parts.front() : parts.back();
    const auto band = band_along(part, last);
    if (!band) continue;
    const Value whole = part->inputs[0];
    if (!whole->is<prim::Map, prim::MatMul, prim::Conv>() || !context.is_noisy(whole) ||
        !(is_first ? is_suffix(*band, whole) : band->start.is(0)) ||
        2 * band->count.hint() < whole->shape[last].hint() || context.has_one_user(whole)) {
      continue;
    }
    part = whole;
    return slice(concat(parts, last), last, band->start, node->shape[last]);
  }
  return nullptr;
}

}  // namespace ingot::passes

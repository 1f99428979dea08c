#include "ir/fold.h"
#include "onnx/ops/tools.h"

namespace ingot::onnx {
namespace {

/// Known indices at even steps select a slice, which needs no kernel.
Value gather_as_slice(const Value& x, const Value& indices, int axis) {
  if (!indices->is<ir::prim::Constant, ir::prim::Dims>() || is_float(indices->dtype))
    return nullptr;
  std::vector<Dim> places = ir::known_dims(indices).value();
  if (places.empty()) return nullptr;
  const Dim& extent = x->shape[axis];
  for (Dim& place : places) place = place < 0 ? place + extent : place;
  const Dim step = places.size() > 1 ? places[1] - places[0] : 1;
  if (!step.is_static() || step.is(0)) return nullptr;
  for (size_t i = 1; i < places.size(); ++i) {
    if (!same(places[i] - places[i - 1], step)) return nullptr;
  }
  for (const Dim& place : {places.front(), places.back()}) {
    if (place < 0 || place >= extent) return nullptr;
  }
  return split_axis(slice(x, axis, places[0], places.size(), step.hint()), axis, indices->shape);
}

Outputs gather_slices(Op& op) {
  const int axis = op.axis(0);
  if (Value sliced = gather_as_slice(op[0], op[1], axis)) return sliced;
  return take(op[0], checked_index(op[1], op[0]->shape[axis]), axis);
}

/// The corner of x that indices of this shape reach on the other axes.
Value reached_part(Value x, const Value& indices, int axis) {
  with_rank(indices, x->rank());
  for (int other = 0; other < x->rank(); ++other) {
    if (other != axis) x = slice(x, other, 0, indices->shape[other]);
  }
  return x;
}

Outputs gather_elements(Op& op) {
  const int axis = op.axis(0);
  return gather(reached_part(op[0], op[1], axis), checked_index(op[1], op[0]->shape[axis]), axis);
}

/// How many coordinates each tuple along the last axis has.
int tuple_length(const Value& tuples, int available) {
  const int64_t length = with_rank(tuples, 1, kAnyRank)->shape.back().specialize();
  if (length > available) fail("its indices have {} coordinates for {} axes", length, available);
  return static_cast<int>(length);
}

/// The row-major positions of tuples of coordinates.
Value flat_index(const Value& tuples, const Shape& space) {
  const int last = tuples->rank() - 1;
  Value flat = ir::full(extents(tuples, 0, last), 0, DType::I64);
  for (size_t i = 0; i < space.size(); ++i) {
    const Value coordinate = checked_index(pick(tuples, last, i), space[i]);
    flat = i == 0 ? coordinate : flat * number(space[i]) + coordinate;
  }
  return flat;
}

Outputs gather_nd(Op& op) {
  const Value& x = op[0];
  const int batch = normal_axis(op.integer("batch_dims", 0), std::min(x->rank(), op[1]->rank()));
  const int end = batch + tuple_length(op[1], x->rank() - batch);
  const Value flat = flat_index(op[1], extents(x, batch, end));
  const Value rows = merge_axes(x, batch, end);
  const Value list = merge_axes(flat, batch, flat->rank());
  const Value indices = reshape(list, joined({list->shape, Shape(x->rank() - end, 1)}));
  return split_axis(gather(rows, indices, batch), batch, extents(flat, batch));
}

std::optional<ReduceOp> scatter_combiner(const Op& op) {
  const std::string_view name = op.choice("reduction", {"none", "add", "mul", "min", "max"});
  if (name == "none") return std::nullopt;
  if (name == "add") return ReduceOp::Sum;
  if (name == "mul") return ReduceOp::Prod;
  return name == "min" ? ReduceOp::Min : ReduceOp::Max;
}

Outputs scatter_elements(Op& op) {
  const Value& x = op[0];
  const int axis = op.axis(0);
  const Value indices = checked_index(op[1], x->shape[axis]);
  const Value part = reached_part(x, indices, axis);
  const Value updated = scatter(part, indices, op[2], axis, scatter_combiner(op));
  if (part->size() == x->size()) return reshape(updated, x->shape);
  Shape rest;
  for (int i = 0; i < x->rank(); ++i) rest.push_back(x->shape[i] - part->shape[i]);
  const Shape none(x->rank(), 0);
  const Value is_reached =
      pad(ir::full(part->shape, 1, DType::Bool), none, rest, ir::scalar(0, DType::Bool));
  return select(is_reached, pad(updated, none, rest, like(0, x)), x);
}

Outputs scatter_nd(Op& op) {
  const Value& x = op[0];
  const int end = tuple_length(op[1], x->rank());
  const Value flat = flat_index(op[1], extents(x, 0, end));
  const Value rows = merge_axes(x, 0, end);
  const Value updates = reshape(op[2], with_extent(rows->shape, 0, flat->size()));
  constexpr int64_t kLongRow = 16;
  if (!scatter_combiner(op) && updates->size().hint() >= kLongRow * flat->size().hint() &&
      flat->size() > 0) {
    // Only the updates' numbers are scattered, so that each row is then written once.
    const Value sources = scatter(ir::full({rows->shape[0]}, -1, DType::I64), along(flat, 0, 1),
                                  ir::iota(flat->size()), 0);
    const Value is_kept = along(less(sources, number(0)), 0, rows->rank());
    return reshape(select(is_kept, rows, take(updates, relu(sources), 0)), x->shape);
  }
  const Value indices = broadcast(along(flat, 0, rows->rank()), updates->shape);
  return reshape(scatter(rows, indices, updates, 0, scatter_combiner(op)), x->shape);
}

Outputs tensor_scatter(Op& op) {
  const Value& cache = op[0];
  const Value& update = with_rank(op[1], cache->rank());
  const int axis = op.axis(-2);
  Value index = positions(update->shape[axis], axis, cache->rank());
  if (op.has(2)) index = index + along(op[2], 0, cache->rank());
  const Dim& extent = cache->shape[axis];
  index = op.choice("mode", {"linear", "circular"}) == "linear" ? checked_index(index, extent)
                                                                : modulo(index, number(extent));
  return scatter(cache, broadcast(index, update->shape), update, axis);
}

Outputs one_hot(Op& op) {
  const Dim depth = op.dim(1);
  const int rank = op[0]->rank() + 1;
  const int axis = normal_axis(op.integer("axis", -1), rank);
  Value index = unsqueeze(cast(op[0], DType::I64), axis);
  if (op.opset() >= 11) index = select(less(index, number(0)), index + number(depth), index);
  const Value values = reshape(op[2], {2});
  const Value is_hot = equal(index, positions(depth, axis, rank));
  return Item(select(is_hot, pick(values, 0, 1), pick(values, 0, 0)), op.type(2));
}

Outputs reverse_sequence(Op& op) {
  const Value& x = op[0];
  const int time_axis = normal_axis(op.integer("time_axis", 0), x->rank());
  const int batch_axis = normal_axis(op.integer("batch_axis", 1), x->rank());
  const Dim& extent = x->shape[time_axis];
  const Value time = positions(extent, time_axis, x->rank());
  const Value length = along(cast(op[1], DType::I64), batch_axis, x->rank());
  const Value index = select(less(time, length), length - time - 1, time);
  return gather(x, checked_index(index, extent), time_axis);
}

Outputs top_k(Op& op) {
  const int axis = op.axis(-1);
  const Dim count = op.has(1) ? op.dim(1) : op.integer("k");
  const Value rows = move_axis(op[0], axis, -1);
  const int last = rows->rank() - 1;
  if (count > rows->shape[last]) {
    fail("k is {}, but the axis has {} elements", count.hint(), rows->shape[last].hint());
  }
  const Value order = slice(arg_sort(rows, op.flag("largest", true)), last, 0, count);
  return {move_axis(gather(rows, order, last), -1, axis), move_axis(order, -1, axis)};
}

constexpr Operator kOperators[] = {
    {"Gather", gather_slices},
    {"GatherElements", gather_elements},
    {"GatherND", gather_nd},
    {"OneHot", one_hot},
    {"ReverseSequence", reverse_sequence},
    {"Scatter", scatter_elements},
    {"ScatterElements", scatter_elements},
    {"ScatterND", scatter_nd},
    {"TensorScatter", tensor_scatter},
    {"TopK", top_k, "Always sorted."},
};

}  // namespace

Operators indexing_operators() { return kOperators; }

}  // namespace ingot::onnx

#include <algorithm>
#include <array>
#include <cmath>

#include "onnx/lowering.h"
#include "onnx/ops/convert.h"
#include "onnx/ops/tools.h"

namespace ingot::onnx {
namespace {

Outputs shape_of(Op& op) {
  const int64_t rank = op[0]->rank();
  const auto bound = [&](int64_t axis) {
    return static_cast<int>(std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank));
  };
  const int start = bound(op.integer("start", 0));
  return vector_of(extents(op[0], start, std::max(start, bound(op.integer("end", rank)))));
}

Outputs reshape_to(Op& op) {
  const Value& x = op[0];
  Shape shape = op.dims(1);
  std::optional<size_t> inferred;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (!op.flag("allowzero") && shape[axis] == 0) {
      shape[axis] = x->shape[normal_axis(static_cast<int64_t>(axis), x->rank())];
    } else if (!inferred && shape[axis] == -1) {
      inferred = axis;
    }
  }
  if (inferred) {
    shape[*inferred] = 1;
    const Dim rest = ir::product(shape);
    // With no elements, the axes that the two shapes share cannot be told by dividing.
    const auto nonzero_product = [](Shape extents) {
      std::erase_if(extents, [](const Dim& extent) { return extent == 0; });
      return ir::product(extents);
    };
    shape[*inferred] =
        rest == 0 ? nonzero_product(x->shape) / nonzero_product(shape) : x->size() / rest;
  }
  return reshape(x, shape);
}

Outputs flatten(Op& op) {
  const Value& x = op[0];
  const int axis = op.integer("axis", 1) == x->rank() ? x->rank() : op.axis(1);
  return reshape(x, {ir::product(extents(x, 0, axis)), ir::product(extents(x, axis))});
}

Outputs squeeze_axes(Op& op) {
  const Value& x = op[0];
  const std::vector<int> axes = normal_axes(op.dims(1, "axes"), x->rank());
  Shape shape;
  for (int axis = 0; axis < x->rank(); ++axis) {
    const Dim& extent = x->shape[axis];
    if (axes.empty() ? extent != 1 : std::ranges::count(axes, axis) == 0) {
      shape.push_back(extent);
    } else if (extent != 1) {
      fail("axis {} of {} cannot be squeezed", axis, ir::text(x->shape));
    }
  }
  return reshape(x, shape);
}

Outputs unsqueeze_axes(Op& op) {
  Shape shape = op[0]->shape;
  const std::vector<Dim> given = op.dims(1, "axes");
  std::vector<int> axes = normal_axes(given, static_cast<int>(shape.size() + given.size()));
  std::ranges::sort(axes);
  for (const int axis : axes) shape.insert(shape.begin() + axis, 1);
  return reshape(op[0], shape);
}

Outputs transpose_axes(Op& op) {
  const int rank = op[0]->rank();
  if (op.has("perm")) return transpose(op[0], normal_axes(ir::to_shape(op.integers("perm")), rank));
  std::vector<int> order = axes_from(0, rank);
  std::ranges::reverse(order);
  return transpose(op[0], order);
}

Outputs expand(Op& op) {
  const Shape target = op.dims(1);
  return broadcast(op[0], (ir::full(op[0]->shape, 0) + ir::full(target, 0))->shape);
}

Outputs tile(Op& op) {
  const Value& x = op[0];
  const std::vector<Dim> repeats = op.dims(1);
  if (repeats.size() != x->shape.size()) fail("it needs one repeat count for each axis");
  Shape single;
  Shape repeated;
  Shape merged;
  for (int axis = 0; axis < x->rank(); ++axis) {
    if (!repeats[axis].is(1)) {
      single.emplace_back(1);
      repeated.push_back(repeats[axis]);
    }
    single.push_back(x->shape[axis]);
    repeated.push_back(x->shape[axis]);
    merged.push_back(repeats[axis] * x->shape[axis]);
  }
  return reshape(broadcast(reshape(x, single), repeated), merged);
}

/// A Concat between equal fills is a Pad, for which it is all one whether they are empty.
std::optional<Item> concatenate_as_pad(Op& op) {
  const auto fill_at = [&](size_t input) {
    return op.lowering().unused_fill(op.step().inputs[input]);
  };
  if (op.input_count() < 2) return std::nullopt;
  const size_t last = op.input_count() - 1;
  const Fill* front = fill_at(0);
  const Fill* back = fill_at(last);
  if (front && back && (last == 1 || front->value->fingerprint != back->value->fingerprint)) {
    back = nullptr;
  }
  if (!front && !back) return std::nullopt;
  // Building the others may use these up.
  const std::array ends = {front ? *front : Fill(), back ? *back : Fill()};
  const size_t first = front ? 1 : 0;
  std::vector<Value> parts;
  for (size_t i = first; i < last + (back ? 0 : 1); ++i) parts.push_back(op[i]);

  const Shape& shape = parts[0]->shape;
  const int axis = normal_axis(op.integer("axis"), parts[0]->rank());
  const auto fits = [&](const Shape& other) {
    return other.size() == shape.size() &&
           with_extent(other, axis, 0) == with_extent(shape, axis, 0);
  };
  if (!std::ranges::all_of(ends, [&](const Fill& end) { return !end.value || fits(end.shape); }) ||
      !std::ranges::all_of(parts, fits, &ir::Node::shape)) {
    return std::nullopt;
  }
  const auto amounts = [&](const Fill& end) {
    return with_extent(Shape(shape.size(), 0), axis, end.value ? end.shape[axis] : 0);
  };
  return Item(pad(concat(parts, axis), amounts(ends[0]), amounts(ends[1]), ends[1 - first].value),
              op.type(first));
}

Outputs concatenate(Op& op) {
  if (std::optional<Item> padded = concatenate_as_pad(op)) return std::move(*padded);
  std::vector<Value> parts = op.tensors();
  const int axis = op.axis(std::nullopt);
  // Exporters start a growing tensor as an empty one whose other extents are anything.
  const auto is_empty = [](const Value& part) { return part->size().is(0); };
  if (!std::ranges::all_of(parts, is_empty)) std::erase_if(parts, is_empty);
  if (parts[0]->rank() == 1 && is_empty(parts[0]) && parts.size() > 1) parts.erase(parts.begin());
  return concat(std::move(parts), axis);
}

Outputs split_into_outputs(Op& op) {
  const int axis = op.axis(0);
  std::vector<Dim> lengths = op.dims(1, "split");
  if (lengths.empty()) {
    const Dim& extent = op[0]->shape[axis];
    const Dim length = ceil_div(extent, op.output_count());
    lengths.assign(op.output_count(), length);
    if (extent % op.output_count() != 0) lengths.back() = extent - length * (lengths.size() - 1);
  }
  const std::vector<Value> parts = split(op[0], axis, lengths);
  return std::vector<Item>(parts.begin(), parts.end());
}

/// Counts a negative bound from the end.
Dim slice_bound(ir::Derivations& derivations, const Dim& bound, const Dim& extent) {
  constexpr int64_t kFar = std::numeric_limits<int32_t>::max();
  constexpr int64_t kBeyondAll = int64_t{1} << 40;
  if (const int64_t value = bound.hint(); bound.is_static()) {
    if (value >= kBeyondAll || (value >= kFar && extent <= value)) return extent;
    if (value <= -kBeyondAll || (value <= -kFar && -extent > value)) return -1;
  }
  return derivations.select(bound, bound + extent, bound);
}

Outputs slice_axes(Op& op) {
  ir::Derivations guarding(nullptr);
  Value x = op[0];
  const std::vector<Dim> starts = op.dims(1, "starts");
  const std::vector<Dim> ends = op.dims(2, "ends");
  std::vector<int> axes = normal_axes(op.dims(3, "axes"), x->rank());
  if (axes.empty()) axes = axes_from(0, std::min<int>(x->rank(), std::ssize(starts)));
  const std::vector<int64_t> steps =
      op.has(4) ? op.integers(4) : std::vector<int64_t>(axes.size(), 1);
  if (starts.size() != axes.size() || ends.size() != axes.size() || steps.size() != axes.size()) {
    fail("starts, ends, axes and steps differ in length");
  }
  for (size_t i = 0; i < axes.size(); ++i) {
    constexpr int64_t kLongestStep = int64_t{1} << 40;
    const Dim extent = x->shape[axes[i]];
    const int64_t step = std::clamp(steps[i], -kLongestStep, kLongestStep);
    if (step == 0) fail("a step is zero");
    // A window that moves keeps its fixed length.
    ir::Derivations& derivations = !starts[i].is_static() && (ends[i] - starts[i]).is_static()
                                       ? guarding
                                       : op.lowering().derivations();
    Dim start = slice_bound(derivations, starts[i], extent);
    Dim end = slice_bound(derivations, ends[i], extent);
    // Beyond their other limits, the bounds leave nothing between them anyway.
    start = derivations.larger(start, 0);
    if (step < 0) start = derivations.smaller(start, extent - 1);
    // If "the best 100" had a fixed size where there are more, all later stages would be made
    // twice.
    const bool keeps_best = op.lowering().is_stage() && starts[i].is(0) && end.is_static();
    end = step > 0 ? derivations.smaller(end, extent, keeps_best) : derivations.larger(end, -1);
    const Dim count = step > 0 ? (end > start ? ceil_div(end - start, step) : 0)
                               : (start > end ? ceil_div(start - end, -step) : 0);
    x = slice(x, axes[i], start, count, step);
  }
  return x;
}

/// Pads one axis with its own elements.
Value pad_from_inside(const Value& x, int axis, const Dim& before, const Dim& after,
                      std::string_view mode) {
  if (before.is(0) && after.is(0)) return x;
  const Dim& extent = x->shape[axis];
  Value index = ir::iota(before + extent + after) - number(before);
  if (mode == "edge") {
    index = clamp_index(index, extent);
  } else if (mode == "wrap") {
    index = modulo(index, number(extent));
  } else {
    const Value last = number(extent - 1);
    if (before >= extent || after >= extent) index = modulo(index, maximum(last * 2, number(1)));
    index = last - abs(last - abs(index));
  }
  return take(x, index, axis);
}

/// Negative amounts cut.
Value pad_or_cut(Value x, Shape before, Shape after, std::string_view mode, const Value& fill) {
  for (int axis = 0; axis < x->rank(); ++axis) {
    const Dim front = before[axis] < 0 ? -before[axis] : 0;
    const Dim back = after[axis] < 0 ? -after[axis] : 0;
    x = slice(x, axis, front, x->shape[axis] - front - back);
    before[axis] = before[axis] + front;
    after[axis] = after[axis] + back;
    if (mode != "constant") x = pad_from_inside(x, axis, before[axis], after[axis], mode);
  }
  return mode == "constant" ? pad(x, before, after, fill) : x;
}

Outputs pad_axes(Op& op) {
  const Value& x = op[0];
  const std::vector<Dim> amounts = op.dims(1, "pads");
  const std::vector<int> axes =
      op.has(3) ? normal_axes(op.dims(3), x->rank()) : axes_from(0, x->rank());
  if (amounts.size() != 2 * axes.size()) fail("it needs two amounts for each axis");
  Shape before(x->rank(), 0);
  Shape after(x->rank(), 0);
  for (size_t i = 0; i < axes.size(); ++i) {
    before[axes[i]] = amounts[i];
    after[axes[i]] = amounts[axes.size() + i];
  }
  return pad_or_cut(x, before, after, op.choice("mode", {"constant", "reflect", "edge", "wrap"}),
                    op.has_elements(2) ? op[2] : like(op.real("value", 0), x));
}

Outputs center_crop_pad(Op& op) {
  const Value& x = op[0];
  const Shape target = op.dims(1);
  const std::vector<int> axes = op.has("axes")
                                    ? normal_axes(ir::to_shape(op.integers("axes")), x->rank())
                                    : axes_from(0, x->rank());
  if (target.size() != axes.size()) fail("it needs one extent for each axis");
  Shape before(x->rank(), 0);
  Shape after(x->rank(), 0);
  for (size_t i = 0; i < axes.size(); ++i) {
    const Dim growth = target[i] - x->shape[axes[i]];
    before[axes[i]] = growth < 0 ? -(-growth / 2) : growth / 2;
    after[axes[i]] = growth - before[axes[i]];
  }
  return pad_or_cut(x, before, after, "constant", like(0, x));
}

Outputs depth_to_space(Op& op) {
  const Shape& in = with_rank(op[0], 4)->shape;
  const Dim block = op.integer("blocksize");
  const Dim channels = in[1] / (block * block);
  const Value blocks =
      op.choice("mode", {"DCR", "CRD"}) == "DCR"
          ? transpose(split_axis(op[0], 1, {block, block, channels}), {0, 3, 4, 1, 5, 2})
          : transpose(split_axis(op[0], 1, {channels, block, block}), {0, 1, 4, 2, 5, 3});
  return reshape(blocks, {in[0], channels, in[2] * block, in[3] * block});
}

Outputs space_to_depth(Op& op) {
  const Shape& in = with_rank(op[0], 4)->shape;
  const Dim block = op.integer("blocksize");
  const Value blocks = reshape(op[0], {in[0], in[1], in[2] / block, block, in[3] / block, block});
  const bool is_depth_first = op.choice("mode", {"DCR", "CRD"}) == "DCR";
  return merge_axes(transpose(blocks, is_depth_first ? std::vector{0, 3, 5, 1, 2, 4}
                                                     : std::vector{0, 1, 3, 5, 2, 4}),
                    1, 4);
}

Outputs constant_of_shape(Op& op) {
  const Item value =
      op.has("value") ? constant_item(op.step().attributes) : Item(ir::scalar(0), ElementType::F32);
  Fill fill{reshape(value.tensor, {}), op.dims(0), op.step().origin};
  if (!op.lowering().derivations().is_general() ||
      std::ranges::any_of(fill.shape, [](const Dim& extent) { return extent < 0; })) {
    return Item(broadcast(fill.value, fill.shape), value.type);
  }
  Item unbuilt(nullptr, value.type);
  unbuilt.fill = std::make_shared<const Fill>(std::move(fill));
  return unbuilt;
}

Outputs range(Op& op) {
  const Value start = reshape(op[0], {});
  const Value limit = reshape(op[1], {});
  const Value delta = reshape(op[2], {});
  Dim count;
  if (is_float(start->dtype)) {
    count = op.measure(cast(unary(ScalarOp::Ceil, (limit - start) / delta), DType::I64));
  } else {
    const Dim step = op.dim(2);
    if (step == 0) fail("the step is zero");
    count = ceil_div(op.dim(1) - op.dim(0), step);
  }
  return cast(ir::iota(larger(count, 0)), start->dtype) * delta + start;
}

/// How far each element of the last two axes lies above the main diagonal.
Value diagonals(const Value& x) {
  const Shape plane = extents(with_rank(x, 2, kAnyRank), x->rank() - 2);
  return positions(plane[1], 1, 2) - positions(plane[0], 0, 2);
}

Outputs eye_like(Op& op) {
  return convert(equal(diagonals(with_rank(op[0], 2)), number(op.integer("k", 0))),
                 op.type("dtype", op.type(0)));
}

Outputs trilu(Op& op) {
  const Value k = op.has(1) ? reshape(op[1], {}) : number(0);
  const Value diagonal = diagonals(op[0]);
  return select(op.flag("upper", true) ? at_most(k, diagonal) : at_most(diagonal, k), op[0],
                like(0, op[0]));
}

constexpr Operator kOperators[] = {
    {"CenterCropPad", center_crop_pad},
    {"Concat", concatenate},
    {"ConstantOfShape", constant_of_shape},
    {"DepthToSpace", depth_to_space},
    {"Expand", expand},
    {"EyeLike", eye_like},
    {"Flatten", flatten},
    {"Pad", pad_axes},
    {"Range", range},
    {"Reshape", reshape_to},
    {"Shape", shape_of},
    {"Size", [](Op& op) -> Outputs { return number(op[0]->size()); }},
    {"Slice", slice_axes},
    {"SpaceToDepth", space_to_depth},
    {"Split", split_into_outputs},
    {"Squeeze", squeeze_axes},
    {"Tile", tile},
    {"Transpose", transpose_axes},
    {"Trilu", trilu},
    {"Unsqueeze", unsqueeze_axes},
};

}  // namespace

Operators shape_operators() { return kOperators; }

}  // namespace ingot::onnx

// sum of (x - zx)(w - zw) = sum of x w - zw * sum of x - zx * sum of (w - zw), over the taps that
// meet the input.

#include "ir/levels.h"

#include <algorithm>
#include <utility>

#include "ir/axes.h"
#include "ir/fold.h"
#include "ir/graph.h"
#include "ir/ops.h"

namespace ingot::ir {
namespace {

/// Beyond this, a table of the ways in which borders cut a kernel costs more than a padded copy.
constexpr int64_t kMostBorderClasses = 1024;

Value unless_zero(const Value& zero) { return zero && uniform_value(zero) != 0 ? zero : nullptr; }

/// Each row's zero, with the last axis kept at extent 1.
Value zero_of_rows(const Levels& x) {
  return slice(broadcast(x.zero, x.values->shape), x.values->rank() - 1, 0, 1);
}

Value row_sums(const Value& x) {
  constexpr int64_t kExactInFloat = 1 << 16;
  const Dim& length = x->shape.back();
  // Weights are summed when an engine loads, and floats are the fastest at that.
  const DType dtype = x->is_constant && length.hint() <= kExactInFloat ? DType::F32 : DType::I32;
  return cast(reduce(ReduceOp::Sum, cast(x, dtype), {x->rank() - 1}), DType::I32);
}

Value centred_row_sums(const Levels& x) {
  const Value sums = row_sums(x.values);
  if (!x.zero) return sums;
  return sums - zero_of_rows(x) * cast(dims({x.values->shape.back()}, {}), DType::I32);
}

/// From [batch.., n, 1] to what broadcasts along the rows of a product.
Value as_columns(const Value& x) {
  if (x->rank() == 2) return reshape(x, {x->shape[0]});
  return reshape(x, with_extent(with_extent(x->shape, x->rank() - 2, 1), x->rank() - 1,
                                x->shape[x->rank() - 2]));
}

/// The positions along one spatial axis of a result fall into classes, by how many taps each end
/// of the input cuts off.
class Border {
 public:
  Border(const prim::Conv& conv, int axis, int64_t taps)
      : taps_(taps),
        stride_(conv.strides[axis]),
        dilation_(conv.dilations[axis]),
        before_(conv.pads_before[axis]),
        most_first_(most_cut(before_)),
        most_last_(most_cut(conv.pads_after[axis])) {}

  int64_t classes() const { return (most_first_ + 1) * (most_last_ + 1); }

  /// I32 [classes, taps]: 1 where the tap meets the input.
  Value mask() const {
    const Value kind = reshape(iota(classes()), {classes(), 1});
    const Value first = map(ScalarOp::FloorDiv, {kind, number(most_last_ + 1)});
    const Value last = kind - first * number(most_last_ + 1);
    const Value tap = iota(taps_);
    return cast(map(ScalarOp::And, {map(ScalarOp::LessEqual, {first, tap}),
                                    map(ScalarOp::Less, {tap + last, number(taps_)})}),
                DType::I32);
  }

  /// I64 [positions].
  Value class_at(const Dim& positions, const Dim& input_extent) const {
    const Value start = iota(positions) * number(stride_) - number(before_);
    const Value overhang = start + number((taps_ - 1) * dilation_ + 1 - input_extent);
    return taps_within(number(0) - start) * number(most_last_ + 1) + taps_within(overhang);
  }

 private:
  static Value number(const Dim& value) { return dims({value}, {}); }

  int64_t most_cut(int64_t padding) const {
    return std::min((padding + dilation_ - 1) / dilation_, taps_);
  }

  Value taps_within(const Value& length) const {
    Value count = map(ScalarOp::Max, {length, number(0)});
    if (dilation_ > 1) {
      count = map(ScalarOp::FloorDiv, {count + number(dilation_ - 1), number(dilation_)});
    }
    return map(ScalarOp::Min, {count, number(taps_)});
  }

  int64_t taps_;
  int64_t stride_;
  int64_t dilation_;
  int64_t before_;
  int64_t most_first_;
  int64_t most_last_;
};

std::vector<Border> borders_of(const prim::Conv& conv, const Value& w) {
  std::vector<Border> borders;
  for (int axis = 0; axis < w->rank() - 2; ++axis) {
    borders.emplace_back(conv, axis, w->shape[axis + 1].specialize());
  }
  return borders;
}

bool has_few_classes(const std::vector<Border>& borders) {
  double classes = 1;
  for (const Border& border : borders) classes *= static_cast<double>(border.classes());
  return classes <= kMostBorderClasses;
}

/// [classes, filters]: the sum of the centred weights that meet the input.
Value sums_by_class(const Levels& w, const std::vector<Border>& borders) {
  const Dim& filters = w.values->shape[0];
  const Value by_tap = centred_row_sums(w);
  Value sums = transpose(reshape(by_tap, {filters, by_tap->size() / filters}), {1, 0});
  Dim classes = 1;
  for (const Border& border : borders) {
    const Value mask = border.mask();
    const Dim& taps = mask->shape[1];
    const Value terms = reshape(sums, {classes, 1, taps, sums->size() / (classes * taps)}) *
                        reshape(mask, {border.classes(), taps, 1});
    sums = reduce(ReduceOp::Sum, terms, {2});
    classes = classes * border.classes();
  }
  return reshape(sums, {classes, filters});
}

/// The row of the table for each pixel of a result.
Value look_up_borders(const Value& table, const std::vector<Border>& borders, const Shape& input,
                      const Shape& result) {
  const Shape ones(result.size(), 1);
  const int last = static_cast<int>(result.size()) - 1;
  if (table->shape[0].is(1)) return table;
  Value index = scalar(0, DType::I64);
  for (int axis = 1; axis < last; ++axis) {
    const Border& border = borders[axis - 1];
    if (border.classes() == 1) continue;
    index =
        index * static_cast<double>(border.classes()) +
        reshape(border.class_at(result[axis], input[axis]), with_extent(ones, axis, result[axis]));
  }
  const Shape rows = with_extent(with_extent(ones, 1, table->shape[0]), last, table->shape[1]);
  return gather(reshape(table, rows), index, 1);
}

/// The sum of the input's values under each filter.
Value window_sums(const Value& x, const Value& w, const prim::Conv& attributes) {
  const Value sums =
      conv(x, full(with_extent(w->shape, 0, attributes.groups), 1, DType::I8), attributes);
  if (attributes.groups == 1) return sums;
  Shape by_group = sums->shape;
  by_group.emplace_back(1);
  const Value single = reshape(sums, by_group);
  by_group.back() = w->shape[0] / attributes.groups;
  return reshape(broadcast(single, by_group), with_extent(sums->shape, x->rank() - 1, w->shape[0]));
}

}  // namespace

Levels as_signed(const Levels& x) {
  constexpr double kHalf = 128;
  if (x.values->dtype == DType::I8) return {x.values, unless_zero(x.zero)};
  const Value zero = x.zero ? x.zero - kHalf : scalar(-kHalf, DType::I32);
  return {bitcast(x.values + kHalf, DType::I8), unless_zero(zero)};
}

Value centred_matmul(const Levels& a, const Levels& b) {
  const Levels w = as_signed(b);
  Value sums = matmul(a.values, w.values);
  // The sums of rows come first, so that the product's kernel finds them ready.
  if (w.zero) sums = row_sums(a.values) * unary(ScalarOp::Neg, as_columns(zero_of_rows(w))) + sums;
  if (!unless_zero(a.zero)) return sums;
  const Value correction = unary(ScalarOp::Neg, zero_of_rows(a)) * as_columns(centred_row_sums(w));
  return correction + sums;
}

Value centred_conv(const Levels& x, const Levels& w, prim::Conv attributes) {
  const Levels filters = as_signed(w);
  const Value zero = unless_zero(x.zero) ? reshape(unbroadcast(x.zero), {}) : nullptr;
  Value input = x.values;
  Value sums = conv(input, filters.values, attributes);
  if (zero && !has_few_classes(borders_of(attributes, w.values))) {
    input = pad_for(attributes, input, cast(zero, input->dtype));
    sums = conv(input, filters.values, attributes);
  }
  if (filters.zero) {
    const Shape each = with_extent(Shape(input->rank(), 1), 0, w.values->shape[0]);
    const Value zeros = reshape(broadcast(unbroadcast(filters.zero), each), {each[0]});
    sums = window_sums(input, w.values, attributes) * unary(ScalarOp::Neg, zeros) + sums;
  }
  if (!zero) return sums;
  const std::vector<Border> borders = borders_of(attributes, w.values);
  const Value table = sums_by_class(filters, borders) * unary(ScalarOp::Neg, zero);
  return look_up_borders(table, borders, input->shape, sums->shape) + sums;
}

Value pad_for(prim::Conv& attributes, const Value& x, const Value& fill) {
  Shape before(x->rank(), 0);
  Shape after = before;
  for (int axis = 0; axis < x->rank() - 2; ++axis) {
    before[axis + 1] = std::exchange(attributes.pads_before[axis], 0);
    after[axis + 1] = std::exchange(attributes.pads_after[axis], 0);
  }
  return pad(x, before, after, fill);
}

bool is_table_lookup(const Node& node) {
  const auto* gather = node.as<prim::Gather>();
  const int last = node.rank() - 1;
  if (gather == nullptr || gather->axis == last) return false;
  const Value& table = unbroadcast(node.inputs[0]);
  return table->is_constant && is_uniform_along(node.inputs[1], last) &&
         same(table->size(), table->shape[gather->axis] * table->shape[last]) &&
         (node.is_constant ? node.size().hint() > table->size().hint()
                           : !depends_on_data(node.inputs[1]));
}

}  // namespace ingot::ir

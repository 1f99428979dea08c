// The builders of matmul, conv and attention.

#include <algorithm>

#include "ir/axes.h"
#include "ir/build.h"
#include "ir/ops.h"

namespace ingot::ir {
namespace {

void check_factors(std::string_view what, const Value& a, const Value& b) {
  build::check_type(what, b, a->dtype == DType::U8 ? DType::I8 : a->dtype);
  if (a->dtype != DType::F8) build::check_arithmetic(what, a);
  if (a->dtype == DType::Bool) build::fail("{}: is not defined for bool", what);
}

DType sum_type(DType factors) {
  if (size_of(factors) > 1) return factors;
  return is_float(factors) ? DType::F32 : DType::I32;
}

/// A sum of no products is zero.
Value contraction(Primitive primitive, const Value& a, const Value& b, Shape shape) {
  const DType dtype = sum_type(a->dtype);
  if (build::is_empty(a) || build::is_empty(b)) return full(shape, 0, dtype);
  return build::node(std::move(primitive), {a, b}, dtype, std::move(shape));
}

Shape batch_of(const Value& x) { return {x->shape.begin(), x->shape.end() - 2}; }

Shape batched(Shape batch, const Dim& rows, const Dim& columns) {
  batch.push_back(rows);
  batch.push_back(columns);
  return batch;
}

void check_conv(const Value& x, const Value& w, const prim::Conv& conv) {
  check_factors("conv", x, w);
  if (x->rank() < 3 || x->rank() > 5 || w->rank() != x->rank()) {
    build::fail("conv: the input has rank {} and the weights {}; both need rank 3, 4 or 5",
                x->rank(), w->rank());
  }
  for (const auto* values : {&conv.strides, &conv.dilations, &conv.pads_before, &conv.pads_after}) {
    if (std::ssize(*values) != x->rank() - 2) {
      build::fail("conv: strides, dilations and pads must cover {} spatial axes", x->rank() - 2);
    }
  }
  if (std::ranges::min(conv.strides) < 1 || std::ranges::min(conv.dilations) < 1) {
    build::fail("conv: strides and dilations must be positive");
  }
  if (!conv.transposed &&
      std::min(std::ranges::min(conv.pads_before), std::ranges::min(conv.pads_after)) < 0) {
    build::fail("conv: pads must not be negative");
  }
  if (conv.groups < 1 || w->shape[0] % conv.groups != 0 ||
      w->shape.back() * conv.groups != x->shape.back()) {
    build::fail(
        "conv: the input has {} channels, but the weights map {} channels in each of {} groups to "
        "{} in all",
        x->shape.back().text(), w->shape.back().text(), conv.groups, w->shape[0].text());
  }
}

}  // namespace

Value matmul(const Value& a, const Value& b) {
  check_factors("matmul", a, b);
  if (b->rank() < 2 || a->rank() < (b->rank() == 2 ? 1 : 2)) {
    build::fail("matmul: the ranks {} and {} are too low", a->rank(), b->rank());
  }
  const Dim& depth = b->shape.back();
  const Dim& columns = b->shape[b->rank() - 2];
  if (a->shape.back() != depth) {
    build::fail("matmul: the contracted extents {} and {} differ", a->shape.back().text(),
                depth.text());
  }
  if (b->rank() == 2) {
    const int last = a->rank() - 1;
    const Value rows =
        broadcast(unbroadcast(a), with_extent(unbroadcast(a)->shape, last, a->shape[last]));
    return broadcast(contraction(prim::MatMul{}, rows, b, with_extent(rows->shape, last, columns)),
                     with_extent(a->shape, last, columns));
  }

  const Shape batch = build::joint_shape(batch_of(a), batch_of(b));
  const Dim& rows = a->shape[a->rank() - 2];
  const Value& source = unbroadcast(b);
  if (product(batch_of(source)).is(1)) {
    const Value matrix = reshape(source, {source->shape.end() - 2, source->shape.end()});
    return broadcast(matmul(a, broadcast(matrix, {columns, depth})), batched(batch, rows, columns));
  }
  const Shape varying = build::joint_shape(batch_of(unbroadcast(a)), batch_of(source));

  return broadcast(
      contraction(prim::MatMul{}, broadcast(unbroadcast(a), batched(varying, rows, depth)),
                  broadcast(source, batched(varying, columns, depth)),
                  batched(varying, rows, columns)),
      batched(batch, rows, columns));
}

Value conv(const Value& x, const Value& w, prim::Conv attributes) {
  check_conv(x, w, attributes);
  Shape shape = with_extent(x->shape, x->rank() - 1, w->shape[0]);
  for (int i = 0; i < x->rank() - 2; ++i) {
    const Dim reach = (w->shape[i + 1] - 1) * attributes.dilations[i] + 1;
    const Dim padding = Dim(attributes.pads_before[i]) + attributes.pads_after[i];
    const Dim& extent = x->shape[i + 1];
    shape[i + 1] = attributes.transposed ? (extent - 1) * attributes.strides[i] + reach - padding
                                         : (extent + padding - reach) / attributes.strides[i] + 1;
    if (shape[i + 1] < (build::is_empty(x) ? 0 : 1)) {
      build::fail("conv: an extent of {} with padding {} is too small for a kernel that spans {}",
                  extent.hint(), padding.hint(), reach.hint());
    }
  }
  return contraction(std::move(attributes), x, w, std::move(shape));
}

Value attention(const Value& q, const Value& k, const Value& v, const Value& bias,
                prim::Attention attributes) {
  std::vector<Value> operands = {q, k, v};
  if (q->rank() != 4 || k->rank() != 4 || v->rank() != 4 ||
      !build::equal(k->shape, with_extent(q->shape, 1, k->shape[1])) ||
      !build::equal(v->shape, with_extent(k->shape, 3, v->shape[3]))) {
    build::fail("attention: the queries {}, keys {} and values {} do not fit", text(q->shape),
                text(k->shape), text(v->shape));
  }
  if (bias) {
    operands.push_back(broadcast(bias, {q->shape[0], q->shape[2], q->shape[1], k->shape[1]}));
  }
  for (const Value& x : operands) build::check_type("attention", x, DType::F32);
  Shape shape = with_extent(q->shape, 3, v->shape[3]);
  if (build::is_empty(v) || build::is_empty(shape))
    return full(shape, attributes.result_zero, attributes.result_type);
  if (build::is_empty(q)) build::fail("attention: the heads are empty");
  return build::node(attributes, std::move(operands), attributes.result_type, std::move(shape));
}

}  // namespace ingot::ir

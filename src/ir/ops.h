#pragma once

#include "ir/node.h"

/// The graph builder: the only code that infers shapes and types. A misfit throws ModelError.
///
/// Axes are not negative. Builders keep graphs canonical: views that change nothing vanish, equal
/// views compose, Broadcast moves outward past other views and maps, and small constant or
/// shape-derived results fold into a Constant or Dims.
namespace ingot::ir {

Value input(int position, DType dtype, Shape shape);
Value constant(Tensor tensor);
/// A rank-0 constant.
Value scalar(double value, DType dtype = DType::F32);
Value full(const Shape& shape, double value, DType dtype = DType::F32);
Value iota(const Dim& count);
Value dims(std::vector<Dim> values, Shape shape);

/// Broadcasts the operands as NumPy does.
Value map(ScalarOp op, std::vector<Value> operands);
Value cast(const Value& x, DType dtype);
Value bitcast(const Value& x, DType dtype);

Value reshape(const Value& x, Shape shape);
Value transpose(const Value& x, std::vector<int> order);
/// Adds leading axes as needed.
Value broadcast(const Value& x, Shape shape);
Value slice(const Value& x, std::vector<Dim> starts, std::vector<int64_t> steps, Shape shape);
Value slice(const Value& x, int axis, const Dim& start, const Dim& count, int64_t step = 1);
/// As many windows as fit.
Value window(const Value& x, int axis, const Dim& size, int64_t stride, int64_t dilation = 1);
/// Amounts are not negative.
Value pad(const Value& x, std::vector<Dim> before, const std::vector<Dim>& after, Value fill);
Value concat(std::vector<Value> parts, int axis);

/// Broadcasts x and the indices, which have one rank, against each other on the other axes.
Value gather(const Value& x, const Value& indices, int axis);
Value resample(const Value& x, const Value& indices, const Value& weights, int axis);
Value scatter(const Value& x, const Value& indices, const Value& updates, int axis,
              std::optional<ReduceOp> combine = std::nullopt);

Value reduce(ReduceOp op, const Value& x, std::vector<int> axes);
Value scan(ReduceOp op, const Value& x);
Value arg_sort(const Value& x, bool descending);
Value suppress(const Value& boxes, const Value& candidates, const Value& threshold);
/// A Suppress with a fourth input, an I64 scalar. A back end may stop once it has kept so many
/// boxes of a list, and drop the rest.
Value suppress_until(const Value& boxes, const Value& candidates, const Value& threshold,
                     const Value& enough);

/// Contracts the last axis of both. Broadcasts the batch axes; a `b` without any becomes rank 2.
Value matmul(const Value& a, const Value& b);
Value conv(const Value& x, const Value& w, prim::Conv attributes);
/// `bias` may be null, and is broadcast.
Value attention(const Value& q, const Value& k, const Value& v, const Value& bias,
                prim::Attention attributes);

/// The same primitive on other operands of the same shapes and types.
Value rebuild(const Value& node, std::vector<Value> inputs);

// Shorthand. A number takes the other operand's type.

inline Value unary(ScalarOp op, const Value& x) { return map(op, {x}); }
inline Value operator+(const Value& a, const Value& b) { return map(ScalarOp::Add, {a, b}); }
inline Value operator-(const Value& a, const Value& b) { return map(ScalarOp::Sub, {a, b}); }
inline Value operator*(const Value& a, const Value& b) { return map(ScalarOp::Mul, {a, b}); }
inline Value operator/(const Value& a, const Value& b) { return map(ScalarOp::Div, {a, b}); }
inline Value operator+(const Value& a, double b) { return a + scalar(b, a->dtype); }
inline Value operator-(const Value& a, double b) { return a - scalar(b, a->dtype); }
inline Value operator*(const Value& a, double b) { return a * scalar(b, a->dtype); }
inline Value operator/(const Value& a, double b) { return a / scalar(b, a->dtype); }
inline Value select(const Value& condition, const Value& yes, const Value& no) {
  return map(ScalarOp::Select, {condition, yes, no});
}

}  // namespace ingot::ir

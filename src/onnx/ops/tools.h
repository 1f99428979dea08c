#pragma once

#include <limits>

#include "ir/axes.h"
#include "ir/ops.h"
#include "onnx/operators.h"

/// The vocabulary that operators are written in, on top of `ir/ops.h`.
namespace ingot::onnx {

using ir::with_extent;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Axes and shapes.

/// Counts a negative axis from the end. Throws ModelError if it is out of range.
int normal_axis(int64_t axis, int rank);
/// Also refuses repeats.
std::vector<int> normal_axes(const std::vector<Dim>& axes, int rank);
/// first, first + 1, ... end - 1.
std::vector<int> axes_from(int first, int end);
/// Gives x. Throws ModelError unless its rank is within these bounds.
const Value& with_rank(const Value& x, int least, int most);
inline const Value& with_rank(const Value& x, int rank) { return with_rank(x, rank, rank); }
constexpr int kAnyRank = std::numeric_limits<int>::max();

/// The extents of the axes from `first` up to `end`.
Shape extents(const Value& x, int first, int end = kAnyRank);
Shape joined(std::initializer_list<Shape> parts);
/// These two record a guard unless the answer is plain.
inline Dim smaller(const Dim& a, const Dim& b) { return a <= b ? a : b; }
inline Dim larger(const Dim& a, const Dim& b) { return a >= b ? a : b; }

// Sources.

/// A rank-0 tensor.
Value number(const Dim& value, DType dtype = DType::I64);
Value vector_of(std::vector<Dim> values);
/// 0, 1, ... count - 1 along one axis of a tensor whose other extents are 1.
Value positions(const Dim& count, int axis, int rank, DType dtype = DType::I64);
inline Value like(double value, const Value& x) { return ir::scalar(value, x->dtype); }

// Views.

Value unsqueeze(const Value& x, int axis);
Value squeeze(const Value& x, int axis);
/// Makes one axis of those from `first` up to `end`.
Value merge_axes(const Value& x, int first, int end);
Value split_axis(const Value& x, int axis, const Shape& parts);
Value move_axis(const Value& x, int from, int to);
Value swap_last_axes(const Value& x);
inline Value channels_last(const Value& x) { return move_axis(x, 1, x->rank() - 1); }
inline Value channels_first(const Value& x) { return move_axis(x, x->rank() - 1, 1); }
/// The elements of x along one axis of a tensor whose other extents are 1.
Value along(const Value& x, int axis, int rank);
/// One position of an axis, without that axis.
Value pick(const Value& x, int axis, const Dim& position);
Value reversed(const Value& x, int axis);
Value stack(const std::vector<Value>& parts, int axis);
/// Each element `times` times in a row.
Value repeat_each(const Value& x, int axis, const Dim& times);
Value pad_axis(const Value& x, int axis, const Dim& before, const Dim& after, double fill = 0);
/// Consecutive slices of these lengths, which must add up to the axis.
std::vector<Value> split(const Value& x, int axis, const std::vector<Dim>& lengths);

// Indexing.

/// As I64 and counted from the start. One that is out of range makes the call fail.
Value checked_index(const Value& indices, const Dim& extent);
/// Replaces an axis by those of `indices`, which must be in range.
Value take(const Value& x, const Value& indices, int axis);

// Arithmetic. A number takes the type of the tensor.

inline Value minimum(const Value& a, const Value& b) { return map(ScalarOp::Min, {a, b}); }
inline Value maximum(const Value& a, const Value& b) { return map(ScalarOp::Max, {a, b}); }
inline Value less(const Value& a, const Value& b) { return map(ScalarOp::Less, {a, b}); }
inline Value at_most(const Value& a, const Value& b) { return map(ScalarOp::LessEqual, {a, b}); }
inline Value equal(const Value& a, const Value& b) { return map(ScalarOp::Equal, {a, b}); }
inline Value both(const Value& a, const Value& b) { return map(ScalarOp::And, {a, b}); }
inline Value either(const Value& a, const Value& b) { return map(ScalarOp::Or, {a, b}); }
inline Value negation(const Value& x) { return unary(ScalarOp::Not, x); }
inline Value floor_div(const Value& a, const Value& b) { return map(ScalarOp::FloorDiv, {a, b}); }
inline Value exp(const Value& x) { return unary(ScalarOp::Exp, x); }
inline Value log(const Value& x) { return unary(ScalarOp::Log, x); }
inline Value sqrt(const Value& x) { return unary(ScalarOp::Sqrt, x); }
inline Value abs(const Value& x) { return unary(ScalarOp::Abs, x); }
inline Value floor(const Value& x) { return unary(ScalarOp::Floor, x); }
inline Value tanh(const Value& x) { return unary(ScalarOp::Tanh, x); }
inline Value sigmoid(const Value& x) { return unary(ScalarOp::Sigmoid, x); }
inline Value relu(const Value& x) { return maximum(x, like(0, x)); }
Value clamp(const Value& x, double low, double high);
/// Into 0, ... extent - 1.
Value clamp_index(const Value& x, const Dim& extent);
/// Whether x is one of 0, ... extent - 1, or between them.
Value is_inside(const Value& x, const Dim& extent);
/// The remainder that has the sign of the divisor.
Value modulo(const Value& a, const Value& b);
Value power(const Value& x, double exponent);
/// `bias` may be null.
inline Value plus_optional(const Value& x, const Value& bias) { return bias ? x + bias : x; }
/// Widens integers to F64.
Value as_float(const Value& x);

// Reductions, which keep their axes.

inline Value sum(const Value& x, std::vector<int> axes) {
  return reduce(ReduceOp::Sum, x, std::move(axes));
}
Value mean(const Value& x, const std::vector<int>& axes);
Value softmax(const Value& x, const std::vector<int>& axes);
Value log_softmax(const Value& x, const std::vector<int>& axes);
/// The norm of order p.
Value norm(const Value& x, const std::vector<int>& axes, int64_t p);

/// `ir::matmul`, for any arithmetic type.
Value contract(const Value& a, const Value& b);
/// As NumPy's `matmul`.
Value matrix_product(const Value& a, const Value& b);

}  // namespace ingot::onnx

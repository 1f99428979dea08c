// Operators on quantised tensors.

#include "ir/graph.h"
#include "ir/levels.h"
#include "onnx/ops/activations.h"
#include "onnx/ops/convert.h"
#include "onnx/ops/linear.h"
#include "onnx/ops/tools.h"

namespace ingot::onnx {
namespace {

using ir::Levels;

/// A scale or zero point, of which there is one in all or one for each position of `axis`.
Value parameter(const Op& op, size_t input, int axis, int rank) {
  if (!op.has(input)) return ir::scalar(0);
  const Value values = cast(numbers_of(op.item(input)), DType::F32);
  if (values->size().is(1)) return reshape(values, {});
  return values->rank() == 1 ? along(values, axis, rank) : values;
}

Value centred(const Op& op, size_t input, size_t zero_point, int axis) {
  return cast(numbers_of(op.item(input)), DType::F32) -
         parameter(op, zero_point, axis, op[input]->rank());
}

Levels levels_of(const Op& op, const Value& values, size_t zero_point, int axis) {
  if (values->dtype != DType::U8 && values->dtype != DType::I8) {
    fail("it takes uint8 or int8, not {}", name_of(values->dtype));
  }
  const std::optional<double> uniform = op.has(zero_point) ? uniform_value(op[zero_point]) : 0;
  const Value zero =
      uniform ? ir::scalar(*uniform) : parameter(op, zero_point, axis, values->rank());
  return {values, broadcast(cast(zero, DType::I32), values->shape)};
}

Levels viewed(const Levels& x, const std::function<Value(const Value&)>& view) {
  return {view(x.values), view(x.zero)};
}

/// As NumPy's `matmul`.
Value exact_product(const Levels& a, const Levels& b) {
  const auto as_row = [](const Value& x) { return unsqueeze(x, 0); };
  const int a_rank = with_rank(a.values, 1, kAnyRank)->rank();
  const int b_rank = with_rank(b.values, 1, kAnyRank)->rank();
  const Levels left = a_rank == 1 ? viewed(a, as_row) : a;
  const Levels right = b_rank == 1 ? viewed(b, as_row) : viewed(b, swap_last_axes);
  for (const Value& zero : {left.zero, right.zero}) {
    if (!is_uniform_along(zero, zero->rank() - 1)) fail("a zero point varies within a sum");
  }
  Value sums = centred_matmul(left, right);
  if (a_rank == 1) sums = squeeze(sums, sums->rank() - 2);
  return b_rank == 1 ? squeeze(sums, sums->rank() - 1) : sums;
}

Value exact_product(const Op& op, size_t a, size_t a_zero, size_t b, size_t b_zero) {
  return exact_product(levels_of(op, op[a], a_zero, -2), levels_of(op, op[b], b_zero, -1));
}

Value exact_convolution(const Op& op, size_t x_zero, size_t weights, size_t w_zero) {
  const Levels x = levels_of(op, op[0], x_zero, 1);
  const Levels w = levels_of(op, op[weights], w_zero, 0);
  const bool has_usual_zeros =
      unbroadcast(x.zero)->size().is(1) && (!op.has(w_zero) || op[w_zero]->rank() < 2);
  if (x.values->rank() > 5 || !has_usual_zeros) {
    return convolve(op, cast(x.values, DType::I32) - x.zero, cast(w.values, DType::I32) - w.zero);
  }
  const ir::prim::Conv attributes = conv_attributes(op, x.values, w.values);
  return channels_first(
      centred_conv(viewed(x, channels_last), viewed(w, channels_last), attributes));
}

Outputs matmul_integer(Op& op) { return exact_product(op, 0, 2, 1, 3); }

Outputs conv_integer(Op& op) { return exact_convolution(op, 2, 1, 3); }

/// From sums of products of levels to the levels of the result.
Item requantize(const Op& op, const Value& sums, int a_axis, int b_axis) {
  const int rank = sums->rank();
  const Value scale = parameter(op, 1, a_axis, rank) * parameter(op, 4, b_axis, rank) /
                      parameter(op, 6, a_axis, rank);
  return quantize(cast(sums, DType::F32) * scale, parameter(op, 7, a_axis, rank), op.type(7));
}

Outputs qlinear_matmul(Op& op) {
  const auto is_integer = [&](size_t input) {
    return op.type(input) == element_type(op[input]->dtype);
  };
  const Value sums = is_integer(0) && is_integer(3)
                         ? exact_product(op, 0, 2, 3, 5)
                         : matrix_product(centred(op, 0, 2, -2), centred(op, 3, 5, -1));
  return requantize(op, sums, -2, -1);
}

Outputs qlinear_conv(Op& op) {
  const Value sums = exact_convolution(op, 2, 3, 5);
  return requantize(op, plus_channel_bias(sums, op.optional(8)), 1, 1);
}

Outputs matmul_integer_to_float(Op& op) {
  const Value sums = cast(exact_product(op, 0, 4, 1, 5), DType::F32);
  const Value scale = parameter(op, 2, -2, sums->rank()) * parameter(op, 3, -1, sums->rank());
  return plus_optional(sums * scale, op.optional(6));
}

Outputs dynamic_quantize_matmul(Op& op) {
  const Quantized a = quantize_to_own_range(op[0]);
  const Levels levels{a.levels, broadcast(cast(a.zero_point, DType::I32), a.levels->shape)};
  const Value sums = cast(exact_product(levels, levels_of(op, op[1], 3, -1)), DType::F32);
  return plus_optional(sums * (a.scale * parameter(op, 2, -1, sums->rank())), op.optional(4));
}

Outputs qgemm(Op& op) {
  const auto matrix = [&](size_t input, std::string_view flag) {
    const Value& x = with_rank(op[input], 2);
    return levels_of(op, op.flag(flag) ? swap_last_axes(x) : x, input + 2, -1);
  };
  const Value sums =
      plus_optional(exact_product(matrix(0, "transA"), matrix(3, "transB")), op.optional(6));
  const Value y = cast(sums, DType::F32) *
                  (parameter(op, 1, -1, 2) * parameter(op, 4, -1, 2) * op.real("alpha", 1));
  return op.has(7) ? quantize(y / op[7], parameter(op, 8, -1, 2), op.type(8)) : Item(y);
}

/// The fields of some bits each that the bytes along the last axis hold, from the lowest bit up.
Value bit_fields(const Value& bytes, int64_t bits) {
  const int last = bytes->rank();
  const Value shifts = positions(8 / bits, last, last + 1, DType::U8) * static_cast<double>(bits);
  const Value fields = both(map(ScalarOp::ShiftRight, {unsqueeze(bytes, last), shifts}),
                            like((1 << bits) - 1, bytes));
  return cast(merge_axes(fields, last - 1, last + 1), DType::F32);
}

Outputs matmul_n_bits(Op& op) {
  const int64_t bits = op.integer("bits", 4);
  if ((bits != 2 && bits != 4 && bits != 8) || op.has(4))
    fail("it takes 2, 4 or 8 bits, and no g_idx");
  const Dim columns = op.integer("N");
  const Dim depth = op.integer("K");
  const Dim blocks = ceil_div(depth, op.integer("block_size"));
  const auto rows = [&](size_t input) {
    return reshape(op[input], {columns, op[input]->size() / columns});
  };
  Value zero_points = ir::scalar(1 << (bits - 1));
  if (op.has(3)) {
    zero_points = unsqueeze(
        slice(is_float(op[3]->dtype) ? rows(3) : bit_fields(rows(3), bits), 1, 0, blocks), 2);
  }
  const Value levels =
      reshape(bit_fields(rows(1), bits), {columns, blocks, op.integer("block_size")});
  const Value weights = merge_axes((levels - zero_points) * unsqueeze(rows(2), 2), 1, 3);
  return plus_optional(contract(op[0], slice(weights, 1, 0, depth)), op.optional(5));
}

// The rest take each operand as (levels, scale, zero point), and then the result's last two.

Value operand(const Op& op, size_t first) {
  return centred(op, first, first + 2, -1) * op[first + 1];
}

Item result(const Op& op, const Value& y, size_t scale, size_t typed_like = 0) {
  return quantize(y / op[scale], parameter(op, scale + 1, -1, y->rank()), op.type(typed_like));
}

Outputs qlinear_concat(Op& op) {
  std::vector<Value> parts = {operand(op, 2)};
  for (size_t first = 5; first < op.input_count(); first += 3) parts.push_back(operand(op, first));
  return result(op, concat(parts, normal_axis(op.integer("axis"), parts[0]->rank())), 0, 1);
}

Outputs qlinear_global_average_pool(Op& op) {
  const int first = op.flag("channels_last") ? 1 : 2;
  return result(op, mean(operand(op, 0), axes_from(first, first + op[0]->rank() - 2)), 3);
}

Outputs qlinear_leaky_relu(Op& op) {
  return result(op, leaky_relu(operand(op, 0), ir::scalar(op.real("alpha", 0.01))), 3);
}

constexpr Operator kOperators[] = {
    {"ConvInteger", conv_integer},
    {"MatMulInteger", matmul_integer},
    {"QLinearConv", qlinear_conv},
    {"QLinearMatMul", qlinear_matmul},
    {"com.microsoft.DynamicQuantizeMatMul", dynamic_quantize_matmul},
    {"com.microsoft.MatMulIntegerToFloat", matmul_integer_to_float},
    {"com.microsoft.MatMulNBits", matmul_n_bits, "The weights are expanded at load. Not `g_idx`."},
    {"com.microsoft.QGemm", qgemm},
    {"com.microsoft.QLinearAdd",
     [](Op& op) -> Outputs { return result(op, operand(op, 0) + operand(op, 3), 6); }},
    {"com.microsoft.QLinearConcat", qlinear_concat},
    {"com.microsoft.QLinearGlobalAveragePool", qlinear_global_average_pool},
    {"com.microsoft.QLinearLeakyRelu", qlinear_leaky_relu},
    {"com.microsoft.QLinearMul",
     [](Op& op) -> Outputs { return result(op, operand(op, 0) * operand(op, 3), 6); }},
    {"com.microsoft.QLinearSigmoid",
     [](Op& op) -> Outputs { return result(op, sigmoid(operand(op, 0)), 3); }},
};

}  // namespace

Operators quantized_operators() { return kOperators; }

}  // namespace ingot::onnx

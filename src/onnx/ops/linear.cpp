#include <algorithm>

#include "onnx/ops/activations.h"
#include "onnx/ops/convert.h"
#include "onnx/ops/einsum.h"
#include "onnx/ops/window.h"

namespace ingot::onnx {
namespace {

using Window = std::vector<WindowAxis>;

Value scaled(const Value& x, double factor) {
  return factor == 1 ? x : cast(as_float(x) * factor, x->dtype);
}

Outputs gemm(Op& op) {
  const Value a = op.flag("transA") ? swap_last_axes(op[0]) : op[0];
  const Value b = op.flag("transB") ? op[1] : swap_last_axes(op[1]);
  const Value product = scaled(contract(with_rank(a, 2), with_rank(b, 2)), op.real("alpha", 1));
  const double beta = op.real("beta", 1);
  if (!op.has(2) || beta == 0) return product;
  return product + broadcast(scaled(op[2], beta), product->shape);
}

Outputs fused_matmul(Op& op) {
  if (op.flag("transBatchA") || op.flag("transBatchB")) fail("transBatch is not supported");
  const auto oriented = [&](size_t input, std::string_view flag) {
    return op.flag(flag) && op[input]->rank() > 1 ? swap_last_axes(op[input]) : op[input];
  };
  return scaled(matrix_product(oriented(0, "transA"), oriented(1, "transB")), op.real("alpha", 1));
}

ir::prim::Conv conv_attributes(const Window& window, int64_t groups) {
  ir::prim::Conv attributes{.groups = groups};
  for (const WindowAxis& axis : window) {
    attributes.strides.push_back(axis.stride);
    attributes.dilations.push_back(axis.dilation);
    attributes.pads_before.push_back(axis.before);
    attributes.pads_after.push_back(axis.after);
  }
  return attributes;
}

/// x and w are in ONNX's layout, as is the result.
Value convolve(const Value& x, const Value& w, const Window& window, int64_t groups) {
  const int rank = x->rank();
  if (x->dtype == DType::F32 && rank <= 5) {
    return channels_first(
        conv(channels_last(x), channels_last(w), conv_attributes(window, groups)));
  }
  // The back ends convolve only F32, in up to three dimensions.
  const Value windows =
      move_axis(split_axis(windows_of(x, window, 0), 1, {groups, w->shape[1]}), 2, rank);
  const Value patches = merge_axes(merge_axes(windows, rank, windows->rank()), 2, rank);
  const Value filters = split_axis(merge_axes(w, 1, rank), 0, {groups, w->shape[0] / groups});
  return reshape(contract(unsqueeze(filters, 0), patches),
                 joined({{x->shape[0], w->shape[0]}, extents(windows, 2, rank)}));
}

Value convolve(const Op& op, const Value& x, const Value& w) {
  const Window window =
      sliding_window(op, x, ir::specialize(extents(with_rank(w, 3, kAnyRank), 2)));
  return convolve(x, w, window, op.integer("group", 1));
}

Value plus_channel_bias(const Value& x, const Value& bias) {
  return bias ? x + along(bias, 1, x->rank()) : x;
}

Outputs convolution(Op& op) {
  return plus_channel_bias(convolve(op, op[0], op[1]), op.optional(2));
}

Window transposed_window(const Op& op) {
  const Value& x = op[0];
  Window window = explicit_window(op, ir::specialize(extents(with_rank(op[1], x->rank()), 2)));
  const size_t count = window.size();
  const std::string_view mode =
      op.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"});
  const auto extra = op.integers("output_padding", std::vector<int64_t>(count, 0));
  const auto target = op.integers("output_shape");
  if (extra.size() != count || (!target.empty() && target.size() < count)) {
    fail("output_padding and output_shape must cover {} spatial axes", count);
  }
  for (size_t i = 0; i < count; ++i) {
    WindowAxis& axis = window[i];
    if (!target.empty() || mode.starts_with("SAME")) {
      const Dim& in = x->shape[i + 2];
      const Dim out = target.empty() ? in * axis.stride : target[target.size() - count + i];
      const int64_t total = ((in - 1) * axis.stride + extra[i] + axis.span() - out).specialize();
      const int64_t cut = std::max<int64_t>(total, 0);
      axis.before = mode == "SAME_UPPER" ? cut / 2 : cut - cut / 2;
      axis.after = total - axis.before;
    }
    axis.after -= extra[i];
  }
  return window;
}

Outputs conv_transpose(Op& op) {
  const Value& x = with_rank(op[0], 3, 5);
  if (x->dtype != DType::F32) fail("{} is not supported", name_of(op.type(0)));
  const int64_t groups = op.integer("group", 1);
  ir::prim::Conv attributes = conv_attributes(transposed_window(op), groups);
  attributes.transposed = true;
  // From [c, o / groups, kernel..] to [o, kernel.., c / groups].
  const Value grouped = split_axis(op[1], 0, {groups, op[1]->shape[0] / groups});
  const Value w = merge_axes(move_axis(grouped, 1, -1), 0, 2);
  return plus_channel_bias(channels_first(conv(channels_last(x), w, attributes)), op.optional(2));
}

Outputs causal_conv_with_state(Op& op) {
  const Value& x = with_rank(op[0], 3);
  const int64_t size = with_rank(op[1], 3)->shape[2].specialize();
  const Value history = op.has(3) ? ir::concat({op[3], x}, 2) : pad_axis(x, 2, size - 1, 0);
  Value y = convolve(history, op[1], {{.size = size}}, x->shape[1].specialize());
  y = plus_channel_bias(y, op.optional(2));
  if (op.choice("activation", {"none", "silu", "swish"}) != "none") y = swish(y, 1);
  return {y, slice(history, 2, x->shape[2], size - 1)};
}

// Products of quantised tensors.

/// So many products of two differences of 8-bit levels add up exactly in F32, whose kernels are
/// far faster than a general integer one.
constexpr int64_t kExactTerms = 256;

/// The sum of `part(start, count)` over pieces of `extent` that each hold few enough terms.
Value exact_sum(const Dim& extent, int64_t terms_each,
                const std::function<Value(const Dim&, const Dim&)>& part) {
  const int64_t length = std::max<int64_t>(kExactTerms / terms_each, 1);
  const int64_t pieces = std::max<int64_t>(ceil_div(extent, length).specialize(), 1);
  Value total;
  for (int64_t i = 0; i < pieces; ++i) {
    const Dim count = i + 1 < pieces ? length : extent - i * length;
    total = plus_optional(cast(part(i * length, count), DType::I32), total);
  }
  return total;
}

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

Value exact_product(const Value& a, const Value& b) {
  const int a_axis = with_rank(a, 1, kAnyRank)->rank() - 1;
  const int b_axis = std::max(with_rank(b, 1, kAnyRank)->rank() - 2, 0);
  if (a->shape[a_axis] != b->shape[b_axis]) {
    fail("cannot multiply {} by {}", ir::text(a->shape), ir::text(b->shape));
  }
  return exact_sum(a->shape[a_axis], 1, [&](const Dim& start, const Dim& count) {
    return matrix_product(slice(a, a_axis, start, count), slice(b, b_axis, start, count));
  });
}

Value exact_convolution(const Op& op, const Value& x, const Value& w) {
  const int64_t taps = ir::product(extents(w, 2)).specialize();
  if (w->shape[1] * taps <= kExactTerms) return cast(convolve(op, x, w), DType::I32);
  if (taps > kExactTerms || op.integer("group", 1) != 1 || x->shape.at(1) != w->shape[1]) {
    return convolve(op, cast(x, DType::I32), cast(w, DType::I32));
  }
  return exact_sum(w->shape[1], taps, [&](const Dim& start, const Dim& count) {
    return convolve(op, slice(x, 1, start, count), slice(w, 1, start, count));
  });
}

Outputs matmul_integer(Op& op) {
  return exact_product(centred(op, 0, 2, -2), centred(op, 1, 3, -1));
}

Outputs conv_integer(Op& op) {
  return exact_convolution(op, centred(op, 0, 2, 1), centred(op, 1, 3, 0));
}

/// From sums of products of levels to the levels of the result.
Item requantize(const Op& op, const Value& sums, int a_axis, int b_axis) {
  const int rank = sums->rank();
  const Value scale = parameter(op, 1, a_axis, rank) * parameter(op, 4, b_axis, rank) /
                      parameter(op, 6, a_axis, rank);
  return quantize(cast(sums, DType::F32) * scale, parameter(op, 7, a_axis, rank), op.type(7));
}

Outputs qlinear_matmul(Op& op) {
  const Value a = centred(op, 0, 2, -2);
  const Value b = centred(op, 3, 5, -1);
  const auto is_integer = [&](size_t input) {
    return op.type(input) == element_type(op[input]->dtype);
  };
  return requantize(op, is_integer(0) && is_integer(3) ? exact_product(a, b) : matrix_product(a, b),
                    -2, -1);
}

Outputs qlinear_conv(Op& op) {
  const Value sums = exact_convolution(op, centred(op, 0, 2, 1), centred(op, 3, 5, 0));
  return requantize(op, plus_channel_bias(sums, op.optional(8)), 1, 1);
}

/// Gaussian elimination with partial pivoting, which leaves each pivot's row in its place.
Outputs determinant(Op& op) {
  Value rest = with_rank(op[0], 2, kAnyRank);
  const int rows = rest->rank() - 2;
  const int columns = rows + 1;
  constexpr int64_t kLargest = 256;
  const int64_t size = rest->shape[rows].specialize();
  if (rest->shape[columns] != size || size > kLargest)
    fail("it takes square matrices of up to {} rows", kLargest);
  Value result = ir::full(joined({extents(rest, 0, rows), {1, 1}}), 1, rest->dtype);
  for (int64_t left = size - 1; left >= 0; --left) {
    const Value best = reduce(ReduceOp::ArgMax, abs(slice(rest, columns, 0, 1)), {rows});
    const Value pivot_row = gather(rest, best, rows);
    const Value pivot = slice(pivot_row, columns, 0, 1);
    result = result * pivot * cast(number(1) - both(best, number(1)) * 2, rest->dtype);
    const Value row = positions(left, rows, rest->rank());
    const Value others = gather(rest, row + cast(at_most(best, row), DType::I64), rows);
    const Value factors =
        slice(others, columns, 0, 1) / select(equal(pivot, like(0, pivot)), like(1, pivot), pivot);
    rest = slice(others - factors * pivot_row, columns, 1, left);
  }
  return reshape(result, extents(result, 0, rows));
}

constexpr std::string_view kExact = "Exact, on the floating-point kernels.";

constexpr Operator kOperators[] = {
    {"CausalConvWithState", causal_conv_with_state},
    {"Conv", convolution},
    {"ConvInteger", conv_integer, kExact},
    {"ConvTranspose", conv_transpose, "Up to three spatial axes; not float64."},
    {"Det", determinant, "Up to 256 rows."},
    {"Einsum", [](Op& op) -> Outputs { return einsum(op.text("equation", ""), op.tensors()); }},
    {"Gemm", gemm},
    {"MatMul", [](Op& op) -> Outputs { return matrix_product(op[0], op[1]); }},
    {"MatMulInteger", matmul_integer, kExact},
    {"QLinearConv", qlinear_conv, kExact},
    {"QLinearMatMul", qlinear_matmul, kExact},
    {"com.microsoft.FusedMatMul", fused_matmul, "Not transBatchA or transBatchB."},
};

}  // namespace

Operators linear_operators() { return kOperators; }

}  // namespace ingot::onnx

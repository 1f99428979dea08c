#include "onnx/ops/linear.h"

#include <algorithm>

#include "onnx/ops/activations.h"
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

Window window_of(const Op& op, const Value& x, const Value& w) {
  return sliding_window(op, x, ir::specialize(extents(with_rank(w, 3, kAnyRank), 2)));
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

constexpr Operator kOperators[] = {
    {"CausalConvWithState", causal_conv_with_state},
    {"Conv", convolution},
    {"ConvTranspose", conv_transpose, "Up to three spatial axes; not float64."},
    {"Det", determinant, "Up to 256 rows."},
    {"Einsum", [](Op& op) -> Outputs { return einsum(op.text("equation", ""), op.tensors()); }},
    {"Gemm", gemm},
    {"MatMul", [](Op& op) -> Outputs { return matrix_product(op[0], op[1]); }},
    {"com.microsoft.FusedMatMul", fused_matmul, "Not transBatchA or transBatchB."},
};

}  // namespace

Value convolve(const Op& op, const Value& x, const Value& w) {
  const auto [padded, window] =
      padded_window(op, x, ir::specialize(extents(with_rank(w, 3, kAnyRank), 2)), 0);
  return convolve(padded, w, window, op.integer("group", 1));
}

ir::prim::Conv conv_attributes(const Op& op, const Value& x, const Value& w) {
  return conv_attributes(window_of(op, x, w), op.integer("group", 1));
}

Value plus_channel_bias(const Value& x, const Value& bias) {
  return bias ? x + along(bias, 1, x->rank()) : x;
}

Operators linear_operators() { return kOperators; }

}  // namespace ingot::onnx

#include "cuda/cases.h"

#include <cfloat>
#include <cmath>

#include "cuda/adapt.h"
#include "cuda/backend.h"
#include "cuda/sparse.h"
#include "ir/elements.h"
#include "ir/ops.h"
#include "passes/passes.h"
#include "runtime/constants.h"
#include "support/tensors.h"

namespace ingot::test {
namespace {

using namespace ir;
using enum ScalarOp;
using Extents = std::vector<int64_t>;

Value given(int position, const Extents& shape, DType dtype = DType::F32) {
  return input(position, dtype, to_shape(shape));
}

Value weight(const Extents& shape, uint64_t seed = 3) {
  const double fan_in =
      static_cast<double>(product(to_shape(shape)).hint()) / static_cast<double>(shape[0]);
  return random_constant(shape, seed, std::sqrt(3 / fan_in));
}

/// Bias, residual and activation, stored once wide and once narrow.
Graph finished(const Value& x, const Value& y) {
  const Value residual = input(1, DType::F32, y->shape);
  const Value z = unary(Gelu, y + random_constant({y->shape.back().hint()}, 7) + residual);
  return {{x, residual}, {z, cast(z, DType::F16)}};
}

auto linear(int64_t m, int64_t n, int64_t k) {
  return [=] {
    const Value x = given(0, {m, k});
    return finished(x, matmul(x, weight({n, k})));
  };
}

auto convolution(const Extents& x_shape, const Extents& w_shape, int64_t stride, int64_t pad,
                 int64_t dilation = 1, int64_t groups = 1, bool transposed = false) {
  return [=] {
    const auto each = [&](int64_t value) { return Extents(x_shape.size() - 2, value); };
    Extents after = each(pad);
    after.back() /= 2;
    const Value x = given(0, x_shape);
    return finished(x, conv(x, weight(w_shape),
                            {each(stride), each(dilation), each(pad), after, groups, transposed}));
  };
}

/// Three residual blocks. The first result is also read at the end, so nothing may overwrite it.
Graph residual_blocks() {
  const Value x = given(0, {2, 13, 15, 72});
  const auto mix = [](const Value& from, int64_t channels, int64_t taps, uint64_t seed) {
    const Extents pads(2, taps / 2);
    return conv(from, weight({channels, taps, taps, from->shape[3].hint()}, seed),
                {{1, 1}, {1, 1}, pads, pads});
  };
  const Value first = mix(x, 136, 1, 1);
  Value y = first;
  for (const int64_t taps : {1, 3, 1})
    y = unary(Tanh, y + mix(unary(Tanh, mix(y, 72, 1, taps)), 136, taps, 2));
  return {{x}, {mix(y, 136, 1, 4) + first}};
}

Graph pixel_shuffle() {
  const Value x = given(0, {1, 9, 11, 24});
  const Value y = conv(x, weight({96, 3, 3, 24}), {{1, 1}, {1, 1}, {1, 1}, {1, 1}}) +
                  random_constant({96}, 7) + cast(iota(96), DType::F32) * 0.01;
  return {{x}, {reshape(transpose(reshape(y, {9, 11, 24, 2, 2}), {0, 3, 1, 4, 2}), {18, 22, 24})}};
}

/// The end of a segmentation model, whose classes come first.
Graph resized_classes() {
  const Value x = given(0, {10, 10, 32});
  Value y = matmul(x, weight({21, 32}));
  const Value first = reshape(iota(36), {36, 1}) / 4;
  for (const int axis : {0, 1})
    y = resample(y, concat({first, first + 1}, 1), random_constant({36, 2}, axis), axis);
  return {{x}, {transpose(y, {2, 0, 1})}};
}

/// The type in which a contraction takes its input, and whether its weights are 2:4.
struct Operands {
  DType dtype;
  bool is_sparse = false;
};

Value levels(const Extents& shape, const Operands& operands) {
  Tensor values = random_tensor(DType::F32, shape, 3);
  const std::span<float> all = values.values<float>();
  for (size_t i = 0; operands.is_sparse && i < all.size(); i += 4) {
    const auto four = all.subspan(i, 4);
    const auto first = static_cast<size_t>(std::abs(four[0]) * 1000);
    four[first % 4] = four[(first + 1 + first / 4 % 3) % 4] = 0;
    if (first % 7 == 0) four[first / 7 % 4] = 0;
  }
  if (operands.dtype == DType::F32) return constant(values) * 0.05;
  return cast(constant(values) * 128, operands.dtype == DType::F8 ? DType::F8 : DType::I8);
}

/// A scale, a bias and a residual, in arithmetic that is exact, and levels again.
Graph requantized(const Value& x, const Value& sums) {
  if (sums->dtype == DType::F32) return finished(x, sums * (x->dtype == DType::F8 ? 1e-3 : 1));
  const auto whole = [&](uint64_t seed, double scale) {
    return unary(Round, random_constant({sums->shape.back().hint()}, seed, scale));
  };
  const Value residual = input(1, x->dtype, sums->shape);
  const Value y = unary(Round, cast(sums, DType::F32) * (whole(5, 4) * 0x1p-10) + whole(6, 90) +
                                   cast(residual, DType::F32) * 2.5);
  return {{x, residual}, {cast(x->dtype == DType::I8 ? y : y + 3, x->dtype)}};
}

auto linear_of(const Operands& operands, int64_t m, int64_t n, int64_t k) {
  return [=] {
    const Value x = given(0, {m, k}, operands.dtype);
    return requantized(x, matmul(x, levels({n, k}, operands)));
  };
}

auto convolution_of(const Operands& operands, const Extents& x_shape, const Extents& w_shape,
                    int64_t stride, int64_t pad, int64_t groups = 1) {
  return [=] {
    const Value x = given(0, x_shape, operands.dtype);
    return requantized(x, conv(x, levels(w_shape, operands),
                               {{stride, stride}, {1, 1}, {pad, pad}, {pad, pad}, groups}));
  };
}

Graph byte_casts() {
  const Value x = given(0, {37, 48});
  const Value large = x * x * x * x * x * 512;
  const Value bytes = given(1, {37, 48}, DType::I8);
  const Value reals = given(2, {37, 48}, DType::F8);
  return {
      {x, bytes, reals},
      {cast(x * 256, DType::I8), cast(unary(Round, x * 512) + 7, DType::U8),
       cast(unary(Round, x / 0.0061), DType::I8), cast(large, DType::F8),
       cast(slice(large, 1, 0, 3), DType::F8), cast(bytes, DType::F32) + cast(reals, DType::F32),
       matmul(cast(bytes, DType::U8), slice(bytes, 0, 0, 21))}};
}

/// Scores are equal, so that the levels are exact.
Graph attending_to_levels() {
  const Value packed = given(0, {2, 64, 3, 32}, DType::I8);
  const Value v = cast(packed, DType::F32);
  return {{packed}, {attention(v * 0, v, v, nullptr, {1, false, DType::U8, 64, 100})}};
}

Graph batched() {
  const Value a = given(0, {3, 70, 45});
  const Value b = given(1, {3, 45, 37});
  return {{a, b}, {matmul(a, transpose(b, {0, 2, 1})), matmul(a, weight({3, 33, 45}))}};
}

Graph rectified() {
  const Value x = given(0, {90, 40});
  const Value y = map(Max, {matmul(x, weight({72, 40})), scalar(0)});
  return {{x}, {matmul(y, weight({16, 72}))}};
}

Graph shuffled() {
  const Value x = given(0, {2, 5, 7, 24});
  const Value y = reshape(matmul(x, weight({48, 24})), {2, 5, 7, 2, 2, 12});
  return {{x}, {reshape(transpose(y, {0, 1, 3, 2, 4, 5}), {2, 10, 14, 12})}};
}

Value standardized(const Value& x, int axis) {
  const double share = 1 / static_cast<double>(x->shape[axis].hint());
  const Value centred = x - reduce(ReduceOp::Sum, x, {axis}) * share;
  return centred * unary(Rsqrt, reduce(ReduceOp::Sum, centred * centred, {axis}) * share + 1e-5);
}

auto normalized_layer(int64_t width) {
  return [=] {
    const Value x = given(0, {150, 40});
    const Value y = standardized(matmul(x, weight({width, 40})) + 0.5, 1);
    return Graph{
        {x}, {matmul(unary(Tanh, matmul(y, weight({96, width}, 4))), weight({width, 96}, 5)) + y}};
  };
}

auto attending(int64_t queries, int64_t keys, int64_t depth, bool masked) {
  return [=] {
    const Value q = given(0, {2, queries, 3, depth});
    const Value packed = given(1, {2, keys, 6, depth});
    const Value noise = given(2, {2, 1, queries, keys});
    const Value bias = select(map(Less, {noise, scalar(-0.6)}), scalar(-FLT_MAX), noise);
    return Graph{
        {q, packed, noise},
        {attention(q, slice(packed, 2, 0, 3), slice(packed, 2, 3, 3), masked ? bias : nullptr,
                   {12 / std::sqrt(static_cast<double>(depth)), false})}};
  };
}

/// Whole numbers make the scores exact, however far apart they are.
auto attending_sharply(int64_t depth, double scale) {
  return [=] {
    const Value packed = given(0, {1, 700, 3, depth}, DType::I8);
    const auto part = [&](int i) { return cast(slice(packed, 2, i, 1), DType::F32); };
    return Graph{{packed}, {attention(part(0), part(1), part(2), nullptr, {scale, false})}};
  };
}

/// Each sequence masks another range of the keys: none, the end, the start, all, and the middle,
/// which comes before keys with a bias of their own.
auto attending_with_padding(double masked, double scale) {
  return [=] {
    const Value packed = given(0, {5, 768, 3, 64}, DType::I8);
    const auto by_sequence = [](std::vector<double> values) {
      return constant(from_reals(DType::F32, {5, 1, 1, 1}, values));
    };
    const Value keys = cast(iota(768), DType::F32);
    const Value is_masked = map(And, {map(LessEqual, {by_sequence({0, 200, 0, 0, 130}), keys}),
                                      map(Less, {keys, by_sequence({0, 768, 300, 768, 520})})});
    const Value bias = select(is_masked, scalar(masked),
                              by_sequence({0, 0, 0, 0, 0.01}) * map(Max, {keys - 600, scalar(0)}));
    const auto part = [&](int i) { return cast(slice(packed, 2, i, 1), DType::F32); };
    return Graph{{packed},
                 {attention(slice(part(0), 1, 0, 100), part(1), part(2), bias,
                            {scale, std::isinf(masked)})}};
  };
}

/// The first keys are masked, and the bias of the others climbs more steeply for later queries.
Graph attending_up_a_slope() {
  const Value packed = given(0, {1, 700, 3, 64});
  const Value keys = cast(iota(700), DType::F32);
  const Value slope = reshape(keys * keys, {700, 1}) * 3e-6;
  const Value bias = select(map(Less, {keys, scalar(150)}), scalar(-FLT_MAX), (keys - 400) * slope);
  const auto part = [&](int i) { return slice(packed, 2, i, 1); };
  return {{packed}, {attention(part(0), part(1), part(2), bias, {1, false})}};
}

auto rows_of(const Extents& shape, int axis) {
  return [=] {
    const Value x = given(0, shape);
    return Graph{
        {x}, {standardized(x, axis) * weight({shape.back()}), reduce(ReduceOp::ArgMax, x, {axis})}};
  };
}

Graph pooled() {
  const Value x = given(0, {2, 13, 11, 24});
  const Value padded = pad(x, {0, 1, 1, 0}, {0, 1, 1, 0}, scalar(-INFINITY));
  return {{x},
          {reduce(ReduceOp::Max, window(window(padded, 1, 3, 2), 2, 3, 2), {4, 5}),
           reduce(ReduceOp::Sum, x, {1, 2})}};
}

auto pooled_levels(DType dtype) {
  return [=] {
    const Value x = given(0, {2, 13, 11, 32}, dtype);
    const Value y = cast(cast(x, DType::F32) * 15, dtype);
    const auto pool = [&](const Value& of) {
      const Value padded = pad(of, {0, 1, 1, 0}, {0, 1, 1, 0}, scalar(3, dtype));
      return reduce(ReduceOp::Max, window(window(padded, 1, 3, 2), 2, 3, 2), {4, 5});
    };
    return Graph{{x}, {pool(x), pool(y)}};
  };
}

/// Channels that lie padded in memory, read across pixels and along each one.
Graph padded_channels() {
  const Value x = given(0, {5, 9, 24});
  const Value picks = given(1, {5, 40, 1}, DType::I64);
  const Value rows = map(CheckIndex, {picks, scalar(9, DType::I64)});
  const Value y = slice(gather(matmul(x, weight({24, 24})), rows, 1), 2, 0, 21);
  return {{x, picks}, {transpose(y, {2, 0, 1}), reduce(ReduceOp::Max, y, {2})}};
}

Graph moved() {
  const Value x = given(0, {3, 67, 131});
  const Value picks = given(1, {3, 67, 20}, DType::I64);
  return {{x, picks},
          {transpose(x, {2, 0, 1}), slice(x, 2, 130, 60, -2), concat({x, x + x}, 2) * 2,
           unary(Exp, x), gather(x, map(CheckIndex, {picks, scalar(131, DType::I64)}), 2)}};
}

Graph ordered() {
  const Value x = given(0, {3, 1237}, DType::I32);
  const Value at = given(1, {3, 50}, DType::I64);
  const Value indices = map(CheckIndex, {at, scalar(1237, DType::I64)});
  const Value corners = given(2, {2, 300, 2});
  return {{x, at, corners},
          {arg_sort(x, true), arg_sort(x, false), scan(ReduceOp::Sum, x),
           scatter(x, indices, slice(x, 1, 5, 50), 1),
           scatter(x, indices, slice(x, 1, 5, 50), 1, ReduceOp::Sum),
           suppress(concat({corners, corners + 0.4}, 2),
                    map(Less, {reshape(slice(corners, 2, 0, 1), {2, 300}), scalar(0.8)}),
                    scalar(0.3))}};
}

/// Long rows of which few are read, with ties, and more boxes than a block has threads.
Graph leading() {
  const Value x = given(0, {2, 9001});
  const Value ties = unary(Round, x * 2);
  const Value corners = given(1, {2, 1500, 2}) * 4;
  return {
      {x, corners->inputs[0]},
      {slice(arg_sort(x, true), 1, 0, 1000), slice(arg_sort(ties, false), 1, 0, 300),
       slice(arg_sort(ties, true), 1, 0, 5000), slice(arg_sort(slice(x, 1, 0, 50), true), 1, 0, 3),
       slice(arg_sort(map(Less, {x, scalar(0.3)}), true), 1, 0, 2000),
       arg_sort(map(Less, {x, scalar(0.1)}), false),
       arg_sort(map(Less, {slice(x, 1, 0, 50), scalar(0.5)}), true),
       suppress(concat({corners, corners + 0.7}, 2), map(Less, {slice(x, 1, 0, 1500), scalar(0.8)}),
                scalar(0.3))}};
}

auto arithmetic(DType dtype) {
  return [=] {
    const Value a = given(0, {41, 8}, dtype);
    const Value b = given(1, {41, 8}, dtype);
    std::vector ops = {Add, Sub, Mul, Div, Rem, Min, Max, Equal, Less, LessEqual};
    if (!is_float(dtype))
      ops.insert(ops.end(), {Pow, FloorDiv, And, Or, Xor, ShiftLeft, ShiftRight});
    std::vector<Value> results = {unary(Neg, a), unary(Abs, a), unary(Sign, a)};
    for (const ScalarOp op : ops) results.push_back(cast(map(op, {a, b}), dtype));
    for (auto op = Floor; is_float(dtype) && op <= Gelu;
         op = static_cast<ScalarOp>(static_cast<int>(op) + 1)) {
      results.push_back(unary(op, a));
    }
    // Four parts at a time are selected within one kernel.
    Graph graph{{a, b}, {}};
    for (auto part = results.begin(); part < results.end();
         part += std::min<int64_t>(4, results.end() - part)) {
      graph.outputs.push_back(concat({part, part + std::min<int64_t>(4, results.end() - part)}, 0) *
                              2);
    }
    return graph;
  };
}

}  // namespace

plan::Schedule CudaCase::schedule(const ir::Graph& graph) const {
  const plan::Target target =
      cuda::make_backend({.target = "sm_90"})->target([this](const Node&) { return float_type; });
  plan::Schedule schedule =
      passes::fuse(name.starts_with("optimized") ? passes::optimize(graph, target) : graph, target);
  cuda::adapt(schedule);
  return schedule;
}

std::vector<cuda::Candidate> CudaCase::candidates(cuda::Problem& problem) const {
  problem.is_sparse = cuda::has_sparse_weights(
      problem.group, [](const Value& value) { return runtime::evaluate_constant(value); });
  std::vector<cuda::Candidate> all = candidates_for(problem);
  const auto is_anchor = !operands_of(problem.group).empty();
  if (name.starts_with("sparse") && is_anchor && problem.hardware.hopper_kernels) {
    std::erase_if(all, [](const cuda::Candidate& c) { return !c.label.starts_with("sparse"); });
  }
  return all;
}

double CudaCase::tolerance() const {
  if (float_type == DType::F32) return tf32 ? 1e-2 : 1.1e-3;  // One output is cast to F16.
  return float_type == DType::F16 ? 1e-2 : 1e-1;
}

std::vector<CudaCase> cuda_cases() {
  constexpr DType kWide = DType::F32;
  return {
      {"matmul", linear(1100, 264, 200)},
      {"matmul_deep", linear(70, 131, 1030)},
      {"matmul_vector", linear(1, 1, 24)},
      {"matmul_narrow", linear(900, 21, 12)},
      {"matmul_bf16", linear(300, 64, 128), DType::BF16},
      {"matmul_tf32", linear(300, 70, 100), kWide, true},
      {"matmul_fp32", linear(130, 70, 101), kWide},
      {"matmul_batched", batched},
      {"matmul_batched_fp32", batched, kWide},
      {"matmul_rectified", rectified},
      {"matmul_shuffled", shuffled},
      {"optimized_norm", normalized_layer(200)},
      {"optimized_norm_narrow", normalized_layer(32)},
      {"optimized_norm_odd", normalized_layer(52)},
      {"conv", convolution({2, 19, 21, 128}, {72, 3, 3, 128}, 1, 1)},
      {"conv_32_channels", convolution({1, 37, 29, 32}, {32, 3, 3, 32}, 1, 2, 2)},
      {"conv_16_channels", convolution({1, 35, 35, 16}, {64, 4, 4, 16}, 1, 0)},
      {"conv_strided", convolution({3, 23, 17, 40}, {40, 3, 5, 40}, 2, 2)},
      {"conv_3_channels", convolution({1, 30, 30, 3}, {10, 7, 7, 3}, 4, 3)},
      {"conv_1d", convolution({2, 90, 20}, {24, 5, 20}, 1, 2)},
      {"conv_3d", convolution({2, 4, 5, 6, 8}, {9, 3, 2, 3, 8}, 1, 1)},
      {"conv_grouped", convolution({1, 9, 9, 24}, {18, 3, 3, 8}, 1, 1, 1, 3)},
      {"conv_grouped_odd", convolution({1, 9, 9, 9}, {15, 3, 3, 3}, 2, 1, 1, 3)},
      {"conv_wide_groups", convolution({2, 19, 17, 72}, {120, 3, 3, 24}, 1, 1, 1, 3)},
      {"conv_wide_groups_strided", convolution({2, 19, 17, 288}, {140, 3, 3, 144}, 2, 1, 1, 2)},
      {"optimized_narrow_groups", convolution({2, 11, 12, 96}, {144, 3, 3, 4}, 1, 1, 1, 24)},
      {"conv_9x9", convolution({1, 20, 19, 3}, {24, 9, 9, 3}, 1, 4)},
      {"conv_volume", convolution({2, 5, 6, 7, 72}, {40, 3, 2, 3, 72}, 1, 1)},
      {"conv_volume_strided", convolution({2, 7, 9, 8, 16}, {24, 2, 3, 3, 16}, 2, 2, 2)},
      {"conv_planes", convolution({2, 3, 12, 11, 16}, {24, 1, 3, 3, 16}, 1, 0)},
      {"pixel_shuffle", pixel_shuffle},
      {"resized_classes", resized_classes},
      {"matmul_rows_of_4", linear(300, 180, 64)},
      {"matmul_rows_of_2", linear(300, 58, 64)},
      {"conv_transposed", convolution({1, 6, 7, 16}, {12, 3, 4, 16}, 2, 1, 1, 1, true)},
      {"conv_fp32", convolution({2, 11, 9, 19}, {33, 3, 3, 19}, 2, 1), kWide},
      {"depthwise", convolution({2, 13, 15, 40}, {40, 3, 3, 1}, 1, 1, 1, 40)},
      {"depthwise_7x7", convolution({3, 37, 45, 96}, {96, 7, 7, 1}, 1, 3, 1, 96)},
      {"depthwise_strided", convolution({1, 14, 14, 6}, {6, 5, 5, 1}, 2, 2, 1, 6), kWide},
      {"residual_blocks", residual_blocks},
      {"u8_matmul", linear_of({DType::U8}, 700, 512, 272)},
      {"i8_matmul_deep", linear_of({DType::I8}, 70, 131, 1500)},
      {"f8_matmul", linear_of({DType::F8}, 300, 136, 200)},
      {"f8_matmul_deep", linear_of({DType::F8}, 130, 128, 4000)},
      {"u8_conv", convolution_of({DType::U8}, {2, 19, 21, 64}, {128, 3, 3, 64}, 1, 1)},
      {"i8_conv_strided", convolution_of({DType::I8}, {2, 23, 17, 40}, {48, 3, 3, 40}, 2, 1)},
      {"u8_conv_16_channels", convolution_of({DType::U8}, {2, 27, 35, 16}, {64, 4, 4, 16}, 1, 0)},
      {"f8_conv", convolution_of({DType::F8}, {1, 11, 13, 256}, {64, 3, 3, 256}, 1, 1)},
      {"i8_conv_grouped", convolution_of({DType::I8}, {1, 9, 9, 48}, {18, 3, 3, 16}, 1, 1, 3)},
      {"optimized_u8_groups",
       convolution_of({DType::U8}, {1, 9, 9, 128}, {128, 3, 3, 8}, 1, 1, 16)},
      {"u8_depthwise", convolution_of({DType::U8}, {2, 13, 15, 48}, {48, 3, 3, 1}, 2, 1, 48)},
      {"byte_casts", byte_casts, kWide},
      {"sparse_matmul", linear_of({kWide, true}, 700, 520, 200)},
      {"sparse_u8_matmul", linear_of({DType::U8, true}, 700, 300, 272)},
      {"sparse_f8_matmul", linear_of({DType::F8, true}, 100, 256, 256)},
      {"sparse_conv", convolution_of({kWide, true}, {2, 19, 21, 96}, {72, 3, 3, 96}, 1, 1)},
      {"attention_to_levels", attending_to_levels},
      {"attention", attending(200, 750, 64, false)},
      {"attention_sharp", attending_sharply(64, 0.1)},
      {"attention_sharpest", attending_sharply(64, 1)},
      {"attention_sharpest_32", attending_sharply(32, 2)},
      {"attention_sharpest_128", attending_sharply(128, 1)},
      {"attention_32", attending(70, 130, 32, false)},
      {"attention_128", attending(65, 200, 128, false)},
      {"attention_masked", attending(50, 150, 40, true)},
      {"attention_padded", attending_with_padding(-FLT_MAX, 0.01)},
      {"attention_padded_sharp", attending_with_padding(-FLT_MAX, 1)},
      {"attention_padded_by_infinity", attending_with_padding(-INFINITY, 0.1)},
      {"attention_sloped", attending_up_a_slope},
      {"attention_one_key", attending(1, 1, 16, true)},
      {"attention_bf16", attending(70, 70, 64, false), DType::BF16},
      {"rows", rows_of({37, 768}, 1), kWide},
      {"rows_odd", rows_of({3, 9001}, 1), kWide},
      {"columns", rows_of({3, 70, 40}, 1), kWide},
      {"pools", pooled, kWide},
      {"u8_pools", pooled_levels(DType::U8), kWide},
      {"i8_pools", pooled_levels(DType::I8), kWide},
      {"padded_channels", padded_channels},
      {"moves", moved, kWide},
      {"ordered", ordered, kWide},
      {"leading", leading, kWide},
      {"arithmetic_f32", arithmetic(DType::F32), kWide},
      {"arithmetic_f64", arithmetic(DType::F64), kWide},
      {"arithmetic_i8", arithmetic(DType::I8), kWide},
      {"arithmetic_u64", arithmetic(DType::U64), kWide},
  };
}

}  // namespace ingot::test

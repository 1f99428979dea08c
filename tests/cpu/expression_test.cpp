#include <algorithm>
#include <cmath>

#include "cpu/harness.h"
#include "ir/elements.h"
#include "ir/ops.h"
#include "ir/scalar_math.h"
#include "support/tensors.h"

namespace ingot::test {
namespace {

using namespace ir;
using enum ScalarOp;

constexpr std::array kArithmeticTypes = {DType::I8,  DType::U8,  DType::I16, DType::U16,
                                         DType::I32, DType::U32, DType::I64, DType::U64,
                                         DType::F32, DType::F64};

const std::vector<double> kAwkward = {0,     -0.0, 1,    -1,  0.5,   -1.5,  2.5,      1e-5,
                                      -1e-3, 0.7,  -3.3, 7,   -20,   87,    -95,      100,
                                      -128,  127,  1e30, NAN, 1e-30, -1e30, INFINITY, -INFINITY};

/// Each element alone, so that large ones do not hide the errors of small ones.
void expect_each_close(ScalarOp op, double relative, double absolute) {
  std::vector<double> values = kAwkward;
  for (int i = -4000; i < 4000; ++i) values.push_back(i / 400.0);
  const Tensor given = tensor_of(DType::F32, {std::ssize(values)}, values);
  const Value x = input(0, DType::F32, {values.size()});
  const std::vector<double> actual = to_reals(CpuRun({{x}, {unary(op, x)}})({given})[0]);
  for (size_t i = 0; i < values.size(); ++i) {
    const float value = given.values<float>()[i];
    const auto expected = static_cast<float>(apply(op, DType::F32, double{value}, 0.0));
    if (op == Gelu && value == -INFINITY) continue;  // The formula gives NaN, and the limit is 0.
    if (std::isnan(expected) || std::isinf(expected)) {
      ASSERT_TRUE(std::isnan(expected) ? std::isnan(actual[i]) : actual[i] == expected)
          << name_of(op) << " of " << value;
    } else {
      ASSERT_NEAR(actual[i], expected, relative * std::abs(expected) + absolute)
          << name_of(op) << " of " << value;
    }
  }
}

TEST(CpuExpressions, FunctionsAreAccurate) {
  expect_each_close(Exp, 4e-7, 1e-44);
  expect_each_close(Tanh, 5e-7, 0);
  expect_each_close(Erf, 6e-7, 0);
  expect_each_close(Sigmoid, 6e-6, 1e-37);
  expect_each_close(Gelu, 5e-7, 3e-7);
  for (const ScalarOp op :
       {Neg, Abs, Sign, Floor, Ceil, Round, Sqrt, Rsqrt, Log, Sin, Cos, Atan, Atanh}) {
    expect_each_close(op, 4e-7, 0);
  }
}

TEST(CpuExpressions, BinaryOperationsOnEveryType) {
  const int64_t n = std::ssize(kAwkward);
  for (const DType dtype : kArithmeticTypes) {
    const Value a = input(0, dtype, {n, 1});
    const Value b = input(1, dtype, {1, n});
    std::vector ops = {Add, Sub, Mul, Div, Rem, Pow, Min, Max, Equal, Less, LessEqual};
    if (!is_float(dtype)) ops.insert(ops.end(), {FloorDiv, And, Or, Xor, ShiftLeft, ShiftRight});
    Graph graph{{a, b}, {select(map(Less, {a, b}), a, b)}};
    for (const ScalarOp op : ops) graph.outputs.push_back(map(op, {a, b}));
    EXPECT_TRUE(matches_reference(
        graph, {tensor_of(dtype, {n, 1}, kAwkward), tensor_of(dtype, {1, n}, kAwkward)}, 1e-6))
        << name_of(dtype);
  }
}

TEST(CpuExpressions, CastsBetweenAllTypes) {
  const int64_t n = std::ssize(kAwkward);
  for (int from = 0; from <= static_cast<int>(DType::F8); ++from) {
    const Value x = input(0, static_cast<DType>(from), {n});
    Graph graph{{x}, {}};
    for (int to = 0; to <= static_cast<int>(DType::F8); ++to) {
      graph.outputs.push_back(cast(x, static_cast<DType>(to)));
    }
    EXPECT_TRUE(matches_reference(graph, {tensor_of(x->dtype, {n}, kAwkward)}, 0));
  }
}

TEST(CpuExpressions, QuantisesAndDequantises) {
  const int64_t n = std::ssize(kAwkward);
  for (const DType dtype : {DType::U8, DType::I8}) {
    const double low = dtype == DType::U8 ? 0 : -128;
    const auto saturate = [&](const Value& y) {
      return map(Min, {map(Max, {y, scalar(low)}), scalar(low + 255)});
    };
    const Value a = input(0, DType::F32, {n, 1});
    const Value b = input(1, DType::F32, {1, n});
    const Value x = a + b;
    const Value scale = random_constant({n}, 1);
    const Value levels = cast(input(2, dtype, {n, n}), DType::F32);
    const Graph graph{
        {a, b, levels->inputs[0]},
        {cast(saturate(unary(Round, x * 3) + 7), dtype), cast(unary(Round, x * scale), dtype),
         cast(unary(Round, saturate(x)), dtype), (levels - 3) * scale, (levels + -7) * scale + 1,
         levels * 0.5 + scale, scale - levels, levels * levels}};
    EXPECT_TRUE(matches_reference(
        graph,
        {tensor_of(DType::F32, {n, 1}, kAwkward), tensor_of(DType::F32, {1, n}, kAwkward),
         random_tensor(dtype, {n, n}, 2)},
        1e-6));
  }
}

TEST(CpuExpressions, SortsScansAndScattersEveryType) {
  std::vector<double> values = kAwkward;
  values.insert(values.end(), kAwkward.rbegin(), kAwkward.rend());
  for (const DType dtype : kArithmeticTypes) {
    const Value x = input(0, dtype, {2, kAwkward.size()});
    const Value places =
        broadcast(map(Rem, {iota(kAwkward.size()), scalar(5, DType::I64)}), x->shape);
    Graph graph{{x}, {arg_sort(x, false), arg_sort(x, true), scatter(x, places, x, 1)}};
    for (const ReduceOp op : {ReduceOp::Sum, ReduceOp::Min, ReduceOp::Max}) {
      graph.outputs.insert(graph.outputs.end(), {scan(op, x), scatter(x, places, x, 1, op)});
    }
    EXPECT_TRUE(matches_reference(graph, {tensor_of(dtype, {2, std::ssize(kAwkward)}, values)}))
        << name_of(dtype);
  }
}

TEST(CpuExpressions, SortsOnlyWhatIsRead) {
  for (const DType dtype : {DType::F32, DType::I64}) {
    const Value x = input(0, dtype, {3, 2000});
    EXPECT_TRUE(matches_reference(
        {{x},
         {slice(arg_sort(x, true), 1, 2, 5), slice(arg_sort(x + x, false), 1, 0, 1),
          slice(arg_sort(x, false), 1, 300, 100, -3)}}));
  }
}

TEST(CpuExpressions, SortsFlags) {
  for (const double limit : {-9.0, -0.8, 0.3, 9.0}) {
    const Value x = input(0, DType::F32, {3, 333});
    const Value flags = map(Less, {x, scalar(limit)});
    EXPECT_TRUE(matches_reference({{x},
                                   {slice(arg_sort(flags, true), 1, 0, 70), arg_sort(flags, false),
                                    reduce(ReduceOp::Sum, cast(flags, DType::I64), {1})}}));
  }
}

TEST(CpuExpressions, FindsTheBestFewAmongNanAndTies) {
  std::vector<double> values;
  for (int i = 0; i < 5; ++i) values.insert(values.end(), kAwkward.begin(), kAwkward.end());
  const Value x = input(0, DType::F32, {values.size()});
  for (const int count : {1, 7, 12}) {
    EXPECT_TRUE(matches_reference(
        {{x}, {slice(arg_sort(x, true), 0, 0, count), slice(arg_sort(x, false), 0, 0, count)}},
        {tensor_of(DType::F32, {std::ssize(values)}, values)}));
  }
}

TEST(CpuExpressions, SumsDownColumnsWithoutTransposing) {
  for (const Shape& shape : {Shape{3, 40, 21}, Shape{1, 300, 170}}) {
    const Value x = input(0, DType::F32, shape);
    const Graph graph{{x}, {transpose(scan(ReduceOp::Sum, transpose(x, {0, 2, 1})), {0, 2, 1})}};
    EXPECT_TRUE(matches_reference(graph));
    EXPECT_EQ(kernels_of(graph).find("tiles"), std::string::npos);
  }
}

TEST(CpuExpressions, SuppressesOverlappingBoxes) {
  const Value corners = input(0, DType::F32, {3, 150, 2});
  const Value sizes = input(1, DType::F32, {3, 150, 2});
  const Value candidates = input(2, DType::Bool, {3, 150});
  const Value boxes = concat({corners, corners + unary(Abs, sizes)}, 2);
  EXPECT_TRUE(matches_reference(
      {{corners, sizes, candidates}, {suppress(boxes, candidates, scalar(0.2))}}));
}

TEST(CpuExpressions, NormalisesRowsOfAnyLength) {
  for (const Shape& shape : {Shape{50, 3}, Shape{11, 77}, Shape{2, 9000}}) {
    const Value x = input(0, DType::F32, shape);
    const Value centred = x - reduce(ReduceOp::Max, x, {1});
    const Value y = centred * unary(Rsqrt, reduce(ReduceOp::Sum, centred * centred, {1}));
    EXPECT_TRUE(matches_reference({{x}, {y, select(map(Less, {x, scalar(0)}), x * y, x)}}));
  }
}

TEST(CpuExpressions, InterleavesChannels) {
  for (const DType dtype : {DType::F32, DType::U8}) {
    for (const int channels : {2, 3, 4, 5}) {
      const Value pixels = input(0, dtype, {301, channels});
      const Value planes = input(1, dtype, {channels, 301});
      EXPECT_TRUE(matches_reference(
          {{pixels, planes}, {transpose(pixels, {1, 0}), transpose(planes, {1, 0})}}));
    }
  }
}

TEST(CpuExpressions, PoolsInEitherLayout) {
  for (const auto [size, stride, margin] : {std::array{3, 1, 1}, {3, 2, 1}, {2, 2, 0}, {5, 1, 4}}) {
    for (const int first : {0, 1}) {
      const Value x = input(0, DType::F32, {9, 11, 75});
      const Shape margins = first == 0 ? Shape{margin, margin, 0} : Shape{0, margin, margin};
      const auto pool = [&](ReduceOp op, double fill) {
        const Value lines = window(pad(x, margins, margins, scalar(fill)), first, size, stride);
        return reduce(op, window(lines, first + 1, size, stride), {3, 4});
      };
      for (const Value& y : {pool(ReduceOp::Max, -INFINITY), pool(ReduceOp::Sum, 0) * 0.5}) {
        const Graph graph{{x}, {y}};
        const std::vector<Tensor> inputs = random_inputs(graph);
        inputs[0].values<float>()[74] = NAN;
        EXPECT_TRUE(matches_reference(graph, inputs));
        EXPECT_NE(kernels_of(graph).find("windows"), std::string::npos) << kernels_of(graph);
      }
    }
  }
}

TEST(CpuExpressions, GathersColumnsByShuffling) {
  for (const DType dtype : {DType::F32, DType::U8}) {
    const Value x = input(0, dtype, {40, 1100});
    Graph graph{{x}, {slice(x, 1, 1099, 1100, -1)}};
    for (const int thirds : {1, 5, 8, 11, 30}) {
      const int64_t count = 3300 / thirds;
      const Value places = map(FloorDiv, {iota(count) * thirds, scalar(3, DType::I64)});
      const Value picked = gather(x, broadcast(reshape(places, {1, count}), {40, count}), 1);
      graph.outputs.push_back(pad(picked, {1, 20}, {0, 3}, scalar(5, dtype)));
    }
    EXPECT_TRUE(matches_reference(graph));
  }
}

TEST(CpuExpressions, SamplesPlanesFromAChannelsLastCopy) {
  const Value x = input(0, DType::F32, {2, 17, 20});
  const Value places = input(1, DType::I64, {2, 1, 45});
  std::vector<int64_t> chosen(90);
  for (int64_t i = 0; i < 90; ++i) chosen[i] = i * 7 % 20;
  const Graph graph{{x, places}, {gather(x, places, 2)}};
  const std::vector inputs = {random_tensor(DType::F32, {2, 17, 20}, 1),
                              from_integers(DType::I64, {2, 1, 45}, chosen)};
  EXPECT_TRUE(matches_reference(graph, inputs));
  EXPECT_EQ(std::ranges::count(CpuRun(graph).kernels(inputs), ';'), 2);
}

TEST(CpuExpressions, ThreadsShareOneScatterInOrder) {
  const Value x = input(0, DType::F32, {40000, 2});
  const Value updates = input(1, DType::F32, {700, 2});
  std::vector<int64_t> places(1400);
  for (int64_t i = 0; i < 1400; ++i) places[i] = i % 500 * 79;
  const Value indices = constant(from_integers(DType::I64, {700, 2}, places));
  EXPECT_TRUE(matches_reference(
      {{x, updates},
       {scatter(x, indices, updates, 0), scatter(x, indices, updates, 0, ReduceOp::Sum)}}));
}

TEST(CpuExpressions, JoinsShortAxesIntoColumns) {
  const Value x = input(0, DType::F32, {70, 9, 5, 3});
  const Value scale = input(1, DType::F32, {9, 1, 3});
  const Value doubled = broadcast(reshape(x, {70, 1, 135, 1}), {70, 2, 135, 2});
  EXPECT_TRUE(matches_reference({{x, scale}, {x * scale, doubled, transpose(x, {0, 3, 1, 2})}}));
}

TEST(CpuExpressions, ClampsKeepNanAndTheOrderOfCrossedBounds) {
  const Value x = input(0, DType::F32, {kAwkward.size()});
  const auto bound = [](ScalarOp op, const Value& y, double at) {
    return map(op, {y, scalar(at)});
  };
  const Graph graph{{x},
                    {bound(Max, x, 0), bound(Min, bound(Max, x, 3), 1),
                     bound(Max, bound(Min, x, 1), 3), bound(Max, bound(Min, x, 6), -1)}};
  EXPECT_TRUE(matches_reference(graph, {tensor_of(DType::F32, {std::ssize(kAwkward)}, kAwkward)}));
}

TEST(CpuExpressions, ReducesAlongAnyAxes) {
  using enum ReduceOp;
  for (const Shape& shape :
       {Shape{3, 70, 37}, Shape{2, 2, 9001}, Shape{5, 900, 3}, Shape{9, 5, 700}}) {
    for (const DType dtype : {DType::F32, DType::I32}) {
      const Value x = input(0, dtype, shape);
      Graph graph{{x}, {reduce(Sum, x, {0, 2}), reduce(Max, x, {0, 1, 2})}};
      for (const int axis : {0, 1, 2}) {
        for (const ReduceOp op : {Sum, Min, ArgMax}) graph.outputs.push_back(reduce(op, x, {axis}));
      }
      EXPECT_TRUE(matches_reference(graph));
    }
  }
}

TEST(CpuExpressions, SoftmaxTakesSeveralPasses) {
  for (const Shape& shape : {Shape{3, 20000}, Shape{300, 40}, Shape{7, 500}}) {
    for (const int axis : {0, 1}) {
      const Value x = input(0, DType::F32, shape);
      const Value powers = unary(Exp, x - reduce(ReduceOp::Max, x, {axis}));
      const Value total = reduce(ReduceOp::Sum, powers, {axis});
      EXPECT_TRUE(matches_reference({{x}, {powers / total, unary(Log, total)}}));
    }
  }
}

TEST(CpuExpressions, SoftmaxOfWholeRowsKeepsMasksAndNanToTheirRows) {
  for (const auto& [rows, columns] : {std::pair{1, 64}, {2, 65}, {9, 80}, {40, 137}, {7, 9000}}) {
    const Value x = input(0, DType::F32, {rows, columns});
    const Value shifted = x - reduce(ReduceOp::Max, x, {1});
    const Value powers = unary(Exp, shifted);
    const Value total = reduce(ReduceOp::Sum, powers, {1});
    const Tensor scores = random_tensor(DType::F32, {rows, columns}, 1);
    const std::span<float> values = scores.values<float>();
    for (float& value : values) value *= 30;
    values[1] = -INFINITY;
    if (rows > 6) {
      values[2 * columns - 1] = NAN;
      values[3 * columns] = INFINITY;
      std::ranges::fill(values.subspan(5 * columns, columns), -INFINITY);
    }
    for (const Value& result : {powers * (scalar(1) / total), shifted - unary(Log, total)}) {
      EXPECT_TRUE(matches_reference({{x}, {result}}, {scores}, 1e-6)) << columns;
    }
  }
}

TEST(CpuExpressions, MovesElementsAcrossManyTiles) {
  for (const DType dtype : {DType::F32, DType::U8, DType::I64}) {
    const Value x = input(0, dtype, {3, 67, 131});
    const Value padded = pad(x, {0, 2, 1}, {1, 0, 3}, scalar(5, dtype));
    const Value picks =
        map(CheckIndex, {input(1, DType::I64, {3, 67, 20}), scalar(131, DType::I64)});
    const Value pooled = reduce(ReduceOp::Max, window(window(padded, 0, 2, 1), 1, 3, 2), {3, 4});
    EXPECT_TRUE(matches_reference(
        {{x, picks->inputs[0]},
         {transpose(x, {2, 1, 0}), transpose(x, {1, 2, 0}), transpose(x, {0, 2, 1}), padded, pooled,
          slice(x, 2, 130, 60, -2), concat({x, x + x}, 2) * 2, gather(x, picks, 2)}}));
  }
}

}  // namespace
}  // namespace ingot::test

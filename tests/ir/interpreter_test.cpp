#include "ir/interpreter.h"

#include <ingot/error.h>

#include <cmath>

#include "ir/elements.h"
#include "ir/ops.h"
#include "support/tensors.h"

namespace ingot::ir {
namespace {

using Reals = std::vector<double>;

Value values(std::vector<int64_t> shape, const Reals& items, DType dtype = DType::F32) {
  return constant(test::tensor_of(dtype, std::move(shape), items));
}
Value list(const Reals& items, DType dtype = DType::F32) {
  return values({std::ssize(items)}, items, dtype);
}
Reals run(const Value& x) { return to_reals(interpret(Graph{{}, {x}}, {})[0]); }

TEST(Interpreter, IntegersWrapAndDivideSafely) {
  const Value a = list({-128, -7, 7, 5}, DType::I8);
  const Value b = list({-1, 2, -2, 0}, DType::I8);
  EXPECT_EQ(run(a / b), (Reals{-128, -3, -3, 0}));
  EXPECT_EQ(run(map(ScalarOp::FloorDiv, {a, b})), (Reals{-128, -4, -4, 0}));
  EXPECT_EQ(run(map(ScalarOp::Rem, {a, b})), (Reals{0, -1, 1, 0}));
  EXPECT_EQ(run(map(ScalarOp::ShiftLeft, {list({1, 1}, DType::U8), list({7, 8}, DType::U8)})),
            (Reals{128, 0}));
  EXPECT_EQ(run(map(ScalarOp::Less, {list({1}, DType::U64), list({1e19}, DType::U64)})), Reals{1});
}

TEST(Interpreter, CastsRound) {
  EXPECT_EQ(run(cast(list({2049, 2051, 1e5}), DType::F16)), (Reals{2048, 2052, INFINITY}));
  EXPECT_EQ(run(cast(list({257, 259}), DType::BF16)), (Reals{256, 260}));
  EXPECT_EQ(run(cast(list({-1.7, 0.5}), DType::I32)), (Reals{-1, 0}));
  EXPECT_EQ(run(cast(list({0, 0.5}), DType::Bool)), (Reals{0, 1}));
}

TEST(Interpreter, Views) {
  const Value x = values({2, 3}, {0, 1, 2, 3, 4, 5});
  EXPECT_EQ(run(transpose(x, {1, 0})), (Reals{0, 3, 1, 4, 2, 5}));
  EXPECT_EQ(run(slice(x, 1, 2, 2, -2)), (Reals{2, 0, 5, 3}));
  EXPECT_EQ(run(window(x, 1, 2, 1)), (Reals{0, 1, 1, 2, 3, 4, 4, 5}));
  EXPECT_EQ(run(pad(x, {0, 1}, {0, 0}, scalar(9))), (Reals{9, 0, 1, 2, 9, 3, 4, 5}));
  EXPECT_EQ(run(concat({x, values({2, 1}, {7, 8})}, 1)), (Reals{0, 1, 2, 7, 3, 4, 5, 8}));
}

TEST(Interpreter, Indexing) {
  const Value x = values({2, 3}, {0, 1, 2, 3, 4, 5});
  const Value at = values({2, 2}, {2, 0, 1, 1}, DType::I64);
  const Value factors = values({2, 2}, {1, 2, 3, 4});
  EXPECT_EQ(run(gather(x, at, 1)), (Reals{2, 0, 4, 4}));
  EXPECT_EQ(run(resample(x, at, factors, 1)), (Reals{2, 7, 11, 28}));
  EXPECT_EQ(run(scatter(x, at, factors, 1)), (Reals{2, 1, 1, 3, 4, 5}));
  EXPECT_EQ(run(scatter(x, at, factors, 1, ReduceOp::Sum)), (Reals{2, 1, 3, 3, 11, 5}));
  EXPECT_THROW(run(map(ScalarOp::CheckIndex, {at, scalar(2, DType::I64)})), InputError);
}

TEST(Interpreter, AlongAxes) {
  const Value x = values({2, 3}, {1, 5, 5, 2, NAN, 7});
  EXPECT_EQ(run(reduce(ReduceOp::ArgMax, x, {1})), (Reals{1, 1}));
  EXPECT_EQ(run(arg_sort(x, true)), (Reals{1, 2, 0, 1, 2, 0}));
  EXPECT_EQ(run(scan(ReduceOp::Sum, list({1, 2, 3}))), (Reals{1, 3, 6}));
  EXPECT_EQ(run(reduce(ReduceOp::Sum, broadcast(list({1, 2}), {3, 2}), {0})), (Reals{3, 6}));
  const Value boxes = values({1, 3, 4}, {0, 0, 2, 2, 0, 0, 2, 3, 0, 1, 2, 4});
  EXPECT_EQ(run(suppress(boxes, full({1, 3}, 1, DType::Bool), scalar(0.4))), (Reals{1, 0, 1}));
}

TEST(Interpreter, Anchors) {
  EXPECT_EQ(run(matmul(values({2, 2}, {1, 2, 3, 4}), values({1, 2}, {10, 1}))), (Reals{12, 34}));
  const Value x = values({1, 3, 1}, {1, 2, 3});
  const Value w = values({1, 2, 1}, {10, 1});
  EXPECT_EQ(run(conv(x, w, {{2}, {1}, {1}, {0}})), (Reals{1, 23}));
  EXPECT_EQ(run(conv(x, w, {{2}, {1}, {1}, {0}, 1, true})), (Reals{1, 20, 2, 30, 3}));

  const Value keys = values({1, 2, 1, 1}, {4, 8});
  const Value mask = values({2, 2}, {0, 0, -INFINITY, -INFINITY});
  EXPECT_EQ(run(attention(full({1, 2, 1, 1}, 0), keys, keys, mask, {1, true})), (Reals{6, 0}));
}

TEST(Interpreter, CastsToEightBitsSaturate) {
  const auto through = [](DType dtype, const std::vector<double>& values) {
    const Value x = constant(from_reals(DType::F32, {std::ssize(values)}, values));
    return to_reals(interpret(Graph{{}, {cast(x, dtype)}}, {})[0]);
  };
  EXPECT_EQ(through(DType::U8, {-3, 254.9, 300, NAN}), (std::vector<double>{0, 254, 255, 0}));
  EXPECT_EQ(through(DType::I8, {-INFINITY, -1.5, 128}), (std::vector<double>{-128, -1, 127}));
  EXPECT_EQ(through(DType::F8, {0, 0x1p-10, 0x3p-10, 0x1fp-10, 17, 19, -1e9, INFINITY}),
            (std::vector<double>{0, 0, 0x1p-8, 0x1p-5, 16, 20, -448, 448}));
}

TEST(Interpreter, EightBitProductsAreWide) {
  const auto product = [](const Value& a, const Value& b) {
    return interpret(Graph{{}, {matmul(a, b)}}, {})[0];
  };
  const Tensor whole = product(full({999}, 255, DType::U8), full({1, 999}, -127, DType::I8));
  EXPECT_EQ(whole.dtype(), DType::I32);
  EXPECT_EQ(to_integers(whole)[0], -999 * 255 * 127);
  const Tensor real = product(full({3}, 448, DType::F8), full({1, 3}, 0.875, DType::F8));
  EXPECT_EQ(real.dtype(), DType::F32);
  EXPECT_EQ(to_reals(real)[0], 3 * 448 * 0.875);
}

}  // namespace
}  // namespace ingot::ir

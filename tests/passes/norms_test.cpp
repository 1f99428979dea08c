#include "passes/check.h"
#include "passes/targets.h"

namespace ingot::test {
namespace {

using namespace ir;

class Norms : public Passes {
 protected:
  void SetUp() override {
    target = demanding_target(DType::F16);
    x = linear(input({symbols->add("batch", 1), 4, 6, 8}), 32) + 0.5;
  }

  Value feed_forward(const Value& y) { return linear(relu(linear(y, 48)), 32); }
  void expect_kernels(const Value& y, const std::string& expected) {
    compile({y}, {{3}});
    EXPECT_EQ(kernels(), "pointwise matmul " + expected) << text(schedule);
  }

  Value x;
};

TEST_F(Norms, BeforeABlock) { expect_kernels(x + feed_forward(layer_norm(x)), "matmul matmul"); }

TEST_F(Norms, OfTheRootMeanSquare) {
  const Value norm = x / unary(ScalarOp::Sqrt, reduce(ReduceOp::Sum, x * x, {3}) / 32 + 1e-6);
  expect_kernels(x + feed_forward(norm * (weights({32}) + 1)), "matmul matmul");
}

TEST_F(Norms, ThatAResidualSumAlsoReads) {
  const Value first = layer_norm(x);
  const Value second = layer_norm(first + feed_forward(first));
  expect_kernels(feed_forward(second) + second, "matmul matmul matmul matmul");
}

TEST_F(Norms, ThatASquareProjectionStoresForOthers) {
  const Value norm = layer_norm(x);
  const Value mixed = conv(norm, weights({32, 3, 3, 32}, 0.1), {{1, 1}, {1, 1}, {1, 1}, {1, 1}});
  expect_kernels(mixed * linear(norm, 32), "matmul conv");
}

TEST_F(Norms, StayWhereTheirKernelWould) {
  const Value norm = layer_norm(x);
  expect_kernels(concat({norm, linear(norm, 8)}, 3), "rows matmul");
}

TEST_F(Norms, StayInFullPrecision) {
  target = demanding_target();
  compile({feed_forward(layer_norm(x))});
  EXPECT_EQ(kernels(), "matmul rows matmul matmul");
}

}  // namespace
}  // namespace ingot::test

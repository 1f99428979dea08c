#include "ir/fold.h"

#include <gtest/gtest.h>

#include <functional>

#include "onnx/ops/tools.h"

namespace ingot::onnx {
namespace {

using Formula = std::function<Value(const Value&)>;

/// For how many of the sizes 1 to 200 the dims known at size 37 hold. Fails if any is wrong.
int served_sizes(const Formula& formula) {
  const auto symbols = std::make_shared<ir::Symbols>();
  const Dim known = ir::known_dims(formula(number(symbols->add("n", 37)))).value()[0];
  int served = 0;
  for (int64_t size = 1; size <= 200; ++size) {
    if (!symbols->admits({&size, 1})) continue;
    ++served;
    EXPECT_EQ(known.evaluate({&size, 1}), ir::known_dims(formula(number(size)))->at(0).hint())
        << size;
  }
  return served;
}

Value real(const Value& x) { return cast(x, DType::F32); }
Value whole(const Value& x) { return cast(x, DType::I64); }

TEST(Fold, IntegerArithmeticStaysSymbolic) {
  EXPECT_EQ(served_sizes([](const Value& n) { return (n * 3 + 5) / 4; }), 200);
  EXPECT_EQ(served_sizes([](const Value& n) { return modulo(n * -1, number(7)); }), 200);
  EXPECT_EQ(served_sizes([](const Value& n) { return whole(cast(n, DType::I32) * 2); }), 200);
}

TEST(Fold, ExactFloatDetoursStaySymbolic) {
  EXPECT_EQ(served_sizes([](const Value& n) { return whole(floor(real(n) * 0.75)); }), 200);
  EXPECT_EQ(served_sizes([](const Value& n) { return whole(real(n) / 14); }), 200);
  EXPECT_EQ(
      served_sizes([](const Value& n) { return whole(unary(ScalarOp::Ceil, real(n) / 7) * 7); }),
      200);
}

TEST(Fold, RoundedFloatsAreSpecialised) {
  EXPECT_EQ(served_sizes([](const Value& n) { return whole(real(n) * 0.7); }), 1);
  EXPECT_EQ(served_sizes([](const Value& n) { return whole(real(n) / 7 * 7); }), 1);
  EXPECT_EQ(served_sizes([](const Value& n) { return whole(sqrt(real(n))); }), 1);
}

TEST(Fold, ChoicesAreGuarded) {
  EXPECT_EQ(served_sizes([](const Value& n) { return minimum(n, number(100)); }), 100);
  EXPECT_EQ(served_sizes([](const Value& n) { return (n - 51) / 4; }), 50);
  EXPECT_EQ(served_sizes([](const Value& n) { return select(equal(n, number(-1)), number(1), n); }),
            200);
}

TEST(Fold, ShapesSurviveIndexing) {
  const auto symbols = std::make_shared<ir::Symbols>();
  const Dim batch = symbols->add("batch", 1);
  const Value shape = ir::concat({vector_of({batch, 3}), vector_of({5})}, 0);
  EXPECT_TRUE(pick(shape, 0, 1)->is<ir::prim::Constant>());
  const Value size = reduce(ReduceOp::Prod, reversed(shape, 0), {0});
  ASSERT_TRUE(size->is<ir::prim::Dims>());
  EXPECT_TRUE(same(size->as<ir::prim::Dims>()->values[0], batch * 15));
  EXPECT_TRUE(symbols->admits({{8}}));
}

TEST(Fold, DataIsNotKnown) {
  EXPECT_FALSE(ir::known_dims(ir::input(0, DType::I64, {2}) + 1));
  EXPECT_FALSE(ir::known_tensor(ir::input(0, DType::F32, {2})));
}

}  // namespace
}  // namespace ingot::onnx

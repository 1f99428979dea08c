#include <ingot/error.h>

#include <cmath>

#include "ir/interpreter.h"
#include "ir/ops.h"
#include "support/random_graph.h"
#include "support/tensors.h"

namespace ingot::ir {
namespace {

using test::random_constant;

Value floats(Shape shape) { return input(0, DType::F32, std::move(shape)); }

TEST(Tensor, RefusesSizesThatOverflow) {
  EXPECT_THROW(Tensor(DType::F32, {int64_t{1} << 40, int64_t{1} << 40}), OutOfMemory);
  EXPECT_THROW(Tensor(DType::F32, {2, -1}), Error);
  EXPECT_THROW(Tensor(DType::F32, {2, 3}).reshaped({7}), Error);
  EXPECT_EQ(Tensor(DType::F32, {int64_t{1} << 62, 8, 0}).bytes(), 0U);
}

TEST(Builder, ViewsThatUndoEachOtherVanish) {
  const Value x = floats({2, 3, 4});
  EXPECT_EQ(reshape(reshape(x, {6, 4}), {2, 3, 4}), x);
  EXPECT_EQ(transpose(transpose(x, {1, 2, 0}), {2, 0, 1}), x);
  EXPECT_EQ(slice(slice(x, 2, 3, 4, -1), 2, 3, 4, -1), x);
  EXPECT_EQ(pad(x, {0, 0, 0}, {0, 0, 0}, scalar(1)), x);
  EXPECT_EQ(concat({x, slice(x, 1, 0, 0)}, 1), x);
}

TEST(Builder, BroadcastStaysOutermost) {
  const Value x = broadcast(floats({1, 6, 1}), {4, 6, 10});
  for (const Value& y : {transpose(x, {2, 0, 1}), reshape(x, {2, 2, 3, 2, 10}), slice(x, 2, 1, 5),
                         window(x, 2, 3, 2), x * 2 + x}) {
    ASSERT_TRUE(y->is<prim::Broadcast>());
    EXPECT_TRUE(y->inputs[0]->size().is(6));
  }
  EXPECT_TRUE(reshape(x, {24, 10})->inputs[0]->size().is(24));
}

TEST(Builder, FoldsSmallConstantsOnly) {
  EXPECT_TRUE((random_constant({8}, 1) * 2)->is<prim::Constant>());
  const Value large = random_constant({300, 300}, 1) * 2;
  EXPECT_TRUE(large->is_constant && large->is(ScalarOp::Mul));
  EXPECT_EQ(uniform_value(full({300, 300}, 2) + 1), 3);
  EXPECT_EQ(uniform_value(large), std::nullopt);
}

TEST(Builder, FoldsWhatIsEmpty) {
  const Value none = slice(floats({2, 3}), 1, 0, 0);
  EXPECT_TRUE((none + 1)->is<prim::Constant>());
  EXPECT_EQ(uniform_value(reduce(ReduceOp::Prod, none, {1})), 1);
  EXPECT_EQ(uniform_value(reduce(ReduceOp::Max, none, {1})), -INFINITY);
  EXPECT_EQ(uniform_value(matmul(none, none)), 0);
  EXPECT_EQ(uniform_value(pad(none, {0, 1}, {0, 1}, scalar(5))), 5);
}

TEST(Builder, FingerprintsFollowContent) {
  const auto build = [](uint64_t seed) { return floats({4}) + random_constant({4}, seed); };
  EXPECT_EQ(build(1)->fingerprint, build(1)->fingerprint);
  EXPECT_NE(build(1)->fingerprint, build(2)->fingerprint);
}

TEST(Builder, RefusesMisfits) {
  const Value x = floats({2, 3});
  EXPECT_THROW(x + floats({4}), ModelError);
  EXPECT_THROW(x + scalar(1, DType::I32), ModelError);
  EXPECT_THROW(reshape(x, {5}), ModelError);
  EXPECT_THROW(reshape(x, {-2, -3}), ModelError);
  EXPECT_THROW(transpose(x, {0, 0}), ModelError);
  EXPECT_THROW(slice(x, 1, 2, 2), ModelError);
  EXPECT_THROW(concat({x, floats({3, 3})}, 1), ModelError);
  EXPECT_THROW(reduce(ReduceOp::Sum, x, {2}), ModelError);
  EXPECT_THROW(matmul(x, floats({3, 2})), ModelError);
  EXPECT_THROW(broadcast(x, {int64_t{1} << 62, 2, 3}), ModelError);
}

TEST(Builder, ABatchTracedAtOneServesOthers) {
  const auto symbols = std::make_shared<Symbols>();
  const Dim batch = symbols->add("batch", 1);
  const Value x = floats({batch, 5, 8});
  const Value tokens = concat({broadcast(random_constant({1, 1, 8}, 1), {batch, 1, 8}), x}, 1);
  const Value y = matmul(tokens - reduce(ReduceOp::Sum, tokens, {2}), tokens);
  EXPECT_TRUE(same(reshape(y, {batch * 6, 6})->shape[0], batch * 6));
  EXPECT_TRUE(symbols->admits(std::vector<int64_t>{4})) << symbols->describe_guards();
}

TEST(Builder, DeepChainsDoNotOverflowTheStack) {
  Value x = floats({1});
  for (int i = 0; i < 200'000; ++i) x = x * x;
  EXPECT_EQ(topological_order({&x, 1}).size(), 200'001U);
}

TEST(Builder, RandomGraphsAreFinite) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    const test::RandomGraph random = test::random_graph(seed, {.dynamic = seed % 2 == 1});
    for (const auto& bindings : random.bindings()) {
      const std::vector<Tensor> inputs = test::random_inputs(random.graph, bindings);
      for (const Tensor& output : interpret(random.graph, inputs, bindings)) {
        for (float value : output.values<float>()) ASSERT_TRUE(std::isfinite(value)) << seed;
      }
    }
  }
}

}  // namespace
}  // namespace ingot::ir

#include <cmath>

#include "passes/check.h"
#include "passes/targets.h"

namespace ingot::test {
namespace {

using namespace ir;

class Attention : public Passes {
 protected:
  void SetUp() override {
    target = demanding_target();
    batch = symbols->add("batch", 1);
    length = symbols->add("length", 5);
    const Value x = input({batch, length, 16});
    for (Value* operand : {&q, &k, &v}) {
      *operand = transpose(reshape(linear(x, 16), {batch, length, 2, 8}), {0, 2, 1, 3});
    }
  }

  void finish(const Value& shares, const std::vector<Value>& more = {}) {
    const Value values = shares->rank() == 3 ? flat(v) : v;
    const Value y = matmul(
        shares,
        transpose(values, shares->rank() == 3 ? std::vector{0, 2, 1} : std::vector{0, 1, 3, 2}));
    std::vector<Value> outputs = more;
    outputs.push_back(
        linear(reshape(transpose(reshape(y, q->shape), {0, 2, 1, 3}), {batch, length, 16}), 16));
    compile(outputs, {{3, 7}});
  }

  Value flat(const Value& x) const { return reshape(x, {batch * 2, x->shape[2], x->shape[3]}); }
  Value mask() { return input({batch, 1, 1, length}, DType::Bool); }

  Dim batch, length;
  Value q, k, v;
};

TEST_F(Attention, WithTheScaleSplitBetweenQueriesAndKeys) {
  finish(softmax(matmul(q * 0.6, k * 0.6)));
  EXPECT_EQ(kernels(), "matmul attention matmul");
  EXPECT_EQ(count("mul"), 0);
}

TEST_F(Attention, WithTheScaleAfterABias) {
  finish(softmax((input({1, 2, length, length}) + matmul(q, k)) / 3));
  EXPECT_EQ(count("attention"), 1);
}

TEST_F(Attention, WithAScaleForEachHead) {
  finish(softmax(matmul(q, k) * weights({2, 1, 1})));
  EXPECT_EQ(count("attention"), 1);
}

TEST_F(Attention, OfRankThreeWithAMaskOfRankFour) {
  const Value scores = reshape(matmul(flat(q), flat(k)), {batch, 2, length, length});
  finish(softmax(flat(select(mask(), scores, scalar(-1e30)))));
  EXPECT_EQ(kernels(), "matmul pointwise attention matmul");
}

TEST_F(Attention, GivesZeroForMaskedRowsIfTheModelDoes) {
  const Value rows = input({batch, 1, length, 1}, DType::Bool);
  const Value shares = softmax(matmul(q, k) + select(rows, scalar(0), scalar(-INFINITY)));
  finish(select(unary(ScalarOp::IsNan, shares), scalar(0), shares));
  EXPECT_EQ(count("attention"), 1);
  EXPECT_EQ(count("is_nan"), 0);
}

TEST_F(Attention, WithTheValuesOnTheLeft) {
  compile({matmul(transpose(v, {0, 1, 3, 2}), softmax(matmul(q, k)))}, {{3, 7}});
  EXPECT_EQ(count("attention"), 1);
}

TEST_F(Attention, WritesItsResultInTheOrderThatIsRead) {
  const Value y = matmul(softmax(matmul(q, k)), transpose(v, {0, 1, 3, 2}));
  compile({linear(reshape(transpose(y, {2, 0, 1, 3}), {length * batch, 16}), 16)}, {{3, 7}});
  EXPECT_EQ(kernels(), "matmul attention matmul");
}

TEST_F(Attention, DropsAMaskThatHidesNothing) {
  const Value positions = reshape(iota(length), {1, length});
  const Value ones = gather(full({batch, length}, 1, DType::Bool), positions, 1);
  const Value all =
      map(ScalarOp::LessEqual, {scalar(0, DType::I64), reshape(positions, {length, 1})});
  const Value visible = map(ScalarOp::And, {reshape(ones, {batch, 1, 1, length}), all});
  finish(softmax(matmul(q, k) + select(visible, scalar(0), scalar(-INFINITY))));
  ASSERT_EQ(kernels(), "matmul attention matmul");
  EXPECT_FALSE(schedule.groups[1].as<plan::Attention>()->bias);
}

TEST_F(Attention, LeavesAMaskThatScoresWouldShowThrough) {
  finish(softmax(select(mask(), matmul(q, k), scalar(-5))));
  EXPECT_EQ(count("attention"), 0);
}

TEST_F(Attention, LeavesSharesThatAreWanted) {
  const Value shares = softmax(matmul(q, k));
  finish(shares, {shares});
  EXPECT_EQ(count("attention"), 0);
}

TEST_F(Attention, PadsHeadsToASizeThatTheTargetHas) {
  target.has_attention = [](const Node& node) { return is_multiple(node.inputs[0]->shape[3], 8); };
  const auto narrow = [](const Value& x) { return slice(x, 3, 1, 5); };
  const Value shares = softmax(matmul(narrow(q), narrow(k)));
  compile({matmul(shares, transpose(narrow(v), {0, 1, 3, 2}))}, {{3, 7}});
  EXPECT_EQ(count("attention"), 1);
}

TEST_F(Attention, LeavesWhatTheTargetLacks) {
  target.has_attention = [](const Node&) { return false; };
  finish(softmax(matmul(q, k)));
  EXPECT_EQ(count("attention"), 0);
}

}  // namespace
}  // namespace ingot::test

// Each element hashes its position with a key that changes with every run of a stage.

#include <bit>
#include <numbers>

#include "onnx/lowering.h"
#include "onnx/ops/convert.h"
#include "onnx/ops/tools.h"

namespace ingot::onnx {
namespace {

Value word(uint64_t value) { return number(value, DType::U64); }

/// The finaliser of SplitMix64.
Value scrambled(Value x) {
  const auto stirred = [&](int shift) {
    return map(ScalarOp::Xor, {x, map(ScalarOp::ShiftRight, {x, word(shift)})});
  };
  x = stirred(30) * word(0xbf58476d1ce4e5b9);
  x = stirred(27) * word(0x94d049bb133111eb);
  return stirred(31);
}

/// F32 strictly between 0 and 1. An operator's several draws differ in `draw`.
Value uniform(Op& op, const Shape& shape, uint64_t draw = 0) {
  constexpr int kBits = 23;
  const Value entropy = op.lowering().entropy();
  const Value seed = op.has("seed") ? word(std::bit_cast<uint64_t>(op.real("seed", 0)))
                                    : cast(pick(entropy, 0, 1), DType::U64);
  const Value key = scrambled(scrambled(seed + word(op.lowering().step_count() * 2 + draw)) +
                              cast(pick(entropy, 0, 0), DType::U64));
  const Value bits =
      scrambled(cast(ir::iota(ir::product(shape)), DType::U64) * word(0x9e3779b97f4a7c15) + key);
  return reshape(
      (cast(map(ScalarOp::ShiftRight, {bits, word(64 - kBits)}), DType::F32) + 0.5) / (1 << kBits),
      shape);
}

Value uniform_between(Op& op, const Shape& shape) {
  return uniform(op, shape) * (op.real("high", 1) - op.real("low", 0)) + op.real("low", 0);
}

Value normal(Op& op, const Shape& shape) {
  const Value radius = sqrt(log(uniform(op, shape)) * -2);
  const Value angle = uniform(op, shape, 1) * (2 * std::numbers::pi);
  return radius * unary(ScalarOp::Cos, angle) * op.real("scale", 1) + op.real("mean", 0);
}

template <Value (*kDraw)(Op&, const Shape&)>
Outputs of_shape(Op& op) {
  return convert(kDraw(op, ir::to_shape(op.integers("shape"))), op.type("dtype", ElementType::F32));
}

template <Value (*kDraw)(Op&, const Shape&)>
Outputs like_input(Op& op) {
  return convert(kDraw(op, op[0]->shape), op.type("dtype", op.type(0)));
}

Value bernoulli(Op& op, const Shape& shape) {
  return less(uniform(op, shape), cast(op[0], DType::F32));
}

/// The largest of the log-probabilities plus Gumbel noise is a sample.
Outputs multinomial(Op& op) {
  const Value logits = unsqueeze(cast(with_rank(op[0], 2), DType::F32), 1);
  const Value draws = uniform(op, with_extent(logits->shape, 1, op.integer("sample_size", 1)));
  const Value best = reduce(ReduceOp::ArgMax, logits - log(log(draws) * -1), {2});
  return convert(squeeze(best, 2), op.type("dtype", ElementType::I32));
}

constexpr Operator kOperators[] = {
    {"Bernoulli", like_input<bernoulli>},
    {"Multinomial", multinomial},
    {"RandomNormal", of_shape<normal>},
    {"RandomNormalLike", like_input<normal>},
    {"RandomUniform", of_shape<uniform_between>},
    {"RandomUniformLike", like_input<uniform_between>},
};

}  // namespace

Operators random_operators() { return kOperators; }

}  // namespace ingot::onnx

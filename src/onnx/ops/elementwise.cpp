#include <numbers>

#include "ir/graph.h"
#include "onnx/ops/activations.h"
#include "onnx/ops/tools.h"

namespace ingot::onnx {

Value leaky_relu(const Value& x, const Value& slope) {
  return select(less(x, like(0, x)), x * slope, x);
}

Value thresholded_relu(const Value& x, double threshold) {
  return select(less(like(threshold, x), x), x, like(0, x));
}

Value hard_sigmoid(const Value& x, double alpha, double beta) {
  return clamp(x * alpha + beta, 0, 1);
}

Value elu(const Value& x, double alpha) {
  return select(less(x, like(0, x)), (exp(x) - 1) * alpha, x);
}

Value softsign(const Value& x) { return x / (abs(x) + 1); }

Value softplus(const Value& x) {
  // log(1 + e) * e / ((1 + e) - 1) cancels the rounding of 1 + e, which would swamp a small e.
  const Value small = exp(unary(ScalarOp::Neg, abs(x)));
  const Value rounded = small + 1;
  const Value tail = log(rounded) * (small / (rounded - 1));
  return relu(x) + select(equal(rounded, like(1, x)), small, tail);
}

Value swish(const Value& x, double alpha) { return x * sigmoid(alpha == 1 ? x : x * alpha); }

namespace {

template <ScalarOp kOp>
Outputs apply(Op& op) {
  return map(kOp, op.tensors());
}

template <ScalarOp kOp>
Outputs apply_swapped(Op& op) {
  return map(kOp, {op[1], op[0]});
}

Value combine_all(const Op& op, ScalarOp combine) {
  Value result = op[0];
  for (size_t i = 1; i < op.input_count(); ++i) result = map(combine, {result, op[i]});
  return result;
}

template <ScalarOp kOp>
Outputs apply_to_all(Op& op) {
  return combine_all(op, kOp);
}

Outputs mean_of_inputs(Op& op) {
  return combine_all(op, ScalarOp::Add) / static_cast<double>(op.input_count());
}

Outputs erf(Op& op) { return cast(unary(ScalarOp::Erf, as_float(op[0])), op[0]->dtype); }

Outputs pow(Op& op) {
  const Value& base = op[0];
  if (!is_float(base->dtype) && is_float(op[1]->dtype)) {
    return cast(map(ScalarOp::Pow, {as_float(base), cast(op[1], DType::F64)}), base->dtype);
  }
  const Value general = map(ScalarOp::Pow, {base, cast(op[1], base->dtype)});
  const std::optional<double> exponent = ir::uniform_value(op[1]);
  if (!exponent || base->is_constant) return general;
  return broadcast(power(base, *exponent), general->shape);
}

Outputs mod(Op& op) {
  return op.flag("fmod") ? map(ScalarOp::Rem, {op[0], op[1]}) : modulo(op[0], op[1]);
}

Outputs bit_shift(Op& op) {
  const bool is_left = op.choice("direction", {"LEFT", "RIGHT"}) == "LEFT";
  return map(is_left ? ScalarOp::ShiftLeft : ScalarOp::ShiftRight, {op[0], op[1]});
}

Outputs is_inf(Op& op) {
  const Value& x = op[0];
  const bool negative = op.flag("detect_negative", true);
  const bool positive = op.flag("detect_positive", true);
  if (!negative && !positive) return ir::full(x->shape, 0, DType::Bool);
  return equal(negative && positive ? abs(x) : x, like(positive ? kInfinity : -kInfinity, x));
}

Outputs clip(Op& op) {
  Value x = op[0];
  if (op.has("min")) x = maximum(x, like(op.real("min", 0), x));
  if (op.has(1)) x = maximum(x, reshape(op[1], {}));
  if (op.has("max")) x = minimum(x, like(op.real("max", 0), x));
  if (op.has(2)) x = minimum(x, reshape(op[2], {}));
  return x;
}

Outputs selu(Op& op) {
  return elu(op[0], op.real("alpha", 1.67326319217681884765625)) *
         op.real("gamma", 1.05070102214813232421875);
}

Outputs celu(Op& op) {
  const Value& x = op[0];
  const double alpha = op.real("alpha", 1);
  return relu(x) + minimum((exp(x / alpha) - 1) * alpha, like(0, x));
}

Outputs shrink(Op& op) {
  const Value x = as_float(op[0]);
  const Value shrunk = x - unary(ScalarOp::Sign, x) * op.real("bias", 0);
  return cast(select(less(like(op.real("lambd", 0.5), x), abs(x)), shrunk, like(0, x)),
              op[0]->dtype);
}

Value tanh_gelu(const Value& x) {
  constexpr double kScale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  // (1 + tanh(y)) / 2 is sigmoid(2 y).
  return x * sigmoid((x + power(x, 3) * 0.044715) * (2 * kScale));
}

Outputs gelu(Op& op) {
  const bool is_exact = op.choice("approximate", {"none", "tanh"}) == "none";
  return is_exact ? unary(ScalarOp::Gelu, op[0]) : tanh_gelu(op[0]);
}

Outputs dropout(Op& op) {
  const bool is_training = op.has(2) && op.dim(2) != 0;
  if (is_training && (!op.has(1) || op.reals(1).at(0) != 0)) {
    fail("training mode is not supported");
  }
  return {op[0], ir::full(op[0]->shape, 1, op.opset() < 10 ? op[0]->dtype : DType::Bool)};
}

using enum ScalarOp;

constexpr Operator kOperators[] = {
    {"Abs", apply<Abs>},
    {"Acos", apply<Acos>},
    {"Acosh", apply<Acosh>},
    {"Add", apply<Add>},
    {"And", apply<And>},
    {"Asin", apply<Asin>},
    {"Asinh", apply<Asinh>},
    {"Atan", apply<Atan>},
    {"Atanh", apply<Atanh>},
    {"BitShift", bit_shift},
    {"BitwiseAnd", apply<And>},
    {"BitwiseNot", apply<Not>},
    {"BitwiseOr", apply<Or>},
    {"BitwiseXor", apply<Xor>},
    {"Ceil", apply<Ceil>},
    {"Celu", celu},
    {"Clip", clip},
    {"Cos", apply<Cos>},
    {"Cosh", apply<Cosh>},
    {"Div", apply<Div>, "An integer divided by zero gives zero."},
    {"Dropout", dropout, "Training mode is refused unless the ratio is zero."},
    {"Elu", [](Op& op) -> Outputs { return elu(op[0], op.real("alpha", 1)); }},
    {"Equal", apply<Equal>},
    {"Erf", erf},
    {"Exp", apply<Exp>},
    {"Floor", apply<Floor>},
    {"Gelu", gelu},
    {"Greater", apply_swapped<Less>},
    {"GreaterOrEqual", apply_swapped<LessEqual>},
    {"HardSigmoid",
     [](Op& op) -> Outputs {
       return hard_sigmoid(op[0], op.real("alpha", 0.2), op.real("beta", 0.5));
     }},
    {"HardSwish", [](Op& op) -> Outputs { return op[0] * hard_sigmoid(op[0], 1.0 / 6, 0.5); }},
    {"Identity", [](Op& op) -> Outputs { return op.item(0); }},
    {"IsInf", is_inf},
    {"IsNaN", apply<IsNan>},
    {"LeakyRelu",
     [](Op& op) -> Outputs { return leaky_relu(op[0], like(op.real("alpha", 0.01), op[0])); }},
    {"Less", apply<Less>},
    {"LessOrEqual", apply<LessEqual>},
    {"Log", apply<Log>},
    {"Max", apply_to_all<Max>},
    {"Mean", mean_of_inputs},
    {"Min", apply_to_all<Min>},
    {"Mish", [](Op& op) -> Outputs { return op[0] * tanh(softplus(op[0])); }},
    {"Mod", mod},
    {"Mul", apply<Mul>},
    {"Neg", apply<Neg>},
    {"Not", apply<Not>},
    {"Or", apply<Or>},
    {"PRelu", [](Op& op) -> Outputs { return leaky_relu(op[0], op[1]); }},
    {"Pow", pow},
    {"Reciprocal", [](Op& op) -> Outputs { return like(1, op[0]) / op[0]; }},
    {"Relu", [](Op& op) -> Outputs { return relu(op[0]); }},
    {"Round", apply<Round>},
    {"Selu", selu},
    {"Shrink", shrink},
    {"Sigmoid", apply<Sigmoid>},
    {"Sign", apply<Sign>},
    {"Sin", apply<Sin>},
    {"Sinh", apply<Sinh>},
    {"Softplus", [](Op& op) -> Outputs { return softplus(op[0]); }},
    {"Softsign", [](Op& op) -> Outputs { return softsign(op[0]); }},
    {"Sqrt", apply<Sqrt>},
    {"Sub", apply<Sub>},
    {"Sum", apply_to_all<Add>},
    {"SwiGLU", [](Op& op) -> Outputs { return swish(op[0], op.real("alpha", 1)) * op[1]; }},
    {"Swish", [](Op& op) -> Outputs { return swish(op[0], op.real("alpha", 1)); }},
    {"Tan", apply<Tan>},
    {"Tanh", apply<Tanh>},
    {"ThresholdedRelu",
     [](Op& op) -> Outputs { return thresholded_relu(op[0], op.real("alpha", 1)); }},
    {"Where", apply<Select>},
    {"Xor", apply<Xor>},
    {"com.microsoft.BiasGelu", [](Op& op) -> Outputs { return unary(Gelu, op[0] + op[1]); }},
    {"com.microsoft.FastGelu",
     [](Op& op) -> Outputs { return tanh_gelu(plus_optional(op[0], op.optional(1))); }},
    {"com.microsoft.Gelu", apply<Gelu>},
    {"com.microsoft.QuickGelu",
     [](Op& op) -> Outputs { return swish(op[0], op.real("alpha", 1.702)); }},
};

}  // namespace

Operators elementwise_operators() { return kOperators; }

}  // namespace ingot::onnx

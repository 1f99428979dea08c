#include "passes/check.h"

#include <algorithm>
#include <cmath>

#include "ir/interpreter.h"
#include "passes/passes.h"
#include "support/run_schedule.h"

namespace ingot::test {

using namespace ir;

Value Passes::input(const Shape& shape, DType dtype) {
  return graph_.inputs.emplace_back(
      ir::input(static_cast<int>(graph_.inputs.size()), dtype, shape));
}

Value Passes::weights(const std::vector<int64_t>& shape, double scale) {
  return random_constant(shape, ++seed_, scale);
}

Value Passes::linear(const Value& x, int64_t columns) {
  const int64_t depth = x->shape.back().hint();
  return matmul(x, transpose(weights({depth, columns}, 1 / std::sqrt(depth)), {1, 0})) +
         weights({columns});
}

Value Passes::conv2d(const Value& x, int64_t channels, int64_t size, int64_t stride,
                     int64_t padding, bool transposed) {
  const Value w = weights({channels, size, size, x->shape[1].hint()}, 0.2);
  const prim::Conv attributes{{stride, stride},   {1, 1}, {padding, padding},
                              {padding, padding}, 1,      transposed};
  return transpose(conv(transpose(x, {0, 2, 3, 1}), w, attributes), {0, 3, 1, 2}) +
         weights({channels, 1, 1});
}

Value Passes::layer_norm(const Value& x) {
  const int64_t width = x->shape.back().hint();
  const auto mean = [&](const Value& y) {
    return reduce(ReduceOp::Sum, y, {x->rank() - 1}) / static_cast<double>(width);
  };
  const Value centred = x - mean(x);
  const Value deviation =
      unary(ScalarOp::Sqrt, mean(map(ScalarOp::Pow, {centred, scalar(2)})) + 1e-5);
  return centred / deviation * (weights({width}) + 1) + weights({width});
}

Value Passes::softmax(const Value& x) {
  const Value powers = unary(ScalarOp::Exp, x - reduce(ReduceOp::Max, x, {x->rank() - 1}));
  return powers / reduce(ReduceOp::Sum, powers, {x->rank() - 1});
}

Value Passes::relu(const Value& x) { return map(ScalarOp::Max, {x, scalar(0)}); }

void Passes::compile(const std::vector<Value>& outputs,
                     const std::vector<std::vector<int64_t>>& further) {
  graph_.outputs = outputs;
  optimized = passes::optimize(graph_, target);
  schedule = passes::fuse(optimized, target);
  const bool is_narrow = target.float_type(*outputs[0]) != DType::F32;
  std::vector<std::vector<int64_t>> all = further;
  all.emplace_back(symbols->hints().begin(), symbols->hints().end());
  for (const std::vector<int64_t>& bindings : all) {
    ASSERT_TRUE(symbols->admits(bindings)) << symbols->describe_guards();
    const std::vector<Tensor> inputs = random_inputs(graph_, bindings);
    const std::vector<Tensor> expected = interpret(graph_, inputs, bindings);
    EXPECT_TRUE(is_close(interpret(optimized, inputs, bindings), expected)) << text(optimized);
    std::vector<Tensor> fused = run_schedule(schedule, inputs, bindings);
    for (size_t i = 0; i < fused.size(); ++i) fused[i] = fused[i].reshaped(expected[i].shape());
    EXPECT_TRUE(is_close(fused, expected, is_narrow ? 1e-2 : 1e-4)) << text(schedule);
  }
}

int Passes::count(std::string_view name) const {
  const auto matches = [&](const Value& node) {
    return !node->is_constant && name_of(*node) == name;
  };
  return static_cast<int>(std::ranges::count_if(topological_order(optimized.outputs), matches));
}

std::string Passes::kernels() const {
  std::string kinds;
  for (const plan::Group& group : schedule.groups) {
    const std::string line = plan::summary(group);
    kinds += (kinds.empty() ? "" : " ") + line.substr(0, line.find(' '));
  }
  return kinds;
}

double Passes::flops() const {
  double total = 0;
  for (const plan::Group& group : schedule.groups)
    total += work_of(schedule, group, symbols->hints()).flops;
  return total;
}

}  // namespace ingot::test

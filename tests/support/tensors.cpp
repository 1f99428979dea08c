#include "support/tensors.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "ir/elements.h"
#include "ir/ops.h"

namespace ingot::test {
namespace {

std::vector<double> uniform(const std::vector<int64_t>& shape, uint64_t seed, double low,
                            double high) {
  std::vector<double> values(ir::product(ir::to_shape(shape)).hint());
  std::mt19937_64 random(seed);
  for (double& value : values) value = low + (high - low) * std::ldexp(random() >> 11, -53);
  return values;
}

std::string type_and_shape(const Tensor& tensor) {
  return std::string(name_of(tensor.dtype())) + " " + ir::text(ir::to_shape(tensor.shape()));
}

double root_mean_square(const std::vector<double>& values) {
  double sum = 0;
  for (double value : values) sum += std::isfinite(value) ? value * value : 0;
  return std::sqrt(sum / static_cast<double>(values.size()));
}

template <class T, class Matches>
testing::AssertionResult all_match(const std::vector<T>& actual, const std::vector<T>& expected,
                                   Matches matches) {
  const auto [got, wanted] = std::ranges::mismatch(actual, expected, matches);
  if (got == actual.end()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "element " << got - actual.begin() << " of "
                                     << actual.size() << " is " << *got << ", not " << *wanted;
}

}  // namespace

Tensor random_tensor(DType dtype, std::vector<int64_t> shape, uint64_t seed) {
  const double high = is_float(dtype)                ? 1
                      : dtype == DType::Bool         ? 2
                      : ir::is_signed_integer(dtype) ? 8
                                                     : 16;
  const double low = is_float(dtype) || ir::is_signed_integer(dtype) ? -high : 0;
  std::vector<double> values = uniform(shape, seed, low, high);
  if (!is_float(dtype)) {
    for (double& value : values) value = std::floor(value);
  }
  return ir::from_reals(dtype, std::move(shape), values);
}

ir::Value random_constant(std::vector<int64_t> shape, uint64_t seed, double scale) {
  const std::vector<double> values = uniform(shape, seed, -scale, scale);
  return ir::constant(ir::from_reals(DType::F32, std::move(shape), values));
}

std::vector<Tensor> random_inputs(const ir::Graph& graph, ir::Bindings bindings, uint64_t seed) {
  std::vector<Tensor> inputs;
  for (const ir::Value& input : graph.inputs) {
    inputs.push_back(random_tensor(input->dtype, ir::evaluate(input->shape, bindings),
                                   seed * 7919 + inputs.size() + 104729));
  }
  return inputs;
}

Tensor tensor_of(DType dtype, std::vector<int64_t> shape, const std::vector<double>& values) {
  return ir::from_reals(dtype, std::move(shape), values);
}

testing::AssertionResult is_close(const Tensor& actual, const Tensor& expected, double tolerance) {
  if (actual.dtype() != expected.dtype() || actual.shape() != expected.shape()) {
    return testing::AssertionFailure()
           << "the tensor is " << type_and_shape(actual) << ", not " << type_and_shape(expected);
  }
  if (!is_float(actual.dtype())) {
    return all_match(ir::to_integers(actual), ir::to_integers(expected), std::equal_to());
  }
  const std::vector<double> wanted = ir::to_reals(expected);
  const double typical = root_mean_square(wanted);
  return all_match(ir::to_reals(actual), wanted, [&](double a, double b) {
    if (!std::isfinite(b)) return a == b || (std::isnan(a) && std::isnan(b));
    return std::abs(a - b) <= tolerance * std::max(typical, std::abs(b));
  });
}

testing::AssertionResult is_close(const std::vector<Tensor>& actual,
                                  const std::vector<Tensor>& expected, double tolerance) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " tensors, not " << expected.size();
  }
  for (size_t i = 0; i < actual.size(); ++i) {
    if (auto result = is_close(actual[i], expected[i], tolerance); !result) {
      return result << " in tensor " << i;
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace ingot::test

#pragma once

#include <gtest/gtest.h>

#include "ir/graph.h"

namespace ingot::test {

/// Floats lie in [-1, 1), signed integers in [-8, 8), and unsigned ones in [0, 16).
Tensor random_tensor(DType dtype, std::vector<int64_t> shape, uint64_t seed);
/// An F32 constant with elements in [-scale, scale).
ir::Value random_constant(std::vector<int64_t> shape, uint64_t seed, double scale = 1);
/// A random tensor for each input of the graph.
std::vector<Tensor> random_inputs(const ir::Graph& graph, ir::Bindings bindings = {},
                                  uint64_t seed = 1);

Tensor tensor_of(DType dtype, std::vector<int64_t> shape, const std::vector<double>& values);

/// Types and shapes are equal, and so are integers, infinities and NaNs. Each other element is
/// within `tolerance` times the larger of its own size and the expected tensor's root mean square.
testing::AssertionResult is_close(const Tensor& actual, const Tensor& expected,
                                  double tolerance = 1e-4);
testing::AssertionResult is_close(const std::vector<Tensor>& actual,
                                  const std::vector<Tensor>& expected, double tolerance = 1e-4);

}  // namespace ingot::test

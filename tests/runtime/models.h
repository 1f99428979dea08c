#pragma once

#include <algorithm>

#include "onnx/model.h"

namespace ingot::test {

constexpr int64_t kWidth = 32;

/// An ONNX file of one node on x [batch, kWidth] and a matrix of ones. As a MatMul, it repeats the
/// sum of each row along that row.
inline std::string row_sums(const std::string& op_type = "MatMul", const std::string& domain = "") {
  const Tensor ones(DType::F32, {kWidth, kWidth});
  std::ranges::fill(ones.values<float>(), 1);
  const std::vector<onnx::Axis> shape = {{std::nullopt, "batch"}, {kWidth}};
  onnx::Model model{.ir_version = 9, .opsets = {{"", 18}, {domain, 18}}};
  model.graph = {.nodes = {{op_type, {"x", "ones"}, {"y"}, {}, "only", domain}},
                 .initializers = {{"ones", ones}},
                 .inputs = {{"x", onnx::ElementType::F32, shape}},
                 .outputs = {{"y", onnx::ElementType::F32, shape}}};
  return onnx::serialize_model(model);
}

inline std::span<const std::byte> bytes_of(const std::string& text) {
  return std::as_bytes(std::span(text));
}

}  // namespace ingot::test

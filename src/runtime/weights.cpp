#include "runtime/weights.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "runtime/constants.h"
#include "runtime/model_edits.h"

namespace ingot::runtime {
namespace {

constexpr int64_t kLeastNarrowedElements = 1024;

using Readers = std::unordered_multimap<std::string, const onnx::Node*>;

/// What suits the layers that multiply by a tensor, or look up rows in it. F32 if they differ, or
/// if anything else reads it.
DType storage_for(const std::string& tensor, const Readers& readers, const FloatTypes& types,
                  int depth = 0) {
  constexpr int kDeepestView = 8;
  static const std::set<std::string_view> kViews = {"Identity", "Transpose", "Reshape"};
  static const std::set<std::string_view> kUsers = {"Conv",   "ConvTranspose", "MatMul", "Gemm",
                                                    "Einsum", "Gather",        "LSTM",   "GRU"};
  std::set<DType> found;
  for (auto [entry, end] = readers.equal_range(tensor); entry != end; ++entry) {
    const onnx::Node& node = *entry->second;
    if (kViews.contains(node.op_type) && !node.outputs.empty() && depth < kDeepestView) {
      found.insert(storage_for(node.outputs[0], readers, types, depth + 1));
    } else {
      found.insert(kUsers.contains(node.op_type) ? types.of(origin_of(node)) : DType::F32);
    }
  }
  return found.size() == 1 ? *found.begin() : DType::F32;
}

/// Whether nothing overflows, and the values are not so small that all would lose digits.
bool fits_fp16(const Tensor& weight) {
  constexpr float kLargest = 65504;
  constexpr float kAmple = 0x1p-10F;
  const std::span<const float> values = weight.values<const float>();
  return std::ranges::all_of(values, [](float x) { return std::abs(x) <= kLargest; }) &&
         std::ranges::any_of(values, [](float x) { return std::abs(x) >= kAmple; });
}

}  // namespace

onnx::Model narrow_weights(onnx::Model model, const FloatTypes& types, int threads) {
  onnx::Graph& graph = model.graph;
  Readers readers;
  for (const onnx::Node& node : graph.nodes) {
    for (std::string& name : tensors_read(node)) readers.emplace(std::move(name), &node);
  }
  std::vector<onnx::Node> restoring;
  for (onnx::Initializer& weight : graph.initializers) {
    const Tensor tensor = weight.tensor;
    if (tensor.dtype() != DType::F32 || tensor.size() < kLeastNarrowedElements ||
        tensor.shape().size() < 2 ||
        std::ranges::count(graph.outputs, weight.name, &onnx::ValueInfo::name) > 0) {
      continue;
    }
    const DType storage = storage_for(weight.name, readers, types);
    if (storage == DType::F32 || (storage == DType::F16 && !fits_fp16(tensor))) continue;
    const std::string stored = "ingot.stored/" + weight.name;
    restoring.push_back(float_cast(stored, weight.name));
    weight = {stored, convert(tensor, storage, threads)};
  }
  graph.nodes.insert(graph.nodes.begin(), restoring.begin(), restoring.end());
  return model;
}

}  // namespace ingot::runtime

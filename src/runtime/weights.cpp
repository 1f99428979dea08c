#include "runtime/weights.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "runtime/constants.h"
#include "runtime/model_edits.h"

namespace ingot::runtime {
namespace {

constexpr int64_t kLeastNarrowedElements = 1024;

using Subgraph = std::shared_ptr<const onnx::Graph>;
/// By tensor, in every subgraph too. Null stands for a graph's output.
using Readers = std::unordered_multimap<std::string, const onnx::Node*>;

/// The subgraphs of a node that is FP32, as a disabled one is, keep their weights.
bool is_wide(const onnx::Node& node, const FloatTypes& types) {
  return types.of(origin_of(node)) == DType::F32;
}

void note_readers(const onnx::Graph& graph, const FloatTypes& types, Readers& readers) {
  for (const onnx::ValueInfo& output : graph.outputs) readers.emplace(output.name, nullptr);
  for (const onnx::Node& node : graph.nodes) {
    for (const std::string& name : node.inputs) readers.emplace(name, &node);
    for (const auto& attribute : node.attributes) {
      const auto* body = std::get_if<Subgraph>(&attribute.second);
      if (body == nullptr) continue;
      if (is_wide(node, types)) {
        for (std::string& name : tensors_read(node)) readers.emplace(std::move(name), &node);
      } else {
        note_readers(**body, types, readers);
      }
    }
  }
}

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
    if (entry->second == nullptr) return DType::F32;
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

/// Some exporters write every weight as a node.
const Tensor* value_of_constant(const onnx::Node& node) {
  if (node.op_type != "Constant" || !node.domain.empty() || node.outputs.size() != 1)
    return nullptr;
  const auto found = node.attributes.find("value");
  const auto* value =
      found == node.attributes.end() ? nullptr : std::get_if<onnx::Initializer>(&found->second);
  return value != nullptr ? &value->tensor : nullptr;
}

class Narrower {
 public:
  Narrower(const onnx::Graph& main, const FloatTypes& types, int threads)
      : types_(types), threads_(threads) {
    note_readers(main, types, readers_);
  }

  onnx::Graph narrowed(const onnx::Graph& graph) const {
    onnx::Graph result{.name = graph.name, .inputs = graph.inputs, .outputs = graph.outputs};
    for (const onnx::Initializer& weight : graph.initializers) {
      if (!store_narrow(weight.name, weight.tensor, result)) result.initializers.push_back(weight);
    }
    for (onnx::Node node : graph.nodes) {
      const Tensor* value = value_of_constant(node);
      if (value != nullptr && store_narrow(node.outputs[0], *value, result)) continue;
      for (auto& attribute : node.attributes) {
        if (auto* body = std::get_if<Subgraph>(&attribute.second);
            body != nullptr && !is_wide(node, types_))
          *body = std::make_shared<const onnx::Graph>(narrowed(**body));
      }
      result.nodes.push_back(std::move(node));
    }
    return result;
  }

 private:
  /// Adds the weight and the cast that gives it back, unless it must stay as it is.
  bool store_narrow(const std::string& name, const Tensor& tensor, onnx::Graph& graph) const {
    if (tensor.dtype() != DType::F32 || tensor.size() < kLeastNarrowedElements ||
        tensor.shape().size() < 2) {
      return false;
    }
    const DType storage = storage_for(name, readers_, types_);
    if (storage == DType::F32 || (storage == DType::F16 && !fits_fp16(tensor))) return false;
    const std::string stored = "ingot.stored/" + name;
    graph.initializers.push_back({stored, convert(tensor, storage, threads_)});
    graph.nodes.push_back(float_cast(stored, name));
    return true;
  }

  Readers readers_;
  const FloatTypes& types_;
  int threads_;
};

}  // namespace

onnx::Model narrow_weights(onnx::Model model, const FloatTypes& types, int threads) {
  model.graph = Narrower(model.graph, types, threads).narrowed(model.graph);
  return model;
}

}  // namespace ingot::runtime

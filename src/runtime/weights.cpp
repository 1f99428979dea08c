#include "runtime/weights.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_map>

#include "runtime/constants.h"
#include "runtime/model_edits.h"

namespace ingot::runtime {
namespace {

constexpr int64_t kLeastNarrowedElements = 1024;

using Readers = std::unordered_multimap<std::string, const onnx::Node*>;

/// How a weight may be stored: a float type, or I8 with a scale for each index of an axis.
struct Storage {
  DType dtype = DType::F32;
  int axis = 0;

  auto operator<=>(const Storage&) const = default;
};

Storage storage_for(const onnx::Node& node, const std::string& tensor, const Shape* shape,
                    const FloatTypes& types) {
  static const std::set<std::string_view> kUsers = {"Conv",   "ConvTranspose", "MatMul", "Gemm",
                                                    "Einsum", "Gather",        "LSTM",   "GRU"};
  if (!kUsers.contains(node.op_type)) return {};
  const Precision precision = types.precision_of(origin_of(node));
  if (precision == Precision::Int8 && shape) {
    if (node.op_type == "Gather") return {DType::I8, 0};
    const std::optional<int> axis = channel_axis(node, *shape);
    if (axis && node.inputs[1] == tensor) return {DType::I8, *axis};
  }
  return {float_type_of(precision)};
}

/// What suits the layers that multiply by a tensor, or look up rows in it. F32 if they differ, or
/// if anything else reads it. `shape` is null behind a view that moves the axes.
Storage storage_for(const std::string& tensor, const Shape* shape, const Readers& readers,
                    const FloatTypes& types, int depth = 0) {
  constexpr int kDeepestView = 8;
  static const std::set<std::string_view> kViews = {"Identity", "Transpose", "Reshape"};
  std::set<Storage> found;
  for (auto [entry, end] = readers.equal_range(tensor); entry != end; ++entry) {
    const onnx::Node& node = *entry->second;
    if (kViews.contains(node.op_type) && !node.outputs.empty() && depth < kDeepestView) {
      found.insert(storage_for(node.outputs[0], node.op_type == "Identity" ? shape : nullptr,
                               readers, types, depth + 1));
    } else {
      found.insert(storage_for(node, tensor, shape, types));
    }
  }
  return found.size() == 1 ? *found.begin() : Storage();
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

std::optional<int> channel_axis(const onnx::Node& node, const Shape& weight) {
  if (!node.domain.empty() || node.inputs.size() < 2 || weight.size() < 2) return std::nullopt;
  if (node.op_type == "Conv") return 0;
  if (node.op_type == "ConvTranspose") return 1;
  if (node.op_type == "MatMul") return static_cast<int>(weight.size()) - 1;
  if (node.op_type == "Gemm") return attribute_or<int64_t>(node, "transB", 0) == 0 ? 1 : 0;
  return std::nullopt;
}

float round_up_to_power_of_two(float scale) { return std::exp2(std::ceil(std::log2(scale))); }

IntegerWeight round_weight(const Tensor& weight, std::optional<int> axis, DType dtype,
                           bool power_of_two) {
  const Shape& shape = weight.shape();
  const int64_t channels = axis ? shape[*axis] : 1;
  const int64_t run = std::accumulate(shape.begin() + (axis ? *axis + 1 : 0), shape.end(),
                                      int64_t{1}, std::multiplies());
  const auto for_each_value = [&](const auto& visit) {
    for (int64_t start = 0; start < weight.size(); start += run) {
      const int64_t channel = start / run % channels;
      for (int64_t i = start; i < start + run; ++i) visit(i, channel);
    }
  };
  const std::span<const float> values = weight.values<const float>();
  std::vector<float> scales(channels);
  for_each_value(
      [&](int64_t i, int64_t c) { scales[c] = std::max(scales[c], std::abs(values[i])); });
  // A dead channel gets a scale that still leaves room for its bias in 32 bits.
  const float least = std::max(std::ranges::max(scales) * 1e-4F, 1e-20F);
  for (float& scale : scales) {
    scale = std::max(scale, least) / (dtype == DType::I8 ? 127.0F : 32767.0F);
    if (power_of_two) scale = round_up_to_power_of_two(scale);
  }
  const Tensor levels(DType::F32, shape);
  const std::span<float> rounded = levels.values<float>();
  for_each_value([&](int64_t i, int64_t c) { rounded[i] = std::rint(values[i] / scales[c]); });
  return {convert(levels, dtype), std::move(scales)};
}

onnx::Model narrow_weights(onnx::Model model, const FloatTypes& types, int threads) {
  onnx::Graph& graph = model.graph;
  Readers readers;
  for (const onnx::Node& node : graph.nodes) {
    for (std::string& name : tensors_read(node)) readers.emplace(std::move(name), &node);
  }
  std::vector<onnx::Node> restoring;
  std::vector<onnx::Initializer> scales;
  for (onnx::Initializer& weight : graph.initializers) {
    const Tensor tensor = weight.tensor;
    if (tensor.dtype() != DType::F32 || tensor.size() < kLeastNarrowedElements ||
        tensor.shape().size() < 2 ||
        std::ranges::count(graph.outputs, weight.name, &onnx::ValueInfo::name) > 0) {
      continue;
    }
    const Storage storage = storage_for(weight.name, &tensor.shape(), readers, types);
    if (storage.dtype == DType::F32 || (storage.dtype != DType::BF16 && !fits_fp16(tensor)))
      continue;
    const std::string stored = "ingot.stored/" + weight.name;
    if (storage.dtype != DType::I8) {
      restoring.push_back(float_cast(stored, weight.name));
      weight = {stored, convert(tensor, storage.dtype, threads)};
      continue;
    }
    const IntegerWeight rounded = round_weight(tensor, storage.axis, DType::I8);
    Shape shape(tensor.shape().size(), 1);
    shape[storage.axis] = std::ssize(rounded.scales);
    scales.push_back({stored + "/scale", tensor_of(rounded.scales).reshaped(shape)});
    restoring.push_back(float_cast(stored, stored + "/levels"));
    restoring.push_back({"Mul", {stored + "/levels", stored + "/scale"}, {weight.name}});
    weight = {stored, rounded.levels};
  }
  graph.nodes.insert(graph.nodes.begin(), restoring.begin(), restoring.end());
  graph.initializers.insert(graph.initializers.end(), scales.begin(), scales.end());
  return model;
}

}  // namespace ingot::runtime

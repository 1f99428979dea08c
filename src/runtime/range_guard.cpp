#include "runtime/range_guard.h"

#include <algorithm>
#include <cmath>

#include "runtime/model_edits.h"
#include "runtime/underflow.h"

namespace ingot::runtime {
namespace {

/// Of a range's span, on either side. New data always reaches a little further than the samples.
constexpr float kLeeway = 0.25F;
/// Of the least magnitude seen. Below it, a value has lost three of its eight bits.
constexpr float kLeastShare = 0.125F;

/// A prime, so that the runs do not all lie in one column of a picture.
constexpr size_t kRuns = 251;
constexpr size_t kRunLength = 16;

bool reaches_beyond(const InputRange& range, std::span<const float> values) {
  const float leeway = kLeeway * (range.high - range.low);
  const auto has_stray = [low = range.low - leeway,
                          high = range.high + leeway](std::span<const float> run) {
    int strays = 0;  // Counted, since that vectorises.
    for (const float value : run) strays += (value < low ? 1 : 0) + (value > high ? 1 : 0);
    return strays > 0;
  };
  if (values.size() <= kRuns * kRunLength) return has_stray(values);
  for (size_t run = 0; run < kRuns; ++run) {
    if (has_stray(values.subspan(run * (values.size() / kRuns), kRunLength))) return true;
  }
  return false;
}

bool is_stray(const InputRange& range, const Tensor& input) {
  const float floor = kLeastShare * range.least_magnitude;
  const float magnitude = magnitude_of(input, floor);
  return (magnitude > 0 && magnitude < floor) || reaches_beyond(range, host_floats(input));
}

/// A mask, for one, only meets a softmax, whose results have the same range whatever it holds.
bool reaches_a_grid(const onnx::Graph& graph, const std::string& input) {
  static const std::set<std::string_view> kBounded = {"Softmax", "Shape", "Size"};
  std::set<std::string> reached = {input};
  const auto is_reached = [&](const std::string& name) { return reached.contains(name); };
  for (const size_t i : node_order(graph)) {
    const onnx::Node& node = graph.nodes[i];
    if (kBounded.contains(node.op_type) || std::ranges::none_of(tensors_read(node), is_reached)) {
      continue;
    }
    if (node.op_type == "QuantizeLinear") return true;
    reached.insert(node.outputs.begin(), node.outputs.end());
  }
  return false;
}

}  // namespace

void note_ranges(std::span<const Tensor> sample, std::vector<InputRange>& ranges) {
  for (size_t i = 0; i < sample.size(); ++i) {
    if (sample[i].dtype() != DType::F32) continue;
    auto range = std::ranges::find(ranges, i, &InputRange::input);
    if (range == ranges.end()) range = ranges.insert(range, {i});
    float low = 0;
    float high = 0;
    for (const float value : host_floats(sample[i])) {
      low = std::min(low, value);
      high = std::max(high, value);
    }
    range->low = std::min(range->low, low);
    range->high = std::max(range->high, high);
    const float magnitude = std::max(-low, high);
    if (magnitude > 0 && (range->least_magnitude == 0 || magnitude < range->least_magnitude)) {
      range->least_magnitude = magnitude;
    }
  }
}

void keep_ranges_that_matter(const onnx::Model& quantized, std::vector<InputRange>& ranges) {
  std::erase_if(ranges, [&](const InputRange& range) {
    return !std::isfinite(range.high - range.low) ||
           !reaches_a_grid(quantized.graph, quantized.graph.inputs[range.input].name);
  });
}

const InputRange* find_stray_input(std::span<const InputRange> ranges,
                                   std::span<const Tensor> inputs) {
  const auto found = std::ranges::find_if(
      ranges, [&](const InputRange& range) { return is_stray(range, inputs[range.input]); });
  return found == ranges.end() ? nullptr : &*found;
}

void fit_to_ranges(std::span<const InputRange> ranges, std::span<const Tensor> inputs) {
  for (const InputRange& range : ranges) {
    const Tensor& input = inputs[range.input];
    if (!is_stray(range, input)) continue;
    const float magnitude = magnitude_of(input);
    for (float& value : input.values<float>()) {
      value = std::lerp(range.low, range.high, (value / magnitude + 1) / 2);
    }
  }
}

onnx::Model without_rounding(onnx::Model quantized) {
  std::set<std::string> levels;
  for (const size_t i : node_order(quantized.graph)) {
    onnx::Node& node = quantized.graph.nodes[i];
    if (node.inputs.empty() || node.outputs.empty()) continue;
    const bool rounds = node.op_type == "QuantizeLinear";
    if (rounds) levels.insert(node.outputs[0]);
    if (rounds || levels.contains(node.inputs[0])) {
      node = float_cast(node.inputs[0], node.outputs[0]);
    }
  }
  return quantized;
}

}  // namespace ingot::runtime

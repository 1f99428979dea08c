#include "onnx/sizes.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "onnx/operators.h"

namespace ingot::onnx {
namespace {

/// The inputs whose content an operator needs on the host.
std::vector<size_t> inputs_read(std::string_view op) {
  static const std::map<std::string_view, std::vector<size_t>> kInputs = {{"ConstantOfShape", {0}},
                                                                          {"Expand", {1}},
                                                                          {"Pad", {1}},
                                                                          {"Range", {0, 1, 2}},
                                                                          {"Reshape", {1}},
                                                                          {"Resize", {3}},
                                                                          {"Slice", {1, 2, 3, 4}},
                                                                          {"Split", {1}},
                                                                          {"Tile", {1}},
                                                                          {"TopK", {1}}};
  const auto found = kInputs.find(op);
  return found == kInputs.end() ? std::vector<size_t>() : found->second;
}

/// How many leading inputs go into the result in a way that symbols can follow.
size_t inputs_followed(const Step& step) {
  static const std::set<std::string_view> kOfAll = {"Add", "Concat", "Div", "Max",
                                                    "Min", "Mul",    "Sub"};
  static const std::set<std::string_view> kOfFirst = {"Cast",      "Gather",    "Identity", "Neg",
                                                      "ReduceMax", "ReduceMin", "Reshape",  "Slice",
                                                      "Split",     "Squeeze",   "Unsqueeze"};
  if (kOfAll.contains(step.op->name)) return step.inputs.size();
  return kOfFirst.contains(step.op->name) ? 1 : 0;
}

}  // namespace

void trace_sizes(std::vector<Step>& steps, std::unordered_set<Variable>& sizes) {
  for (Step& step : steps | std::views::reverse) {
    if (step.op == nullptr) continue;
    std::vector<size_t> positions = inputs_read(step.op->name);
    if (std::ranges::any_of(step.outputs, [&](Variable x) { return sizes.contains(x); })) {
      const size_t followed = inputs_followed(step);
      step.computes_size = followed > 0;
      for (size_t i = 0; i < followed; ++i) positions.push_back(i);
    }
    for (const size_t i : positions) {
      if (i >= step.inputs.size() || step.inputs[i] == kAbsent) continue;
      step.size_inputs.push_back(step.inputs[i]);
      sizes.insert(step.inputs[i]);
    }
  }
}

bool is_parameter(const ir::Value& x) {
  constexpr int64_t kMaxCount = 16;
  return x && !is_float(x->dtype) && x->rank() <= 1 && x->size().is_static() &&
         x->size().hint() <= kMaxCount;
}

}  // namespace ingot::onnx

#include "onnx/strands.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "onnx/operators.h"
#include "support/hash.h"

namespace ingot::onnx {
namespace {

constexpr size_t kMostStrands = 3;
/// With more counts than this side by side, even the cases of a few strands to a stage are many.
constexpr int kManyCounts = 16;

bool gives_count(const Step& step) {
  static const std::set<std::string_view> kCounting = {"Compress", "NonMaxSuppression", "NonZero",
                                                       "Unique"};
  return (step.op != nullptr && kCounting.contains(step.op->name)) ||
         std::ranges::any_of(step.blocks, [](const auto& entry) {
           return std::ranges::any_of(entry.second->steps, gives_count);
         });
}

/// The most counts that lie equally many counts deep, and so do not wait for one another.
int widest_counts(const std::vector<Step>& steps) {
  std::unordered_map<Variable, int> depths;
  std::unordered_map<int, int> widths;
  int widest = 0;
  for (const Step& step : steps) {
    int depth = 0;
    for (const Variable need : step.needs) depth = std::max(depth, depths[need]);
    if (gives_count(step)) widest = std::max(widest, ++widths[depth++]);
    for (const Variable output : step.outputs) depths[output] = output == kAbsent ? 0 : depth;
  }
  return widest;
}

class Tracer {
 public:
  explicit Tracer(Program& program) : program_(program) {}

  void add(Step step) {
    if (step.op == find_operator("Concat") && strands_of(step.needs).size() > kMostStrands) {
      const auto middle = step.inputs.begin() + std::ssize(step.inputs) / 2;
      step.needs = step.inputs = {part_of(step, {step.inputs.begin(), middle}),
                                  part_of(step, {middle, step.inputs.end()})};
    }
    const std::set<Variable> met = strands_of(step.needs);
    Variable strand = met.empty() ? kAbsent : *met.begin();
    const uint64_t likeness = note_likeness(step);
    if (gives_count(step)) {
      strand = counts_.try_emplace(likeness, step.memory).first->second;
      program_.strands[step.memory] = strand;
    } else if (met.size() > 1) {
      strand = meetings_.try_emplace(met, step.memory).first->second;
    }
    for (const Variable output : step.outputs) {
      if (output != kAbsent) program_.strands[output] = strand;
    }
    steps_.push_back(std::move(step));
  }

  std::vector<Step> take() { return std::move(steps_); }

 private:
  /// Equal for steps that seem to compute the same, as exports count one mask again and again.
  /// Their attributes are left out, since a mistake only makes more cases.
  uint64_t note_likeness(const Step& step) {
    uint64_t likeness = step.blocks.empty() ? hash_text(step.origin->op_type) : step.memory;
    for (const Variable input : step.inputs) {
      if (input == kAbsent) continue;
      const ir::Value& constant = program_.constants[input].tensor;
      likeness = hash_mix(likeness, constant ? constant->fingerprint
                                             : likenesses_.try_emplace(input, input).first->second);
    }
    for (size_t i = 0; i < step.outputs.size(); ++i) likenesses_[step.outputs[i]] = likeness + i;
    return likeness;
  }

  std::set<Variable> strands_of(const std::vector<Variable>& variables) const {
    std::set<Variable> strands;
    for (const Variable variable : variables) {
      if (variable != kAbsent) strands.insert(program_.strands[variable]);
    }
    strands.erase(kAbsent);
    return strands;
  }

  Variable part_of(const Step& concat, const std::vector<Variable>& inputs) {
    const Variable output = program_.add_variable(concat.origin->name);
    add({.op = concat.op,
         .opset = concat.opset,
         .inputs = inputs,
         .outputs = {output},
         .needs = inputs,
         .memory = program_.add_variable(concat.origin->name),
         .attributes = concat.attributes,
         .origin = concat.origin});
    return output;
  }

  Program& program_;
  std::unordered_map<Variable, uint64_t> likenesses_;
  std::unordered_map<uint64_t, Variable> counts_;  // Their strands, by likeness.
  std::map<std::set<Variable>, Variable> meetings_;
  std::vector<Step> steps_;
};

}  // namespace

void trace_strands(Block& block, Program& program) {
  if (std::ranges::none_of(block.steps, gives_count)) return;
  block.most_strands = widest_counts(block.steps) > kManyCounts ? 1 : kMostStrands;
  Tracer tracer(program);
  for (Step& step : block.steps) tracer.add(std::move(step));
  block.steps = tracer.take();
}

}  // namespace ingot::onnx

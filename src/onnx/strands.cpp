#include "onnx/strands.h"

#include <algorithm>
#include <set>

#include "onnx/operators.h"

namespace ingot::onnx {
namespace {

constexpr size_t kMostStrands = 3;
/// With more counts than this, even the cases of a few strands to a stage are many.
constexpr int kManyCounts = 16;

bool gives_count(const Step& step) {
  static const std::set<std::string_view> kCounting = {"Compress", "NonMaxSuppression", "NonZero",
                                                       "Unique"};
  return (step.op != nullptr && kCounting.contains(step.op->name)) ||
         std::ranges::any_of(step.blocks, [](const auto& entry) {
           return std::ranges::any_of(entry.second->steps, gives_count);
         });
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
    if (gives_count(step)) {
      strand = program_.strands[step.memory] = step.memory;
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
  std::map<std::set<Variable>, Variable> meetings_;
  std::vector<Step> steps_;
};

}  // namespace

void trace_strands(Block& block, Program& program) {
  const auto counts = std::ranges::count_if(block.steps, gives_count);
  if (counts == 0) return;
  block.most_strands = counts > kManyCounts ? 1 : kMostStrands;
  Tracer tracer(program);
  for (Step& step : block.steps) tracer.add(std::move(step));
  block.steps = tracer.take();
}

}  // namespace ingot::onnx

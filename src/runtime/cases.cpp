#include "runtime/cases.h"

#include <algorithm>

#include "runtime/engine_state.h"
#include "runtime/judge.h"
#include "runtime/tensors.h"

namespace ingot::runtime {
namespace {

constexpr size_t kMostCases = 4;

}  // namespace

Case make_case(const Engine& reference, std::vector<Tensor> inputs, const Case* similar) {
  Case sample{std::move(inputs)};
  sample.expected = reference.run(sample.inputs);
  const bool is_alike = similar && shapes_of(sample.inputs) == shapes_of(similar->inputs);
  sample.parts =
      is_alike ? similar->parts : parts_of_outputs(*reference.state()->importer(), sample.inputs);
  return sample;
}

double error_on(const Engine& engine, const Case& sample) {
  const std::vector<Tensor> got = engine.run(sample.inputs);
  double error = 0;
  for (const Deviation& deviation :
       judge_outputs(engine.state()->settings().judge, engine.outputs(), got, sample.expected,
                     sample.parts)) {
    error = std::max(error, deviation.score(Precision::Fp16));
  }
  return error;
}

std::vector<Case> hardest_cases(const Engine& engine, const Engine& reference,
                                const Samples& samples) {
  std::vector<Case> cases;
  for (size_t i = 0; i < samples.count; ++i) {
    Case sample = make_case(reference, samples.at(i), cases.empty() ? nullptr : cases.data());
    sample.error = error_on(engine, sample);
    cases.push_back(std::move(sample));
    std::ranges::stable_sort(cases, std::greater(), &Case::error);
    cases.resize(std::min(cases.size(), kMostCases));
  }
  return cases;
}

std::optional<double> error_within(double limit, const Engine& engine,
                                   std::span<const Case> cases) {
  double error = 0;
  for (const Case& sample : cases) {
    error = std::max(error, error_on(engine, sample));
    if (error > limit) return std::nullopt;
  }
  return error;
}

}  // namespace ingot::runtime

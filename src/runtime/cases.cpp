#include "runtime/cases.h"

#include <algorithm>

#include "runtime/compare.h"
#include "runtime/engine_state.h"
#include "runtime/tensors.h"

namespace ingot::runtime {
namespace {

constexpr size_t kMostCases = 4;

double error_on(const Engine& engine, const Case& sample) {
  const std::vector<Tensor> got = engine.run(sample.inputs);
  double error = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    error = std::max(error,
                     compare(got[i], sample.expected[i], sample.parts[i]).score(Precision::Fp16));
  }
  return error;
}

}  // namespace

std::vector<Case> hardest_cases(const Engine& engine, const Engine& reference,
                                const Samples& samples) {
  std::vector<Case> cases;
  for (size_t i = 0; i < samples.count; ++i) {
    Case sample{samples.at(i)};
    sample.expected = reference.run(sample.inputs);
    const bool is_alike = i > 0 && shapes_of(sample.inputs) == shapes_of(cases[0].inputs);
    sample.parts =
        is_alike ? cases[0].parts : parts_of_outputs(*reference.state()->importer(), sample.inputs);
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

#pragma once

#include <ingot/engine.h>

#include <functional>

/// Judging an engine on samples, against an engine of the same model in FP32.
namespace ingot::runtime {

/// The tolerance is a promise about other inputs too, so the samples' error must stay below it.
constexpr double kToleranceMargin = 0.8;

struct Samples {
  size_t count = 0;
  std::function<std::vector<Tensor>(size_t)> at;
};

/// A sample, with what FP32 gives for it.
struct Case {
  std::vector<Tensor> inputs;
  std::vector<Tensor> expected;
  std::vector<std::optional<Tensor>> parts;
  double error = 0;
};

/// `similar` is any earlier case, or null.
Case make_case(const Engine& reference, std::vector<Tensor> inputs, const Case* similar);

/// The largest error of any output.
double error_on(const Engine& engine, const Case& sample);

/// The few samples on which the engine does worst, the worst first.
std::vector<Case> hardest_cases(const Engine& engine, const Engine& reference,
                                const Samples& samples);

/// The largest error of any output, or nothing once one exceeds the limit.
std::optional<double> error_within(double limit, const Engine& engine, std::span<const Case> cases);

}  // namespace ingot::runtime

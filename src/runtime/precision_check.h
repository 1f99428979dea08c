#pragma once

#include "runtime/cases.h"
#include "runtime/engine_state.h"

namespace ingot::runtime {

/// An engine of the model with those settings, whose weights are stored at the width they run at.
/// It has no plan yet.
std::shared_ptr<EngineState> make_engine(const std::shared_ptr<const onnx::Importer>& source,
                                         const Settings& settings, const Placement& placement);

/// As `make_engine`, but untuned, for judging a choice of types.
Engine trial_engine(onnx::Model model, Settings settings, const Placement& placement);

/// Where a check can run: a device that is absent or lacks 16-bit types is simulated on the CPU.
Placement place_check(const Placement& own);

/// Adds to the FP32 layers until the cases' error is within the limit.
void widen_to_pass(const std::shared_ptr<const onnx::Importer>& source, Settings& settings,
                   const Placement& placement, std::span<const Case> cases, double limit);

/// Says which layers had to become FP32, if any did.
void announce_widening(const Settings& settings);

/// Compares a narrow engine with its `source` model in FP32. Gives it back, with its error noted,
/// if it meets its tolerance, and otherwise one in which as few layers as could be found are wide.
std::shared_ptr<EngineState> check_precision(const std::shared_ptr<const onnx::Importer>& source,
                                             std::shared_ptr<EngineState> engine,
                                             const Samples& samples);

}  // namespace ingot::runtime

#pragma once

#include "runtime/cases.h"
#include "runtime/engine_state.h"

namespace ingot::runtime {

/// An engine of the model with those settings, whose weights are stored at the width they run at.
/// It has no plan yet.
std::shared_ptr<EngineState> make_engine(const std::shared_ptr<const onnx::Importer>& source,
                                         const Settings& settings, const Placement& placement);

/// Compares a narrow engine with its `source` model in FP32. Gives it back, with its error noted,
/// if it meets its tolerance, and otherwise one in which as few layers as could be found are wide.
std::shared_ptr<EngineState> check_precision(const std::shared_ptr<const onnx::Importer>& source,
                                             std::shared_ptr<EngineState> engine,
                                             const Samples& samples);

}  // namespace ingot::runtime

#pragma once

#include <unordered_set>

#include "onnx/program.h"

namespace ingot::onnx {

/// Fills in `size_inputs` and `computes_size` of sorted steps. `sizes` has the variables known to
/// end up as sizes, those that the steps' subgraphs use among them, and grows.
///
/// This only saves waits: a stage reads the integers that sizes are computed from, all at once, and
/// not each size when an operator gets to it.
void trace_sizes(std::vector<Step>& steps, std::unordered_set<Variable>& sizes);

/// Whether x is as small as axes, bounds and shapes are.
bool is_parameter(const ir::Value& x);

}  // namespace ingot::onnx

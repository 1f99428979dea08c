#pragma once

#include "runtime/compare.h"
#include "runtime/settings.h"

/// Holding all outputs of a call against those of FP32, in the way that `--judge` asks.
namespace ingot::runtime {

/// The positions of the outputs in which a detector gives a class and a box for each query.
struct QueryOutputs {
  size_t logits = 0;  // [batch, queries, classes], of which the last stands for no object.
  size_t boxes = 0;   // [batch, queries, 4]: the centre and the size.
};

std::optional<QueryOutputs> find_query_outputs(std::span<const TensorInfo> outputs);

/// Throws OptionError if the settings' outputs cannot be judged as they ask.
void check_judge(const Settings& settings);

/// The deviation of each output. `parts` are as `parts_of_outputs` gives them. A detector's logits
/// and boxes both get the error of its detections, if those are what is judged.
std::vector<Deviation> judge_outputs(std::optional<Judge> judge,
                                     std::span<const TensorInfo> outputs,
                                     std::span<const Tensor> got, std::span<const Tensor> want,
                                     std::span<const std::optional<Tensor>> parts);

}  // namespace ingot::runtime

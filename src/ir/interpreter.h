#pragma once

#include "ir/graph.h"

/// The plain, slow definition of the primitives: the tests' oracle, and the folder of constants.
namespace ingot::ir {

/// One node on the values of its operands. Throws InputError for an index out of range.
Tensor interpret(const Node& node, std::span<const Tensor> operands, Bindings bindings = {});

std::vector<Tensor> interpret(const Graph& graph, std::span<const Tensor> inputs,
                              Bindings bindings = {});

}  // namespace ingot::ir

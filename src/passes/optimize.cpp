#include "passes/passes.h"

namespace ingot::passes {

ir::Graph optimize(const ir::Graph& graph, const plan::Target& /*target*/) { return graph; }

}  // namespace ingot::passes

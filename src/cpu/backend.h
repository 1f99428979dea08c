#pragma once

#include "plan/backend.h"

namespace ingot::cpu {

/// Its streams finish each call before they return. Without `options.evaluate`, every constant in a
/// schedule must be a Constant node.
std::shared_ptr<plan::Backend> make_backend(plan::BackendOptions options);

/// Whether the processor has instructions for BF16 products.
bool multiplies_bf16();
/// The fastest type for a node that may be as narrow as `allowed`. A back end takes any type, but
/// is slower in the others than in F32.
DType fastest_type(const ir::Node& node, DType allowed);

}  // namespace ingot::cpu

#pragma once

#include "plan/backend.h"

namespace ingot::cpu {

/// Its streams finish each call before they return. Without `options.evaluate`, every constant in a
/// schedule must be a Constant node.
std::shared_ptr<plan::Backend> make_backend(plan::BackendOptions options);

}  // namespace ingot::cpu

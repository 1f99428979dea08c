#pragma once

#include <ingot/engine.h>

#include "plan/backend.h"

namespace ingot::runtime {

/// Parses "cpu", "cuda" or "cuda:N". Throws OptionError.
Device parse_device(std::string_view name);

/// As `parse_device`, but also takes "auto".
Device choose_device(std::string_view name);

std::shared_ptr<plan::Backend> make_backend(Device device, plan::BackendOptions options);

/// Uninitialised memory on the back end's device.
Tensor allocate(plan::Backend& backend, DType dtype, Shape shape);
/// Copies between any of the host and the stream's device, and waits.
void copy(plan::Stream& stream, const Tensor& to, const Tensor& from);

/// What a GPU needs besides Ingot, such as "driver", each with its version or why it is missing.
std::vector<std::pair<std::string, std::string>> gpu_software();

/// Whether an environment variable is 1.
bool is_switched_on(const char* variable);

}  // namespace ingot::runtime

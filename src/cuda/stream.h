#pragma once

#include "cuda/driver.h"
#include "cuda/hardware.h"
#include "plan/backend.h"

namespace ingot::cuda {

std::unique_ptr<plan::Stream> make_stream(const Context& context, const Hardware& hardware,
                                          const plan::BackendOptions& options,
                                          std::optional<uintptr_t> native);

}  // namespace ingot::cuda

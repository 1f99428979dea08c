#pragma once

#include "cuda/executable.h"

namespace ingot::cuda {

/// Chooses and loads a kernel for each group. Choices come from the cache, or else from timing the
/// best-rated candidates, or, at level 0 or without a GPU, from the rating alone.
std::shared_ptr<const Executable> build_executable(plan::Schedule schedule, ir::Bindings hints,
                                                   const std::optional<Context>& context,
                                                   const Hardware& hardware,
                                                   const plan::BackendOptions& options,
                                                   Store& store);

}  // namespace ingot::cuda

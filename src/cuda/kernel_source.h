#pragma once

#include <vector>

namespace ingot::cuda {

/// The files of src/cuda/kernels, which the build embeds.
struct KernelSources {
  std::vector<const char*> names;
  std::vector<const char*> texts;
};

const KernelSources& kernel_sources();

}  // namespace ingot::cuda

#pragma once

#include "plan/backend.h"

namespace ingot::cuda {

struct Gpu {
  int index = 0;
  std::string name;
  int architecture = 0;  // Such as 90.
  size_t memory_bytes = 0;
  std::string problem;  // Why it cannot be used, or empty.
};

struct Survey {
  std::vector<Gpu> gpus;
  std::string problem;  // Why there are none, such as a missing driver.
};

/// Never throws for want of a driver or a GPU.
Survey survey();

/// CUDA releases, such as 13000. Each throws DeviceError, which says why, if its library is
/// unusable.
int driver_version();
int nvrtc_version();

/// Throws DeviceError if the GPU cannot be used. With `options.target` set it needs none, and can
/// then only compile.
std::shared_ptr<plan::Backend> make_backend(plan::BackendOptions options);

}  // namespace ingot::cuda

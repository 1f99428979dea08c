#pragma once

#include <string>

namespace ingot::cuda {

/// What kernel generation knows of a GPU, and the switches that the environment sets.
struct Hardware {
  int architecture = 90;
  int multiprocessors = 132;
  int shared_bytes = 227 * 1024;  // The most that one block can have.
  bool tf32 = false;

  bool hopper_kernels = true;    // INGOT_CUDA_PORTABLE=1 turns this off.
  bool dependent_launch = true;  // INGOT_CUDA_SERIAL=1 turns this off.
  bool bounded_waits = false;    // INGOT_CUDA_BOUNDED_WAITS=1: a stuck barrier traps.

  /// A typical card of that architecture.
  static Hardware typical(int architecture);
  /// From a name such as "sm_90". Throws OptionError.
  static Hardware named(const std::string& target);
  static Hardware of_device(int index);
};

}  // namespace ingot::cuda

#include "cuda/hardware.h"

#include <ingot/error.h>

#include <cstdlib>

#include "cuda/driver.h"

namespace ingot::cuda {
namespace {

bool is_set(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && std::string_view(value) == "1";
}

}  // namespace

Hardware Hardware::typical(int architecture) {
  Hardware hardware;
  hardware.architecture = architecture;
  if (architecture / 10 != 9 && architecture / 10 != 10) {
    hardware.multiprocessors = architecture == 80 ? 108 : architecture == 87 ? 16 : 80;
    hardware.shared_bytes = (architecture == 80 || architecture == 87 ? 163 : 99) * 1024;
  }
  hardware.hopper_kernels = architecture == 90 && !is_set("INGOT_CUDA_PORTABLE");
  hardware.dependent_launch = architecture >= 90 && !is_set("INGOT_CUDA_SERIAL");
  hardware.bounded_waits = is_set("INGOT_CUDA_BOUNDED_WAITS");
  return hardware;
}

Hardware Hardware::named(const std::string& target) {
  std::string known;
  for (const int architecture : {80, 86, 87, 89, 90, 100, 103, 110, 120, 121}) {
    const std::string name = "sm_" + std::to_string(architecture);
    if (target == name) return typical(architecture);
    known += " " + name;
  }
  throw OptionError("the target '" + target + "' is not one of" + known);
}

Hardware Hardware::of_device(int index) {
  Hardware hardware =
      typical(10 * attribute_of(index, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
              attribute_of(index, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
  hardware.multiprocessors = attribute_of(index, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  hardware.shared_bytes =
      attribute_of(index, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  return hardware;
}

}  // namespace ingot::cuda

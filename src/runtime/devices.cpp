#include "runtime/devices.h"

#include <ingot/error.h>
#include <unistd.h>

#include <charconv>
#include <cstring>

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "runtime/tensors.h"
#include "support/log.h"

namespace ingot {

std::string name_of(Device device) {
  return device.kind == Device::Kind::Cpu ? "cpu" : fmt::format("cuda:{}", device.index);
}

std::vector<DeviceInfo> devices() {
  const auto memory = static_cast<size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  std::vector<DeviceInfo> found = {{Device(), cpu::make_backend({})->name(), memory}};
  const cuda::Survey survey = cuda::survey();
  for (const cuda::Gpu& gpu : survey.gpus) {
    found.push_back({{Device::Kind::Cuda, gpu.index},
                     fmt::format("{} (sm_{})", gpu.name, gpu.architecture),
                     gpu.memory_bytes,
                     gpu.problem});
  }
  if (survey.gpus.empty()) {
    found.push_back({.device = {Device::Kind::Cuda},
                     .problem = survey.problem.empty() ? "there is no GPU" : survey.problem});
  }
  return found;
}

std::string_view version() { return INGOT_VERSION; }

namespace runtime {

Device parse_device(std::string_view name) {
  if (name == "cpu") return {};
  Device device{Device::Kind::Cuda};
  if (name == "cuda") return device;
  if (constexpr std::string_view prefix = "cuda:"; name.starts_with(prefix)) {
    const auto [end, error] =
        std::from_chars(name.begin() + prefix.size(), name.end(), device.index);
    if (error == std::errc() && end == name.end() && device.index >= 0) return device;
  }
  throw OptionError(fmt::format("the device '{}' is none of auto, cpu, cuda and cuda:N", name));
}

Device choose_device(std::string_view name) {
  if (name == "auto") {
    for (const cuda::Gpu& gpu : cuda::survey().gpus) {
      if (gpu.problem.empty()) return {Device::Kind::Cuda, gpu.index};
      log::warning("cuda:{} ({}) cannot be used: {}", gpu.index, gpu.name, gpu.problem);
    }
    return {};
  }
  return parse_device(name);
}

std::shared_ptr<plan::Backend> make_backend(Device device, plan::BackendOptions options) {
  options.device_index = device.index;
  return device.kind == Device::Kind::Cpu ? cpu::make_backend(std::move(options))
                                          : cuda::make_backend(std::move(options));
}

Tensor allocate(plan::Backend& backend, DType dtype, Shape shape) {
  const auto memory = backend.allocate(std::max<size_t>(checked_bytes(dtype, shape), 1));
  return {dtype, std::move(shape), memory.get(), backend.device(), memory};
}

void copy(plan::Stream& stream, const Tensor& to, const Tensor& from) {
  const size_t bytes = from.bytes();
  if (bytes == 0) return;
  if (to.device() == Device() && from.device() == Device()) {
    std::memcpy(to.data(), from.data(), bytes);
  } else if (to.device() == Device()) {
    stream.download(to.data(), from.data(), bytes);
  } else {
    stream.upload(to.data(), from.data(), bytes);
  }
  stream.wait();
}

std::vector<std::pair<std::string, std::string>> gpu_software() {
  const auto release = [](int (*find_version)()) -> std::string {
    try {
      const int version = find_version();
      return fmt::format("CUDA {}.{}", version / 1000, version % 1000 / 10);
    } catch (const DeviceError& error) {
      return fmt::format("not usable: {}", error.what());
    }
  };
  return {{"driver", release(cuda::driver_version)}, {"nvrtc", release(cuda::nvrtc_version)}};
}

bool is_switched_on(const char* variable) {
  const char* value = std::getenv(variable);
  return value && std::string_view(value) == "1";
}

}  // namespace runtime
}  // namespace ingot

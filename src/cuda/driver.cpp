#include "cuda/driver.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "cuda/library.h"

namespace ingot::cuda {
namespace {

std::string describe(const Driver& api, CUresult result) {
  const char* text = "unknown error";
  api.cuGetErrorString(result, &text);
  return text != nullptr ? text : "unknown error";
}

Driver open_driver() {
  const Library library("libcuda.so.1", "a GPU needs NVIDIA's driver, release 580 or later");
  Driver api;
  // First, since an old driver also lacks some of the functions.
  int version = 0;
  library.find(api.cuDriverGetVersion, "cuDriverGetVersion");
  api.cuDriverGetVersion(&version);
  if (version < 13000) {
    throw DeviceError(
        fmt::format("the NVIDIA driver serves CUDA {}.{}, and CUDA 13 needs release 580 or later",
                    version / 1000, version % 1000 / 10));
  }
  // The names are macros for the versioned symbols, so they expand once before they are quoted.
#define INGOT_QUOTE(name) #name
#define INGOT_FIND(name) library.find(api.name, INGOT_QUOTE(name));
  INGOT_DRIVER_FUNCTIONS(INGOT_FIND)
#undef INGOT_FIND
#undef INGOT_QUOTE
  if (const CUresult result = api.cuInit(0); result != CUDA_SUCCESS) {
    throw DeviceError("the NVIDIA driver did not start: " + describe(api, result));
  }
  return api;
}

}  // namespace

const Driver& driver() {
  static const Driver api = open_driver();
  return api;
}

void check(CUresult result, std::string_view action) {
  if (result == CUDA_SUCCESS) return;
  const std::string message =
      fmt::format("CUDA failed to {}: {}", action, describe(driver(), result));
  if (result == CUDA_ERROR_OUT_OF_MEMORY) throw OutOfMemory(message);
  throw DeviceError(message);
}

int attribute_of(int device_index, CUdevice_attribute attribute) {
  int value = 0;
  check(driver().cuDeviceGetAttribute(&value, attribute, device_index), "query the GPU");
  return value;
}

Context::Context(int device_index) {
  check(driver().cuDevicePrimaryCtxRetain(&handle_, device_index), "open the GPU");
}

std::shared_ptr<void> Context::allocate(size_t bytes) const {
  const Scope scope(*this);
  CUdeviceptr address = 0;
  check(driver().cuMemAlloc(&address, std::max<size_t>(bytes, 1)),
        fmt::format("allocate {} bytes", bytes));
  return own<void>(std::bit_cast<void*>(address),
                   [](void* memory) { return driver().cuMemFree(device_address(memory)); });
}

std::shared_ptr<void> Context::allocate_host(size_t bytes) const {
  const Scope scope(*this);
  void* memory = nullptr;
  check(driver().cuMemHostAlloc(&memory, std::max<size_t>(bytes, 1),
                                CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP),
        fmt::format("allocate {} page-locked bytes", bytes));
  return own(memory, driver().cuMemFreeHost);
}

void* Context::mapped_address(const void* host) const {
  const Scope scope(*this);
  return pointer_attribute<void*>(host, CU_POINTER_ATTRIBUTE_DEVICE_POINTER);
}

std::shared_ptr<void> Context::allocate_copy(const void* host, size_t bytes) const {
  constexpr size_t kWidestVector = 64;
  const Scope scope(*this);
  const size_t padding = -bytes % kWidestVector;
  std::shared_ptr<void> memory = allocate(bytes + padding);
  copy_async(memory.get(), host, bytes, CU_STREAM_PER_THREAD);
  if (padding > 0) {
    check(driver().cuMemsetD8Async(device_address(memory.get()) + bytes, 0, padding,
                                   CU_STREAM_PER_THREAD),
          "clear memory");
  }
  check(driver().cuStreamSynchronize(CU_STREAM_PER_THREAD), "upload weights");
  return memory;
}

std::shared_ptr<CUstream_st> Context::create_stream() const {
  const Scope scope(*this);
  CUstream stream = nullptr;
  check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "create a stream");
  return own(stream, driver().cuStreamDestroy);
}

std::shared_ptr<CUevent_st> Context::create_event(CUevent_flags flags) const {
  const Scope scope(*this);
  CUevent event = nullptr;
  check(driver().cuEventCreate(&event, flags), "create an event");
  return own(event, driver().cuEventDestroy);
}

void copy_async(void* to, const void* from, size_t bytes, CUstream stream) {
  if (bytes == 0) return;
  check(driver().cuMemcpyAsync(device_address(to), device_address(from), bytes, stream),
        "copy memory");
}

}  // namespace ingot::cuda

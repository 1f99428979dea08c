// A stand-in for NVIDIA's driver, whose device memory is the host's and whose kernels do nothing.
// Variables that start with MOCK_CUDA_ describe its GPUs.

#include <cuda.h>

#include <atomic>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

namespace {

int setting(const char* variable, int usual) {
  const char* value = std::getenv(variable);
  return value != nullptr ? std::atoi(value) : usual;
}

size_t capacity() { return static_cast<size_t>(setting("MOCK_CUDA_MEGABYTES", 1024)) << 20; }

class Allocations {
 public:
  CUresult add(void*& memory, size_t bytes) {
    const std::scoped_lock lock(mutex_);
    if (used_ + bytes > capacity()) return CUDA_ERROR_OUT_OF_MEMORY;
    memory = std::memset(std::aligned_alloc(256, (bytes + 255) / 256 * 256), 0, bytes);
    sizes_[std::bit_cast<uintptr_t>(memory)] = bytes;
    used_ += bytes;
    return CUDA_SUCCESS;
  }

  CUresult remove(void* memory) {
    const std::scoped_lock lock(mutex_);
    used_ -= sizes_.extract(std::bit_cast<uintptr_t>(memory)).mapped();
    std::free(memory);
    return CUDA_SUCCESS;
  }

  bool holds(uintptr_t address) {
    const std::scoped_lock lock(mutex_);
    auto found = sizes_.upper_bound(address);
    if (found == sizes_.begin()) return false;
    --found;
    return address < found->first + found->second;
  }

 private:
  std::mutex mutex_;
  std::map<uintptr_t, size_t> sizes_;
  size_t used_ = 0;
};

Allocations& device_memory() {
  static auto* allocations = new Allocations;
  return *allocations;
}

Allocations& locked_memory() {
  static auto* allocations = new Allocations;
  return *allocations;
}

std::atomic<int> transfers = 0;
std::atomic<int> launches = 0;

}  // namespace

extern "C" {

int mock_transfers() { return transfers; }

CUresult cuInit(unsigned /*flags*/) { return static_cast<CUresult>(setting("MOCK_CUDA_ERROR", 0)); }

CUresult cuDriverGetVersion(int* version) {
  *version = setting("MOCK_CUDA_VERSION", 13000);
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "a mock error";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = setting("MOCK_CUDA_GPUS", 1);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice /*device*/) {
  std::snprintf(name, size, "Mock GPU");
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice /*device*/) {
  *bytes = capacity();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  const int architecture = setting("MOCK_CUDA_ARCHITECTURE", 90);
  std::map<CUdevice_attribute, int> values = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, architecture / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, architecture % 10},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 132},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 227 * 1024},
      {CU_DEVICE_ATTRIBUTE_INTEGRATED, setting("MOCK_CUDA_INTEGRATED", 0)}};
  *value = values[attribute];
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  void* memory = nullptr;
  const CUresult result = device_memory().add(memory, bytes);
  *address = std::bit_cast<CUdeviceptr>(memory);
  return result;
}

CUresult cuMemFree(CUdeviceptr address) {
  return device_memory().remove(std::bit_cast<void*>(address));
}

CUresult cuMemHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  return locked_memory().add(*memory, bytes);
}

CUresult cuMemFreeHost(void* memory) { return locked_memory().remove(memory); }

// NOLINTNEXTLINE(readability-non-const-parameter)
CUresult cuPointerGetAttributes(unsigned /*count*/, CUpointer_attribute* which, void** values,
                                CUdeviceptr address) {
  if (!device_memory().holds(address) && !locked_memory().holds(address)) return CUDA_SUCCESS;
  if (which[0] == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
    std::memcpy(values[0], &address, sizeof address);
  } else {
    *static_cast<unsigned*>(values[0]) = CU_MEMORYTYPE_HOST;
  }
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  *event = std::bit_cast<CUevent>(&launches);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* /*config*/, CUfunction /*kernel*/,
                          void** /*arguments*/, void** /*extra*/) {
  ++launches;
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream /*stream*/) {
  return launches > setting("MOCK_CUDA_SOUND_LAUNCHES", INT32_MAX) ? CUDA_ERROR_ILLEGAL_ADDRESS
                                                                   : CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream /*stream*/) {
  std::memcpy(std::bit_cast<void*>(to), std::bit_cast<void*>(from), bytes);
  ++transfers;
  return CUDA_SUCCESS;
}
}

#pragma once

#include <cuda.h>

#include <memory>
#include <string>
#include <string_view>

/// The CUDA driver, opened on first use so that the library also loads where there is none.
namespace ingot::cuda {

// clang-format off
#define INGOT_DRIVER_FUNCTIONS(X)                                                                \
  X(cuInit) X(cuDriverGetVersion) X(cuGetErrorString) X(cuDeviceGetCount)                        \
  X(cuDeviceGetName) X(cuDeviceGetAttribute) X(cuDeviceTotalMem) X(cuDevicePrimaryCtxRetain)     \
  X(cuCtxPushCurrent) X(cuCtxPopCurrent) X(cuMemAlloc) X(cuMemFree) X(cuMemHostAlloc)            \
  X(cuMemFreeHost) X(cuMemcpyAsync) X(cuMemsetD8Async) X(cuPointerGetAttributes)                  \
  X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamSynchronize) X(cuStreamIsCapturing)             \
  X(cuEventCreate) X(cuEventDestroy) X(cuEventRecord) X(cuEventSynchronize)                      \
  X(cuEventElapsedTime) X(cuModuleLoadData) X(cuModuleUnload) X(cuModuleGetFunction)             \
  X(cuFuncSetAttribute) X(cuFuncGetAttribute) X(cuLaunchKernelEx) X(cuTensorMapEncodeTiled)      \
  X(cuTensorMapEncodeIm2col) X(cuGraphCreate) X(cuGraphDestroy) X(cuGraphAddKernelNode)          \
  X(cuGraphAddDependencies) X(cuGraphInstantiateWithFlags) X(cuGraphExecDestroy)                 \
  X(cuGraphExecKernelNodeSetParams) X(cuGraphLaunch)
// clang-format on

struct Driver {
#define INGOT_DECLARE(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  INGOT_DRIVER_FUNCTIONS(INGOT_DECLARE)
#undef INGOT_DECLARE
};

/// Throws DeviceError, which says why, if there is no usable driver.
const Driver& driver();

/// Throws DeviceError, or OutOfMemory, unless the result is success.
void check(CUresult result, std::string_view action);

int attribute_of(int device_index, CUdevice_attribute attribute);

/// Zero for pageable memory. Asking for a single attribute would fail there, which fills the
/// report of anyone who runs compute-sanitizer.
template <class T>
T pointer_attribute(const void* pointer, CUpointer_attribute which) {
  T value{};
  void* place = static_cast<void*>(&value);
  driver().cuPointerGetAttributes(1, &which, &place, reinterpret_cast<CUdeviceptr>(pointer));
  return value;
}

/// A device's primary context, which other libraries in the process share. It is never released.
class Context {
 public:
  explicit Context(int device_index);

  /// Makes the context current on this thread while it lives.
  class Scope {
   public:
    explicit Scope(const Context& context) { api_.cuCtxPushCurrent(context.handle_); }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      CUcontext popped = nullptr;
      api_.cuCtxPopCurrent(&popped);
    }

   private:
    const Driver& api_ = driver();
  };

  std::shared_ptr<void> allocate(size_t bytes) const;
  /// Page-locked, and at the same address for kernels.
  std::shared_ptr<void> allocate_host(size_t bytes) const;
  /// Where kernels find page-locked host memory. Null for pageable memory.
  void* mapped_address(const void* host) const;
  /// A copy of host memory, followed by zeros up to a whole vector.
  std::shared_ptr<void> allocate_copy(const void* host, size_t bytes) const;

  std::shared_ptr<CUstream_st> create_stream() const;
  std::shared_ptr<CUevent_st> create_event(CUevent_flags flags) const;

  /// Takes over a driver object, to be destroyed within this context.
  template <class T>
  std::shared_ptr<T> own(T* handle, CUresult (*destroy)(T*)) const {
    return {handle, [context = *this, destroy](T* owned) {
              const Scope scope(context);
              destroy(owned);
            }};
  }

 private:
  CUcontext handle_ = nullptr;
};

inline CUdeviceptr device_address(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

void copy_async(void* to, const void* from, size_t bytes, CUstream stream);

}  // namespace ingot::cuda

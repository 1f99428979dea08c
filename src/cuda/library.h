#pragma once

#include <dlfcn.h>
#include <ingot/error.h>

#include <string>

namespace ingot::cuda {

/// A shared library that stays open for the life of the process.
class Library {
 public:
  /// `remedy` ends the message of the DeviceError that tells of a missing library.
  Library(const char* file, const std::string& remedy) : handle_(dlopen(file, RTLD_NOW)) {
    if (handle_ == nullptr) throw DeviceError(std::string(dlerror()) + "; " + remedy);
  }

  template <class Function>
  void find(Function& function, const char* name) const {
    function = reinterpret_cast<Function>(dlsym(handle_, name));
    if (function == nullptr) throw DeviceError(std::string(dlerror()) + "; CUDA 13 is needed");
  }

 private:
  void* handle_;
};

}  // namespace ingot::cuda

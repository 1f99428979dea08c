#include "cuda/jit.h"

#include <fmt/format.h>
#include <nvrtc.h>

#include <array>
#include <memory>

#include "cuda/backend.h"
#include "cuda/kernel_source.h"
#include "cuda/library.h"
#include "support/hash.h"
#include "support/log.h"

namespace ingot::cuda {
namespace {

struct Nvrtc {
  Nvrtc() {
    const Library library("libnvrtc.so.13",
                          "compiling GPU kernels needs NVRTC 13: install the wheel's [cuda] extra, "
                          "or put it on the library path");
    library.find(version, "nvrtcVersion");
    library.find(create, "nvrtcCreateProgram");
    library.find(destroy, "nvrtcDestroyProgram");
    library.find(compile, "nvrtcCompileProgram");
    library.find(log_size, "nvrtcGetProgramLogSize");
    library.find(log, "nvrtcGetProgramLog");
    library.find(cubin_size, "nvrtcGetCUBINSize");
    library.find(cubin, "nvrtcGetCUBIN");
  }

  decltype(&nvrtcVersion) version = nullptr;
  decltype(&nvrtcCreateProgram) create = nullptr;
  decltype(&nvrtcDestroyProgram) destroy = nullptr;
  decltype(&nvrtcCompileProgram) compile = nullptr;
  decltype(&nvrtcGetProgramLogSize) log_size = nullptr;
  decltype(&nvrtcGetProgramLog) log = nullptr;
  decltype(&nvrtcGetCUBINSize) cubin_size = nullptr;
  decltype(&nvrtcGetCUBIN) cubin = nullptr;
};

uint64_t hash_of_headers() {
  uint64_t hash = 0;
  for (const char* text : kernel_sources().texts) hash = hash_text(text, hash);
  return hash;
}

}  // namespace

int nvrtc_version() {
  int major = 0;
  int minor = 0;
  Nvrtc().version(&major, &minor);
  return 1000 * major + 10 * minor;
}

std::string cubin_key(const std::string& source, int architecture) {
  static const uint64_t headers = hash_of_headers();
  return fmt::format("cubin-sm_{}-{:016x}", architecture, hash_text(source, headers));
}

Compiled compile_source(const std::string& source, int architecture) {
  static const Nvrtc nvrtc;
  nvrtcProgram program = nullptr;
  const auto& [names, texts] = kernel_sources();
  if (nvrtc.create(&program, source.c_str(), "kernel.cu", static_cast<int>(names.size()),
                   texts.data(), names.data()) != NVRTC_SUCCESS) {
    throw DeviceError("NVRTC could not create a program");
  }
  const std::unique_ptr<nvrtcProgram, decltype(nvrtc.destroy)> owner(&program, nvrtc.destroy);

  const std::string target =
      fmt::format("-arch=sm_{}{}", architecture, architecture == 90 ? "a" : "");
  const std::array options = {target.c_str(), "-std=c++20", "-default-device",   "-minimal",
                              "--no-cache",   "-w",         "--ptxas-options=-v"};
  const nvrtcResult result = nvrtc.compile(program, options.size(), options.data());

  Compiled compiled;
  size_t size = 0;
  nvrtc.log_size(program, &size);
  compiled.report.resize(size);
  nvrtc.log(program, compiled.report.data());
  std::erase(compiled.report, '\0');
  if (result != NVRTC_SUCCESS) {
    log::debug("the kernel that failed:\n{}", source);
    throw DeviceError(
        fmt::format("a kernel did not compile for sm_{}: {}", architecture, compiled.report));
  }
  nvrtc.cubin_size(program, &size);
  compiled.cubin.resize(size);
  nvrtc.cubin(program, compiled.cubin.data());
  return compiled;
}

}  // namespace ingot::cuda

#pragma once

#include <mutex>
#include <unordered_map>

#include "cuda/driver.h"
#include "cuda/hardware.h"
#include "cuda/kernel.h"
#include "plan/backend.h"

namespace ingot::cuda {

struct Module {
  std::shared_ptr<CUmod_st> handle;
  CUfunction function = nullptr;
};

/// A kernel with its code and its constants on the GPU.
struct LoadedKernel {
  Kernel kernel;
  std::shared_ptr<const Module> module;
  std::unordered_map<uint64_t, std::shared_ptr<void>> constants;  // By fingerprint.
};

/// Compiles kernels and uploads constants, on all cores, and shares both for as long as any kernel
/// uses them. One thread uses it at a time.
class Store {
 public:
  /// Without a context it can only compile.
  Store(std::optional<Context> context, const Hardware& hardware, plan::BackendOptions options)
      : context_(context), hardware_(hardware), options_(std::move(options)) {}

  /// Puts the cubins in the cache, and marks them for the engine file if `keep` is set.
  std::vector<LoadedKernel> load(std::vector<Kernel> kernels, const plan::Schedule& schedule,
                                 bool keep);
  size_t weight_bytes() const;

 private:
  struct Constant {
    std::weak_ptr<void> memory;
    size_t bytes = 0;
  };

  using Tasks = std::vector<std::function<void()>>;

  void add_code_tasks(std::vector<LoadedKernel>& kernels, bool keep, Tasks& tasks);
  void add_constant_tasks(const Context& context, std::vector<LoadedKernel>& kernels,
                          const plan::Schedule& schedule, Tasks& tasks);
  std::string cubin_of(const std::string& key, const std::string& source, bool keep) const;
  std::shared_ptr<const Module> load_module(const Context& context, const Kernel& kernel,
                                            const std::string& cubin) const;

  std::optional<Context> context_;
  Hardware hardware_;
  plan::BackendOptions options_;
  std::unordered_map<std::string, std::weak_ptr<const Module>> modules_;
  std::unordered_map<uint64_t, Constant> constants_;
};

/// The constant that an address refers to, if any.
ir::Value constant_at(const Address& address, const plan::Schedule& schedule);

}  // namespace ingot::cuda

#include "cuda/store.h"

#include <algorithm>

#include "cuda/jit.h"
#include "support/thread_pool.h"

namespace ingot::cuda {

ir::Value constant_at(const Address& address, const plan::Schedule& schedule) {
  return address.buffer >= 0 ? schedule.buffers[address.buffer].constant : address.constant;
}

std::string Store::cubin_of(const std::string& key, const std::string& source, bool keep) const {
  std::optional<std::string> cubin = options_.cache ? options_.cache->find(key) : std::nullopt;
  const bool is_new = !cubin;
  if (!cubin) cubin = compile_source(source, hardware_.architecture).cubin;
  if (options_.cache && (is_new || keep)) options_.cache->insert(key, *cubin, keep);
  return *cubin;
}

std::shared_ptr<const Module> Store::load_module(const Context& context, const Kernel& kernel,
                                                 const std::string& cubin) const {
  const Context::Scope scope(context);
  CUmodule handle = nullptr;
  check(driver().cuModuleLoadData(&handle, cubin.data()), "load a kernel");
  Module module{context.own(handle, driver().cuModuleUnload)};
  check(driver().cuModuleGetFunction(&module.function, handle, "kernel"), "find a kernel");
  int static_bytes = 0;
  check(driver().cuFuncGetAttribute(&static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
                                    module.function),
        "query a kernel");
  check(
      driver().cuFuncSetAttribute(module.function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                  hardware_.shared_bytes - static_bytes),
      "size a kernel's shared memory");
  // Kernels can only overlap on an SM if they divide its memory in the same way. Long ones gain
  // more from a large cache.
  if (hardware_.dependent_launch &&
      (kernel.shared_bytes > 0 || kernel.blocks.hint() <= int64_t{8} * hardware_.multiprocessors)) {
    check(driver().cuFuncSetAttribute(module.function,
                                      CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                      CU_SHAREDMEM_CARVEOUT_MAX_SHARED),
          "size a kernel's cache");
  }
  return std::make_shared<const Module>(std::move(module));
}

void Store::load_code(std::vector<LoadedKernel>& kernels, bool keep) {
  std::erase_if(modules_, [](const auto& entry) { return entry.second.expired(); });
  std::unordered_map<std::string, std::vector<LoadedKernel*>> users;
  for (LoadedKernel& loaded : kernels) {
    users[cubin_key(loaded.kernel.source, hardware_.architecture)].push_back(&loaded);
  }
  const std::vector<std::pair<std::string, std::vector<LoadedKernel*>>> jobs(users.begin(),
                                                                             users.end());
  std::vector<std::shared_ptr<const Module>> modules(jobs.size());
  std::vector<std::string> cubins(jobs.size());
  for (size_t job = 0; job < jobs.size(); ++job) modules[job] = modules_[jobs[job].first].lock();
  parallel_for(std::ssize(jobs), options_.threads, [&](int64_t job) {
    if (modules[job] && !keep) return;
    cubins[job] = cubin_of(jobs[job].first, jobs[job].second[0]->kernel.source, keep);
  });
  for (size_t job = 0; job < jobs.size(); ++job) {
    if (context_ && !modules[job])
      modules[job] = load_module(*context_, jobs[job].second[0]->kernel, cubins[job]);
    modules_[jobs[job].first] = modules[job];
    for (LoadedKernel* loaded : jobs[job].second) {
      loaded->module = modules[job];
      loaded->kernel.source = std::string();
    }
  }
}

void Store::load_constants(std::vector<LoadedKernel>& kernels, const plan::Schedule& schedule) {
  if (!context_) return;
  std::erase_if(constants_, [](const auto& entry) { return entry.second.memory.expired(); });
  std::unordered_map<uint64_t, std::shared_ptr<void>> memory;
  std::vector<ir::Value> missing;
  for (LoadedKernel& loaded : kernels) {
    std::vector<Address> addresses = loaded.kernel.pointers;
    for (const TensorMap& map : loaded.kernel.maps) addresses.push_back(map.address);
    for (const Address& address : addresses) {
      const ir::Value value = constant_at(address, schedule);
      if (!value) continue;
      loaded.constants[value->fingerprint] = nullptr;
      const auto [entry, is_new] =
          memory.try_emplace(value->fingerprint, constants_[value->fingerprint].memory.lock());
      if (is_new && !entry->second) missing.push_back(value);
    }
  }
  parallel_for(std::ssize(missing), options_.threads, [&, &context = *context_](int64_t job) {
    const Tensor tensor = options_.evaluate(missing[job]);
    std::shared_ptr<void>& copy = memory.at(missing[job]->fingerprint);
    copy = context.allocate_copy(tensor.data(), tensor.bytes());
    constants_.at(missing[job]->fingerprint) = {copy, tensor.bytes()};
  });
  for (LoadedKernel& loaded : kernels) {
    for (auto& [fingerprint, pointer] : loaded.constants) pointer = memory.at(fingerprint);
  }
}

std::vector<LoadedKernel> Store::load(std::vector<Kernel> kernels, const plan::Schedule& schedule,
                                      bool keep) {
  std::vector<LoadedKernel> loaded(kernels.size());
  for (size_t i = 0; i < kernels.size(); ++i) loaded[i].kernel = std::move(kernels[i]);
  load_code(loaded, keep);
  load_constants(loaded, schedule);
  return loaded;
}

size_t Store::weight_bytes() const {
  size_t bytes = 0;
  for (const auto& [fingerprint, constant] : constants_) {
    if (!constant.memory.expired()) bytes += constant.bytes;
  }
  return bytes;
}

}  // namespace ingot::cuda

#include "cuda/store.h"

#include <algorithm>
#include <atomic>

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

void Store::add_code_tasks(std::vector<LoadedKernel>& kernels, bool keep, Tasks& tasks) {
  std::erase_if(modules_, [](const auto& entry) { return entry.second.expired(); });
  std::unordered_map<std::string, std::vector<LoadedKernel*>> users_of;
  for (LoadedKernel& loaded : kernels) {
    users_of[cubin_key(loaded.kernel.source, hardware_.architecture)].push_back(&loaded);
  }
  for (const auto& [key, users] : users_of) {
    tasks.emplace_back([this, key, users, keep, &known = modules_[key]] {
      std::shared_ptr<const Module> module = known.lock();
      if (!module || keep) {
        const std::string cubin = cubin_of(key, users[0]->kernel.source, keep);
        if (context_ && !module) known = module = load_module(*context_, users[0]->kernel, cubin);
      }
      for (LoadedKernel* loaded : users) {
        loaded->module = module;
        std::string().swap(loaded->kernel.source);
      }
    });
  }
}

void Store::add_constant_tasks(const Context& context, std::vector<LoadedKernel>& kernels,
                               const plan::Schedule& schedule, Tasks& tasks) {
  struct Need {
    ir::Value value;
    std::vector<std::shared_ptr<void>*> users;
  };
  std::erase_if(constants_, [](const auto& entry) { return entry.second.memory.expired(); });
  std::unordered_map<uint64_t, Need> needs;
  for (LoadedKernel& loaded : kernels) {
    std::vector<Address> addresses = loaded.kernel.pointers;
    for (const TensorMap& map : loaded.kernel.maps) addresses.push_back(map.address);
    for (const Address& address : addresses) {
      if (const ir::Value value = constant_at(address, schedule)) {
        needs[value->fingerprint].value = value;
        needs[value->fingerprint].users.push_back(&loaded.constants[value->fingerprint]);
      }
    }
  }
  for (const auto& [fingerprint, need] : needs) {
    tasks.emplace_back([this, &context, need, &known = constants_[fingerprint]] {
      std::shared_ptr<void> memory = known.memory.lock();
      if (!memory) {
        const Tensor tensor = options_.evaluate(need.value);
        memory = context.allocate_copy(tensor.data(), tensor.bytes());
        known = {memory, tensor.bytes()};
      }
      for (std::shared_ptr<void>* user : need.users) *user = memory;
    });
  }
}

std::vector<LoadedKernel> Store::load(std::vector<Kernel> kernels, const plan::Schedule& schedule,
                                      bool keep) {
  std::vector<LoadedKernel> loaded(kernels.size());
  for (size_t i = 0; i < kernels.size(); ++i) loaded[i].kernel = std::move(kernels[i]);
  Tasks tasks;
  add_code_tasks(loaded, keep, tasks);
  if (context_) add_constant_tasks(*context_, loaded, schedule, tasks);
  // Taken in order, so that the short uploads fill the gaps which the last compilations leave.
  std::atomic<size_t> next = 0;
  parallel_for(std::ssize(tasks), options_.threads, [&](int64_t) { tasks[next++](); });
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

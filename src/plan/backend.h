#pragma once

#include <map>

#include "plan/schedule.h"

/// What the runtime asks of a device. The two back ends implement this and know nothing else of it.
namespace ingot::plan {

/// Evaluates a constant expression of any size into a host tensor. Safe from many threads.
using ConstantEvaluator = std::function<Tensor(const ir::Value&)>;

/// Results that take time to remake, such as cubins and tuning, by a key that covers all they
/// depend on. An engine file carries the entries that its plans used. Safe from many threads.
class BlobCache {
 public:
  virtual ~BlobCache() = default;
  virtual std::optional<std::string> find(const std::string& key) = 0;
  /// Unless `keep` is set, the entry is only worth sharing on disk: no plan needs it.
  virtual void insert(const std::string& key, const std::string& blob, bool keep) = 0;
};

struct BackendOptions {
  int device_index = 0;
  int threads = 0;  // 0: as many as the process may use.
  int optimization_level = 3;
  bool tf32 = false;        // F32 anchors may round their operands to TF32.
  bool sparse = false;      // Weights that are already 2:4 may use sparse tensor cores.
  std::string target;       // Such as "sm_90": compile for that GPU, which need not be present.
  bool debug_sync = false;  // Synchronise after each kernel, and name one that fails.
  ConstantEvaluator evaluate;
  std::shared_ptr<BlobCache> cache;
};

/// A compiled schedule. Immutable, and shared between streams.
class Executable {
 public:
  virtual ~Executable() = default;
  virtual const Schedule& schedule() const = 0;
  /// Launches in one call.
  virtual size_t kernel_count() const { return schedule().groups.size(); }
};

/// Memory on the back end's device, by position, dense and of the planned types and shapes.
struct Arguments {
  ir::Bindings bindings;
  std::span<void* const> inputs;
  std::span<void* const> outputs;
};

/// What went wrong in kernels since the previous `wait`.
struct Faults {
  bool overflow = false;  // A finite value became infinite when stored as F16.
  bool bad_index = false;
};

struct KernelTiming {
  int group = 0;
  std::string kernel;  // How the back end runs the group, such as its tile size.
  double start_us = 0;
  double duration_us = 0;
};

/// A queue of work with its own arena. One thread uses it at a time. Work may still be running when
/// a call returns, so all memory passed must live until `wait`. Destruction waits.
class Stream {
 public:
  virtual ~Stream() = default;
  virtual void launch(const std::shared_ptr<const Executable>& executable,
                      const Arguments& arguments) = 0;
  /// From any host memory, or the device's own. The source may be reused after `wait`.
  virtual void upload(void* device, const void* host, size_t bytes) = 0;
  /// To any host memory, which is complete after `wait`.
  virtual void download(void* host, const void* device, size_t bytes) = 0;
  virtual Faults wait() = 0;
  /// The `cudaStream_t`.
  virtual uintptr_t native() const { return 0; }
  /// Whether work goes into a caller's CUDA graph, so that nothing may wait or allocate.
  virtual bool is_capturing() const { return false; }

  /// Milliseconds of device time that the work queued by `enqueue` takes. Waits for it.
  virtual double time(const std::function<void()>& enqueue) = 0;
  /// Each kernel's typical share of one call.
  virtual std::vector<KernelTiming> profile(const std::shared_ptr<const Executable>& executable,
                                            const Arguments& arguments) = 0;
};

/// The device's peak rates, or zeros where they are unknown.
struct Limits {
  double flops_per_s = 0;
  double bytes_per_s = 0;
};

/// One engine's hold on a device. Its executables share weights, by their fingerprints. Safe from
/// many threads. Whatever it hands out keeps alive what it needs.
class Backend {
 public:
  virtual ~Backend() = default;
  virtual Device device() const = 0;
  /// Such as "NVIDIA H100 80GB HBM3".
  virtual std::string name() const = 0;
  virtual Limits limits(DType operand_type) const = 0;

  /// `float_type` becomes the target's own.
  virtual Target target(std::function<DType(const ir::Node&)> float_type) const = 0;
  /// Tunes for the shapes `hints`. May record guards, so seal the symbols afterwards.
  virtual std::shared_ptr<const Executable> compile(Schedule schedule, ir::Bindings hints) = 0;
  virtual size_t weight_bytes() const = 0;

  /// On the caller's `cudaStream_t`, where 0 is the default stream, or else on a new one.
  virtual std::unique_ptr<Stream> make_stream(std::optional<uintptr_t> native) = 0;
  virtual std::shared_ptr<void> allocate(size_t bytes) = 0;
  /// Host memory that `upload` and `download` reach without staging.
  virtual std::shared_ptr<void> allocate_host(size_t bytes) = 0;
  /// Where kernels find this host memory, or null if they cannot reach it.
  virtual void* mapped_address(void* host) const { return host; }
  /// Whether the device's memory is the host's.
  virtual bool is_integrated() const { return true; }
};

}  // namespace ingot::plan

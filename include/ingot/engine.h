#pragma once

#include <ingot/options.h>
#include <ingot/tensor.h>

namespace ingot {

namespace runtime {
class EngineState;
class Session;
}  // namespace runtime

/// A fixed extent, or a free axis with a name.
struct Axis {
  int64_t extent = -1;
  std::string name;

  bool is_free() const { return extent < 0; }
};

/// An input or output of a model.
struct TensorInfo {
  std::string name;
  DType dtype = DType::F32;
  std::vector<Axis> shape;
  /// If false, even the number of axes is free, and `shape` is empty.
  bool has_rank = true;
};

using NamedTensors = std::map<std::string, Tensor>;

/// What the build measured of an engine narrower than FP32.
struct Accuracy {
  double tolerance = 0;
  /// The largest error of any output against FP32. Empty if no check was made.
  std::optional<double> error;
  /// The layers that the check moved to FP32, by their first output.
  std::vector<std::string> widened_layers;
};

/// What an engine needs for one set of input shapes.
struct Footprint {
  size_t kernels = 0;  // Launches in one call.
  size_t weight_bytes = 0;
  size_t context_bytes = 0;
};

/// One stream and one arena. One thread uses it at a time. Destruction waits for work in flight.
class Context {
 public:
  explicit Context(std::unique_ptr<runtime::Session> session);
  Context(Context&&) noexcept;
  Context& operator=(Context&&) noexcept;
  ~Context();

  /// Runs on tensors in host or device memory, and returns host tensors that belong to the caller.
  std::vector<Tensor> run(std::span<const Tensor> inputs);
  NamedTensors run(const NamedTensors& inputs);
  /// As `run`, but into the caller's tensors, in host or device memory.
  void run(std::span<const Tensor> inputs, std::span<const Tensor> outputs);
  /// As `run`, but lends the context's own page-locked buffers, which saves a copy. The next such
  /// call overwrites them. They may be that call's inputs.
  std::vector<Tensor> run_borrowing(std::span<const Tensor> inputs);

  /// Queues a call on tensors in the engine's device memory and returns at once. Copies nothing.
  /// The context shares ownership of the tensors until the call is done.
  void enqueue(std::span<const Tensor> inputs, std::span<const Tensor> outputs);
  void enqueue(const NamedTensors& inputs, const NamedTensors& outputs);
  /// Waits for all work on the stream. Throws Overflow if a value did not fit FP16, after which
  /// calls use a wider plan, and InputError if an index was out of range.
  void wait();

  /// The `cudaStream_t`, to order other work against the calls. Zero on the CPU.
  uintptr_t stream() const;

 private:
  std::unique_ptr<runtime::Session> session_;
};

/// A compiled model. Copies share it, and all methods are safe from many threads.
class Engine {
 public:
  explicit Engine(std::shared_ptr<runtime::EngineState> state) : state_(std::move(state)) {}

  const std::string& name() const;
  Device device() const;
  /// Such as "NVIDIA H100 80GB HBM3".
  std::string device_name() const;
  Precision precision() const;
  /// Whether kernels reach host tensors with no transfer, as they always do on the CPU.
  bool is_zero_copy() const;
  const Accuracy& accuracy() const;
  const std::vector<TensorInfo>& inputs() const;
  const std::vector<TensorInfo>& outputs() const;
  /// The stored settings for pictures, labels and detection, as an opaque text.
  const std::string& vision_settings() const;

  /// Throws InputError if a size depends on the data.
  std::vector<Shape> output_shapes(std::span<const Shape> input_shapes) const;
  /// Plausible host inputs. A free shape that is not given is the first profile's, or a stand-in.
  std::vector<Tensor> random_inputs(const NamedShapes& shapes = {}, uint64_t seed = 0) const;
  Footprint footprint(const NamedShapes& shapes = {}) const;
  /// Runs on random inputs, so that later calls of those shapes find everything ready.
  void warmup(int calls = 3, const NamedShapes& shapes = {}) const;

  /// As `Context::run`, on a context from a pool.
  std::vector<Tensor> run(std::span<const Tensor> inputs) const;
  NamedTensors run(const NamedTensors& inputs) const;
  void run(std::span<const Tensor> inputs, std::span<const Tensor> outputs) const;

  /// On the caller's `cudaStream_t`, where 0 is the default stream, or else on a new one.
  Context context(std::optional<uintptr_t> stream = std::nullopt) const;
  /// Uninitialised memory on the engine's device.
  Tensor allocate(DType dtype, Shape shape) const;
  /// Uninitialised host memory that the device reaches without staging.
  Tensor allocate_host(DType dtype, Shape shape) const;
  /// A copy on the engine's device, or on the host, of a tensor in either place.
  Tensor to_device(const Tensor& tensor) const;
  Tensor to_host(const Tensor& tensor) const;

  /// Replaces the file in one step, or leaves it as it was.
  void save(const std::filesystem::path& file) const;
  std::string serialize() const;

  const std::shared_ptr<runtime::EngineState>& state() const { return state_; }

 private:
  std::shared_ptr<runtime::EngineState> state_;
};

/// Compiles an ONNX model.
Engine build(const std::filesystem::path& model, const BuildOptions& options = {});
Engine build(std::span<const std::byte> model, const BuildOptions& options = {});

/// Opens a saved engine, on any device.
Engine load(const std::filesystem::path& engine, const LoadOptions& options = {});
Engine load(std::span<const std::byte> engine, const LoadOptions& options = {});

/// Such as "cpu" or "cuda:0".
std::string name_of(Device device);

struct DeviceInfo {
  Device device;
  std::string name;
  size_t memory_bytes = 0;
  /// Why it cannot be used, or empty.
  std::string problem;
};

/// The CPU, and then each GPU. Where there is no GPU, one entry says why.
std::vector<DeviceInfo> devices();

/// Such as "0.1.0".
std::string_view version();

}  // namespace ingot

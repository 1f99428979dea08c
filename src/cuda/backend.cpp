#include "cuda/backend.h"

#include <fmt/format.h>
#include <ingot/error.h>

#include <algorithm>

#include "cuda/adapt.h"
#include "cuda/stream.h"
#include "cuda/tuner.h"

namespace ingot::cuda {
namespace {

constexpr int kOldestArchitecture = 80;
constexpr int kOldestWithFp8 = 89;

Gpu describe(int index) {
  std::array<char, 256> name{};
  Gpu gpu{.index = index, .architecture = Hardware::of_device(index).architecture};
  check(driver().cuDeviceGetName(name.data(), name.size(), index), "name the GPU");
  check(driver().cuDeviceTotalMem(&gpu.memory_bytes, index), "query the GPU");
  gpu.name = name.data();
  if (gpu.architecture < kOldestArchitecture) {
    gpu.problem = fmt::format("it is sm_{}, and sm_{} or later is needed", gpu.architecture,
                              kOldestArchitecture);
  }
  return gpu;
}

/// Kernels read anchors' operands in aligned runs of 16 bytes along the last axis.
bool accepts(const ir::Node& anchor, int position, const plan::Operand& operand) {
  if (position == 3) return true;
  const int multiple = position < 0 ? 2 : anchor.is_8_bit_anchor() ? 16 : 8;
  const std::vector<Dim>& strides = operand.access.strides;
  for (size_t axis = 0; axis + 1 < strides.size(); ++axis) {
    if (operand.shape[axis].is(1)) continue;
    const bool may_repeat = anchor.is<ir::prim::MatMul>() && (axis == 0 || position == 0);
    if (!is_multiple(strides[axis], multiple) || strides[axis] < (may_repeat ? 0 : 1)) return false;
  }
  return strides.back().is(1) && is_multiple(operand.access.offset, multiple);
}

class Backend final : public plan::Backend {
 public:
  Backend(std::optional<Context> context, const Hardware& hardware, std::string name,
          plan::BackendOptions options)
      : context_(context),
        hardware_(hardware),
        name_(std::move(name)),
        options_(std::move(options)),
        store_(context_, hardware_, options_) {}

  Device device() const override { return {Device::Kind::Cuda, options_.device_index}; }
  std::string name() const override { return name_; }

  plan::Limits limits(DType operand_type) const override {
    if (!context_) return {};
    const auto attribute = [&](CUdevice_attribute which) {
      return static_cast<double>(attribute_of(options_.device_index, which));
    };
    // Multiply-adds of 16-bit operands into FP32, for each SM and cycle.
    const int architecture = hardware_.architecture;
    double rate = architecture == 90        ? 2048
                  : architecture == 80      ? 1024
                  : architecture / 10 == 10 ? 4096
                                            : 256;
    if (size_of(operand_type) == 1) rate *= architecture / 10 == 8 && architecture != 80 ? 4 : 2;
    if (size_of(operand_type) > 2) rate = hardware_.tf32 ? rate / 2 : architecture == 80 ? 64 : 128;
    return {2e3 * rate * hardware_.multiprocessors * attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE),
            2e3 * attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) *
                attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8};
  }

  plan::Target target(std::function<DType(const ir::Node&)> float_type) const override {
    plan::Target target;
    target.float_type = float_type;
    target.accepts = accepts;
    target.has_attention = [float_type = std::move(float_type)](const ir::Node& node) {
      const auto fits = [](const Dim& depth) {
        return depth.is_static() && depth.hint() <= 128 && depth.hint() % 8 == 0;
      };
      return size_of(float_type(node)) == 2 && fits(node.inputs[0]->shape[3]) &&
             fits(node.shape[3]);
    };
    target.multiplies_8_bits = [architecture = hardware_.architecture](const ir::Node& anchor) {
      return anchor.inputs[0]->dtype != DType::F8 || architecture >= kOldestWithFp8;
    };
    target.attention_stores_8_bits = true;
    target.row_alignment = 8;
    target.byte_row_alignment = 16;
    target.matmul_row_moments = true;
    target.conv_channel_multiple = 16;
    target.flops_per_launch = 3e6 * hardware_.multiprocessors;
    target.parallel_rows = int64_t{2} * hardware_.multiprocessors;
    return target;
  }

  std::shared_ptr<const plan::Executable> compile(plan::Schedule schedule,
                                                  ir::Bindings hints) override {
    const std::scoped_lock lock(mutex_);
    adapt(schedule);
    return build_executable(std::move(schedule), hints, context_, hardware_, options_, store_);
  }

  size_t weight_bytes() const override {
    const std::scoped_lock lock(mutex_);
    return store_.weight_bytes();
  }

  std::unique_ptr<plan::Stream> make_stream(std::optional<uintptr_t> native) override {
    return cuda::make_stream(context(), hardware_, options_, native);
  }
  std::shared_ptr<void> allocate(size_t bytes) override { return context().allocate(bytes); }
  std::shared_ptr<void> allocate_host(size_t bytes) override {
    return context().allocate_host(bytes);
  }
  void* mapped_address(void* host) const override { return context().mapped_address(host); }
  bool is_integrated() const override {
    return context_ && attribute_of(options_.device_index, CU_DEVICE_ATTRIBUTE_INTEGRATED) != 0;
  }

 private:
  const Context& context() const {
    if (!context_) {
      throw DeviceError(fmt::format(
          "this engine was built for {} without a GPU; save it, and load it to run it", name_));
    }
    return *context_;
  }

  std::optional<Context> context_;
  Hardware hardware_;
  std::string name_;
  plan::BackendOptions options_;
  mutable std::mutex mutex_;
  Store store_;
};

}  // namespace

Survey survey() {
  Survey found;
  try {
    int count = 0;
    check(driver().cuDeviceGetCount(&count), "count the GPUs");
    for (int index = 0; index < count; ++index) found.gpus.push_back(describe(index));
    if (count == 0) found.problem = "the driver sees no GPU";
  } catch (const DeviceError& error) {
    found.problem = error.what();
  }
  return found;
}

int driver_version() {
  int version = 0;
  check(driver().cuDriverGetVersion(&version), "query the driver");
  return version;
}

std::shared_ptr<plan::Backend> make_backend(plan::BackendOptions options) {
  std::optional<Context> context;
  Hardware hardware;
  std::string name = options.target;
  if (options.target.empty()) {
    const Survey found = survey();
    const int index = options.device_index;
    if (found.gpus.empty()) throw DeviceError("no GPU can be used: " + found.problem);
    if (index < 0 || index >= std::ssize(found.gpus)) {
      throw DeviceError(
          fmt::format("there is no cuda:{}; this machine has {} GPU(s)", index, found.gpus.size()));
    }
    const Gpu& gpu = found.gpus[index];
    if (!gpu.problem.empty())
      throw DeviceError(fmt::format("cuda:{} cannot be used: {}", index, gpu.problem));
    context.emplace(index);
    hardware = Hardware::of_device(index);
    name = gpu.name;
  } else {
    hardware = Hardware::named(options.target);
  }
  hardware.tf32 = options.tf32;
  return std::make_shared<Backend>(context, hardware, std::move(name), std::move(options));
}

}  // namespace ingot::cuda

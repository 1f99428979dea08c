#include "cuda/launch.h"

#include <ingot/error.h>

#include <algorithm>
#include <cstring>
#include <utility>

namespace ingot::cuda {
namespace {

void* resolve(const Address& address, const LoadedKernel& loaded, const Memory& memory) {
  void* base = memory.scratch;
  if (const ir::Value constant = constant_at(address, memory.schedule)) {
    base = loaded.constants.at(constant->fingerprint).get();
  } else if (address.buffer >= 0) {
    const plan::Buffer& buffer = memory.schedule.buffers[address.buffer];
    if (buffer.kind == plan::Buffer::Kind::Arena) {
      base = static_cast<std::byte*>(memory.arena) + memory.layout.offsets[address.buffer];
    } else {
      const plan::Arguments& arguments = memory.arguments;
      base = (buffer.kind == plan::Buffer::Kind::Input ? arguments.inputs
                                                       : arguments.outputs)[buffer.position];
    }
  }
  return static_cast<std::byte*>(base) + address.byte_offset.evaluate(memory.arguments.bindings);
}

CUtensorMap encode(const TensorMap& map, void* address, ir::Bindings bindings) {
  const auto rank = static_cast<cuuint32_t>(map.extents.size());
  const size_t size = size_of(map.dtype);
  std::array<cuuint64_t, 5> extents{};
  std::array<cuuint64_t, 5> strides{};
  std::array<cuuint32_t, 5> steps = {1, 1, 1, 1, 1};
  size_t span = map.extents[0].evaluate(bindings) * size;
  for (size_t axis = 0; axis < rank; ++axis) {
    extents[axis] = map.extents[axis].evaluate(bindings);
    if (axis == 0) continue;
    // The stride of an axis of one element is never used, but it must look valid.
    strides[axis - 1] = extents[axis] == 1 ? (span + 15) / 16 * 16
                                           : map.strides[axis - 1].evaluate(bindings) * size;
    span += (extents[axis] - 1) * strides[axis - 1];
  }
  const CUtensorMapDataType type = size == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : size == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                               : CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  const size_t row_bytes = map.box[0] * size;
  const CUtensorMapSwizzle swizzle = row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                       : CU_TENSOR_MAP_SWIZZLE_32B;
  CUtensorMap encoded{};
  if (map.window) {
    std::ranges::copy(map.window->strides, steps.begin() + 1);
    check(driver().cuTensorMapEncodeIm2col(
              &encoded, type, rank, address, extents.data(), strides.data(),
              map.window->lower.data(), map.window->upper.data(), map.box[0], map.box[1],
              steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
          "describe a convolution's input");
  } else {
    check(driver().cuTensorMapEncodeTiled(
              &encoded, type, rank, address, extents.data(), strides.data(), map.box.data(),
              steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
          "describe a tensor");
  }
  // Drivers up to CUDA 13.1 set a bit that can make copies from tensors under 128 KiB fault.
  static const int version = [] {
    int found = 0;
    driver().cuDriverGetVersion(&found);
    return found;
  }();
  if (version <= 13010 && span < size_t{128} * 1024) encoded.opaque[1] &= ~(cuuint64_t{1} << 21);
  return encoded;
}

}  // namespace

Launch::Launch(const LoadedKernel& loaded, const Memory& memory, const LaunchHeader& header)
    : loaded_(&loaded), map_addresses_(loaded.kernel.maps.size()) {
  const Kernel& kernel = loaded.kernel;
  const ir::Bindings bindings = memory.arguments.bindings;
  int64_t blocks = kernel.blocks.evaluate(bindings);
  if (kernel.most_blocks > 0) blocks = std::min(blocks, kernel.most_blocks);
  if (blocks > INT32_MAX) throw InputError("these shapes need more blocks than a GPU can launch");
  blocks_ = static_cast<unsigned>(blocks);

  const size_t header_at = kernel.maps.size() * sizeof(CUtensorMap);
  const size_t width = kernel.wide_integers ? 8 : 4;
  size_t at = header_at + sizeof header + kernel.pointers.size() * sizeof(void*);
  const std::span<const std::byte> reals = std::as_bytes(std::span(kernel.reals));
  parameters_.resize((at + kernel.integers.size() * width + reals.size() + 63) / 64 * 64);
  std::memcpy(&parameters_[header_at], &header, sizeof header);
  for (const Dim& integer : kernel.integers) {
    const int64_t value = integer.evaluate(bindings);
    std::memcpy(&parameters_[at], &value, width);
    at += width;
  }
  std::ranges::copy(reals, parameters_.data() + at);
  rebind(memory);
}

bool Launch::rebind(const Memory& memory) {
  const Kernel& kernel = loaded_->kernel;
  bool has_changed = false;
  std::byte* at = parameters_.data();
  for (size_t i = 0; i < kernel.maps.size(); ++i, at += sizeof(CUtensorMap)) {
    void* address = resolve(kernel.maps[i].address, *loaded_, memory);
    if (std::exchange(map_addresses_[i], address) == address) continue;
    const CUtensorMap encoded = encode(kernel.maps[i], address, memory.arguments.bindings);
    std::memcpy(at, &encoded, sizeof encoded);
    has_changed = true;
  }
  at += sizeof(LaunchHeader);
  for (const Address& pointer : kernel.pointers) {
    const CUdeviceptr address = device_address(resolve(pointer, *loaded_, memory));
    has_changed |= std::memcmp(at, &address, sizeof address) != 0;
    std::memcpy(at, &address, sizeof address);
    at += sizeof address;
  }
  return has_changed;
}

CUDA_KERNEL_NODE_PARAMS Launch::node_parameters() const {
  argument_ = const_cast<std::byte*>(parameters_.data());
  CUDA_KERNEL_NODE_PARAMS node{};
  node.func = loaded_->module->function;
  node.gridDimX = blocks_;
  node.blockDimX = loaded_->kernel.threads;
  node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1;
  node.sharedMemBytes = loaded_->kernel.shared_bytes;
  node.kernelParams = &argument_;
  return node;
}

void Launch::run(CUstream stream, bool overlap) const {
  const CUDA_KERNEL_NODE_PARAMS node = node_parameters();
  CUlaunchAttribute attribute{};
  attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  attribute.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{node.gridDimX,       1,      1,          node.blockDimX,   1, 1,
                              node.sharedMemBytes, stream, &attribute, overlap ? 1U : 0U};
  check(driver().cuLaunchKernelEx(&config, node.func, node.kernelParams, nullptr),
        "launch a kernel");
}

Graph::Graph(const Context& context, std::span<const Launch> launches,
             const Dependencies& dependencies, bool overlap)
    : nodes_(launches.size()) {
  CUgraph graph = nullptr;
  check(driver().cuGraphCreate(&graph, 0), "create a graph");
  graph_ = context.own(graph, driver().cuGraphDestroy);
  CUgraphEdgeData edge{};
  if (overlap) {
    edge.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
    edge.type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
  }
  for (size_t i = 0; i < launches.size(); ++i) {
    const CUDA_KERNEL_NODE_PARAMS node = launches[i].node_parameters();
    check(driver().cuGraphAddKernelNode(&nodes_[i], graph, nullptr, 0, &node), "add a graph node");
    for (const int earlier : dependencies[i]) {
      check(driver().cuGraphAddDependencies(graph, &nodes_[earlier], &nodes_[i], &edge, 1),
            "add a graph edge");
    }
  }
  CUgraphExec instance = nullptr;
  check(driver().cuGraphInstantiateWithFlags(&instance, graph, 0), "instantiate a graph");
  instance_ = context.own(instance, driver().cuGraphExecDestroy);
}

void Graph::update(size_t index, const Launch& launch) {
  const CUDA_KERNEL_NODE_PARAMS node = launch.node_parameters();
  check(driver().cuGraphExecKernelNodeSetParams(instance_.get(), nodes_[index], &node),
        "update a graph");
}

void Graph::run(CUstream stream) const {
  check(driver().cuGraphLaunch(instance_.get(), stream), "launch a graph");
}

Timer::Timer(const Context& context)
    : events_{context.create_event(CU_EVENT_DEFAULT), context.create_event(CU_EVENT_DEFAULT)} {}

double Timer::milliseconds(CUstream stream, const std::function<void()>& enqueue) const {
  check(driver().cuEventRecord(events_[0].get(), stream), "record an event");
  enqueue();
  check(driver().cuEventRecord(events_[1].get(), stream), "record an event");
  check(driver().cuEventSynchronize(events_[1].get()), "run kernels");
  float elapsed = 0;
  check(driver().cuEventElapsedTime(&elapsed, events_[0].get(), events_[1].get()), "read a timer");
  return elapsed;
}

}  // namespace ingot::cuda

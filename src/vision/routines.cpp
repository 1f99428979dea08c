#include "vision/routines.h"

#include <algorithm>

#include "passes/passes.h"
#include "runtime/devices.h"
#include "runtime/program.h"
#include "runtime/tensors.h"
#include "support/log.h"

namespace ingot::vision {

bool Slots::holds(size_t slot, size_t bytes) const {
  return slot < blocks_.size() && blocks_[slot].data() != nullptr && bytes <= blocks_[slot].bytes();
}

Tensor Slots::take(size_t slot, DType dtype, Shape shape) {
  const size_t bytes = runtime::checked_bytes(dtype, shape);
  if (!holds(slot, bytes)) {
    blocks_.resize(std::max(blocks_.size(), slot + 1));
    // Allocating stalls the whole device, so a slot that grows leaves room to grow again.
    const size_t room = blocks_[slot].data() != nullptr ? bytes / 2 : 0;
    blocks_[slot] = {};
    blocks_[slot] =
        runtime::allocate(backend_, DType::U8, {static_cast<int64_t>(bytes + room + 1)});
  }
  return {dtype, std::move(shape), blocks_[slot].data(), backend_.device()};
}

Routines::Routines(plan::Backend& backend)
    : backend_(backend),
      lanes_(backend.device() == Device() ? SIZE_MAX : kGpuLanes, SIZE_MAX, [&backend] {
        return std::make_unique<Lane>(Slots(backend), backend.make_stream(std::nullopt));
      }) {}

Routines::Plan Routines::compile(const Routine& routine, std::span<const int64_t> sizes) const {
  Plan plan{std::make_shared<ir::Symbols>()};
  std::vector<ir::Dim> dims;
  for (const int64_t size : sizes)
    dims.push_back(plan.symbols->add(fmt::format("size{}", dims.size()), size));
  const ir::Graph graph = routine.build(dims);
  plan::Schedule schedule =
      passes::fuse(graph, backend_.target([](const ir::Node&) { return DType::F32; }));
  runtime::dump_plan(schedule);
  plan.output = graph.outputs[0];
  plan.executable = backend_.compile(std::move(schedule), sizes);
  plan.symbols->seal();
  log::debug("compiled '{}' for pictures into {} kernels", routine.name,
             plan.executable->kernel_count());
  return plan;
}

const Routines::Plan& Routines::plan_for(const Routine& routine, std::span<const int64_t> sizes) {
  const std::scoped_lock lock(mutex_);
  if (!plans_.contains(routine.name))
    plans_.emplace(routine.name, compile(routine, routine.usual_sizes));
  for (auto [entry, end] = plans_.equal_range(routine.name); entry != end; ++entry) {
    if (entry->second.symbols->admits(sizes)) return entry->second;
  }
  // Such as sizes that need 64-bit offsets.
  return plans_.emplace(routine.name, compile(routine, sizes))->second;
}

void Routines::launch(const Routine& routine, std::span<const int64_t> sizes,
                      std::span<const Tensor> inputs, void* output, plan::Stream& stream,
                      Slots& slots) {
  const Plan& plan = plan_for(routine, sizes);
  std::vector<void*> addresses;
  for (const Tensor& input : inputs) {
    const size_t slot = addresses.size();
    void*& address = addresses.emplace_back(input.data());
    if (input.device() == backend_.device()) continue;
    if (!slots.holds(slot, input.bytes())) stream.wait();
    address = slots.take(slot, input.dtype(), input.shape()).data();
    stream.upload(address, input.data(), input.bytes());
  }
  stream.launch(plan.executable, {sizes, addresses, {&output, 1}});
}

Tensor Routines::run(const Routine& routine, std::span<const int64_t> sizes,
                     std::span<const Tensor> inputs) {
  const ir::Node& output = *plan_for(routine, sizes).output;
  Tensor result(output.dtype, ir::evaluate(output.shape, sizes));
  const std::shared_ptr<Lane> lane = lanes_.borrow();
  void* address = backend_.device() == Device()
                      ? result.data()
                      : lane->slots.take(inputs.size(), result.dtype(), result.shape()).data();
  try {
    launch(routine, sizes, inputs, address, *lane->stream, lane->slots);
    if (address != result.data()) lane->stream->download(result.data(), address, result.bytes());
  } catch (...) {
    lane->stream->wait();
    throw;
  }
  lane->stream->wait();
  return result;
}

}  // namespace ingot::vision

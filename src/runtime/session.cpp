#include "runtime/session.h"

#include <fmt/format.h>
#include <ingot/error.h>

#include <algorithm>
#include <utility>

#include "cpu/memory.h"
#include "runtime/tensors.h"
#include "support/host_copy.h"

namespace ingot::runtime {
namespace {

// A caller who never waits must not make the context hold memory without end.
constexpr size_t kMostHeldTensors = 256;
constexpr size_t kMostHeldBytes = size_t{4} << 30;

bool overlap(const Tensor& a, const Tensor& b) {
  const auto start = [](const Tensor& x) { return reinterpret_cast<uintptr_t>(x.data()); };
  return a.device() == b.device() &&
         std::max(start(a), start(b)) < std::min(start(a) + a.bytes(), start(b) + b.bytes());
}

/// Their positions. An opaque kernel may read back what it has written.
std::vector<int> outputs_read_by(const plan::Schedule& schedule) {
  std::vector<int> positions;
  for (const plan::Group& group : schedule.groups) {
    std::vector<int> read = plan::buffers_read(group);
    if (const auto* opaque = group.as<plan::Opaque>()) read.push_back(opaque->result);
    for (const int index : read) {
      const plan::Buffer& buffer = schedule.buffers[index];
      if (buffer.kind == plan::Buffer::Kind::Output) positions.push_back(buffer.position);
    }
  }
  return positions;
}

/// An output's memory is as large as its declared type needs.
void check_declared_type(const TensorInfo& output, DType computed) {
  if (computed == output.dtype) return;
  throw ModelError(fmt::format("the output '{}' is declared as {}, but is {}", output.name,
                               name_of(output.dtype), name_of(computed)));
}

[[noreturn]] void fail_on_index(const EngineState& engine) {
  throw InputError(
      fmt::format("an index is out of range; check the values in {}", list_names(engine.inputs())));
}

}  // namespace

Session::Session(EngineState& engine, std::unique_ptr<plan::Stream> stream,
                 std::shared_ptr<void> owner)
    : owner_(std::move(owner)),
      engine_(engine),
      device_(engine.backend().device()),
      input_slots_(engine.inputs().size()),
      output_slots_(engine.outputs().size()),
      mapped_slots_(engine.outputs().size()),
      lent_slots_(engine.outputs().size()),
      small_inputs_(engine.backend()),
      stream_(std::move(stream)) {}

void Session::check_memory(const TensorInfo& info, const Tensor& tensor, std::string_view role,
                           bool may_be_on_host) const {
  check_type(info, tensor.dtype(), role);
  const auto fail = [&](std::string_view fault) {
    throw InputError(fmt::format("the {} '{}' {}", role, info.name, fault));
  };
  if (tensor.size() == 0) return;
  if (tensor.device() != device_ && !(may_be_on_host && tensor.device() == Device())) {
    fail(fmt::format("is on {}, but the engine runs on {}{}", name_of(tensor.device()),
                     name_of(device_),
                     tensor.device() == Device() ? "; `run` takes host memory" : ""));
  }
  if (!tensor.data()) fail("has no memory");
  if (reinterpret_cast<uintptr_t>(tensor.data()) % size_of(tensor.dtype()) != 0) {
    fail("is not aligned to the size of its elements");
  }
  // A kernel that met a stray pointer would end all GPU work in the process. What a graph allocates
  // has no place yet while it is captured.
  const auto is_known = [&](size_t at) {
    return engine_.backend().mapped_address(static_cast<std::byte*>(tensor.data()) + at) != nullptr;
  };
  if (tensor.device() != Device() && !(is_known(0) && is_known(tensor.bytes() - 1)) &&
      !stream_->is_capturing()) {
    fail(fmt::format("is said to be on {}, but does not lie in memory that it has",
                     name_of(device_)));
  }
}

void Session::check_outputs(std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                            std::span<const Shape> shapes, bool may_be_on_host) const {
  const std::vector<TensorInfo>& infos = engine_.outputs();
  check_count(infos, outputs.size(), "output");
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].shape() != shapes[i]) {
      throw InputError(fmt::format("the output '{}' has the shape {}, but these inputs give {}",
                                   infos[i].name, text(outputs[i].shape()), text(shapes[i])));
    }
    check_memory(infos[i], outputs[i], "output", may_be_on_host);
    const auto overlaps = [&](const Tensor& other) { return overlap(outputs[i], other); };
    if (std::ranges::any_of(inputs, overlaps) || std::ranges::any_of(outputs.first(i), overlaps)) {
      throw InputError(
          fmt::format("the output '{}' shares memory with another tensor", infos[i].name));
    }
  }
}

void Session::bind(std::span<const Tensor> inputs, std::shared_ptr<Program> program) {
  if (!program && program_ && engine_.is_current(program_.get()) &&
      std::ranges::equal(inputs, call_.input_shapes, {}, &Tensor::shape)) {
    return;
  }
  for (size_t i = 0; i < inputs.size(); ++i) check_shape(engine_.inputs()[i], inputs[i].shape());
  if (!program) program = engine_.program();
  Call call = program->bind(shapes_of(inputs));
  for (size_t i = 0; i < call.output_types.size(); ++i) {
    check_declared_type(engine_.outputs()[i], call.output_types[i]);
  }
  call_ = std::move(call);
  program_ = std::move(program);
}

void* Session::reserve(Slot& slot, size_t bytes, bool on_host) {
  if (bytes > slot.bytes) {
    plan::Backend& backend = engine_.backend();
    slot = {};
    slot = {on_host ? backend.allocate_host(bytes) : backend.allocate(bytes), bytes};
  }
  return slot.memory.get();
}

void* Session::address_in_place(const Tensor& tensor) const {
  if (tensor.device() == device_) return tensor.data();
  return engine_.is_zero_copy() ? engine_.backend().mapped_address(tensor.data()) : nullptr;
}

void Session::upload(std::span<const Tensor> inputs) {
  input_addresses_.clear();
  small_inputs_.clear();
  for (size_t i = 0; i < inputs.size(); ++i) {
    const size_t bytes = inputs[i].bytes();
    void* address = address_in_place(inputs[i]);
    if (!address && bytes > 0 && !engine_.is_zero_copy()) address = small_inputs_.add(inputs[i]);
    if (!address && bytes > 0) {
      address = reserve(input_slots_[i], bytes, engine_.is_zero_copy());
      if (engine_.is_zero_copy()) {
        copy_for_device(address, inputs[i].data(), bytes, engine_.placement().threads);
      } else {
        stream_->upload(address, inputs[i].data(), bytes);
      }
    }
    input_addresses_.push_back(address);
  }
  small_inputs_.upload(*stream_);
}

void Session::launch() {
  if (!call_.executable) return;
  stream_->launch(call_.executable, {call_.bindings, input_addresses_, output_addresses_});
}

bool Session::is_only_written(size_t position) {
  if (surveyed_.lock() != call_.executable) {
    outputs_read_ = outputs_read_by(call_.executable->schedule());
    surveyed_ = call_.executable;
  }
  return std::ranges::count(outputs_read_, position) == 0;
}

plan::Faults Session::attempt(std::span<const Tensor> inputs, const Destination& destination) {
  const std::span<const Tensor> outputs = destination(call_.output_shapes, {});
  std::vector<std::pair<const Tensor*, void*>> on_device;
  std::vector<std::pair<const Tensor*, void*>> on_host;
  output_addresses_.clear();
  for (size_t i = 0; i < outputs.size(); ++i) {
    const size_t bytes = outputs[i].bytes();
    if (bytes == 0) continue;
    void* address = address_in_place(outputs[i]);
    if (!address) {
      const bool is_mapped = engine_.is_zero_copy() || (bytes <= kSmallTensorBytes &&
                                                        is_only_written(output_addresses_.size()));
      address = is_mapped ? reserve(mapped_slots_[i], std::max(bytes, kSmallTensorBytes),
                                    /*on_host=*/true)
                          : reserve(output_slots_[i], bytes, /*on_host=*/false);
      (is_mapped ? on_host : on_device).emplace_back(&outputs[i], address);
    }
    output_addresses_.push_back(address);
  }
  upload(inputs);
  launch();
  for (const auto& [output, slot] : on_device) {
    stream_->download(output->data(), slot, output->bytes());
  }
  const plan::Faults faults = stream_->wait();
  for (const auto& [output, slot] : on_host) {
    copy_on_host(output->data(), slot, output->bytes(), engine_.placement().threads);
  }
  return faults;
}

std::optional<plan::Faults> Session::start_stages(std::span<const Tensor> inputs,
                                                  const Destination& destination) {
  std::vector<Tensor> resident;
  for (size_t i = 0; i < inputs.size(); ++i) {
    resident.emplace_back(inputs[i].dtype(), inputs[i].shape(), input_addresses_[i], device_);
  }
  const StagedRunner::Result result = program_->start_staged(*stream_, stage_pool_, resident);
  if (result.outputs.empty()) return result.faults;
  for (size_t i = 0; i < result.outputs.size(); ++i) {
    check_declared_type(engine_.outputs()[i], result.outputs[i].dtype());
  }
  const std::span<const Tensor> outputs = destination(shapes_of(result.outputs), result.outputs);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Tensor& from = result.outputs[i];
    if (outputs[i].data() == from.data()) continue;
    // Only the results of disabled ops lie outside the pool and the inputs.
    if (!engine_.settings().disabled_ops.empty()) {
      copy(*stream_, outputs[i], from);
    } else if (outputs[i].device() == device_) {
      stream_->upload(outputs[i].data(), from.data(), from.bytes());
    } else {
      stream_->download(outputs[i].data(), from.data(), from.bytes());
    }
  }
  return std::nullopt;
}

plan::Faults Session::attempt_stages(std::span<const Tensor> inputs,
                                     const Destination& destination) {
  upload(inputs);
  if (const auto faults = start_stages(inputs, destination)) return *faults;
  const plan::Faults faults = stream_->wait();
  stage_pool_.settle();
  return faults;
}

void Session::run_until_right(std::span<const Tensor> inputs, const Destination& destination) {
  check_count(engine_.inputs(), inputs.size(), "input");
  for (size_t i = 0; i < inputs.size(); ++i) {
    check_memory(engine_.inputs()[i], inputs[i], "input", /*may_be_on_host=*/true);
  }
  settle();
  engine_.check_small_inputs(inputs, [this](const Tensor& input) { return to_host(input); });
  while (true) {
    plan::Faults faults;
    try {
      bind(inputs, engine_.program_for_strays(inputs));
      faults = call_.is_staged ? attempt_stages(inputs, destination) : attempt(inputs, destination);
    } catch (const OutOfMemory& error) {
      stream_->wait();
      throw OutOfMemory(
          fmt::format("cannot compute {}: {}", list_names(engine_.outputs()), error.what()));
    } catch (const DeviceError&) {
      try {
        stream_->wait();
      } catch (const DeviceError&) {
        // A failed device fails again, and the first error is the one that names the cause.
      }
      throw;
    } catch (...) {
      stream_->wait();  // The caller's memory may go once this returns.
      throw;
    }
    // With no narrow layer left, an overflow is the model's own cast, and its result is right.
    if (!faults.overflow || !program_->types().may_use(DType::F16)) {
      if (faults.bad_index) fail_on_index(engine_);
      return;
    }
    std::vector<Tensor> on_host;
    for (const Tensor& input : inputs) on_host.push_back(to_host(input));
    engine_.widen(*program_, on_host);
  }
}

Tensor Session::new_result(DType dtype, const Shape& shape) {
  // The C library hands large blocks back to the system, and mapping their pages anew is slow.
  constexpr size_t kWorthRecycling = size_t{8} << 20;
  const size_t bytes = checked_bytes(dtype, shape);
  if (bytes < kWorthRecycling) return {dtype, shape};
  const std::shared_ptr<void> memory = result_pool_.allocate(bytes, cpu::allocate_memory);
  return {dtype, shape, memory.get(), Device(), memory};
}

std::vector<Tensor> Session::run(std::span<const Tensor> inputs) {
  const std::scoped_lock lock(mutex_);
  result_pool_.start_call();
  std::vector<Tensor> outputs;
  run_until_right(inputs, [&](std::span<const Shape> shapes, std::span<const Tensor> made) {
    constexpr size_t kWorthAdopting = size_t{64} << 10;
    outputs.clear();
    for (size_t i = 0; i < shapes.size(); ++i) {
      const auto shares = [&](const Tensor& other) { return overlap(made[i], other); };
      if (!made.empty() && device_ == Device() && engine_.settings().disabled_ops.empty() &&
          made[i].bytes() >= kWorthAdopting && std::ranges::none_of(inputs, shares) &&
          std::ranges::none_of(outputs, shares)) {
        outputs.push_back(made[i]);
        continue;
      }
      outputs.push_back(new_result(engine_.outputs()[i].dtype, shapes[i]));
    }
    return std::span<const Tensor>(outputs);
  });
  result_pool_.settle();
  return outputs;
}

void Session::run(std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  const std::scoped_lock lock(mutex_);
  run_until_right(inputs, [&](std::span<const Shape> shapes, std::span<const Tensor> /*made*/) {
    check_outputs(inputs, outputs, shapes, /*may_be_on_host=*/true);
    return outputs;
  });
}

std::vector<Tensor> Session::run_borrowing(std::span<const Tensor> inputs) {
  const std::scoped_lock lock(mutex_);
  const auto is_read = [&](const Slot& slot) {
    const Tensor memory(DType::U8, {static_cast<int64_t>(slot.bytes)}, slot.memory.get());
    return std::ranges::any_of(inputs, [&](const Tensor& input) { return overlap(input, memory); });
  };
  std::vector<Tensor> outputs;
  std::vector<Slot> replaced;  // An input need not own its memory.
  run_until_right(inputs, [&](std::span<const Shape> shapes, std::span<const Tensor> /*made*/) {
    outputs.clear();
    for (size_t i = 0; i < shapes.size(); ++i) {
      auto& [slot, spare] = lent_slots_[i];
      if (is_read(slot)) std::swap(slot, spare);
      if (is_read(slot)) replaced.push_back(std::exchange(slot, {}));
      const DType dtype = engine_.outputs()[i].dtype;
      void* memory =
          reserve(slot, std::max<size_t>(checked_bytes(dtype, shapes[i]), 1), /*on_host=*/true);
      outputs.emplace_back(dtype, shapes[i], memory, Device(), slot.memory);
    }
    return std::span<const Tensor>(outputs);
  });
  return outputs;
}

void Session::enqueue(std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  const std::scoped_lock lock(mutex_);
  check_count(engine_.inputs(), inputs.size(), "input");
  input_addresses_.clear();
  for (size_t i = 0; i < inputs.size(); ++i) {
    check_memory(engine_.inputs()[i], inputs[i], "input", /*may_be_on_host=*/false);
    input_addresses_.push_back(inputs[i].data());
  }
  bind(inputs);
  if (call_.is_staged) return enqueue_stages(inputs, outputs);

  check_outputs(inputs, outputs, call_.output_shapes, /*may_be_on_host=*/false);
  output_addresses_.clear();
  for (const Tensor& output : outputs) {
    if (output.size() > 0) output_addresses_.push_back(output.data());
  }
  const bool holds_too_much = held_.size() > kMostHeldTensors || held_bytes_ > kMostHeldBytes;
  if (holds_too_much && !stream_->is_capturing()) settle();
  if (device_.kind != Device::Kind::Cpu) {
    hold(inputs);
    hold(outputs);
  }
  if (!enqueued_program_) enqueued_program_ = program_;
  launch();
}

void Session::enqueue_stages(std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  if (stream_->is_capturing()) {
    throw InputError(fmt::format(
        "'{}' runs in stages, with the host between them, so a CUDA graph cannot capture it",
        engine_.settings().name));
  }
  if (device_ == Device() || !engine_.settings().disabled_ops.empty()) return run(inputs, outputs);
  // A wait between stages would not mind the overflow of a narrower program.
  if (enqueued_program_ != program_ || held_.size() > kMostHeldTensors ||
      held_bytes_ > kMostHeldBytes) {
    settle();
  }
  hold(inputs);
  hold(outputs);
  enqueued_program_ = program_;
  const auto faults =
      start_stages(inputs, [&](std::span<const Shape> shapes, std::span<const Tensor> /*made*/) {
        check_outputs(inputs, outputs, shapes, /*may_be_on_host=*/false);
        return outputs;
      });
  if (faults) save(*faults);
}

void Session::hold(std::span<const Tensor> tensors) {
  for (const Tensor& tensor : tensors) {
    if (std::ranges::find(held_, tensor.data(), &Tensor::data) != held_.end()) continue;
    held_.push_back(tensor);
    held_bytes_ += tensor.bytes();
  }
}

void Session::settle() {
  if (enqueued_program_) save(stream_->wait());
}

void Session::save(const plan::Faults& faults) {
  stage_pool_.settle();
  const auto program = std::exchange(enqueued_program_, nullptr);
  held_.clear();
  held_bytes_ = 0;
  unreported_.bad_index |= faults.bad_index;
  if (faults.overflow && program->types().may_use(DType::F16)) {
    unreported_.overflow = true;
    engine_.widen(*program, std::nullopt);
  }
}

void Session::wait() {
  const std::scoped_lock lock(mutex_);
  // The caller may have replayed a captured call, which this session did not see.
  if (!enqueued_program_) enqueued_program_ = program_;
  settle();
  const plan::Faults faults = std::exchange(unreported_, {});
  if (faults.overflow) {
    throw Overflow(
        "a value did not fit FP16, so the outputs are wrong; enqueue the call again, and it runs "
        "on a wider plan");
  }
  if (faults.bad_index) fail_on_index(engine_);
}

Tensor Session::to_host(const Tensor& tensor) {
  if (tensor.device() == Device()) return tensor;
  Tensor result(tensor.dtype(), tensor.shape());
  copy(*stream_, result, tensor);
  return result;
}

}  // namespace ingot::runtime

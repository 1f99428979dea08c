#include <fmt/format.h>
#include <ingot/error.h>

#include <algorithm>

#include "runtime/files.h"
#include "runtime/range_guard.h"
#include "runtime/samples.h"
#include "runtime/session.h"
#include "runtime/shapes.h"
#include "runtime/tensors.h"

namespace ingot {
namespace {

using namespace runtime;

bool any_on_gpu(std::span<const Tensor> tensors) {
  return std::ranges::any_of(tensors, [](const Tensor& x) { return x.device() != Device(); });
}

/// A context's own stream does not wait for the one on which most programs make their tensors.
void await_default_stream(EngineState& engine, std::span<const Tensor> tensors) {
  if (any_on_gpu(tensors)) engine.borrow_session(/*on_default_stream=*/true)->stream().wait();
}

Tensor copy_into(EngineState& engine, Tensor to, const Tensor& from) {
  if (from.device() != Device() && from.device() != engine.backend().device()) {
    throw InputError(fmt::format("the tensor is on {}, but the engine runs on {}",
                                 name_of(from.device()), name_of(engine.backend().device())));
  }
  copy(engine.borrow_session(from.device() != Device())->stream(), to, from);
  return to;
}

}  // namespace

Context::Context(std::unique_ptr<Session> session) : session_(std::move(session)) {}
Context::Context(Context&&) noexcept = default;
Context& Context::operator=(Context&&) noexcept = default;
Context::~Context() = default;

std::vector<Tensor> Context::run(std::span<const Tensor> inputs) {
  await_default_stream(session_->engine(), inputs);
  return session_->run(inputs);
}

NamedTensors Context::run(const NamedTensors& inputs) {
  const EngineState& engine = session_->engine();
  return by_name(engine.outputs(), run(by_position(engine.inputs(), inputs, "input")));
}

void Context::run(std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  await_default_stream(session_->engine(), inputs);
  await_default_stream(session_->engine(), outputs);
  session_->run(inputs, outputs);
}

std::vector<Tensor> Context::run_borrowing(std::span<const Tensor> inputs) {
  await_default_stream(session_->engine(), inputs);
  return session_->run_borrowing(inputs);
}

void Context::enqueue(std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  session_->enqueue(inputs, outputs);
}

void Context::enqueue(const NamedTensors& inputs, const NamedTensors& outputs) {
  const EngineState& engine = session_->engine();
  enqueue(by_position(engine.inputs(), inputs, "input"),
          by_position(engine.outputs(), outputs, "output"));
}

void Context::wait() { session_->wait(); }
uintptr_t Context::stream() const { return session_->stream().native(); }

const std::string& Engine::name() const { return state_->settings().name; }
Device Engine::device() const { return state_->backend().device(); }
std::string Engine::device_name() const { return state_->backend().name(); }
Precision Engine::precision() const { return state_->precision(); }
bool Engine::is_zero_copy() const { return state_->is_zero_copy(); }
const Accuracy& Engine::accuracy() const { return state_->settings().accuracy; }
const std::vector<TensorInfo>& Engine::inputs() const { return state_->inputs(); }
const std::vector<TensorInfo>& Engine::outputs() const { return state_->outputs(); }
const std::string& Engine::vision_settings() const { return state_->settings().vision; }

std::vector<Shape> Engine::output_shapes(std::span<const Shape> input_shapes) const {
  check_count(inputs(), input_shapes.size(), "input");
  for (size_t i = 0; i < input_shapes.size(); ++i) check_shape(inputs()[i], input_shapes[i]);
  Call call = state_->program()->bind(input_shapes);
  if (!call.is_staged) return std::move(call.output_shapes);

  const std::optional<Lowering> lowering = lower(*state_->importer(), inputs(), input_shapes);
  std::vector<Shape> shapes;
  for (const TensorInfo& output : outputs()) {
    if (lowering) {
      shapes.push_back(ir::specialize(lowering->graph.outputs[shapes.size()]->shape));
      continue;
    }
    if (!is_fixed(output)) {
      throw InputError(
          fmt::format("the size of the output '{}' depends on the data; use `run`", output.name));
    }
    shapes.emplace_back();
    for (const Axis& axis : output.shape) shapes.back().push_back(axis.extent);
  }
  return shapes;
}

std::vector<Tensor> Engine::random_inputs(const NamedShapes& shapes, uint64_t seed) const {
  std::vector<Tensor> tensors =
      generate_inputs(state_->importer()->model(),
                      complete_shapes(inputs(), shapes, state_->settings().example_shapes), seed);
  fit_to_ranges(state_->calibrated_inputs(), tensors);
  return tensors;
}

void Engine::warmup(int calls, const NamedShapes& shapes) const {
  const std::vector<Tensor> tensors = random_inputs(shapes);
  for (int i = 0; i < calls; ++i) run(tensors);
}

std::vector<Tensor> Engine::run(std::span<const Tensor> inputs) const {
  return state_->borrow_session(any_on_gpu(inputs))->run(inputs);
}

NamedTensors Engine::run(const NamedTensors& named) const {
  return by_name(outputs(), run(by_position(inputs(), named, "input")));
}

void Engine::run(std::span<const Tensor> inputs, std::span<const Tensor> outputs) const {
  state_->borrow_session(any_on_gpu(inputs) || any_on_gpu(outputs))->run(inputs, outputs);
}

Context Engine::context(std::optional<uintptr_t> stream) const {
  return Context(std::make_unique<Session>(*state_, state_->backend().make_stream(stream), state_));
}

Tensor Engine::allocate(DType dtype, Shape shape) const {
  return runtime::allocate(state_->backend(), dtype, std::move(shape));
}

Tensor Engine::allocate_host(DType dtype, Shape shape) const {
  const auto memory =
      state_->backend().allocate_host(std::max<size_t>(checked_bytes(dtype, shape), 1));
  return {dtype, std::move(shape), memory.get(), Device(), memory};
}

Tensor Engine::to_device(const Tensor& tensor) const {
  return copy_into(*state_, allocate(tensor.dtype(), tensor.shape()), tensor);
}

Tensor Engine::to_host(const Tensor& tensor) const {
  return copy_into(*state_, Tensor(tensor.dtype(), tensor.shape()), tensor);
}

void Engine::save(const std::filesystem::path& file) const {
  AtomicFile output(file);
  write_engine(state_->file(), [&](std::string_view bytes) { output.write(bytes); });
  output.commit();
}

std::string Engine::serialize() const {
  std::string content;
  write_engine(state_->file(), [&](std::string_view bytes) { content += bytes; });
  return content;
}

}  // namespace ingot

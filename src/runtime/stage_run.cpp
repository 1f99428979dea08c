#include "runtime/stage_run.h"

#include <ingot/error.h>

#include <algorithm>

#include "ir/elements.h"
#include "ir/fold.h"
#include "ir/ops.h"
#include "onnx/operators.h"
#include "support/hash.h"
#include "support/log.h"

namespace ingot::runtime {
namespace {

using onnx::Block;
using onnx::Slot;
using onnx::Step;
using Kind = Slot::Kind;

uint64_t free_axes(const onnx::ValueInfo& input) {
  if (!input.shape) return Slot::kAllFree;
  uint64_t bits = 0;
  for (auto axis = input.shape->rbegin(); axis != input.shape->rend(); ++axis) {
    bits = bits << 1 | (axis->extent ? 0 : 1);
  }
  return bits;
}

Slot content_of(const Tensor& on_host) {
  const onnx::ElementType type = onnx::element_type(on_host.dtype());
  return is_float(on_host.dtype())
             ? Slot::of_constant(type, ir::constant(on_host))
             : Slot::of_integers(type, on_host.shape(), ir::to_integers(on_host));
}

Tensor host_value(const Slot& slot) {
  if (slot.kind == Kind::Constant) return ir::known_tensor(slot.constant).value();
  if (slot.kind != Kind::Integers) onnx::fail("a tensor is missing");
  return ir::from_integers(onnx::storage_type(slot.type), slot.tensor.shape(), slot.numbers());
}

}  // namespace

StageRun::StageRun(StageResources& shared, StagePool& pool, plan::Stream& stream,
                   bool stops_on_overflow)
    : shared_(shared),
      program_(shared.importer->program()),
      slots_(program_.names.size()),
      pool_(&pool),
      stream_(&stream),
      stops_on_overflow_(stops_on_overflow) {}

StageRun::StageRun(StageResources& shared, Trial& trial)
    : shared_(shared),
      program_(shared.importer->program()),
      slots_(program_.names.size()),
      trial_(&trial) {}

std::vector<Slot> StageRun::run(std::span<const Tensor> inputs, std::span<const ir::Shape> terms) {
  std::vector<Slot> slots;
  for (size_t i = 0; i < inputs.size(); ++i) {
    slots.push_back(
        {Kind::Stored, program_.input_types.at(i), inputs[i], free_axes(shared_.inputs.at(i))});
    if (!terms.empty()) slots.back().terms = terms[i];
  }
  if (pool_ != nullptr) {
    if (pool_->is_overdue()) wait();
    pool_->start_call();
  }
  std::vector<Slot> outputs = run_block(program_.main, std::move(slots));
  for (Slot& output : outputs) {
    Tensor& tensor = output.tensor;
    if (tensor.size() == 0) tensor = allocate(tensor.dtype(), tensor.shape());
  }
  return outputs;
}

// Memory and content.

void StageRun::wait() {
  ++counts_.waits;
  const plan::Faults faults = stream_->wait();
  pool_->settle();
  if ((faults.overflow && stops_on_overflow_) || faults.bad_index) throw plan::Faults(faults);
}

Tensor StageRun::allocate(DType dtype, std::vector<int64_t> shape) {
  const size_t bytes = Tensor(dtype, shape, nullptr).bytes();
  std::shared_ptr<void> memory;
  if (bytes > 0 && pool_ != nullptr) {
    memory = pool_->allocate(bytes, [&](size_t size) { return shared_.backend->allocate(size); });
  }
  return {dtype, std::move(shape), memory.get(), shared_.backend->device(), memory};
}

Tensor StageRun::download(const Tensor& tensor) {
  Tensor copy = pool_->hold(Tensor(tensor.dtype(), tensor.shape()));
  stream_->download(copy.data(), tensor.data(), tensor.bytes());
  return copy;
}

ir::Dim StageRun::guess(int64_t low, int64_t high, int64_t usual) {
  return is_choosing_ ? trial_->choose(low, high, usual) : usual;
}

Slot StageRun::imagine(const Tensor& tensor, const std::optional<ir::Dim>& most) {
  constexpr int64_t kMostChoices = 16;
  constexpr int64_t kUsualSize = 64;
  if (is_float(tensor.dtype()) || tensor.size() > kMostChoices) {
    throw Trial::Unforeseeable{"plans depend on floats or lists that are computed from the data"};
  }
  const int64_t largest = tensor.dtype() == DType::Bool ? 1
                          : size_of(tensor.dtype()) > 2 ? kLargestChoice
                                                        : INT8_MAX;
  const int64_t lowest = ir::is_signed_integer(tensor.dtype()) ? -largest : 0;
  const int64_t usual = std::min(kUsualSize, largest);
  std::vector<ir::Dim> terms;
  std::vector<int64_t> values;
  while (std::ssize(terms) < tensor.size()) {
    if (!most) {
      terms.push_back(guess(lowest, largest, usual));
    } else {
      terms.push_back(is_choosing_ ? trial_->choose(0, *most, usual) : *most);
    }
    values.push_back(terms.back().hint());
  }
  Slot slot = Slot::of_integers(onnx::element_type(tensor.dtype()), tensor.shape(), values);
  slot.terms = std::move(terms);
  return slot;
}

/// Gives the contents at the places of their sources, after one wait.
std::vector<Slot> StageRun::read(std::span<const Tensor> sources,
                                 std::span<const onnx::Stage::Read> wanted,
                                 std::span<const ir::Dim> terms) {
  if (wanted.empty()) return {};
  std::vector<Slot> contents(sources.size());
  if (trial_ != nullptr) {
    for (const auto& [source, most] : wanted) {
      contents[source] = imagine(sources[source], most ? ir::substitute(*most, terms) : most);
    }
    return contents;
  }
  std::vector<Tensor> copies;
  for (const auto& each : wanted) copies.push_back(download(sources[each.source]));
  wait();
  for (size_t i = 0; i < wanted.size(); ++i) contents[wanted[i].source] = content_of(copies[i]);
  return contents;
}

Slot StageRun::get(onnx::Variable variable) const {
  if (variable == onnx::kAbsent) return {};
  const onnx::Item& constant = program_.constants[variable];
  return constant.tensor ? Slot::of_constant(constant.type, constant.tensor) : slots_[variable];
}

Slot StageRun::integers(const Slot& slot) {
  if (slot.kind == Kind::Integers) return slot;
  if (slot.kind == Kind::Stored)
    return integers(read({&slot.tensor, 1}, std::array{onnx::Stage::Read()})[0]);
  const Tensor value = host_value(slot);
  return Slot::of_integers(slot.type, value.shape(), ir::to_integers(value));
}

ir::Dim StageRun::integer(const Slot& slot) {
  const Slot value = integers(slot);
  if (value.tensor.size() != 1) onnx::fail("a condition or a trip count must be a single number");
  return value.term(0);
}

Slot StageRun::stored(const Slot& slot) {
  if (slot.kind == Kind::Stored) return slot;
  const Tensor value = host_value(slot);
  Slot result{Kind::Stored, slot.type, allocate(value.dtype(), value.shape())};
  if (result.tensor.data() != nullptr) {
    stream_->upload(result.tensor.data(), pool_->hold(value).data(), value.bytes());
  }
  return result;
}

// Stages.

void StageRun::set_inputs(const Block& block, std::vector<Slot> inputs) {
  if (inputs.size() != block.inputs.size()) {
    onnx::fail("a graph with {} inputs is given {}", block.inputs.size(), inputs.size());
  }
  for (size_t i = 0; i < inputs.size(); ++i) slots_[block.inputs[i]] = std::move(inputs[i]);
}

std::vector<Slot> StageRun::run_block(const Block& block, std::vector<Slot> inputs) {
  set_inputs(block, std::move(inputs));
  const onnx::Progress start(block);
  std::shared_ptr<const CompiledStage> compiled;
  std::vector<onnx::Variable> memories;
  while (true) {
    BoundStage bound = find_stage(compiled ? compiled->stage.next.value() : start);
    compiled = bound.compiled;
    std::vector<Slot> results = run_stage(std::move(bound));
    std::ranges::copy(compiled->stage.memories, std::back_inserter(memories));
    if (compiled->stage.next) continue;
    for (const onnx::Variable memory : memories) slots_[memory] = {};
    return results;
  }
}

BoundStage StageRun::find_stage(const onnx::Progress& progress) {
  // A trial leaves the count alone, so that seeded draws do not depend on the profile.
  const int64_t count = trial_ != nullptr ? 1 : ++shared_.stages_run;
  const int64_t chance = trial_ != nullptr ? 1 : shared_.chance;
  slots_[program_.entropy] = Slot::of_integers(onnx::ElementType::I64, {2}, {{count, chance}});
  auto found = shared_.stages.find(progress.key, slots_, /*stays=*/trial_ != nullptr,
                                   trial_ != nullptr ? trial_->preferred_plan() : nullptr);
  return found ? std::move(*found) : add_stage(progress);
}

BoundStage StageRun::add_stage(const onnx::Progress& progress) {
  // Most points need one stage, or one more for a loop's later rounds.
  constexpr size_t kMostSpecialStages = 2;
  const auto compiled = std::make_shared<CompiledStage>();
  onnx::Stage& stage = compiled->stage;
  try {
    stage.lower(program_, progress, slots_,
                shared_.stages.count_alike(progress.key, slots_) >= kMostSpecialStages);
  } catch (const ModelError&) {
    if (trial_ == nullptr) throw;
    trial_->follow(*stage.symbols, stage.derivations, stage.terms(slots_));
    trial_->fail(hash_mix(progress.key, stage.symbols->guards().size()));
    throw;
  }
  if (!stage.graph.outputs.empty()) {
    ++counts_.compilations;
    compiled->executable = shared_.compile(stage.graph, stage.symbols->hints());
  }
  stage.symbols->seal();
  log::debug("compiled a stage of {} kernels, from step {} of {}, with the guards:\n{}",
             compiled->executable ? compiled->executable->kernel_count() : 0,
             std::ranges::find(progress.done, false) - progress.done.begin(), progress.done.size(),
             stage.symbols->describe_guards());
  shared_.stages.insert(progress.key, compiled, /*stays=*/trial_ != nullptr);
  return {compiled, stage.bind(slots_).value()};
}

std::vector<Slot> StageRun::run_stage(BoundStage bound) {
  const onnx::Stage& stage = bound.compiled->stage;
  const ir::Bindings bindings = bound.arguments.bindings;
  std::vector<ir::Dim> terms;
  if (trial_ != nullptr) {
    terms = trial_->follow(*stage.symbols, stage.derivations, stage.terms(slots_));
    trial_->reach(*stage.symbols);
  }
  ++counts_.stages;
  counts_.draws += std::ranges::count(stage.uses, program_.entropy);

  std::vector<Tensor>& sources = bound.arguments.inputs;
  for (const ir::Value& output : stage.graph.outputs) {
    try {
      sources.push_back(allocate(output->dtype, ir::evaluate(output->shape, bindings)));
    } catch (const OutOfMemory& error) {
      if (!output->origin) throw;
      throw OutOfMemory(fmt::format("node '{}': {}", output->origin->name, error.what()));
    }
  }
  const auto& executable = bound.compiled->executable;
  if (executable) counts_.kernels += executable->kernel_count();
  if (executable && stream_ != nullptr) {
    std::vector<void*> addresses;
    for (const Tensor& source : sources) addresses.push_back(source.data());
    const size_t count = stage.graph.inputs.size();
    stream_->launch(executable, {bindings, std::span(addresses).first(count),
                                 std::span(addresses).subspan(count)});
  }
  const std::vector<Slot> contents = read(sources, stage.reads, terms);

  const onnx::Recipe::Outcome outcome{bindings, terms, sources, contents};
  std::vector<Slot> results;
  for (const onnx::Recipe& recipe : stage.results) {
    results.push_back(recipe.untouched != onnx::kAbsent ? slots_[recipe.untouched]
                                                        : recipe.follow(outcome));
  }
  for (const auto& [variable, recipe] : stage.definitions) {
    slots_[variable] = recipe.follow(outcome);
  }
  for (const onnx::Variable variable : stage.finished) slots_[variable] = {};
  sources.clear();
  for (const Step* step : stage.hosted) run_hosted(*step);
  return results;
}

// Control flow.

std::vector<Slot> StageRun::results_of(const Step& step) {
  if (step.op->name == "Loop") return run_loop(step);
  Slot first = get(step.inputs.at(0));
  if (step.op->name == "If") {
    return run_block(step.block(integer(first) != 0 ? "then_branch" : "else_branch"), {});
  }
  if (step.op->name == "SequenceInsert") {
    Slot element = get(step.inputs[1]);
    const bool is_tensor = element.kind != Kind::Nothing && element.kind != Kind::Sequence;
    if (first.kind != Kind::Sequence || !is_tensor) onnx::fail("it needs a sequence and a tensor");
    first.elements.push_back(std::move(element));
  }
  return {std::move(first)};
}

void StageRun::run_hosted(const Step& step) {
  try {
    std::vector<Slot> results = results_of(step);
    if (results.size() < step.outputs.size()) onnx::fail("it has too many outputs");
    for (size_t i = 0; i < step.outputs.size(); ++i) {
      if (step.outputs[i] != onnx::kAbsent) slots_[step.outputs[i]] = std::move(results[i]);
    }
  } catch (const ModelError& error) {
    onnx::fail("{}: {}", step.title(), error.what());
  }
}

}  // namespace ingot::runtime

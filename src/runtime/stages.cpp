#include "runtime/stages.h"

#include <ingot/error.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <mutex>
#include <random>
#include <unordered_map>

#include "ir/elements.h"
#include "ir/fold.h"
#include "ir/ops.h"
#include "onnx/operators.h"
#include "onnx/ops/control.h"
#include "onnx/stage.h"
#include "support/log.h"

namespace ingot::runtime {
namespace {

using onnx::Block;
using onnx::Slot;
using onnx::Step;
using Kind = Slot::Kind;

struct CompiledStage {
  onnx::Stage stage;
  std::shared_ptr<const plan::Executable> executable;  // Null if the stage computes nothing.
};

using StagePtr = std::shared_ptr<const CompiledStage>;

/// The stages that start at each point of a block, the most recently used first.
class StageCache {
 public:
  std::pair<StagePtr, onnx::Stage::Arguments> find(uint64_t key, const onnx::Slots& slots) {
    const std::scoped_lock lock(mutex_);
    std::vector<StagePtr>& variants = variants_[key];
    for (auto variant = variants.begin(); variant != variants.end(); ++variant) {
      if (auto arguments = (*variant)->stage.bind(slots)) {
        std::rotate(variants.begin(), variant, variant + 1);
        return {variants.front(), std::move(*arguments)};
      }
    }
    return {};
  }

  void insert(uint64_t key, StagePtr stage) {
    constexpr size_t kMaxVariants = 64;
    constexpr size_t kMaxPoints = 4096;
    const std::scoped_lock lock(mutex_);
    if (variants_.size() > kMaxPoints) variants_.clear();
    std::vector<StagePtr>& variants = variants_[key];
    variants.insert(variants.begin(), std::move(stage));
    if (variants.size() > kMaxVariants) variants.pop_back();
  }

 private:
  std::mutex mutex_;
  std::unordered_map<uint64_t, std::vector<StagePtr>> variants_;
};

/// Memory for the tensors between stages, used by one stream at a time. A block can be handed out
/// again while kernels still read it, since the stream runs its work in order.
class Pool {
 public:
  std::shared_ptr<void> allocate(plan::Backend& backend, size_t bytes) {
    // Four sizes to a power of two.
    const size_t step = std::max<size_t>(std::bit_floor(bytes) / 4, 256);
    const size_t size = (bytes + step - 1) / step * step;
    Shelf& shelf = shelves_[size];
    shelf.last_used = call_;
    if (shelf.blocks.empty()) shelf.blocks.push_back(backend.allocate(size));
    std::shared_ptr<void> block = std::move(shelf.blocks.back());
    shelf.blocks.pop_back();
    return {block.get(), [&shelf, block](void*) { shelf.blocks.push_back(block); }};
  }

  /// Frees the sizes that recent calls did without. All blocks must be back, and the stream idle.
  void end_call() {
    constexpr size_t kRecentCalls = 8;
    ++call_;
    std::erase_if(shelves_,
                  [&](const auto& entry) { return entry.second.last_used + kRecentCalls < call_; });
  }

 private:
  struct Shelf {
    std::vector<std::shared_ptr<void>> blocks;
    size_t last_used = 0;
  };
  std::unordered_map<size_t, Shelf> shelves_;
  size_t call_ = 0;
};

/// What the calls of one runner share.
struct Resources {
  std::shared_ptr<const onnx::Importer> importer;
  std::vector<onnx::ValueInfo> inputs;
  std::shared_ptr<plan::Backend> backend;
  StagedRunner::Compiler compile;

  StageCache stages;
  std::atomic<int64_t> stages_run = 0;
  int64_t chance = std::random_device()();

  std::mutex mutex;
  std::vector<std::unique_ptr<Pool>> idle_pools;
  std::unordered_map<DType, std::shared_ptr<const plan::Executable>> copiers;

  /// Copies as many elements as its one binding says.
  std::shared_ptr<const plan::Executable> copier(DType dtype) {
    const std::scoped_lock lock(mutex);
    auto& executable = copiers[dtype];
    if (!executable) {
      const auto symbols = std::make_shared<ir::Symbols>();
      const ir::Value x = ir::input(0, dtype, {symbols->add("count", 1021)});
      executable = compile({{x}, {x}}, symbols->hints());
      symbols->seal();
    }
    return executable;
  }
};

/// One call.
class Run {
 public:
  Run(Resources& shared, Pool& pool, plan::Stream& stream, bool stops_on_overflow)
      : shared_(shared),
        program_(shared.importer->program()),
        pool_(pool),
        stream_(stream),
        stops_on_overflow_(stops_on_overflow),
        slots_(program_.names.size()) {}

  StagedRunner::Result run(std::span<const Tensor> inputs) {
    std::vector<Slot> slots;
    for (size_t i = 0; i < inputs.size(); ++i) {
      slots.push_back(
          {Kind::Stored, program_.input_types.at(i), inputs[i], free_axes(shared_.inputs.at(i))});
    }
    StagedRunner::Result result;
    try {
      const std::vector<Slot> outputs = run_block(program_.main, std::move(slots));
      for (const Slot& output : outputs) result.outputs.push_back(stored(output).tensor);
      wait();
    } catch (const plan::Faults& faults) {
      return {{}, faults};
    } catch (...) {
      stream_.wait();
      throw;
    }
    result.kernels = kernels_;
    return result;
  }

 private:
  static uint64_t free_axes(const onnx::ValueInfo& input) {
    if (!input.shape) return Slot::kAllFree;
    uint64_t bits = 0;
    for (auto axis = input.shape->rbegin(); axis != input.shape->rend(); ++axis) {
      bits = bits << 1 | (axis->extent ? 0 : 1);
    }
    return bits;
  }

  /// Throws the faults, since what was computed after one cannot be trusted to steer the run.
  void wait() {
    const plan::Faults faults = stream_.wait();
    in_use_.clear();
    if ((faults.overflow && stops_on_overflow_) || faults.bad_index) throw plan::Faults(faults);
  }

  void launch(const std::shared_ptr<const plan::Executable>& executable,
              const plan::Arguments& arguments) {
    kernels_ += executable->kernel_count();
    stream_.launch(executable, arguments);
  }

  Tensor allocate(DType dtype, std::vector<int64_t> shape, bool is_result = false) {
    const size_t bytes = Tensor(dtype, shape, nullptr).bytes();
    std::shared_ptr<void> memory;
    if (bytes > 0)
      memory =
          is_result ? shared_.backend->allocate(bytes) : pool_.allocate(*shared_.backend, bytes);
    if (is_result) in_use_.push_back(memory);
    return {dtype, std::move(shape), memory.get(), shared_.backend->device(), memory};
  }

  /// Complete after `wait`.
  Tensor download(const Tensor& tensor) {
    Tensor copy(tensor.dtype(), tensor.shape());
    in_use_.push_back(std::make_shared<Tensor>(copy));
    stream_.download(copy.data(), tensor.data(), tensor.bytes());
    return copy;
  }

  Tensor host_value(const Slot& slot) {
    if (slot.kind == Kind::Constant) return ir::known_tensor(slot.constant).value();
    if (slot.kind == Kind::Integers) {
      return ir::from_integers(onnx::storage_type(slot.type), slot.tensor.shape(),
                               slot.tensor.values<int64_t>());
    }
    if (slot.kind != Kind::Stored) onnx::fail("a tensor is missing");
    Tensor copy = download(slot.tensor);
    wait();
    return copy;
  }

  int64_t integer(const Slot& slot) {
    const Tensor value = host_value(slot);
    if (value.size() != 1) onnx::fail("a condition or a trip count must be a single number");
    return ir::to_integers(value)[0];
  }

  Slot stored(const Slot& slot) {
    if (slot.kind == Kind::Stored) return slot;
    const auto value = std::make_shared<Tensor>(host_value(slot));
    Slot result{Kind::Stored, slot.type, allocate(value->dtype(), value->shape())};
    in_use_.push_back(value);
    if (value->size() > 0) stream_.upload(result.tensor.data(), value->data(), value->bytes());
    return result;
  }

  Slot get(onnx::Variable variable) const {
    if (variable == onnx::kAbsent) return {};
    const onnx::Item& constant = program_.constants[variable];
    return constant.tensor ? Slot{Kind::Constant, constant.type, {}, 0, constant.tensor}
                           : slots_[variable];
  }

  // Stages.

  std::vector<Slot> run_block(const Block& block, std::vector<Slot> inputs) {
    if (inputs.size() != block.inputs.size()) {
      onnx::fail("a graph with {} inputs is given {}", block.inputs.size(), inputs.size());
    }
    for (size_t i = 0; i < inputs.size(); ++i) slots_[block.inputs[i]] = std::move(inputs[i]);
    const onnx::Progress start(block);
    StagePtr compiled;
    std::vector<onnx::Variable> memories;
    while (true) {
      const onnx::Progress& progress = compiled ? *compiled->stage.next : start;
      slots_[program_.entropy] =
          Slot::of_integers(onnx::ElementType::I64, {2}, {{++shared_.stages_run, shared_.chance}});
      auto [found, arguments] = find_stage(progress);
      compiled = std::move(found);
      std::vector<Slot> results =
          run_stage(*compiled, std::move(arguments), &block == &program_.main);
      std::ranges::copy(compiled->stage.memories, std::back_inserter(memories));
      if (compiled->stage.next) continue;
      for (const onnx::Variable memory : memories) slots_[memory] = {};
      return results;
    }
  }

  std::pair<StagePtr, onnx::Stage::Arguments> find_stage(const onnx::Progress& progress) {
    if (auto found = shared_.stages.find(progress.key, slots_); found.first) return found;
    const auto compiled = std::make_shared<CompiledStage>(onnx::Stage(program_, progress, slots_));
    const onnx::Stage& stage = compiled->stage;
    if (!stage.graph.outputs.empty())
      compiled->executable = shared_.compile(stage.graph, stage.symbols->hints());
    stage.symbols->seal();
    log::debug("compiled a stage of {} kernels, from step {} of {}",
               compiled->executable ? compiled->executable->kernel_count() : 0,
               std::ranges::find(progress.done, false) - progress.done.begin(),
               progress.done.size());
    shared_.stages.insert(progress.key, compiled);
    return {compiled, stage.bind(slots_).value()};
  }

  std::vector<Slot> run_stage(const CompiledStage& compiled, onnx::Stage::Arguments arguments,
                              bool is_main) {
    const onnx::Stage& stage = compiled.stage;
    const ir::Bindings bindings = arguments.bindings;
    std::vector<Tensor>& sources = arguments.inputs;
    for (const ir::Value& output : stage.graph.outputs) {
      try {
        sources.push_back(
            allocate(output->dtype, ir::evaluate(output->shape, bindings), is_main && !stage.next));
      } catch (const OutOfMemory& error) {
        if (!output->origin) throw;
        throw OutOfMemory(fmt::format("node '{}': {}", output->origin->name, error.what()));
      }
    }
    if (compiled.executable) {
      std::vector<void*> addresses;
      for (const Tensor& source : sources) addresses.push_back(source.data());
      const size_t count = stage.graph.inputs.size();
      launch(compiled.executable,
             {bindings, std::span(addresses).first(count), std::span(addresses).subspan(count)});
    }
    std::vector<Tensor> copies(stage.reads.empty() ? 0 : sources.size());
    for (const size_t source : stage.reads) copies[source] = download(sources[source]);
    if (!stage.reads.empty()) wait();

    std::vector<Slot> results;
    for (const onnx::Recipe& recipe : stage.results) {
      results.push_back(recipe.untouched != onnx::kAbsent
                            ? slots_[recipe.untouched]
                            : recipe.follow(bindings, sources, copies));
    }
    for (const auto& [variable, recipe] : stage.definitions)
      slots_[variable] = recipe.follow(bindings, sources, copies);
    for (const onnx::Variable variable : stage.finished) slots_[variable] = {};
    sources.clear();
    for (const Step* step : stage.hosted) run_hosted(*step);
    return results;
  }

  // Control flow.

  std::vector<Slot> results_of(const Step& step) {
    if (step.op->name == "Loop") return run_loop(step);
    Slot first = get(step.inputs.at(0));
    if (step.op->name == "If")
      return run_block(step.block(integer(first) != 0 ? "then_branch" : "else_branch"), {});
    if (step.op->name == "SequenceInsert") {
      Slot element = get(step.inputs[1]);
      const bool is_tensor = element.kind != Kind::Nothing && element.kind != Kind::Sequence;
      if (first.kind != Kind::Sequence || !is_tensor)
        onnx::fail("it needs a sequence and a tensor");
      first.elements.push_back(std::move(element));
    }
    return {std::move(first)};
  }

  void run_hosted(const Step& step) {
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

  /// Frees whatever may change between rounds, so that one compiled body serves them all.
  Slot carried(Slot slot, const Slot& before) {
    constexpr int64_t kMaxIntegers = 8;
    if (slot.kind == Kind::Constant) {
      const bool is_counter =
          !is_float(slot.constant->dtype) && slot.constant->size() <= kMaxIntegers;
      if (!is_counter) return stored(slot);
      const Tensor value = host_value(slot);
      return Slot::of_integers(slot.type, value.shape(), ir::to_integers(value));
    }
    if (slot.kind == Kind::Integers) slot.free = Slot::kAllFree;
    const std::vector<int64_t>& shape = slot.tensor.shape();
    if (slot.kind == Kind::Stored && before.kind == Kind::Stored &&
        shape.size() == before.tensor.shape().size()) {
      slot.free |= before.free;
      for (size_t axis = 0; axis < shape.size(); ++axis) {
        if (shape[axis] != before.tensor.shape()[axis]) slot.free |= uint64_t{1} << axis;
      }
    }
    return slot;
  }

  std::vector<Slot> run_loop(const Step& step) {
    const onnx::LoopLayout loop(step);
    const Slot trip_count = get(step.inputs[0]);
    const Slot condition = get(step.inputs[1]);
    const int64_t rounds = trip_count.kind == Kind::Nothing ? INT64_MAX : integer(trip_count);
    bool goes_on = condition.kind == Kind::Nothing || integer(condition) != 0;
    const Slot yes{Kind::Constant, onnx::ElementType::Bool, {}, 0, ir::scalar(1, DType::Bool)};

    std::vector<Slot> state;
    for (size_t i = 0; i < loop.carried; ++i) state.push_back(carried(get(step.inputs[2 + i]), {}));
    std::vector<std::vector<Slot>> scans(loop.scanned);
    for (int64_t round = 0; round < rounds && goes_on; ++round) {
      std::vector<Slot> inputs = {Slot::of_integers(onnx::ElementType::I64, {}, {&round, 1}), yes};
      inputs.insert(inputs.end(), state.begin(), state.end());
      std::vector<Slot> outputs = run_block(loop.body, std::move(inputs));
      for (size_t i = 0; i < loop.carried; ++i)
        state[i] = carried(std::move(outputs[1 + i]), state[i]);
      for (size_t i = 0; i < loop.scanned; ++i)
        scans[i].push_back(stored(outputs[1 + loop.carried + i]));
      goes_on = round + 1 < rounds && integer(outputs[0]) != 0;
    }
    for (size_t i = 0; i < loop.scanned; ++i) {
      const onnx::Item none = loop.empty_scan(i);
      state.push_back(scans[i].empty() ? Slot{Kind::Constant, none.type, {}, 0, none.tensor}
                                       : stacked(scans[i]));
    }
    return state;
  }

  Slot stacked(const std::vector<Slot>& layers) {
    const Tensor& first = layers[0].tensor;
    std::vector<int64_t> shape = first.shape();
    shape.insert(shape.begin(), std::ssize(layers));
    Slot result{Kind::Stored, layers[0].type, allocate(first.dtype(), shape),
                layers[0].free << 1 | 1};
    const auto copier = shared_.copier(first.dtype());
    const int64_t count = first.size();
    for (size_t i = 0; i < layers.size(); ++i) {
      const Tensor& layer = layers[i].tensor;
      if (layer.shape() != first.shape() || layer.dtype() != first.dtype()) {
        onnx::fail("a scan output changes its shape or type between rounds");
      }
      void* const source = layer.data();
      void* const target = static_cast<std::byte*>(result.tensor.data()) + i * first.bytes();
      if (count > 0) launch(copier, {{&count, 1}, {&source, 1}, {&target, 1}});
    }
    return result;
  }

  Resources& shared_;
  const onnx::Program& program_;
  Pool& pool_;
  plan::Stream& stream_;
  bool stops_on_overflow_;
  onnx::Slots slots_;
  /// Memory outside the pool that queued work may still touch.
  std::vector<std::shared_ptr<void>> in_use_;
  size_t kernels_ = 0;
};

}  // namespace

struct StagedRunner::Shared : Resources {};

StagedRunner::StagedRunner(std::shared_ptr<const onnx::Importer> importer,
                           std::vector<onnx::ValueInfo> inputs,
                           std::shared_ptr<plan::Backend> backend, Compiler compile)
    : shared_(new Shared{
          {std::move(importer), std::move(inputs), std::move(backend), std::move(compile)}}) {}

StagedRunner::~StagedRunner() = default;

StagedRunner::Result StagedRunner::run(plan::Stream& stream, std::span<const Tensor> inputs,
                                       bool stops_on_overflow) const {
  std::unique_lock lock(shared_->mutex);
  auto& idle = shared_->idle_pools;
  if (idle.empty()) idle.push_back(std::make_unique<Pool>());
  std::unique_ptr<Pool> pool = std::move(idle.back());
  idle.pop_back();
  lock.unlock();

  Result result = Run(*shared_, *pool, stream, stops_on_overflow).run(inputs);
  pool->end_call();
  lock.lock();
  idle.push_back(std::move(pool));
  return result;
}

}  // namespace ingot::runtime

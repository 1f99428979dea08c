#include "runtime/program.h"

#include <ingot/error.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <utility>

#include "ir/ops.h"
#include "passes/passes.h"
#include "runtime/interruption.h"
#include "runtime/partition.h"
#include "runtime/tensors.h"
#include "support/log.h"

namespace ingot::runtime {
namespace {

constexpr int kMostPassingPlans = 32;

/// `$INGOT_DUMP` lists what to print to standard error: any of "import", "graph" and "plan".
template <class Subject>
void dump(std::string_view step, const Subject& subject) {
  const char* wanted = std::getenv("INGOT_DUMP");
  if (!wanted || std::string_view(wanted).find(step) == std::string_view::npos) return;
  fmt::print(stderr, "== {} ==\n{}\n", step, text(subject));
}

class Stopwatch {
 public:
  /// Milliseconds since the previous lap.
  double lap() {
    const auto begin = std::exchange(start_, std::chrono::steady_clock::now());
    return std::chrono::duration<double, std::milli>(start_ - begin).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

void check_workspace(const plan::Schedule& schedule, ir::Bindings bindings, size_t limit) {
  const size_t needed = limit > 0 ? plan::lay_out_arena(schedule, bindings).bytes : 0;
  if (needed <= limit) return;
  throw OutOfMemory(
      fmt::format("these shapes need {} bytes, and --workspace-size allows {}", needed, limit));
}

/// How far shapes are from those that a plan was tuned for.
double distance(ir::Bindings a, ir::Bindings b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += std::abs(std::log1p(a[i]) - std::log1p(b[i]));
  return sum;
}

std::string describe_shapes(std::span<const TensorInfo> inputs, std::span<const Shape> shapes) {
  std::string all;
  for (size_t i = 0; i < inputs.size(); ++i) {
    all += fmt::format("{}'{}' {}", i > 0 ? ", " : "", inputs[i].name, text(shapes[i]));
  }
  return all;
}

}  // namespace

TensorInfo describe(const onnx::ValueInfo& declared) {
  TensorInfo info{.name = declared.name, .has_rank = declared.shape.has_value()};
  if (declared.type != onnx::ElementType::Undefined) info.dtype = onnx::storage_type(declared.type);
  for (const onnx::Axis& axis : declared.shape.value_or(std::vector<onnx::Axis>())) {
    if (axis.extent && *axis.extent >= 0) {
      info.shape.push_back({*axis.extent});
    } else {
      info.shape.push_back(
          {-1, axis.name.empty() ? fmt::format("{}_{}", info.name, info.shape.size()) : axis.name});
    }
  }
  return info;
}

std::vector<TensorInfo> describe_inputs(const onnx::Model& model) {
  std::vector<TensorInfo> inputs;
  for (const onnx::ValueInfo& input : model.graph.inputs) inputs.push_back(describe(input));
  return inputs;
}

std::optional<Lowering> lower(const onnx::Importer& importer, std::span<const TensorInfo> inputs,
                              std::span<const Shape> shapes) {
  Lowering lowering{std::make_shared<ir::Symbols>()};
  // Axes of one name need not be equal, but where they are, one symbol makes a better plan.
  std::map<std::pair<std::string, int64_t>, std::pair<int, ir::Dim>> known;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const TensorInfo& input = inputs[i];
    checked_bytes(input.dtype, shapes[i]);
    ir::Shape shape = ir::to_shape(shapes[i]);
    std::vector<int>& symbols = lowering.symbol_of_axis.emplace_back(shape.size(), -1);
    for (size_t a = 0; a < shape.size(); ++a) {
      if (input.has_rank && !input.shape[a].is_free()) continue;
      const std::string name =
          input.has_rank ? input.shape[a].name : fmt::format("{}_{}", input.name, a);
      const auto [entry, is_new] = known.try_emplace({name, shapes[i][a]});
      if (is_new) {
        entry->second.first = static_cast<int>(lowering.symbols->size());
        entry->second.second = lowering.symbols->add(name, shapes[i][a]);
      }
      std::tie(symbols[a], shape[a]) = entry->second;
    }
    lowering.graph.inputs.push_back(ir::input(static_cast<int>(i), input.dtype, std::move(shape)));
  }
  try {
    auto outputs = importer.lower(lowering.graph.inputs);
    if (!outputs) return std::nullopt;
    lowering.graph.outputs = std::move(*outputs);
  } catch (const ModelError& error) {
    if (known.empty()) throw;
    throw InputError(fmt::format("the model cannot run on {}: {}", describe_shapes(inputs, shapes),
                                 error.what()));
  }
  return lowering;
}

std::optional<std::vector<int64_t>> Program::Plan::bindings_for(
    std::span<const Shape> shapes) const {
  std::vector<int64_t> bindings(symbols->size(), -1);
  for (size_t i = 0; i < shapes.size(); ++i) {
    if (shapes[i].size() != symbol_of_axis[i].size()) return std::nullopt;
    for (size_t a = 0; a < shapes[i].size(); ++a) {
      const int symbol = symbol_of_axis[i][a];
      if (symbol < 0) continue;
      const int64_t earlier = std::exchange(bindings[symbol], shapes[i][a]);
      if (earlier >= 0 && earlier != shapes[i][a]) return std::nullopt;
      if ((shapes[i][a] == 0) != (symbols->hints()[symbol] == 0)) return std::nullopt;
    }
  }
  if (!symbols->admits(bindings)) return std::nullopt;
  return bindings;
}

Call Program::Plan::call(std::span<const Shape> shapes, std::vector<int64_t> bindings) const {
  Call call{.input_shapes = {shapes.begin(), shapes.end()},
            .bindings = std::move(bindings),
            .executable = executable};
  call.output_types = output_types;
  for (const ir::Shape& shape : output_shapes) {
    call.output_shapes.push_back(ir::evaluate(shape, call.bindings));
  }
  return call;
}

Program::Program(std::shared_ptr<const onnx::Importer> importer,
                 std::shared_ptr<plan::Backend> backend, FloatTypes types, Options options)
    : importer_(std::move(importer)),
      inputs_(describe_inputs(importer_->model())),
      backend_(std::move(backend)),
      types_(std::move(types)),
      options_(std::move(options)),
      stages_(
          importer_, importer_->model().graph.inputs, backend_,
          [this](const ir::Graph& graph, ir::Bindings hints) { return compile(graph, hints); }) {
  if (options_.disabled_ops.empty()) return;
  partition_ = std::make_unique<Partition>(importer_->model(), backend_, types_, options_);
  is_staged_ = true;
}

Program::~Program() = default;

StagedRunner::Result Program::run_staged(plan::Stream& stream,
                                         std::span<const Tensor> inputs) const {
  return partition_ ? partition_->run(stream, inputs)
                    : stages_.run(stream, inputs, types_.may_use(DType::F16));
}

Call Program::bind(std::span<const Shape> shapes) {
  std::optional<Call> call = find(shapes);
  if (!call) {
    const std::scoped_lock lock(compiling_);
    call = find(shapes);
    if (!call) call = add_plan(shapes, /*stays=*/false);
  }
  // A plan also serves shapes larger than those that it was made for.
  if (call->executable) {
    check_workspace(call->executable->schedule(), call->bindings, options_.workspace_size);
  }
  return std::move(*call);
}

void Program::prepare(std::span<const Shape> shapes, bool tuned) {
  const std::scoped_lock lock(compiling_);
  if (!is_staged_ && (tuned || !find(shapes))) add_plan(shapes, /*stays=*/true);
}

std::optional<Call> Program::find(std::span<const Shape> shapes) {
  if (is_staged_) return Call{.input_shapes = {shapes.begin(), shapes.end()}, .is_staged = true};
  const std::scoped_lock lock(plans_mutex_);
  auto best = plans_.end();
  std::vector<int64_t> best_bindings;
  std::pair<double, std::vector<int64_t>> best_rank;
  for (auto plan = plans_.begin(); plan != plans_.end(); ++plan) {
    auto bindings = plan->bindings_for(shapes);
    if (!bindings) continue;
    // The hints break ties, so that the order of earlier calls does not.
    const ir::Bindings hints = plan->symbols->hints();
    std::pair rank(distance(*bindings, hints), std::vector(hints.begin(), hints.end()));
    if (best != plans_.end() && rank >= best_rank) continue;
    std::tie(best, best_bindings, best_rank) = std::tuple(plan, std::move(*bindings), rank);
  }
  if (best == plans_.end()) return std::nullopt;
  plans_.splice(plans_.begin(), plans_, best);
  return best->call(shapes, std::move(best_bindings));
}

Call Program::add_plan(std::span<const Shape> shapes, bool stays) {
  Stopwatch watch;
  std::optional<Lowering> lowering = lower(*importer_, inputs_, shapes);
  if (!lowering) {
    is_staged_ = true;
    return *find(shapes);
  }
  log::debug("lowered for {} in {:.0f} ms", describe_shapes(inputs_, shapes), watch.lap());

  Plan plan{lowering->symbols, std::move(lowering->symbol_of_axis)};
  plan.stays = stays;
  ir::Graph& graph = lowering->graph;
  for (const ir::Value& output : graph.outputs) {
    plan.output_shapes.push_back(output->shape);
    plan.output_types.push_back(output->dtype);
  }
  std::erase_if(graph.outputs, [](const ir::Value& output) { return output->size().hint() == 0; });
  const ir::Bindings hints = plan.symbols->hints();
  if (!graph.outputs.empty()) plan.executable = compile(graph, hints);
  plan.symbols->seal();
  if (!hints.empty()) log::debug("the plan's guards:\n{}", plan.symbols->describe_guards());

  Call call = plan.call(shapes, {hints.begin(), hints.end()});
  const std::scoped_lock lock(plans_mutex_);
  plans_.push_front(std::move(plan));
  int passing = 0;
  plans_.remove_if(
      [&](const Plan& other) { return !other.stays && ++passing > kMostPassingPlans; });
  return call;
}

std::shared_ptr<const plan::Executable> Program::compile(const ir::Graph& imported,
                                                         ir::Bindings hints) const {
  Stopwatch watch;
  InterruptionScope::check();
  dump("import", imported);
  const plan::Target target = backend_->target(types_);
  const ir::Graph graph = passes::optimize(imported, target);
  const double optimized = watch.lap();
  dump("graph", graph);
  plan::Schedule schedule = passes::fuse(graph, target);
  const double fused = watch.lap();
  dump("plan", schedule);

  check_workspace(schedule, hints, options_.workspace_size);
  auto executable = backend_->compile(std::move(schedule), hints);
  log::debug("optimised in {:.0f} ms, fused in {:.0f} ms, compiled {} kernels in {:.0f} ms",
             optimized, fused, executable->kernel_count(), watch.lap());
  return executable;
}

}  // namespace ingot::runtime

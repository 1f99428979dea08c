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
#include "runtime/rehearsal.h"
#include "runtime/stage_pool.h"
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

/// False if the model must run in stages. `ir::Derivations` says what `is_general` means.
bool lower_into(Lowering& lowering, const onnx::Importer& importer,
                std::span<const TensorInfo> inputs, std::span<const Shape> shapes,
                bool is_general = false) {
  lowering = {};
  lowering.derivations = ir::Derivations(lowering.symbols, is_general);
  // Axes of one name need not be equal, but where they are, one symbol makes a better plan.
  std::map<std::pair<std::string, int64_t>, std::pair<int, ir::Dim>> known;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const TensorInfo& input = inputs[i];
    checked_bytes(input.dtype, shapes[i]);
    ir::Shape shape = ir::to_shape(shapes[i]);
    std::vector<int>& symbols = lowering.symbol_of_axis.emplace_back(shape.size(), -1);
    for (size_t a = 0; a < shape.size(); ++a) {
      if (input.has_rank && !input.shape[a].is_free()) continue;
      const std::string name = axis_name(input, a);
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
    auto outputs = importer.lower(lowering.graph.inputs, lowering.derivations);
    if (!outputs) return false;
    lowering.graph.outputs = std::move(*outputs);
  } catch (const ModelError& error) {
    if (known.empty()) throw;
    throw InputError(fmt::format("the model cannot run on {}: {}", describe_shapes(inputs, shapes),
                                 error.what()));
  }
  return true;
}

void check_shapes(std::span<const TensorInfo> inputs, std::span<const Shape> shapes) {
  check_count(inputs, shapes.size(), "input");
  for (size_t i = 0; i < shapes.size(); ++i) check_shape(inputs[i], shapes[i]);
}

InputShapes hints_of(std::span<const ir::Shape> terms) {
  InputShapes shapes;
  for (const ir::Shape& shape : terms) {
    std::ranges::transform(shape, std::back_inserter(shapes.emplace_back()), &ir::Dim::hint);
  }
  return shapes;
}

/// Guards a trial's choices as `Plan::bindings_for` checks shapes. Gives its symbols' terms.
std::vector<ir::Dim> follow(Trial& trial, const Lowering& lowering,
                            std::span<const ir::Shape> shapes) {
  std::vector<ir::Dim> terms;
  for (size_t i = 0; i < lowering.symbol_of_axis.size(); ++i) {
    for (size_t a = 0; a < shapes[i].size(); ++a) {
      const int symbol = lowering.symbol_of_axis[i][a];
      if (symbol == std::ssize(terms)) terms.push_back(shapes[i][a]);
      if (symbol >= 0) (shapes[i][a] - terms[symbol]).specialize();
    }
  }
  return trial.follow(*lowering.symbols, lowering.derivations, std::move(terms));
}

}  // namespace

void dump_plan(const plan::Schedule& schedule) { dump("plan", schedule); }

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
  Lowering lowering;
  if (!lower_into(lowering, importer, inputs, shapes)) return std::nullopt;
  return lowering;
}

std::optional<std::vector<int64_t>> Program::Plan::bindings_for(
    std::span<const Shape> shapes) const {
  std::vector<int64_t> bindings;
  for (size_t i = 0; i < shapes.size(); ++i) {
    if (shapes[i].size() != lowering.symbol_of_axis[i].size()) return std::nullopt;
    for (size_t a = 0; a < shapes[i].size(); ++a) {
      const int symbol = lowering.symbol_of_axis[i][a];
      if (symbol == std::ssize(bindings)) bindings.push_back(shapes[i][a]);
      if (symbol >= 0 && bindings[symbol] != shapes[i][a]) return std::nullopt;
    }
  }
  if (!lowering.derivations.complete(bindings) || !lowering.symbols->admits(bindings)) {
    return std::nullopt;
  }
  return bindings;
}

Call Program::Plan::call(std::span<const Shape> shapes, std::vector<int64_t> bindings) const {
  Call call{.input_shapes = {shapes.begin(), shapes.end()},
            .is_staged = is_staged,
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
          [this](const ir::Graph& graph, ir::Bindings hints) { return compile(graph, hints); },
          types_.may_use(DType::F16) || types_.may_use(DType::BF16)) {
  if (options_.disabled_ops.empty()) return;
  partition_ = std::make_unique<Partition>(importer_->model(), backend_, types_, options_);
}

Program::~Program() = default;

StagedRunner::Result Program::start_staged(plan::Stream& stream, StagePool& pool,
                                           std::span<const Tensor> inputs) const {
  StagedRunner::Result result =
      partition_ ? partition_->run(stream, inputs)
                 : stages_.start(stream, pool, inputs, types_.may_use(DType::F16));
  if (result.has_compiled) note_compilation(shapes_of(inputs));
  return result;
}

StagedRunner::Result Program::run_staged(plan::Stream& stream,
                                         std::span<const Tensor> inputs) const {
  StagePool pool;
  try {
    StagedRunner::Result result = start_staged(stream, pool, inputs);
    if (!result.outputs.empty()) result.faults = stream.wait();
    if (result.faults.bad_index) result.outputs.clear();
    return result;
  } catch (...) {
    stream.wait();
    throw;
  }
}

Call Program::bind(std::span<const Shape> shapes) {
  if (partition_) return {.input_shapes = {shapes.begin(), shapes.end()}, .is_staged = true};
  std::optional<BoundPlan> bound = find(shapes, /*stays=*/false);
  if (!bound) {
    const std::scoped_lock lock(compiling_);
    bound = find(shapes, /*stays=*/false);
    Lowering lowering;
    if (!bound) {
      bound = add_plan(lowering, shapes, /*stays=*/false, has_many_plans());
      if (bound->plan->executable) note_compilation(shapes);
    }
  }
  Call call = bound->plan->call(shapes, std::move(bound->bindings));
  // A plan also serves shapes larger than those that it was made for.
  if (call.executable) {
    check_workspace(call.executable->schedule(), call.bindings, options_.workspace_size);
  }
  return call;
}

void Program::prepare(std::span<const Shape> shapes) {
  check_shapes(inputs_, shapes);
  const std::scoped_lock lock(compiling_);
  Lowering lowering;
  if (!partition_) add_plan(lowering, shapes, /*stays=*/true, /*is_general=*/false);
}

Rehearsal Program::prepare(const Profile& profile, const Rehearsal* earlier) {
  for (const InputShapes* shapes : {&profile.low, &profile.best, &profile.high}) {
    check_shapes(inputs_, *shapes);
  }
  std::unique_lock compiling(compiling_);
  const AxisGroups groups = equal_axes(profile);
  Rehearsal found = runtime::rehearse(
      [&](Trial& trial) { rehearse(trial, choose_shapes(trial, profile, groups)); }, earlier);
  compiling.unlock();
  // The model need not take every shape in between, but it must take these.
  bind(profile.low);
  bind(profile.high);
  if (!found.shortfall.empty()) {
    log::warning("some calls within the profile will still compile, since {}", found.shortfall);
  } else {
    const std::scoped_lock lock(plans_mutex_);
    profiles_.push_back(profile);
  }
  return found;
}

AxisGroups Program::equal_axes(const Profile& profile) {
  return find_equal_axes(inputs_, profile, [&](Trial& trial, std::span<const ir::Shape> terms) {
    if (partition_) return partition_->rehearse(trial, terms).has_value();
    // With a name for each axis, no two share a symbol.
    std::vector<TensorInfo> renamed = inputs_;
    size_t count = 0;
    for (TensorInfo& input : renamed) {
      for (Axis& axis : input.shape) axis.name = std::to_string(count++);
    }
    Lowering lowering;
    if (!lower_into(lowering, *importer_, renamed, hints_of(terms))) {
      return stages_.rehearse(trial, terms).has_value();
    }
    follow(trial, lowering, terms);
    trial.reach(*lowering.symbols);
    return true;
  });
}

std::optional<std::vector<TrialOutput>> Program::rehearse(Trial& trial,
                                                          std::span<const ir::Shape> terms) {
  InterruptionScope::check();
  if (partition_) return partition_->rehearse(trial, terms);
  const InputShapes shapes = hints_of(terms);
  std::optional<BoundPlan> bound = find(shapes, /*stays=*/true, trial.preferred_plan());
  Lowering lowering;
  try {
    if (!bound) bound = add_plan(lowering, shapes, /*stays=*/true, has_many_plans());
  } catch (const InputError&) {
    follow(trial, lowering, terms);
    return std::nullopt;
  }
  const Plan& plan = *bound->plan;
  const std::vector<ir::Dim> symbols = follow(trial, plan.lowering, terms);
  trial.reach(*plan.lowering.symbols);
  if (plan.is_staged) return stages_.rehearse(trial, terms);
  std::vector<TrialOutput> outputs;
  for (const ir::Shape& shape : plan.output_shapes) {
    TrialOutput& output = outputs.emplace_back(plan.output_types[outputs.size()]);
    for (const ir::Dim& extent : shape) output.shape.push_back(ir::substitute(extent, symbols));
  }
  return outputs;
}

void Program::note_compilation(std::span<const Shape> shapes) const {
  std::unique_lock lock(plans_mutex_);
  const auto has_shapes = [&](const Profile& profile) { return is_within(shapes, profile); };
  if (std::erase_if(profiles_, has_shapes) == 0) return;
  lock.unlock();
  log::warning("a call on {} had to compile, although a profile spans those shapes",
               describe_shapes(inputs_, shapes));
}

bool Program::has_many_plans() {
  constexpr size_t kMostSpecialPlans = 8;
  const std::scoped_lock lock(plans_mutex_);
  return plans_.size() >= kMostSpecialPlans;
}

std::optional<Program::BoundPlan> Program::find(std::span<const Shape> shapes, bool stays,
                                                const ir::Symbols* preferred) {
  const std::scoped_lock lock(plans_mutex_);
  auto best = plans_.end();
  std::vector<int64_t> best_bindings;
  std::pair<double, std::vector<int64_t>> best_rank;
  for (auto cached = plans_.begin(); cached != plans_.end(); ++cached) {
    auto bindings = cached->plan->bindings_for(shapes);
    if (!bindings) continue;
    // The hints break ties, so that the order of earlier calls does not.
    const ir::Bindings hints = cached->plan->lowering.symbols->hints();
    std::pair rank(distance(*bindings, hints), std::vector(hints.begin(), hints.end()));
    if (cached->plan->lowering.symbols.get() == preferred) rank.first = -1;
    if (best != plans_.end() && rank >= best_rank) continue;
    std::tie(best, best_bindings, best_rank) = std::tuple(cached, std::move(*bindings), rank);
  }
  if (best == plans_.end()) return std::nullopt;
  best->stays |= stays;
  plans_.splice(plans_.begin(), plans_, best);
  return BoundPlan{best->plan, std::move(best_bindings)};
}

Program::BoundPlan Program::add_plan(Lowering& lowering, std::span<const Shape> shapes, bool stays,
                                     bool is_general) {
  Stopwatch watch;
  const auto plan = std::make_shared<Plan>();
  plan->is_staged = !lower_into(lowering, *importer_, inputs_, shapes, is_general);
  // Such a plan has no kernels, so it may as well serve all the shapes that it can.
  if (plan->is_staged && !is_general) {
    plan->is_staged = !lower_into(lowering, *importer_, inputs_, shapes, /*is_general=*/true);
  }
  log::debug("lowered for {} in {:.0f} ms", describe_shapes(inputs_, shapes), watch.lap());

  ir::Graph graph = std::exchange(lowering.graph, {});
  for (const ir::Value& output : graph.outputs) {
    plan->output_shapes.push_back(output->shape);
    plan->output_types.push_back(output->dtype);
  }
  std::erase_if(graph.outputs, [](const ir::Value& output) { return output->size().hint() == 0; });
  ir::Symbols& symbols = *lowering.symbols;
  const ir::Bindings hints = symbols.hints();
  if (!graph.outputs.empty()) plan->executable = compile(graph, hints);
  symbols.seal();
  if (!hints.empty()) log::debug("the plan's guards:\n{}", symbols.describe_guards());
  plan->lowering = lowering;

  const std::scoped_lock lock(plans_mutex_);
  plans_.push_front({plan, stays});
  int passing = 0;
  plans_.remove_if(
      [&](const CachedPlan& other) { return !other.stays && ++passing > kMostPassingPlans; });
  return {plan, {hints.begin(), hints.end()}};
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
  dump_plan(schedule);

  check_workspace(schedule, hints, options_.workspace_size);
  auto executable = backend_->compile(std::move(schedule), hints);
  log::debug("optimised in {:.0f} ms, fused in {:.0f} ms, compiled {} kernels in {:.0f} ms",
             optimized, fused, executable->kernel_count(), watch.lap());
  return executable;
}

}  // namespace ingot::runtime

#include "runtime/precision_check.h"

#include <fmt/ranges.h>
#include <ingot/error.h>

#include <algorithm>
#include <deque>

#include "runtime/compare.h"
#include "runtime/model_edits.h"
#include "runtime/tensors.h"
#include "support/log.h"

namespace ingot::runtime {
namespace {

/// The tolerance is a promise about other inputs too, so the check's own must stay below it.
constexpr double kMargin = 0.8;
/// Enough to find one layer among thousands. Each trial compiles an untuned plan.
constexpr int kMostTrials = 24;
constexpr size_t kMostSearchCases = 4;
constexpr size_t kMostNamedLayers = 8;

/// A sample, with what FP32 gives for it.
struct Case {
  std::vector<Tensor> inputs;
  std::vector<Tensor> expected;
  std::vector<std::optional<Tensor>> parts;
  double error = 0;
};

double error_on(const Engine& engine, const Case& sample) {
  const std::vector<Tensor> got = engine.run(sample.inputs);
  double error = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    error = std::max(error,
                     compare(got[i], sample.expected[i], sample.parts[i]).score(Precision::Fp16));
  }
  return error;
}

/// Gives the samples on which the engine does worst, the worst first.
std::vector<Case> hardest_cases(const Engine& engine, const Engine& reference,
                                const CheckData& data) {
  std::vector<Case> cases;
  for (size_t i = 0; i < data.count; ++i) {
    Case sample{data.sample(i)};
    sample.expected = reference.run(sample.inputs);
    const bool is_alike = i > 0 && shapes_of(sample.inputs) == shapes_of(cases[0].inputs);
    sample.parts =
        is_alike ? cases[0].parts : parts_of_outputs(*reference.state()->importer(), sample.inputs);
    sample.error = error_on(engine, sample);
    cases.push_back(std::move(sample));
    std::ranges::stable_sort(cases, std::greater(), &Case::error);
    cases.resize(std::min(cases.size(), kMostSearchCases));
  }
  return cases;
}

/// Where the check can run: a device that is absent or lacks the type is simulated on the CPU.
Placement place_check(const EngineState& engine) {
  const Placement& own = engine.placement();
  if (own.target.empty() && own.has_narrow_types()) return own;
  return {.threads = own.threads, .simulates_rounding = true};
}

/// Starts with all layers wide, and narrows them again in ever smaller runs of neighbours.
class Search {
 public:
  Search(std::shared_ptr<const onnx::Importer> source, Settings settings, Placement placement,
         std::vector<Case> cases)
      : source_(std::move(source)),
        settings_(std::move(settings)),
        placement_(std::move(placement)),
        cases_(std::move(cases)) {
    settings_.optimization_level = 0;
    settings_.workspace_size = 0;
  }

  /// Gives the layers to widen besides those that the settings have, and the error then left.
  std::pair<Widening, double> run() {
    const std::vector<std::string> layers = narrow_layers();
    std::set<std::string> wide = settings_.widening.layers;
    wide.insert(layers.begin(), layers.end());
    std::optional<double> reached;
    std::deque<std::span<const std::string>> runs;
    const auto split = [&](std::span<const std::string> run) {
      if (run.size() < 2) return;
      runs.insert(runs.end(), {run.first(run.size() / 2), run.subspan(run.size() / 2)});
    };
    split(layers);
    for (int trial = 0; trial < kMostTrials && !runs.empty(); ++trial, runs.pop_front()) {
      std::set<std::string> fewer = wide;
      for (const std::string& layer : runs.front()) fewer.erase(layer);
      if (const std::optional<double> error = try_with(fewer)) {
        wide = std::move(fewer);
        reached = error;
      } else {
        split(runs.front());
      }
    }
    return reached ? std::pair(Widening{false, wide}, *reached) : std::pair(Widening{true}, 0.0);
  }

 private:
  std::vector<std::string> narrow_layers() const {
    const onnx::Graph& graph = source_->model().graph;
    const std::vector<std::string> tensors = computed_tensors(source_->model());
    const std::set<std::string> computed(tensors.begin(), tensors.end());
    const FloatTypes types(settings_);
    std::vector<std::string> layers;
    for (const size_t i : node_order(graph)) {
      const ir::Origin origin = origin_of(graph.nodes[i]);
      const auto is_computed = [&](const std::string& name) { return computed.contains(name); };
      if (std::ranges::any_of(origin.outputs, is_computed) && types.of(origin) != DType::F32) {
        layers.push_back(layer_name(origin));
      }
    }
    return layers;
  }

  /// Gives the error if it is small enough.
  std::optional<double> try_with(const std::set<std::string>& wide) const {
    Settings settings = settings_;
    settings.widening.layers = wide;
    const Engine engine(make_engine(source_, settings, placement_));
    const auto program = engine.state()->program();
    double error = 0;
    for (const Case& sample : cases_) {
      error = std::max(error, error_on(engine, sample));
      if (error > kMargin * settings.accuracy.tolerance) break;
    }
    log::debug("with {} layers in FP32, the error is {:.3g}", wide.size(), error);
    const bool overflowed = !engine.state()->is_current(program.get());
    if (overflowed || error > kMargin * settings.accuracy.tolerance) return std::nullopt;
    return error;
  }

  std::shared_ptr<const onnx::Importer> source_;
  Settings settings_;
  Placement placement_;
  std::vector<Case> cases_;
};

void announce(const Settings& settings) {
  const std::vector<std::string>& layers = settings.accuracy.widened_layers;
  if (settings.widening.everything) {
    log::warning("all layers run in FP32, since nothing narrower met the tolerance of {}",
                 settings.accuracy.tolerance);
    return;
  }
  const std::span named = std::span(layers).first(std::min(layers.size(), kMostNamedLayers));
  log::warning("to meet the tolerance of {}, {} layers run in FP32: {}{}",
               settings.accuracy.tolerance, layers.size(), fmt::join(named, ", "),
               named.size() < layers.size() ? " and more, which `ingot inspect --json` lists" : "");
}

}  // namespace

std::shared_ptr<EngineState> make_engine(const std::shared_ptr<const onnx::Importer>& source,
                                         const Settings& settings, const Placement& placement) {
  const FloatTypes types(settings);
  std::shared_ptr<const onnx::Importer> importer = source;
  if (types.may_use(DType::F16) || types.may_use(DType::BF16)) {
    importer =
        std::make_shared<onnx::Importer>(narrow_weights(source->model(), types, placement.threads));
  }
  return std::make_shared<EngineState>(std::move(importer), settings, placement);
}

std::shared_ptr<EngineState> check_precision(const std::shared_ptr<const onnx::Importer>& source,
                                             std::shared_ptr<EngineState> engine,
                                             const CheckData& data) {
  Settings settings = engine->settings();
  const Placement placement = place_check(*engine);
  // Plans for the samples' shapes would otherwise stay in the engine, tuned for the wrong ones.
  const bool checks_itself = engine->placement().target.empty() &&
                             engine->placement().has_narrow_types() &&
                             std::ranges::all_of(engine->inputs(), is_fixed);
  std::vector<Case> cases;
  {
    const Engine subject =
        checks_itself ? Engine(engine) : scratch_engine(engine->importer(), settings, placement);
    cases = hardest_cases(subject, reference_engine(source, settings.outputs, placement), data);
    settings.widening = subject.state()->program()->types().widening();
  }
  settings.accuracy.error = cases[0].error;

  if (settings.widening.everything || cases[0].error > kMargin * settings.accuracy.tolerance) {
    log::info("{} misses the tolerance, so the layers at fault are being sought",
              name_of(settings.precision));
    settings.widening.everything = false;
    std::tie(settings.widening, settings.accuracy.error) =
        Search(source, settings, placement, std::move(cases)).run();
  }
  if (!settings.widening.everything && settings.widening.layers.empty()) {
    engine->set_accuracy(settings.accuracy);
    return engine;
  }
  settings.accuracy.widened_layers.assign(settings.widening.layers.begin(),
                                          settings.widening.layers.end());
  announce(settings);
  const Placement own = engine->placement();
  engine.reset();
  engine = make_engine(source, settings, own);
  engine->prepare();
  return engine;
}

}  // namespace ingot::runtime

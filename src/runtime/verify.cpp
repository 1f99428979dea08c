#include "runtime/verify.h"

#include <fmt/format.h>
#include <ingot/error.h>

#include <algorithm>
#include <random>

#include "runtime/custom_ops.h"
#include "runtime/engine_state.h"
#include "runtime/judge.h"
#include "runtime/model_edits.h"
#include "runtime/tensors.h"
#include "vision/detection_head.h"

namespace ingot::runtime {
namespace {

/// Of each layer. All elements of all layers would not fit in memory.
constexpr int64_t kMostComparedElements = 16384;

/// The number of elements of each tensor, or zeros if the data decides that.
std::vector<int64_t> sizes_of(onnx::Model model, std::span<const std::string> tensors,
                              std::span<const Tensor> inputs) {
  model.graph.outputs.clear();
  for (const std::string& tensor : tensors) model.graph.outputs.push_back({tensor});
  const onnx::Importer importer(std::move(model));
  std::vector<int64_t> sizes(tensors.size());
  if (const auto lowering = lower(importer, describe_inputs(importer.model()), shapes_of(inputs))) {
    for (size_t i = 0; i < sizes.size(); ++i) sizes[i] = lowering->graph.outputs[i]->size().hint();
  }
  return sizes;
}

/// Runs a model whose outputs are replaced by a fixed sample of each tensor, as F32.
std::vector<Tensor> sample_tensors(const EngineState& engine, std::span<const std::string> tensors,
                                   std::span<const int64_t> sizes, std::span<const Tensor> inputs) {
  onnx::Model model = engine.importer()->model();
  onnx::Graph& graph = model.graph;
  Settings settings = engine.file().settings;
  graph.outputs.clear();
  settings.outputs.clear();
  const Tensor flat(DType::I64, {1});
  flat.values<int64_t>()[0] = -1;
  graph.initializers.push_back({"ingot.sample/flat", flat});
  std::mt19937_64 random;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const std::string name = "ingot.sample/of/" + tensors[i];
    std::string source = tensors[i];
    if (sizes[i] > kMostComparedElements) {
      const Tensor places(DType::I64, {kMostComparedElements});
      for (int64_t& place : places.values<int64_t>())
        place = static_cast<int64_t>(random() % sizes[i]);
      graph.initializers.push_back({name + "/places", places});
      graph.nodes.push_back({"Reshape", {source, "ingot.sample/flat"}, {name + "/all"}});
      graph.nodes.push_back({"Gather", {name + "/all", name + "/places"}, {name + "/some"}});
      source = name + "/some";
    }
    graph.nodes.push_back(float_cast(source, name));
    graph.outputs.push_back({name, onnx::ElementType::F32});
    settings.outputs.push_back({name, DType::F32});
  }
  return scratch_engine(std::make_shared<onnx::Importer>(std::move(model)), settings,
                        engine.placement())
      .run(inputs);
}

std::vector<Comparison> compare_layers(const EngineState& engine, const EngineState& reference,
                                       std::span<const Tensor> inputs,
                                       std::span<const Tensor> reference_inputs) {
  const onnx::Model& model = reference.importer()->model();
  const std::vector<std::string> own = computed_tensors(engine.importer()->model());
  std::vector<std::string> tensors = computed_tensors(model);
  std::erase_if(tensors, [known = std::set(own.begin(), own.end())](const std::string& name) {
    return !known.contains(name);
  });
  const std::vector<int64_t> sizes = sizes_of(model, tensors, reference_inputs);
  const std::vector<Tensor> got = sample_tensors(engine, tensors, sizes, inputs);
  const std::vector<Tensor> want = sample_tensors(reference, tensors, sizes, reference_inputs);

  std::map<std::string, ir::Origin> producers;
  for (const onnx::Node& node : model.graph.nodes) {
    for (const std::string& output : node.outputs) producers[output] = origin_of(node);
  }
  std::vector<Comparison> layers;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const ir::Origin& producer = producers.at(tensors[i]);
    layers.push_back({tensors[i], producer.name, producer.op_type, compare(got[i], want[i])});
  }
  return layers;
}

/// The same layers at the same types, with a detection head's raw tensors as the outputs.
Engine without_head(const Engine& engine, std::vector<TensorInfo> raw_heads) {
  onnx::Model model = engine.state()->importer()->model();
  Settings settings = engine.state()->file().settings;
  vision::end_at_raw_heads(model, settings.vision);
  settings.outputs = std::move(raw_heads);
  return scratch_engine(std::make_shared<onnx::Importer>(std::move(model)), settings,
                        engine.state()->placement());
}

void check_same_names(std::span<const TensorInfo> own, std::span<const TensorInfo> other,
                      std::string_view role) {
  if (std::ranges::is_permutation(own, other, {}, &TensorInfo::name, &TensorInfo::name)) return;
  throw ModelError(fmt::format("the engine's {} are {}, but the model's are {}", role,
                               list_names(own), list_names(other)));
}

}  // namespace

Verification verify(const Engine& engine, const std::filesystem::path& path,
                    std::span<const Tensor> inputs, std::optional<double> tolerance,
                    bool per_layer) {
  onnx::Model model = onnx::read_model(path);
  expand_custom_ops(model);
  const bool has_head = vision::end_at_raw_heads(model, engine.vision_settings());

  std::vector<TensorInfo> outputs;
  for (const onnx::ValueInfo& output : model.graph.outputs) outputs.push_back({output.name});
  check_same_names(engine.inputs(), describe_inputs(model), "inputs");
  if (!has_head) check_same_names(engine.outputs(), outputs, "outputs");

  const auto importer = std::make_shared<onnx::Importer>(std::move(model));
  const std::vector<TensorInfo> infos = describe_inputs(importer->model());
  const std::vector<Tensor> reordered =
      by_position(infos, by_name(engine.inputs(), {inputs.begin(), inputs.end()}), "input");
  for (size_t i = 0; i < infos.size(); ++i) check_shape(infos[i], reordered[i].shape());
  const std::optional<Lowering> lowering = lower(*importer, infos, shapes_of(reordered));
  for (size_t i = 0; i < outputs.size(); ++i) {
    outputs[i].dtype = lowering ? lowering->graph.outputs[i]->dtype
                                : describe(importer->model().graph.outputs[i]).dtype;
  }
  const Engine reference =
      reference_engine(importer, outputs, {.threads = engine.state()->placement().threads});

  const Engine subject = has_head ? without_head(engine, outputs) : engine;
  const std::vector<Tensor> got =
      by_position(outputs, by_name(subject.outputs(), subject.run(inputs)), "output");
  const std::vector<Tensor> want = reference.run(reordered);
  Verification result{.tolerance = tolerance.value_or(engine.accuracy().tolerance)};
  // `outputs` have no shapes, which tell a detector.
  std::vector<TensorInfo> described;
  for (const TensorInfo& output : outputs) {
    described.push_back(*std::ranges::find(subject.outputs(), output.name, &TensorInfo::name));
  }
  const std::vector<Deviation> deviations =
      judge_outputs(engine.state()->settings().judge, described, got, want,
                    parts_of_outputs(*importer, reordered));
  for (size_t i = 0; i < want.size(); ++i) {
    result.outputs.push_back({.tensor = outputs[i].name, .deviation = deviations[i]});
  }
  if (per_layer) {
    result.layers = compare_layers(*subject.state(), *reference.state(), inputs, reordered);
  }
  for (std::vector<Comparison>* rows : {&result.outputs, &result.layers}) {
    for (Comparison& row : *rows) {
      row.passed = row.deviation.score(engine.state()->settings().precision) <= result.tolerance;
    }
  }
  result.passed = std::ranges::all_of(result.outputs, &Comparison::passed);
  return result;
}

}  // namespace ingot::runtime

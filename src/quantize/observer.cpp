#include "quantize/observer.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "ir/elements.h"
#include "runtime/model_edits.h"

namespace ingot::quantization {
namespace {

using namespace runtime;
using Integers = std::vector<int64_t>;

constexpr int64_t kDrawnElements = 16384;
constexpr int64_t kLeastDrawnRows = 8;
constexpr const char* kDomain = "ingot.observer";
constexpr const char* kDraws = "ingot.observer/draws";

onnx::Node constant(std::string name, Integers values) {
  return {"Constant", {}, {std::move(name)}, {{"value_ints", std::move(values)}}};
}

/// A function has an opset of its own, so it means the same in any model.
onnx::Function glimpse_function(bool may_be_empty) {
  onnx::Function function{.name = "Glimpse", .domain = kDomain, .opsets = {{"", 17}}};
  function.body.inputs = {{"x"}, {"as_rows"}, {"draws"}, {"drawn"}};
  function.body.outputs = {{"glimpse"}};
  function.body.nodes = {
      constant("zero", {0}),
      constant("one_more_row", {0, 0, may_be_empty ? 1 : 0, 0}),
      float_cast("x", "floats"),
      {"Reshape", {"floats", "as_rows"}, {"own_rows"}},
      {"Pad", {"own_rows", "one_more_row"}, {"rows"}},
      {"ReduceMin", {"rows"}, {"least"}, {{"axes", Integers{0}}}},
      {"ReduceMax", {"rows"}, {"greatest"}, {{"axes", Integers{0}}}},
      {"ReduceMean", {"rows"}, {"mean"}, {{"axes", Integers{0}}}},
      {"Shape", {"rows"}, {"count"}, {{"end", int64_t{1}}}},
      {"Slice", {"draws", "zero", "drawn"}, {"own_draws"}},
      {"Mod", {"own_draws", "count"}, {"places"}},
      {"Gather", {"rows", "places"}, {"some"}},
      {"Concat", {"least", "greatest", "mean", "some"}, {"glimpse"}, {{"axis", int64_t{0}}}}};
  return function;
}

/// Gives the name of the new output.
std::string add_glimpse(onnx::Graph& graph, const Watch& watch, const Shape& shape) {
  const std::string name = fmt::format("{}/of/{}", kDomain, watch.tensor);
  const auto add_list = [&](std::string_view role, const Integers& values) {
    graph.initializers.push_back({fmt::format("{}/{}/{}", kDomain, role, watch.tensor),
                                  ir::from_integers(DType::I64, {std::ssize(values)}, values)});
    return graph.initializers.back().name;
  };
  std::string source = watch.tensor;
  if (watch.axis && *watch.axis + 1 < std::ssize(shape)) {
    Integers order(shape.size());
    std::iota(order.begin(), order.end(), 0);
    std::rotate(order.begin() + *watch.axis, order.begin() + *watch.axis + 1, order.end());
    source = fmt::format("{}/turned/{}", kDomain, watch.tensor);
    graph.nodes.push_back({"Transpose", {watch.tensor}, {source}, {{"perm", order}}});
  }
  const int64_t channels = watch.axis ? shape[*watch.axis] : 1;
  const int64_t drawn = std::clamp(element_count(shape) / channels, int64_t{1},
                                   std::max(kDrawnElements / channels, kLeastDrawnRows));
  graph.nodes.push_back(
      {.op_type = "Glimpse",
       .inputs = {source, add_list("shape", {-1, channels}), kDraws, add_list("drawn", {drawn})},
       .outputs = {name},
       .domain = kDomain});
  return name;
}

}  // namespace

Observer::Observer(const Survey& survey, onnx::Model model, std::vector<Watch> watches,
                   Settings settings, const Placement& placement)
    : survey_(survey), watches_(std::move(watches)) {
  onnx::Graph& graph = model.graph;
  graph.outputs.resize(settings.outputs.size());
  graph.inputs.push_back({kDraws, onnx::ElementType::I64, {{{kDrawnElements}}}});
  model.functions.push_back(glimpse_function(survey.is_staged()));
  for (const Watch& watch : watches_) {
    const std::string name = add_glimpse(graph, watch, survey.shape(watch.tensor));
    graph.outputs.push_back({name, onnx::ElementType::F32});
    settings.outputs.push_back({name, DType::F32});
  }
  engine_ = scratch_engine(std::make_shared<onnx::Importer>(std::move(model)), std::move(settings),
                           placement);
}

Observer::Result Observer::run(std::vector<Tensor> inputs, uint64_t seed) const {
  // Tensors are taken to grow with the inputs.
  double size = 1;
  double surveyed_size = 1;
  for (size_t i = 0; i < inputs.size(); ++i) {
    size += static_cast<double>(inputs[i].size());
    surveyed_size += static_cast<double>(element_count(survey_.input_shapes()[i]));
  }
  std::mt19937_64 random(seed);
  for (int64_t& draw : inputs.emplace_back(DType::I64, Shape{kDrawnElements}).values<int64_t>()) {
    draw = static_cast<int64_t>(random() >> 33);
  }
  Result result{engine_->run(inputs)};
  const size_t own_outputs = result.outputs.size() - watches_.size();
  for (size_t i = 0; i < watches_.size(); ++i) {
    Glimpse& glimpse = result.glimpses.emplace_back(Glimpse{result.outputs[own_outputs + i]});
    const auto elements = static_cast<double>(element_count(survey_.shape(watches_[i].tensor)));
    glimpse.count =
        std::max(size / surveyed_size * elements / static_cast<double>(glimpse.rows().size()), 1.0);
  }
  result.outputs.resize(own_outputs);
  return result;
}

}  // namespace ingot::quantization

#include "runtime/overflow.h"

#include <ingot/error.h>

#include <algorithm>

#include "runtime/engine_state.h"
#include "runtime/model_edits.h"
#include "support/log.h"

namespace ingot::runtime {
namespace {

/// Well below FP16's 65504, so that similar inputs do not overflow in the next layer.
constexpr float kLargestSafe = 16384;

}  // namespace

std::set<std::string> layers_beyond_fp16(const onnx::Model& model, std::span<const Tensor> inputs,
                                         int threads) {
  std::vector<std::string> tensors = computed_tensors(model);
  for (const onnx::ValueInfo& input : model.graph.inputs) tensors.push_back(input.name);

  onnx::Model probed = model;
  probed.graph.outputs.clear();
  std::vector<TensorInfo> outputs;
  for (const std::string& tensor : tensors) {
    const std::string name = "ingot.range/" + tensor;
    probed.graph.nodes.push_back(float_cast(tensor, name + "/float"));
    probed.graph.nodes.push_back({"Abs", {name + "/float"}, {name + "/abs"}});
    probed.graph.nodes.push_back({"ReduceMax", {name + "/abs"}, {name}});
    probed.graph.outputs.push_back({name, onnx::ElementType::F32});
    outputs.push_back({name, DType::F32});
  }
  std::vector<Tensor> largest;
  try {
    const auto importer = std::make_shared<onnx::Importer>(std::move(probed));
    largest = reference_engine(importer, outputs, {.threads = threads}).run(inputs);
  } catch (const Error& error) {
    log::debug("cannot measure the layers' ranges: {}", error.what());
    return {};
  }

  std::set<std::string> large;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (largest[i].size() > 0 && largest[i].values<float>()[0] > kLargestSafe) {
      large.insert(tensors[i]);
    }
  }
  const auto is_large = [&](const std::string& name) { return large.contains(name); };
  std::set<std::string> layers;
  for (const onnx::Node& node : model.graph.nodes) {
    if (std::ranges::any_of(node.inputs, is_large) || std::ranges::any_of(node.outputs, is_large)) {
      layers.insert(layer_name(origin_of(node)));
    }
  }
  return layers;
}

}  // namespace ingot::runtime

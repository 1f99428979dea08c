#include <ingot/error.h>

#include "runtime/custom_ops.h"
#include "runtime/engine_state.h"
#include "runtime/reports.h"
#include "runtime/shapes.h"
#include "support/log.h"
#include "vision/detection_head.h"
#include "vision/settings.h"

namespace ingot::runtime {
namespace {

double share_in_8_bits(std::span<const Layer> layers) {
  double narrow = 0;
  double all = 0;
  for (const Layer& layer : layers) {
    all += layer.flops;
    if (size_of(layer.operand_type) == 1) narrow += layer.flops;
  }
  return all > 0 ? narrow / all : 0;
}

}  // namespace

Inspection inspect(const Engine& engine, const NamedShapes& shapes, bool per_layer) {
  Inspection result{engine.name(), engine.inputs(), engine.outputs(), engine};
  try {
    const InputShapes example =
        complete_shapes(engine.inputs(), shapes, engine.state()->settings().example_shapes);
    for (size_t i = 0; i < example.size(); ++i) {
      result.example_shapes[engine.inputs()[i].name] = example[i];
    }
    result.footprint = engine.footprint(shapes);
    std::vector<Layer> kernels = layers(engine, engine.random_inputs(shapes));
    result.share_in_8_bits = share_in_8_bits(kernels);
    if (per_layer) result.layers = std::move(kernels);
  } catch (const Error& error) {
    if (per_layer || !shapes.empty()) throw;
    log::warning("the kernels cannot be counted: {}", error.what());
  }
  return result;
}

Inspection inspect(const std::filesystem::path& path, const BuildOptions& options) {
  onnx::Model model = onnx::read_model(path);
  expand_custom_ops(model);
  vision::attach_detection_head(model, vision::resolve_settings(options.vision));
  fix_shapes(model, options.shape);
  Inspection result{path.stem().string(), describe_inputs(model)};
  try {
    Settings settings;
    settle_shapes(onnx::Importer(model), options, std::nullopt, settings);
    result.outputs = std::move(settings.outputs);
  } catch (const ModelError& error) {
    log::warning("the outputs are as the file declares them, since it cannot be built: {}",
                 error.what());
    for (const onnx::ValueInfo& output : model.graph.outputs) {
      result.outputs.push_back(describe(output));
    }
  }
  return result;
}

}  // namespace ingot::runtime

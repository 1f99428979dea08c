#include "onnx/import.h"

#include "onnx/lowering.h"
#include "onnx/ops/convert.h"

namespace ingot::onnx {

Importer::Importer(Model model)
    : model_(std::move(model)), program_(std::make_shared<const Program>(prepare(model_))) {}

std::optional<std::vector<ir::Value>> Importer::lower(std::span<const ir::Value> inputs,
                                                      ir::Derivations& derivations) const {
  std::vector<Item> items;
  for (const Value& input : inputs) {
    items.push_back(widened(input, program_->input_types.at(items.size())));
  }
  Lowering lowering(*program_, derivations);
  try {
    lowering.lower(program_->main, std::move(items));
  } catch (const NeedsHost&) {
    return std::nullopt;
  }
  std::vector<Value> outputs;
  for (size_t i = 0; i < program_->main.outputs.size(); ++i) {
    outputs.push_back(lowering.model_output(i));
  }
  return outputs;
}

}  // namespace ingot::onnx

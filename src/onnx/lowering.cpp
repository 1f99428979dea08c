#include "onnx/lowering.h"

#include <ingot/error.h>

#include <utility>

#include "ir/fold.h"
#include "onnx/operators.h"
#include "onnx/ops/convert.h"
#include "onnx/raw_data.h"

namespace ingot::onnx {
namespace {

constexpr size_t kMaxRank = 16;

ElementType inherited_type(const Op& op, DType dtype) {
  for (size_t i = 0; i < op.input_count(); ++i) {
    if (op.optional(i) && op[i]->dtype == dtype) return op.type(i);
  }
  return element_type(dtype);
}

void check_size(const Shape& shape) {
  if (shape.size() > kMaxRank) fail("its result has more than {} axes", kMaxRank);
  std::vector<int64_t> extents;
  for (const Dim& extent : shape) extents.push_back(extent.hint());
  try {
    checked_count(extents);
  } catch (const ModelError&) {
    fail("its result {} has more than 2^40 elements", ir::text(ir::to_shape(extents)));
  }
}

}  // namespace

const Item& Lowering::get(Variable variable) {
  static const Item kNothing;
  if (variable == kAbsent) return kNothing;
  if (const Item& constant = program_.constants[variable]; constant.tensor) return constant;
  const auto found = items_.find(variable);
  if (found == items_.end()) return items_[variable] = recall_(variable);
  Item& item = found->second;
  if (const auto fill = std::exchange(item.fill, nullptr)) {
    const ir::OriginScope scope(fill->origin);
    item.tensor = broadcast(fill->value, fill->shape);
  }
  return item;
}

const Fill* Lowering::unused_fill(Variable variable) const {
  const auto found = items_.find(variable);
  return found == items_.end() ? nullptr : found->second.fill.get();
}

std::optional<std::vector<Dim>> Lowering::known_dims(const Value& x) {
  if (auto dims = ir::derived_dims(x, derivations_)) return dims;
  return ir::known_dims(x);
}

Value Lowering::entropy() {
  if (!is_stage()) throw NeedsHost{};
  return get(program_.entropy).tensor;
}

void Lowering::lower(const Step& step, bool may_recall) {
  ++step_count_;
  const ir::OriginScope scope(step.origin);
  try {
    Op op(step, *this, may_recall);
    std::vector<Item> results = step.op->lower(op).items;
    for (size_t i = 0; i < step.outputs.size(); ++i) {
      if (!op.wants(i)) continue;
      if (i >= results.size()) fail("it has no output {}", i);
      Item& result = results[i];
      if (result.fill) check_size(result.fill->shape);
      if (result.tensor) {
        check_size(result.tensor->shape);
        if (result.type == ElementType::Undefined) {
          result.type = inherited_type(op, result.tensor->dtype);
        }
      }
      items_[step.outputs[i]] = std::move(result);
    }
  } catch (const Error& error) {
    fail("{}: {}", step.title(), error.what());
  }
}

std::vector<Item> Lowering::lower(const Block& block, std::vector<Item> inputs) {
  if (inputs.size() != block.inputs.size()) {
    fail("a graph with {} inputs is given {}", block.inputs.size(), inputs.size());
  }
  for (size_t i = 0; i < inputs.size(); ++i) items_[block.inputs[i]] = std::move(inputs[i]);
  try {
    for (const Step& step : block.steps) lower(step, false);
  } catch (const NeedsContent&) {
    throw NeedsHost{};
  }
  std::vector<Item> outputs;
  for (const Variable output : block.outputs) outputs.push_back(get(output));
  return outputs;
}

Value Lowering::model_output(size_t position) {
  const Item& item = get(program_.main.outputs[position]);
  const ValueInfo& declared = program_.main.declared_outputs[position];
  if (!item.tensor) fail("output '{}' is not a tensor", declared.name);
  const ElementType type = declared.type == ElementType::Undefined ? item.type : declared.type;
  if (working_type(type) != item.tensor->dtype) {
    fail("output '{}' is declared as {}, but computed as {}", declared.name, name_of(type),
         name_of(item.type));
  }
  return ir::cast(item.tensor, storage_type(type));
}

}  // namespace ingot::onnx

// Sequences and optionals exist only while lowering, as lists of tensors.

#include "onnx/lowering.h"
#include "onnx/ops/tools.h"

namespace ingot::onnx {
namespace {

using Items = std::vector<Item>;

/// Into the first input, from the end if it is negative. `beyond` is how many places follow the
/// last.
ptrdiff_t position_in(Op& op, size_t input, int64_t beyond) {
  const int64_t length = std::ssize(op.sequence(0));
  const int64_t position = op.has(input) ? op.dim(input).specialize() : length - 1 + beyond;
  if (position < -length || position >= length + beyond) {
    fail("position {} is out of range for a sequence of {}", position, length);
  }
  return position < 0 ? position + length : position;
}

Outputs construct(Op& op) {
  Items items;
  for (size_t i = 0; i < op.input_count(); ++i) items.emplace_back(op[i], op.type(i));
  return Item(items);
}

Outputs insert(Op& op) {
  Items items = op.sequence(0);
  items.insert(items.begin() + position_in(op, 2, 1), Item(op[1], op.type(1)));
  return Item(items);
}

Outputs erase(Op& op) {
  Items items = op.sequence(0);
  items.erase(items.begin() + position_in(op, 1, 0));
  return Item(items);
}

Outputs split_to_sequence(Op& op) {
  constexpr int64_t kMaxLength = 1 << 16;
  const int axis = op.axis(0);
  const Dim& extent = op[0]->shape[axis];
  std::vector<Dim> lengths;
  if (op.has(1) && op[1]->rank() > 0) {
    lengths = op.dims(1);
  } else {
    const Dim length = op.has(1) ? op.dim(1) : 1;
    if (length < 1) fail("the length of the parts must be positive");
    const int64_t count = ceil_div(extent, length).specialize();
    if (count > kMaxLength) fail("a sequence holds at most {} tensors", kMaxLength);
    lengths.assign(count, length);
    if (count > 0 && !length.is(1)) lengths.back() = extent - length * (count - 1);
  }
  const bool keeps_axis = op.has(1) || op.flag("keepdims", true);
  Items items;
  for (const Value& part : split(op[0], axis, lengths)) {
    items.emplace_back(keeps_axis ? part : squeeze(part, axis), op.type(0));
  }
  return Item(items);
}

Outputs concat_from_sequence(Op& op) {
  std::vector<Value> parts;
  for (const Item& item : op.sequence(0)) parts.push_back(item.tensor);
  if (parts.empty()) fail("the sequence is empty");
  const bool is_stack = op.flag("new_axis");
  const int axis = normal_axis(op.integer("axis"), parts[0]->rank() + (is_stack ? 1 : 0));
  return Item(is_stack ? stack(parts, axis) : concat(parts, axis), op.sequence(0)[0].type);
}

Outputs sequence_map(Op& op) {
  const Block& body = op.step().block("body");
  const size_t length = op.sequence(0).size();
  Items results(body.outputs.size(), Item(Items()));
  for (size_t position = 0; position < length; ++position) {
    Items inputs;
    for (size_t i = 0; i < op.input_count(); ++i) {
      const Item& item = op.item(i);
      if (item.sequence && item.sequence->size() != length) fail("the sequences differ in length");
      inputs.push_back(item.sequence ? (*item.sequence)[position] : item);
    }
    const Items outputs = op.lowering().lower(body, inputs);
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!outputs[i].tensor) fail("its body must give tensors");
      results[i].sequence->push_back(outputs[i]);
    }
  }
  return results;
}

Outputs optional_get_element(Op& op) {
  if (!op.has(0)) fail("the optional is empty");
  return op.item(0);
}

constexpr Operator kOperators[] = {
    {"ConcatFromSequence", concat_from_sequence},
    {"Optional", [](Op& op) -> Outputs { return op.item(0); }},
    {"OptionalGetElement", optional_get_element},
    {"OptionalHasElement", [](Op& op) -> Outputs { return number(op.has(0), DType::Bool); }},
    {"SequenceAt", [](Op& op) -> Outputs { return op.sequence(0)[position_in(op, 1, 0)]; }},
    {"SequenceConstruct", construct},
    {"SequenceEmpty", [](Op&) -> Outputs { return Item(Items()); }},
    {"SequenceErase", erase},
    {"SequenceInsert", insert},
    {"SequenceLength", [](Op& op) -> Outputs { return number(op.sequence(0).size()); }},
    {"SequenceMap", sequence_map, "Sizes in the body may not depend on data."},
    {"SplitToSequence", split_to_sequence},
};

}  // namespace

Operators sequence_operators() { return kOperators; }

}  // namespace ingot::onnx

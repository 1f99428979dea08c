// Whole graphs, and the primitives that only move elements.

#include "ir/interpreter.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <ingot/error.h>

#include <cstring>
#include <numeric>
#include <unordered_map>

#include "ir/axes.h"
#include "ir/elements.h"
#include "ir/interpreter_parts.h"
#include "support/overloaded.h"

namespace ingot::ir {
namespace reference {

int64_t count_of(std::span<const int64_t> extents) {
  return std::accumulate(extents.begin(), extents.end(), int64_t{1}, std::multiplies());
}

Extents row_major_strides(const Extents& extents) {
  Extents strides(extents.size());
  std::exclusive_scan(extents.rbegin(), extents.rend(), strides.rbegin(), int64_t{1},
                      std::multiplies());
  return strides;
}

std::vector<int64_t> offsets_of(const Extents& extents, const Extents& strides, int64_t start) {
  std::vector<int64_t> offsets = {start};
  offsets.reserve(count_of(extents));
  for (size_t axis = extents.size(); axis-- > 0;) {
    const auto inner = std::ssize(offsets);
    offsets.resize(inner * extents[axis]);
    for (auto i = inner; i < std::ssize(offsets); ++i) {
      offsets[i] = offsets[i - inner] + strides[axis];
    }
  }
  return offsets;
}

AroundAxis::AroundAxis(const Extents& extents, int axis)
    : length(extents[axis]), inner(count_of(std::span(extents).subspan(axis + 1))) {}

int64_t AroundAxis::offset(const AroundAxis& other, int64_t i, int64_t position) const {
  if (position < 0 || position >= length) {
    throw InputError(
        fmt::format("index {} is out of range for an axis of extent {}", position, length));
  }
  return (i / (other.length * inner) * length + position) * inner + i % inner;
}

}  // namespace reference

namespace {

using namespace reference;

void copy_element(const Tensor& to, int64_t to_offset, const Tensor& from, int64_t from_offset,
                  size_t size) {
  std::memcpy(static_cast<char*>(to.data()) + to_offset * size,
              static_cast<const char*>(from.data()) + from_offset * size, size);
}

Tensor take(const Tensor& x, const Extents& shape, const std::vector<int64_t>& offsets) {
  Tensor result(x.dtype(), shape);
  const size_t size = size_of(x.dtype());
  for (int64_t i = 0; i < std::ssize(offsets); ++i) copy_element(result, i, x, offsets[i], size);
  return result;
}

/// Copies all of x into the result, so that its first element lies at `corner`.
void place(const Tensor& result, const Tensor& x, const Extents& corner) {
  const Extents strides = row_major_strides(result.shape());
  const int64_t start =
      std::inner_product(corner.begin(), corner.end(), strides.begin(), int64_t{});
  const size_t size = size_of(x.dtype());
  int64_t i = 0;
  for (int64_t offset : offsets_of(x.shape(), strides, start)) {
    copy_element(result, offset, x, i++, size);
  }
}

Tensor strided_view(const Call& call) {
  const Tensor& x = call.operands[0];
  if (call.node.is<prim::Reshape>()) return x.reshaped(call.shape);
  Extents strides = row_major_strides(x.shape());
  int64_t start = 0;
  if (const auto* transpose = call.node.as<prim::Transpose>()) {
    strides = permuted(strides, transpose->order);
  } else if (const auto* window = call.node.as<prim::Window>()) {
    strides.push_back(strides[window->axis] * window->dilation);
    strides[window->axis] *= window->stride;
  } else if (const auto* slice = call.node.as<prim::Slice>()) {
    for (size_t axis = 0; axis < strides.size(); ++axis) {
      start += slice->starts[axis].evaluate(call.bindings) * strides[axis];
      strides[axis] *= slice->steps[axis];
    }
  } else {
    for (size_t axis = 0; axis < strides.size(); ++axis) {
      if (x.shape()[axis] == 1) strides[axis] = 0;
    }
  }
  return take(x, call.shape, offsets_of(call.shape, strides, start));
}

Tensor pad(const Call& call, const prim::Pad& pad) {
  Tensor result = take(call.operands[1], call.shape, std::vector<int64_t>(count_of(call.shape)));
  place(result, call.operands[0], evaluate(pad.before, call.bindings));
  return result;
}

Tensor concat(const Call& call, int axis) {
  Tensor result(call.node.dtype, call.shape);
  Extents corner(call.shape.size());
  for (const Tensor& part : call.operands) {
    place(result, part, corner);
    corner[axis] += part.shape()[axis];
  }
  return result;
}

Tensor gather(const Call& call, int axis) {
  const AroundAxis source(call.operands[0].shape(), axis);
  const AroundAxis result(call.shape, axis);
  std::vector<int64_t> offsets = to_integers(call.operands[1]);
  for (int64_t i = 0; i < std::ssize(offsets); ++i)
    offsets[i] = source.offset(result, i, offsets[i]);
  return take(call.operands[0], call.shape, offsets);
}

Tensor convert(const Tensor& x, DType dtype) {
  // A float that is too large for an integer of 16 or 32 bits wraps, as it does on most hardware.
  const bool saturates = is_float(x.dtype()) && (dtype == DType::U64 || size_of(dtype) == 1);
  const bool is_integral = !is_float(dtype) && dtype != DType::Bool && !saturates;
  return is_integral ? from_integers(dtype, x.shape(), to_integers(x))
                     : from_reals(dtype, x.shape(), to_reals(x));
}

Tensor map(const Call& call, ScalarOp op) {
  const Tensor& x = call.operands[0];
  if (op == ScalarOp::Cast) return convert(x, call.node.dtype);
  if (op != ScalarOp::Bitcast && op != ScalarOp::Select) return compute(call);
  Tensor result(call.node.dtype, call.shape);
  if (op == ScalarOp::Bitcast) {
    std::memcpy(result.data(), x.data(), x.bytes());
    return result;
  }
  const size_t size = size_of(result.dtype());
  int64_t i = 0;
  for (uint8_t condition : x.values<uint8_t>()) {
    copy_element(result, i, call.operands[condition != 0 ? 1 : 2], i, size);
    ++i;
  }
  return result;
}

const Tensor& checked_input(const Node& node, std::span<const Tensor> inputs, Bindings bindings) {
  const int position = node.as<prim::Input>()->position;
  if (position >= std::ssize(inputs) || inputs[position].dtype() != node.dtype ||
      inputs[position].shape() != evaluate(node.shape, bindings)) {
    throw InputError(fmt::format("input {} must be {} {}", position, name_of(node.dtype),
                                 evaluate(node.shape, bindings)));
  }
  return inputs[position];
}

}  // namespace

Tensor interpret(const Node& node, std::span<const Tensor> operands, Bindings bindings) {
  const Call call{node, operands, bindings, evaluate(node.shape, bindings)};
  if (node.is_strided_view()) return strided_view(call);
  return std::visit(
      Overloaded{
          [](const prim::Input&) -> Tensor { throw Error("an input has no value of its own"); },
          [&](const prim::Constant& p) {
            return node.is_constant ? p.tensor : Tensor(node.dtype, call.shape);
          },
          [&](const prim::Iota&) {
            return from_integers(DType::I64, call.shape, offsets_of(call.shape, {1}));
          },
          [&](const prim::Dims& p) {
            return from_integers(DType::I64, call.shape, evaluate(p.values, bindings));
          },
          [&](const prim::Map& p) { return map(call, p.op); },
          [&](const prim::Pad& p) { return pad(call, p); },
          [&](const prim::Concat& p) { return concat(call, p.axis); },
          [&](const prim::Gather& p) { return gather(call, p.axis); },
          [&](const prim::Suppress&) { return suppress(call); },
          [&](const prim::Attention&) { return attention(call); },
          [&](const auto&) { return compute(call); },
      },
      node.primitive);
}

std::vector<Tensor> interpret(const Graph& graph, std::span<const Tensor> inputs,
                              Bindings bindings) {
  const std::vector<Value> order = topological_order(graph.outputs);
  struct Slot {
    Tensor value;
    int readers = 0;
  };
  std::unordered_map<const Node*, Slot> slots;
  for (const Value& node : order) {
    for (const Value& x : node->inputs) ++slots[x.get()].readers;
  }
  for (const Value& x : graph.outputs) ++slots[x.get()].readers;

  const auto read = [&](const std::vector<Value>& values) {
    std::vector<Tensor> tensors;
    for (const Value& x : values) {
      Slot& slot = slots[x.get()];
      tensors.push_back(slot.value);
      if (--slot.readers == 0) slot.value = {};
    }
    return tensors;
  };
  for (const Value& node : order) {
    slots[node.get()].value = node->is<prim::Input>()
                                  ? checked_input(*node, inputs, bindings)
                                  : interpret(*node, read(node->inputs), bindings);
  }
  return read(graph.outputs);
}

}  // namespace ingot::ir

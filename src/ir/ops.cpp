// Sources, maps and `rebuild`.

#include "ir/ops.h"

#include <algorithm>

#include "ir/axes.h"
#include "ir/build.h"
#include "ir/elements.h"
#include "support/overloaded.h"

namespace ingot::ir {
namespace {

bool accepts(ScalarOp op, DType dtype) {
  using enum ScalarOp;
  if (op >= Sqrt && op <= IsNan) return is_float(dtype);
  switch (op) {
    case Not:
    case And:
    case Or:
    case Xor:
      return !is_float(dtype);
    case FloorDiv:
    case ShiftLeft:
    case ShiftRight:
      return !is_float(dtype) && dtype != DType::Bool;
    case CheckIndex:
      return dtype == DType::I64;
    case Min:
    case Max:
    case Equal:
    case Less:
    case LessEqual:
    case Select:
      return true;
    default:
      return dtype != DType::Bool;
  }
}

/// Computes only along the axes on which some operand varies, and broadcasts the result.
Value map_node(ScalarOp op, std::vector<Value> operands, DType dtype) {
  Shape shape = operands[0]->shape;
  for (const Value& x : operands) shape = build::joint_shape(shape, x->shape);
  if (build::is_empty(shape)) return build::empty(dtype, shape);

  Shape varying(shape.size(), 1);
  for (Value& x : operands) {
    x = unbroadcast(broadcast(x, shape));
    for (int axis = 0; axis < x->rank(); ++axis) {
      if (!x->shape[axis].is(1)) varying[axis] = shape[axis];
    }
  }
  for (Value& x : operands) x = broadcast(x, varying);
  return broadcast(build::node(prim::Map{op}, std::move(operands), dtype, varying), shape);
}

Value convert(ScalarOp op, const Value& x, DType dtype) {
  return x->dtype == dtype ? x : map_node(op, {x}, dtype);
}

/// Whether a node's canonical form is the same on either operand.
bool is_alike(const Value& a, const Value& b) {
  return a->fingerprint == b->fingerprint ||
         (a->primitive.index() == b->primitive.index() && a->dtype == b->dtype &&
          same(a->shape, b->shape) && same(unbroadcast(a)->shape, unbroadcast(b)->shape));
}

}  // namespace

Value input(int position, DType dtype, Shape shape) {
  return build::node(prim::Input{position}, {}, dtype, std::move(shape));
}

Value constant(Tensor tensor) {
  const DType dtype = tensor.dtype();
  Shape shape = to_shape(tensor.shape());
  return build::node(prim::Constant{std::move(tensor)}, {}, dtype, std::move(shape));
}

Value scalar(double value, DType dtype) { return constant(from_reals(dtype, {}, {&value, 1})); }

Value full(const Shape& shape, double value, DType dtype) {
  return broadcast(scalar(value, dtype), shape);
}

Value iota(const Dim& count) { return build::node(prim::Iota{}, {}, DType::I64, {count}); }

Value dims(std::vector<Dim> values, Shape shape) {
  const std::vector<int64_t> extents = specialize(shape);
  shape = to_shape(extents);
  if (!product(shape).is(std::ssize(values))) {
    build::fail("{} values do not fill the shape {}", values.size(), text(shape));
  }
  if (std::ranges::all_of(values, &Dim::is_static)) {
    return constant(from_integers(DType::I64, extents, specialize(values)));
  }
  return build::node(prim::Dims{std::move(values)}, {}, DType::I64, std::move(shape));
}

Value map(ScalarOp op, std::vector<Value> operands) {
  const std::string_view name = name_of(op);
  if (op == ScalarOp::Cast || op == ScalarOp::Bitcast) build::fail("{}: no type is given", name);
  if (std::ssize(operands) != arity(op)) {
    build::fail("{}: takes {} operands, not {}", name, arity(op), operands.size());
  }
  const DType dtype = operands.back()->dtype;
  for (size_t i = 0; i < operands.size(); ++i) {
    build::check_type(name, operands[i], op == ScalarOp::Select && i == 0 ? DType::Bool : dtype);
  }
  // Padded and concatenated levels are selected as they are.
  if (op != ScalarOp::Select || dtype != DType::F8) build::check_arithmetic(name, operands.back());
  if (!accepts(op, dtype)) build::fail("{}: is not defined for {}", name, name_of(dtype));
  if (op >= ScalarOp::Floor && op <= ScalarOp::Round && !is_float(dtype)) return operands[0];
  return map_node(op, std::move(operands), gives_bool(op) ? DType::Bool : dtype);
}

Value cast(const Value& x, DType dtype) { return convert(ScalarOp::Cast, x, dtype); }

Value bitcast(const Value& x, DType dtype) {
  if (size_of(x->dtype) != size_of(dtype)) {
    build::fail("bitcast: {} and {} differ in size", name_of(x->dtype), name_of(dtype));
  }
  return convert(ScalarOp::Bitcast, x, dtype);
}

Value rebuild(const Value& node, std::vector<Value> inputs) {
  if (inputs == node->inputs) return node;
  std::optional<OriginScope> scope;
  if (node->origin) scope.emplace(node->origin);
  if (std::ranges::equal(inputs, node->inputs, is_alike)) {
    return build::node(node->primitive, std::move(inputs), node->dtype, node->shape);
  }
  const Value x = inputs.at(0);
  const Shape& shape = node->shape;
  return std::visit(
      Overloaded{
          [&](const prim::Map& p) { return map_node(p.op, std::move(inputs), node->dtype); },
          [&](const prim::Reshape&) { return reshape(x, shape); },
          [&](const prim::Transpose& p) { return transpose(x, p.order); },
          [&](const prim::Broadcast&) { return broadcast(x, shape); },
          [&](const prim::Slice& p) { return slice(x, p.starts, p.steps, shape); },
          [&](const prim::Window& p) {
            return window(x, p.axis, shape.back(), p.stride, p.dilation);
          },
          [&](const prim::Pad& p) { return pad(x, p.before, padding_after(*node), inputs[1]); },
          [&](const prim::Concat& p) { return concat(std::move(inputs), p.axis); },
          [&](const prim::Gather& p) { return gather(x, inputs[1], p.axis); },
          [&](const prim::Resample& p) { return resample(x, inputs[1], inputs[2], p.axis); },
          [&](const prim::Scatter& p) {
            return scatter(x, inputs[1], inputs[2], p.axis, p.combine);
          },
          [&](const prim::Reduce& p) { return reduce(p.op, x, p.axes); },
          [&](const prim::Scan& p) { return scan(p.op, x); },
          [&](const prim::ArgSort& p) { return arg_sort(x, p.descending); },
          [&](const prim::Suppress&) {
            return inputs.size() == 3 ? suppress(x, inputs[1], inputs[2])
                                      : suppress_until(x, inputs[1], inputs[2], inputs[3]);
          },
          [&](const prim::MatMul&) { return matmul(x, inputs[1]); },
          [&](const prim::Conv& p) { return conv(x, inputs[1], p); },
          [&](const prim::Attention& p) {
            return attention(x, inputs[1], inputs[2], inputs.size() > 3 ? inputs[3] : nullptr, p);
          },
          [&](const auto&) { return node; },
      },
      node->primitive);
}

}  // namespace ingot::ir

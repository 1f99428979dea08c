#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "plan/schedule.h"

namespace ingot::plan {
namespace {

double count(std::span<const Dim> dims, ir::Bindings bindings) {
  return static_cast<double>(ir::product(dims).evaluate(bindings));
}

/// The distinct elements that an access can reach, not counting overlaps.
double reach(const Access& access, const ir::Shape& extents, ir::Bindings bindings) {
  double elements = 1;
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    if (!access.strides[axis].is(0)) elements *= count({&extents[axis], 1}, bindings);
  }
  return elements;
}

double flops_of(const Group& group, ir::Bindings bindings) {
  const double positions = count(group.extents, bindings);
  if (const auto* matmul = group.as<MatMul>()) {
    return 2 * positions * count({&matmul->a.shape.back(), 1}, bindings);
  }
  if (const auto* conv = group.as<Conv>()) {
    const ir::Shape& dense = conv->attributes.transposed ? conv->x.shape : conv->result;
    return 2 * count({dense.begin(), dense.end() - 1}, bindings) * count(conv->w.shape, bindings);
  }
  if (const auto* attention = group.as<Attention>()) {
    return 2 * count({&attention->k.shape[1], 1}, bindings) *
           (count(attention->q.shape, bindings) + count(attention->result.shape, bindings));
  }
  return 0;
}

std::string text(const Access& access) {
  return fmt::format("b{}+{} {}", access.buffer, access.offset.text(), ir::text(access.strides));
}

std::string text(const Expr& expr) {
  std::string args;
  for (const ExprId arg : expr.args) {
    if (arg != kNoExpr) args += fmt::format(" e{}", arg);
  }
  switch (expr.kind) {
    case Expr::Kind::Literal:
      return is_float(expr.dtype) ? fmt::to_string(expr.real) : fmt::to_string(expr.integer);
    case Expr::Kind::Dim:
      return expr.dim.text();
    case Expr::Kind::Position:
      return fmt::format("i{}", expr.axis);
    case Expr::Kind::Load:
      return "load " + text(expr.access) + args;
    case Expr::Kind::Map:
      return std::string(name_of(expr.op)) + args;
    case Expr::Kind::Reduce:
      return fmt::format("reduce {}{}", name_of(expr.reduce), args);
    case Expr::Kind::RowSum:
      return "row sum";
    case Expr::Kind::RowSquares:
      return "row squares";
    case Expr::Kind::Accumulator:
      break;
  }
  return "accumulator";
}

}  // namespace

Work work_of(const Schedule& schedule, const Group& group, ir::Bindings bindings) {
  Work work{flops_of(group, bindings), 0};
  std::map<int, double> touched;
  for (const Operand* operand : operands_of(group)) {
    if (operand->constant) {
      work.bytes +=
          count(operand->shape, bindings) * static_cast<double>(size_of(group.operand_type));
    } else {
      touched[operand->access.buffer] += reach(operand->access, operand->shape, bindings);
    }
  }
  for (const Expr& expr : group.exprs) {
    if (expr.kind != Expr::Kind::Load) continue;
    touched[expr.access.buffer] += expr.shift() == kNoExpr
                                       ? reach(expr.access, group.extents, bindings)
                                       : count(group.extents, bindings);
  }
  for (const Store& store : group.stores) {
    touched[store.access.buffer] += reach(store.access, group.extents, bindings);
  }
  for (const auto& used : {buffers_read(group), buffers_written(group)}) {
    for (const int index : used) {
      const Buffer& buffer = schedule.buffers[index];
      const double whole = count({&buffer.size, 1}, bindings);
      work.bytes += std::min(touched.contains(index) ? touched[index] : whole, whole) *
                    static_cast<double>(size_of(buffer.dtype));
    }
  }
  return work;
}

std::string summary(const Group& group) {
  if (const auto* matmul = group.as<MatMul>()) {
    const ir::Shape& a = matmul->a.shape;
    return fmt::format("matmul {}m={} n={} k={}", a[0].is(1) ? "" : "b=" + a[0].text() + " ",
                       a[1].text(), matmul->b.shape[1].text(), a[2].text());
  }
  if (const auto* conv = group.as<Conv>()) {
    const ir::prim::Conv& attributes = conv->attributes;
    std::string kernel;
    for (size_t axis = 1; axis + 1 < conv->w.shape.size(); ++axis) {
      kernel += (axis > 1 ? "x" : "") + conv->w.shape[axis].text();
    }
    if (attributes.strides[0] > 1) kernel += fmt::format("/{}", attributes.strides[0]);
    if (attributes.groups > 1) kernel += fmt::format(" groups={}", attributes.groups);
    return fmt::format("{}conv {} {} -> {}", attributes.transposed ? "transposed " : "", kernel,
                       ir::text(conv->x.shape), conv->result.back().text());
  }
  if (const auto* attention = group.as<Attention>()) {
    return fmt::format("attention {} keys={}{}", ir::text(attention->q.shape),
                       attention->k.shape[1].text(), attention->bias ? " biased" : "");
  }
  if (const auto* opaque = group.as<Opaque>()) {
    return name_of(*opaque->node) + " " + ir::text(opaque->node->shape);
  }
  if (const auto* rows = group.as<Rows>()) {
    const auto split = group.extents.end() - rows->reduced_axes;
    return fmt::format("rows {} of {}", ir::text(ir::Shape(group.extents.begin(), split)),
                       ir::text(ir::Shape(split, group.extents.end())));
  }
  return "pointwise " + ir::text(group.extents);
}

std::string text(const Schedule& schedule) {
  static constexpr const char* kKinds[] = {"input", "output", "constant", "arena"};
  std::string result;
  auto out = std::back_inserter(result);
  for (size_t index = 0; index < schedule.buffers.size(); ++index) {
    const Buffer& buffer = schedule.buffers[index];
    fmt::format_to(out, "b{}: {} {} x {}\n", index, kKinds[static_cast<int>(buffer.kind)],
                   name_of(buffer.dtype), buffer.size.text());
  }
  for (size_t index = 0; index < schedule.groups.size(); ++index) {
    const Group& group = schedule.groups[index];
    fmt::format_to(out, "group {}: {} over {}, reads {}, writes {}\n", index, summary(group),
                   ir::text(group.extents), buffers_read(group), buffers_written(group));
    for (const Operand* operand : operands_of(group)) {
      fmt::format_to(out, "  operand {}\n", operand->constant ? "constant" : text(operand->access));
    }
    for (size_t id = 0; id < group.exprs.size(); ++id) {
      fmt::format_to(out, "  e{} {} = {}\n", id, name_of(group.exprs[id].dtype),
                     text(group.exprs[id]));
    }
    for (const Store& store : group.stores) {
      fmt::format_to(out, "  store e{} to {}{}\n", store.value, text(store.access),
                     store.shift == kNoExpr ? "" : fmt::format(" + e{}", store.shift));
    }
  }
  return result;
}

}  // namespace ingot::plan

#pragma once

#include <fmt/format.h>
#include <ingot/error.h>

#include "ir/node.h"

/// What the files of the graph builder share.
namespace ingot::ir::build {

/// The one place where nodes are made. Takes care of empty results, fingerprints and folding.
Value node(Primitive primitive, std::vector<Value> inputs, DType dtype, Shape shape);

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw ModelError(fmt::format(format, std::forward<Args>(args)...));
}

/// Guards the answer. Throws for a negative extent.
bool is_empty(const Shape& shape);
bool is_empty(const Value& x);
Value empty(DType dtype, const Shape& shape);

/// Guards the answer.
bool equal(const Shape& a, const Shape& b);
void check_axis(std::string_view what, const Value& x, int axis);
void check_type(std::string_view what, const Value& x, DType dtype);
/// Refuses the types that exist only in storage.
void check_arithmetic(std::string_view what, const Value& x);

/// The shape that NumPy gives for operands of these shapes.
Shape joint_shape(const Shape& a, const Shape& b);

}  // namespace ingot::ir::build

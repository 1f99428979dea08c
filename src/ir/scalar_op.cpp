#include "ir/scalar_op.h"

#include <array>

namespace ingot::ir {

std::string_view name_of(ScalarOp op) {
  static constexpr auto kNames = std::to_array<std::string_view>(
      {"cast",        "bitcast", "neg",   "abs",        "sign",        "not",       "floor",
       "ceil",        "round",   "sqrt",  "rsqrt",      "exp",         "log",       "sin",
       "cos",         "tan",     "asin",  "acos",       "atan",        "sinh",      "cosh",
       "tanh",        "asinh",   "acosh", "atanh",      "erf",         "sigmoid",   "gelu",
       "is_nan",      "add",     "sub",   "mul",        "div",         "floor_div", "rem",
       "pow",         "min",     "max",   "and",        "or",          "xor",       "shift_left",
       "shift_right", "equal",   "less",  "less_equal", "check_index", "select"});
  static_assert(kNames.size() == static_cast<size_t>(ScalarOp::Select) + 1);
  return kNames[static_cast<size_t>(op)];
}

std::string_view name_of(ReduceOp op) {
  static constexpr auto kNames =
      std::to_array<std::string_view>({"sum", "prod", "min", "max", "arg_min", "arg_max"});
  static_assert(kNames.size() == static_cast<size_t>(ReduceOp::ArgMax) + 1);
  return kNames[static_cast<size_t>(op)];
}

}  // namespace ingot::ir

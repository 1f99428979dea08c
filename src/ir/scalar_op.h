#pragma once

#include <cstdint>
#include <string_view>

namespace ingot::ir {

/// The operations of `Primitive::Map`. Operands share one type, which is also the result's, except
/// where noted. Only casts take or give F8, F16 and BF16: arithmetic is never narrower than F32.
/// Integers wrap on overflow, and their division by zero gives zero.
enum class ScalarOp : uint8_t {
  // One operand.
  // To the node's type. Floats truncate toward zero; non-zero is true. A float saturates to U8 and
  // I8, where NaN gives 0, and to F8, where it rounds to nearest even.
  Cast,
  Bitcast,  // To the node's type, which has the same size.
  Neg,
  Abs,
  Sign,
  Not,  // Logical on Bool, bitwise on integers, as are And, Or and Xor.
  Floor,
  Ceil,
  Round,  // Halves to even.
  Sqrt,
  Rsqrt,
  Exp,
  Log,
  Sin,
  Cos,
  Tan,
  Asin,
  Acos,
  Atan,
  Sinh,
  Cosh,
  Tanh,
  Asinh,
  Acosh,
  Atanh,
  Erf,
  Sigmoid,
  Gelu,   // x / 2 * (1 + erf(x / sqrt(2)))
  IsNan,  // Gives Bool.
  // Two operands.
  Add,
  Sub,
  Mul,
  Div,       // Integers truncate toward zero.
  FloorDiv,  // Integers only.
  Rem,       // Has the sign of the dividend, as fmod does.
  Pow,
  Min,  // NaN if either operand is, as for Max.
  Max,
  And,
  Or,
  Xor,
  ShiftLeft,  // A shift by the width or more leaves no bits.
  ShiftRight,
  Equal,  // Gives Bool, as do Less and LessEqual.
  Less,
  LessEqual,
  // (index, extent), both I64: counts a negative index from the end. An index out of range gives 0
  // and makes the call fail.
  CheckIndex,
  // Three operands: (Bool condition, if true, if false).
  Select,
};

constexpr int arity(ScalarOp op) {
  if (op == ScalarOp::Select) return 3;
  return op < ScalarOp::Add ? 1 : 2;
}

constexpr bool gives_bool(ScalarOp op) {
  return op == ScalarOp::IsNan || (op >= ScalarOp::Equal && op <= ScalarOp::LessEqual);
}

/// Min and Max give NaN if any element is. ArgMin and ArgMax give I64, the first such position.
enum class ReduceOp : uint8_t { Sum, Prod, Min, Max, ArgMin, ArgMax };

constexpr bool gives_position(ReduceOp op) { return op >= ReduceOp::ArgMin; }

/// In lower case, such as "floor_div" and "arg_max".
std::string_view name_of(ScalarOp op);
std::string_view name_of(ReduceOp op);

}  // namespace ingot::ir

#pragma once

#include <array>
#include <optional>
#include <variant>

#include "ir/node.h"

namespace ingot::plan {

using ir::Dim;

/// Strided elements of a buffer: the one at position i is `offset + sum of i[a] * strides[a]`.
/// Both count elements. A stride may be zero or negative.
struct Access {
  int buffer = -1;
  Dim offset;
  std::vector<Dim> strides;
};

/// Whether two accesses find the same place at every position, whatever their buffers.
inline bool same_places(const Access& a, const Access& b) {
  return same(a.offset, b.offset) && same(a.strides, b.strides);
}

/// The position of an expression in `Group::exprs`.
using ExprId = int;
constexpr ExprId kNoExpr = -1;

/// One scalar, as a function of the position in a group's iteration space.
struct Expr {
  enum class Kind : uint8_t {
    Literal,      // `real` for float types, else `integer`.
    Dim,          // `dim`, as I64.
    Position,     // The coordinate on `axis`, as I64.
    Load,         // From `access`, converted from the buffer's type. See `shift` and `condition`.
    Map,          // `op` of `args`.
    Reduce,       // `reduce` of args[0] over the group's reduced axes.
    Accumulator,  // The anchor's result, in its node's type.
    RowSum,       // Of the row of a MatMul's operand a, as stored. F32.
    RowSquares,   // The sum of the squares of that row.
  };

  Kind kind = Kind::Literal;
  DType dtype = DType::F32;
  ir::ScalarOp op = ir::ScalarOp::Cast;
  ir::ReduceOp reduce = ir::ReduceOp::Sum;
  std::array<ExprId, 3> args = {kNoExpr, kNoExpr, kNoExpr};
  /// Bit a is set if the value may change along axis a.
  uint32_t varies = 0;
  int axis = 0;
  double real = 0;
  int64_t integer = 0;
  Dim dim;
  Access access;

  /// Of a load: an optional I64 that is added to the element's offset.
  ExprId shift() const { return args[0]; }
  /// Of a load: an optional Bool. Where it is false the address is invalid and the value is 0.
  ExprId condition() const { return args[1]; }
};

/// Writes an expression, converted to the buffer's type. No two positions share an element, except
/// along the reduced axes, or a MatMul's columns, for a value that is stored once a row.
struct Store {
  ExprId value = kNoExpr;
  Access access;
  ExprId shift = kNoExpr;  // An optional I64 that is added to the element's offset.
  bool once_a_row = false;
};

/// An operand of an anchor: either strided memory, or a constant that the back end evaluates and
/// packs as it likes.
struct Operand {
  ir::Shape shape;
  Access access;
  ir::Value constant;
};

struct Pointwise {};

/// The last `reduced_axes` axes, which may be none, form a row. Reduce expressions may depend on
/// earlier ones, which takes another pass over the row. ArgMin and ArgMax have at most one axis.
struct Rows {
  int reduced_axes = 0;
};

/// a [batch, m, k] times b [batch, n, k]. The group's axes enumerate [batch, m, n] in row-major
/// order, and its last `column_axes` axes, at least one, make up n.
struct MatMul {
  Operand a;
  Operand b;
  int column_axes = 1;
};

/// Operands as for `ir::prim::Conv`. The group's axes enumerate `result` in row-major order, and
/// its last `column_axes` axes, at least one, make up the channels.
struct Conv {
  ir::prim::Conv attributes;
  Operand x;
  Operand w;
  ir::Shape result;
  int column_axes = 1;
};

/// Operands as for `ir::prim::Attention`, all in memory. Has no expressions.
struct Attention {
  ir::prim::Attention attributes;
  Operand q;
  Operand k;
  Operand v;
  std::optional<Operand> bias;  // Always F32.
  Operand result;
};

/// A Scatter, Scan, ArgSort or Suppress between dense row-major buffers of the primitive's own
/// types. Has no expressions.
struct Opaque {
  ir::Value node;
  std::vector<int> operands;
  int result = -1;
};

/// F32 pairs of a sum and a sum of squares, `parts` for each row of a contraction. They let the
/// kernel that makes a tensor do the work behind a later one's RowSum and RowSquares.
struct Moments {
  int buffer = -1;
  Dim offset;
  Dim row_stride;
  int64_t parts = 0;
  ExprId of = kNoExpr;  // In the group that writes them.
};

/// What one kernel does. As fusion gives it, a group never writes memory that it reads.
struct Group {
  std::variant<Pointwise, Rows, MatMul, Conv, Attention, Opaque> kind;
  /// The iteration space, outermost first, with axes merged where every access allows. It has at
  /// least one axis besides the reduced ones, and no extent is ever zero.
  ir::Shape extents;
  /// Each after those that it uses, and each used.
  std::vector<Expr> exprs;
  std::vector<Store> stores;
  /// The type in which an anchor multiplies. Its operands in memory have that type, except that U8
  /// is multiplied by I8.
  DType operand_type = DType::F32;
  std::vector<std::shared_ptr<const ir::Origin>> origins;
  /// Fusion leaves these two without a buffer. A back end may add them.
  Moments moments_read;
  Moments moments_written;

  template <class K>
  const K* as() const {
    return std::get_if<K>(&kind);
  }
};

/// Those of its loads and stores.
std::vector<Access*> accesses_of(Group& group);
/// Those that its anchor reads, if it has one.
std::vector<const Operand*> operands_of(const Group& group);

/// The type of a contraction's second operand.
inline DType weight_type(const Group& group) {
  return group.operand_type == DType::U8 ? DType::I8 : group.operand_type;
}

/// Without repeats.
std::vector<int> buffers_read(const Group& group);
std::vector<int> buffers_written(const Group& group);

}  // namespace ingot::plan

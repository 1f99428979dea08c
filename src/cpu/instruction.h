#pragma once

#include "cpu/address.h"

namespace ingot::cpu {

/// The position of an instruction, and so of its value.
using ValueId = int;
constexpr ValueId kNoValue = -1;

/// An operation on a tile. A value that does not vary along the rows or the columns is worked out
/// for only one of them.
struct Instruction {
  enum class Kind : uint8_t { Literal, Position, Accumulator, Load, Map, Reduce, Store };
  /// An access has its shift and its condition in up to three parts each: those that vary by row
  /// at most, by column only, and by element.
  enum Operand : uint8_t {
    kStored,
    kRowShift,
    kColumnShift,
    kElementShift,
    kRowCondition,
    kColumnCondition,
    kElementCondition,
  };
  static constexpr int kOperandCount = 8;
  /// Shorter runs of columns are not worth copying one by one.
  static constexpr int64_t kShortestRun = 12;

  Kind kind = Kind::Literal;
  DType dtype = DType::F32;
  uint8_t varies = 0;  // AxisSet bits.
  uint8_t element_bytes = 0;
  ir::ScalarOp op = ir::ScalarOp::Cast;
  ir::ReduceOp reduce = ir::ReduceOp::Sum;
  DType operand_type = DType::F32;
  bool reports_overflow = false;
  bool prefetches = false;  // It takes the rows of a later Store as a third operand.
  bool needs_rows = false;  // A Map whose rows must not be joined into one.
  std::array<ValueId, kOperandCount> operands = {kNoValue, kNoValue, kNoValue, kNoValue,
                                                 kNoValue, kNoValue, kNoValue, kNoValue};
  simd::MapFunction map = nullptr;    // Null for a scalar loop.
  simd::FoldFunction fold = nullptr;  // Likewise.
  /// Of a Load: the value where its condition is false.
  alignas(8) std::array<std::byte, 8> literal = {};
  Address address;

  bool has(Operand operand) const { return operands[operand] != kNoValue; }
  /// Whether an access's columns lie as its address says.
  bool has_plain_columns() const {
    return !has(kColumnShift) && !has(kElementShift) && !has(kColumnCondition) &&
           !has(kElementCondition);
  }
  bool has_dense_columns() const { return has_plain_columns() && address.columns.step() == 1; }
  /// Whether it is a load that is best served by a table of its columns' offsets.
  bool has_scattered_columns() const {
    if (kind != Kind::Load || has(kElementShift) || has(kElementCondition)) return false;
    const AxisMap& columns = address.columns;
    return has(kColumnShift) ||
           (columns.is_linear() ? columns.step() == -1
                                : has(kColumnCondition) || columns.run(0).length < kShortestRun);
  }
};

constexpr simd::Fold fold_along(AxisSet reduced) {
  if (reduced == kColumns) return simd::Fold::EachRow;
  return reduced == kRows ? simd::Fold::EachColumn : simd::Fold::EachElement;
}

/// A group's expressions and stores as instructions, each after its operands. Some may be unused.
/// The expression `given`, if any, becomes the Accumulator.
std::vector<Instruction> select_instructions(const Binding& binding, const Tiling& tiling,
                                             plan::ExprId given);

/// About how many elements a tile should have: few enough for the L1 cache, unless many
/// instructions see only one element of each row, and need more rows to be worth dispatching.
int64_t tile_elements(const plan::Group& group, std::span<const int> column_axes);

/// How many expressions and stores use each expression.
std::vector<int> count_uses(const plan::Group& group);

/// An F32 expression that is `operand` held between two numbers.
struct Clamp {
  plan::ExprId operand;
  simd::Bounds bounds;
};

/// The bounds are infinite, and the operand is `id` itself, if that is no Min or Max with a number.
/// Does not look into the expression `opaque`.
Clamp match_clamp(const plan::Group& group, plan::ExprId id, plan::ExprId opaque = plan::kNoExpr);

}  // namespace ingot::cpu

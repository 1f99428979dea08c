#pragma once

#include <deque>
#include <optional>

#include "cpu/address.h"
#include "cpu/narrow/loops.h"

namespace ingot::cpu::narrow {

/// A tensor that a stage reads or writes, with dense columns.
struct ChainOperand {
  Address address;
  DType dtype;
  /// Of a table that is looked up by row: the I64 that picks each row, and their spacing.
  std::optional<Address> index;
  int64_t index_stride = 0;
  bool has_rows = true;  // All but the operands of MulAdd do.
};

/// As much of a contraction's epilogue as is one line of stages.
struct Chain {
  std::vector<Stage> stages;
  std::vector<ChainOperand> operands;
  std::deque<ByteTable> tables;
  /// If the stages do not do everything, they store nothing, and leave this expression in the sums.
  plan::ExprId rest_from = plan::kNoExpr;
};

Chain find_chain(const Binding& binding, const Tiling& tiling);

}  // namespace ingot::cpu::narrow

#pragma once

#include "cpu/instruction.h"

namespace ingot::cpu {

/// A group's expressions and stores, run an instruction at a time over small tiles.
class Program {
 public:
  /// No tile may have more columns, unless it is one whole row of a reduction.
  static constexpr int64_t kMaxColumns = 16384;
  static constexpr int64_t kLongestRow = 8 * kMaxColumns;

  /// Takes its registers from `scratch`. The caller supplies the value of the expression `given`.
  Program(const Binding& binding, Tiling tiling, ScratchLayout& scratch,
          plan::ExprId given = plan::kNoExpr);

  const Tiling& tiling() const { return tiling_; }

  /// Whether it passes over its tiles' elements only once, so that their size hardly matters.
  bool is_one_loop() const;
  /// Whether it reads each row of a tile where it lies.
  bool has_dense_loads() const;
  /// Whether some work depends on the columns alone.
  bool shares_columns() const { return shares_columns_; }

  /// Covers the whole of the reduced set, whatever the tile says of it. If `same_columns`, the last
  /// use of `scratch` was for these columns in this call, and what depends on them alone stands.
  void run(Frame& frame, std::byte* scratch, Tile tile, const simd::View& given = {},
           bool same_columns = false) const;

 private:
  friend class TileRun;

  /// A fold may touch up to a vector beyond its results.
  static constexpr int64_t kFoldSlack = 16;

  /// One appearance of an instruction. A value that spans several tiles is worked out anew in each
  /// pass that needs it.
  struct Operation {
    ValueId value;
    size_t storage = 0;
    /// In a Map or Load, and in the Store whose destination may serve as its storage: that Store.
    ValueId store = kNoValue;
    bool stands = false;  // It depends on the columns at most, and keeps its storage.
  };
  struct Pass {
    std::vector<Operation> operations;
    bool sweeps;  // Whether it runs for each tile along the reduced set, or only once.
  };
  /// What a run knows of a value.
  struct Slot {
    simd::View view;
    bool is_stored;  // Of a Store: its operand was written in place.
    simd::Shuffles shuffles;
  };
  /// An access's pieces of the scratch memory.
  struct Tables {
    size_t rows = 0;
    // Of a Load whose columns are scattered, and alike in all rows:
    size_t offsets = 0;
    size_t starts = 0;
    size_t lanes = 0;
    bool stand = false;  // Whether they depend on the columns alone.
  };

  void arrange_passes();
  void pair_stores(Pass& pass) const;
  void allocate_tables(ScratchLayout& scratch);
  void allocate_storage(ScratchLayout& scratch);
  int64_t elements_of(const Instruction& instruction) const;

  Tiling tiling_;
  int64_t reduced_count_;
  int64_t reduced_step_;
  std::vector<Instruction> code_;
  std::vector<Pass> passes_;
  std::vector<Tables> tables_;  // By value.
  bool shares_columns_ = false;
  size_t slots_ = 0;
  size_t offsets_ = 0;
  const simd::Elementwise& simd_ = simd::elementwise();
};

}  // namespace ingot::cpu

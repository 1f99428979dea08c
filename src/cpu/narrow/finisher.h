#pragma once

#include "cpu/narrow/chain.h"
#include "cpu/program.h"

namespace ingot::cpu::narrow {

/// What becomes of a narrow contraction's sums: the stages, and a Program for whatever they leave.
class Finisher {
 public:
  /// A task has at most `most_rows` rows, and a block at most `block_columns` columns.
  Finisher(const Binding& binding, int64_t most_rows, int64_t block_columns,
           ScratchLayout& scratch);

  /// Such as "5 stages".
  std::string name() const;
  bool has_program() const { return program_.has_value(); }

  /// One task's rows: a range, or if `list` is set those.
  class Rows {
   public:
    Rows(const Finisher& owner, Frame& frame, std::byte* scratch, int64_t first, int64_t count,
         const int64_t* list = nullptr);

    /// In these two, `row` counts within the task.
    void prefetch(int64_t row, int64_t rows, int64_t column, int64_t columns) const;
    void finish(int32_t* sums, int64_t stride, int64_t row, int64_t rows, int64_t column,
                int64_t columns) const;

   private:
    const Finisher& owner_;
    Frame& frame_;
    std::byte* scratch_;
    int64_t first_;
    const int64_t* list_;
    Place* places_;
  };

 private:
  Chain chain_;
  StagesFunction run_stages_ = nullptr;
  std::optional<Program> program_;
  std::optional<ChainOperand> transposed_;  // A store of the program's, if its rows adjoin.
  bool has_integer_sums_;
  int64_t table_rows_;
  size_t places_;
  size_t tables_;
};

}  // namespace ingot::cpu::narrow

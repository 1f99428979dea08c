#include "cpu/narrow/finisher.h"

#include <fmt/format.h>

#include "cpu/epilogue.h"

namespace ingot::cpu::narrow {

Finisher::Finisher(const Binding& binding, int64_t most_rows, int64_t block_columns,
                   ScratchLayout& scratch)
    : has_integer_sums_(!is_float(binding.group.operand_type)),
      table_rows_(most_rows + kStripRows) {
  const Tiling tiling = matrix_tiling(binding, block_columns);
  chain_ = find_chain(binding, tiling);
  if (!chain_.stages.empty()) run_stages_ = link_stages(chain_.stages);
  if (chain_.rest_from != plan::kNoExpr)
    program_.emplace(binding, tiling, scratch, chain_.rest_from);
  for (const plan::Store& store : binding.group.stores) {
    const Address to(binding, tiling, store.access);
    if (program_ && store.shift == plan::kNoExpr && to.rows.step() == 1 && to.columns.is_linear() &&
        to.columns.step() > 1) {
      transposed_ = ChainOperand{to, binding.schedule.buffers[to.buffer].dtype};
    }
  }
  places_ = scratch.take<Place>(std::ssize(chain_.operands));
  tables_ = scratch.take<int64_t>((std::ssize(chain_.operands) + 1) * table_rows_);
}

std::string Finisher::name() const {
  return fmt::format("{} stages{}", chain_.stages.size(), program_ ? " and tiles" : "");
}

Finisher::Rows::Rows(const Finisher& owner, Frame& frame, std::byte* scratch, int64_t first,
                     int64_t count, const int64_t* list)
    : owner_(owner),
      frame_(frame),
      scratch_(scratch),
      first_(first),
      list_(list),
      places_(piece_at<Place>(scratch, owner.places_)) {
  const std::vector<ChainOperand>& operands = owner.chain_.operands;
  auto* picks = piece_at<int64_t>(scratch, owner.tables_);
  for (size_t i = 0; i < operands.size(); ++i) {
    const auto& [address, dtype, index, index_stride, has_rows] = operands[i];
    places_[i] = {static_cast<std::byte*>(frame.buffers[address.buffer]) +
                      address.offset * static_cast<int64_t>(size_of(dtype)),
                  nullptr};
    if (!has_rows) continue;
    int64_t* rows = picks + (i + 1) * owner.table_rows_;
    address.rows.offsets(first, list, count, rows);
    if (index) {
      index->rows.offsets(first, list, count, picks);
      const int64_t* classes =
          static_cast<const int64_t*>(frame.buffers[index->buffer]) + index->offset;
      for (int64_t r = 0; r < count; ++r) rows[r] += classes[picks[r]] * index_stride;
    }
    std::fill_n(rows + count, kStripRows, rows[count - 1]);
    places_[i].rows = rows;
  }
}

void Finisher::Rows::prefetch(int64_t row, int64_t rows, int64_t column, int64_t columns) const {
  constexpr int64_t kLine = 64;
  if (const auto& store = owner_.transposed_; store && !list_) {
    // Each column is a stream of its own, and they are too many for the processor to follow.
    const Address& to = store->address;
    const auto size = static_cast<int64_t>(size_of(store->dtype));
    const int64_t ahead = to.offset + to.rows.offset(first_ + row) + rows;
    for (int64_t c = column; c < column + columns; ++c) {
      const std::byte* data = static_cast<const std::byte*>(frame_.buffers[to.buffer]) +
                              (ahead + c * to.columns.step()) * size;
      for (int64_t byte = 0; byte < rows * size; byte += kLine)
        __builtin_prefetch(data + byte, 0, 2);
    }
  }
  const std::vector<ChainOperand>& operands = owner_.chain_.operands;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!operands[i].has_rows || operands[i].index) continue;
    const auto size = static_cast<int64_t>(size_of(operands[i].dtype));
    const std::byte* data = static_cast<const std::byte*>(places_[i].data) + column * size;
    for (int64_t byte = 0; byte < columns * size; byte += kLine) {
      for (int64_t r = row; r < row + rows; ++r) {
        __builtin_prefetch(data + places_[i].rows[r] * size + byte, 0, 2);
      }
    }
  }
}

void Finisher::Rows::finish(int32_t* sums, int64_t stride, int64_t row, int64_t rows,
                            int64_t column, int64_t columns) const {
  if (owner_.run_stages_) {
    owner_.run_stages_(
        owner_.chain_.stages.data(),
        {places_, sums, stride, owner_.has_integer_sums_, row, rows, column, columns});
  }
  if (!owner_.program_) return;
  const int64_t step = owner_.program_->tiling().tile_rows;
  for (int64_t done = 0; done < rows; done += step) {
    const Tile tile{.row = list_ ? list_[row + done] : first_ + row + done,
                    .rows = std::min(step, rows - done),
                    .column = column,
                    .columns = columns,
                    .row_list = list_ ? list_ + row + done : nullptr};
    owner_.program_->run(frame_, scratch_, tile, {sums + done * stride, stride * 4});
  }
}

}  // namespace ingot::cpu::narrow

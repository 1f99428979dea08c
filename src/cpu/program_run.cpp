// Runs a program on one tile.

#include <bit>
#include <cstring>

#include "cpu/program.h"
#include "cpu/scalar_loops.h"

namespace ingot::cpu {
namespace {

using simd::kMasked;
using simd::View;
using Kind = Instruction::Kind;
using enum Instruction::Operand;

/// The shifts of an access that has none.
std::array<int64_t, Program::kLongestRow> no_shifts;

template <class T>
T fill_of(const Instruction& load) {
  T fill;
  std::memcpy(&fill, load.literal.data(), sizeof fill);
  return fill;
}

/// Some columns of a tile, in memory or in a register.
struct Columns {
  const View& view;
  int64_t first;
  int64_t step;
};

/// Rows of `from` that are null give `fill`.
template <class T>
void copy_columns(const simd::Elementwise& simd, Columns from, Columns to, int64_t rows,
                  int64_t count, T fill) {
  const bool is_linear = from.view.data && to.view.data;
  const int64_t from_stride = from.view.row_bytes / int64_t{sizeof(T)};
  const int64_t to_stride = to.view.row_bytes / int64_t{sizeof(T)};
  if constexpr (sizeof(T) == 1 || sizeof(T) == sizeof(float)) {
    using Lane = std::conditional_t<sizeof(T) == 1, uint8_t, float>;
    if (is_linear && count > 1 && rows > 1) {
      const auto transpose =
          std::get<sizeof(T) != 1>(std::pair(simd.transpose_bytes, simd.transpose));
      const Lane* source = from.view.row<Lane>(0) + from.first;
      Lane* target = to.view.row<Lane>(0) + to.first;
      if (from_stride == 1 && to.step == 1 && from.step != 1) {
        return transpose(source, from.step, target, to_stride, count, rows);
      }
      if (to_stride == 1 && from.step == 1 && to.step != 1) {
        return transpose(source, from_stride, target, to.step, rows, count);
      }
    }
  }
  if constexpr (sizeof(T) == sizeof(float)) {
    if (count > 1 && to.step == 1 && (from.step == 1 || from.step == 2)) {
      return simd.pick(from.view, from.first, from.step, to.view, to.first, rows, count,
                       std::bit_cast<float>(fill));
    }
  }
  // The inner loop goes down the rows where they lie closer together than the columns.
  if (is_linear && rows > 1 &&
      (count == 1 ||
       std::abs(from.step) + std::abs(to.step) > std::abs(from_stride) + std::abs(to_stride))) {
    for (int64_t c = 0; c < count; ++c) {
      const T* source = from.view.row<const T>(0) + from.first + c * from.step;
      T* target = to.view.row<T>(0) + to.first + c * to.step;
#pragma GCC unroll 4
      for (int64_t r = 0; r < rows; ++r) target[r * to_stride] = source[r * from_stride];
    }
    return;
  }
  for (int64_t r = 0; r < rows; ++r) {
    const T* source = from.view.row<const T>(r);
    T* target = to.view.row<T>(r) + to.first;
    if (!source) {
      for (int64_t c = 0; c < count; ++c) target[c] = fill;
    } else if (from.step == 1 && to.step == 1 && count > 4) {
      std::memcpy(target, source + from.first, count * sizeof(T));
    } else {
      source += from.first;
#pragma GCC unroll 4
      for (int64_t c = 0; c < count; ++c) target[c * to.step] = source[c * from.step];
    }
  }
}

/// The rows share the reading of each offset.
template <class T>
void gather_four_rows(const int64_t* offsets, int64_t columns, const View& from, const View& to,
                      int64_t first, T fill) {
  const std::array sources = {from.row<const T>(first), from.row<const T>(first + 1),
                              from.row<const T>(first + 2), from.row<const T>(first + 3)};
  const std::array targets = {to.row<T>(first), to.row<T>(first + 1), to.row<T>(first + 2),
                              to.row<T>(first + 3)};
  for (int64_t c = 0; c < columns; ++c) {
    const int64_t offset = offsets[c];
#pragma GCC unroll 4
    for (int r = 0; r < 4; ++r) targets[r][c] = offset == kMasked ? fill : sources[r][offset];
  }
}

/// Each element has an offset of its own.
template <class T>
void gather_in_rows(const View& from, const View& offsets, const View& to, int64_t rows,
                    int64_t columns) {
  constexpr int64_t kLine = 64 / sizeof(T);
  // The processor cannot foresee a row that is read out of order.
  const int64_t ahead = from.row_bytes <= columns * int64_t{sizeof(T)} ? 2 * from.row_bytes : 0;
  for (int64_t r = 0; r < rows; ++r) {
    const T* source = from.row<const T>(r);
    const auto* offset = offsets.row<const int64_t>(r);
    T* target = to.row<T>(r);
    int64_t c = 0;
    for (; c + kLine <= columns; c += kLine) {
      __builtin_prefetch(reinterpret_cast<const char*>(source) + (ahead + c * int64_t{sizeof(T)}));
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLine; ++i) target[c + i] = source[offset[c + i]];
    }
    for (; c < columns; ++c) target[c] = source[offset[c]];
  }
}

}  // namespace

class TileRun {
 public:
  TileRun(const Program& program, Frame& frame, std::byte* scratch, const Tile& tile,
          const View& given, bool same_columns)
      : program_(program),
        code_(program.code_.data()),
        frame_(frame),
        scratch_(scratch),
        slots_(piece_at<Program::Slot>(scratch, program.slots_)),
        offsets_(piece_at<int64_t>(scratch, program.offsets_)),
        tile_(tile),
        given_(given),
        same_columns_(same_columns) {}

  void execute(const Program::Pass& pass, int64_t reduced_position) {
    for (const Program::Operation& operation : pass.operations) {
      if (same_columns_ && operation.stands) continue;
      const ValueId id = operation.value;
      const Instruction& instruction = code_[id];
      void* storage = scratch_ + operation.storage;
      rows_ = instruction.varies & kRows ? tile_.rows : 1;
      columns_ = instruction.varies & kColumns ? tile_.columns : 1;
      switch (instruction.kind) {
        case Kind::Literal:
          slots_[id].view = {const_cast<std::byte*>(instruction.literal.data()), 0, nullptr, true};
          break;
        case Kind::Accumulator:
          slots_[id].view = given_;
          break;
        case Kind::Position:
          position(id, storage);
          break;
        case Kind::Map:
          map(id, storage, operation.store);
          break;
        case Kind::Reduce:
          reduce(id, storage, reduced_position);
          break;
        case Kind::Load:
          transfer(id, storage, operation.store);
          break;
        case Kind::Store:
          if (operation.store == kNoValue || !slots_[id].is_stored) transfer(id, storage, kNoValue);
          break;
      }
    }
  }

 private:
  const View& operand(const Instruction& instruction, int position) const {
    return slots_[instruction.operands[position]].view;
  }

  /// Makes a register the dense home of a value.
  const View& settle(ValueId id, void* storage) {
    const Instruction& instruction = code_[id];
    const int64_t row_bytes = instruction.varies & kRows ? columns_ * instruction.element_bytes : 0;
    return slots_[id].view = {storage, row_bytes, nullptr, !(instruction.varies & kColumns)};
  }

  void position(ValueId id, void* storage) {
    const Address& address = code_[id].address;
    auto* result = static_cast<int64_t*>(settle(id, storage).data);
    if (address.rows.varies()) {
      address.rows.offsets(tile_.row, tile_.row_list, rows_, result);
    } else if (address.columns.varies()) {
      address.columns.offsets(tile_.column, nullptr, columns_, result);
    } else {
      *result = address.outer.offset(tile_.outer);
    }
  }

  /// Makes a value's home the destination of its store, if any, or else its register.
  const View& settle(ValueId id, void* storage, ValueId store) {
    if (store == kNoValue || !(slots_[store].is_stored = has_dense_rows(code_[store]))) {
      return settle(id, storage);
    }
    return slots_[id].view = locate(store, nullptr);
  }

  /// Where the last Store puts this tile, if that is a plain matrix. Only for prefetching.
  View destination_or(const View& other) const {
    const Instruction& store = program_.code_.back();
    const Address& address = store.address;
    if (store.element_bytes != sizeof(float) || !address.is_matrix()) return other;
    return {static_cast<float*>(frame_.buffers[address.buffer]) + address.offset +
                tile_.row * address.rows.step() + tile_.column,
            address.rows.step() * int64_t{sizeof(float)}};
  }

  void map(ValueId id, void* storage, ValueId store) {
    const Instruction& instruction = code_[id];
    const View& result = settle(id, storage, store);

    // Where the rows of everything follow one another, one long row is quicker.
    const auto is_flat = [&](const View& view, int64_t element_bytes) {
      return !view.row_table && view.row_bytes == columns_ * element_bytes;
    };
    bool flat = !instruction.needs_rows && is_flat(result, instruction.element_bytes);
    std::array<View, Instruction::kOperandCount>& operands = operands_;
    for (int i = 0; i < Instruction::kOperandCount && instruction.operands[i] != kNoValue; ++i) {
      const Instruction& source = code_[instruction.operands[i]];
      operands[i] = operand(instruction, i);
      if (!(source.varies & (kRows | kColumns))) continue;
      if (!(instruction.varies & kColumns)) operands[i].splat = false;
      flat = flat && !operands[i].splat && is_flat(operands[i], source.element_bytes);
    }
    if (instruction.prefetches) operands[2] = destination_or(result);
    const int64_t rows = flat ? 1 : rows_;
    const int64_t columns = flat ? rows_ * columns_ : columns_;
    if (instruction.map) {
      if (!instruction.map(operands.data(), result, rows, columns)) return;
      if (instruction.op == ir::ScalarOp::CheckIndex) frame_.bad_index = true;
      if (instruction.reports_overflow) frame_.overflow = true;
    } else {
      scalar_map(instruction.op, instruction.operand_type, instruction.dtype, operands.data(),
                 result, rows, columns);
    }
  }

  void reduce(ValueId id, void* storage, int64_t position) {
    const Instruction& instruction = code_[id];
    settle(id, storage);
    auto* positions = static_cast<int64_t*>(storage);
    const int64_t count = rows_ * columns_;
    void* values =
        ir::gives_position(instruction.reduce) ? positions + count + Program::kFoldSlack : storage;
    const Running running{values, positions};
    if (position == 0) start_fold(instruction.reduce, instruction.operand_type, running, count);
    const View& x = operand(instruction, 0);
    if (instruction.fold) {
      const View operands[] = {x, operand(instruction, instruction.operands[1] != kNoValue),
                               instruction.prefetches ? destination_or(x) : x};
      instruction.fold(operands, static_cast<float*>(storage), tile_.rows, tile_.columns);
    } else if (instruction.map) {
      const View operands[] = {slots_[id].view, x};
      instruction.map(operands, slots_[id].view, tile_.rows, tile_.columns);
    } else {
      scalar_fold(instruction.reduce, instruction.operand_type,
                  fold_along(program_.tiling_.reduced), x, running, tile_.rows, tile_.columns,
                  position);
    }
  }

  int64_t first_column(const Instruction& access) const {
    return access.varies & kColumns ? tile_.column : 0;
  }

  bool has_dense_rows(const Instruction& access) const {
    const AxisMap& columns = access.address.columns;
    return access.has_plain_columns() &&
           (columns_ == 1 ||
            (columns.step() == 1 && columns.run(first_column(access)).length >= columns_));
  }

  /// Where each row of an access has the tile's first column, but for shifts that vary by column.
  View locate(ValueId id, void* excluded_row) {
    const Instruction& access = code_[id];
    const Address& address = access.address;
    const int64_t size = access.element_bytes;
    const int64_t row = access.varies & kRows ? tile_.row : 0;
    const int64_t* row_list = access.varies & kRows ? tile_.row_list : nullptr;
    auto* base = static_cast<std::byte*>(frame_.buffers[address.buffer]) +
                 size * (address.offset + address.outer.offset(tile_.outer) +
                         address.columns.offset(first_column(access)));
    if (!row_list && !access.has(kRowShift) && !access.has(kRowCondition)) {
      const AxisMap::Run run = address.rows.run(row);
      if (run.length >= rows_) return {base + run.offset * size, address.rows.step() * size};
    }
    const int64_t rows = rows_;
    int64_t* offsets = offsets_;
    address.rows.offsets(row, row_list, rows, offsets);
    auto** table = piece_at<void*>(scratch_, program_.tables_[id].rows);
    if (access.has(kRowShift)) {
      const View& shift = operand(access, kRowShift);
      const auto* shifts = static_cast<const int64_t*>(shift.data);
      const int64_t step = shift.row_bytes != 0;
      for (int64_t r = 0; r < rows; ++r) table[r] = base + (offsets[r] + shifts[r * step]) * size;
    } else {
#pragma GCC unroll 4
      for (int64_t r = 0; r < rows; ++r) table[r] = base + offsets[r] * size;
    }
    if (access.has(kRowCondition)) {
      const View& condition = operand(access, kRowCondition);
      const auto* conditions = static_cast<const uint8_t*>(condition.data);
      const int64_t step = condition.row_bytes;
      for (int64_t r = 0; r < rows; ++r) table[r] = conditions[r * step] ? table[r] : excluded_row;
    }
    if (!(access.varies & kRows)) return {table[0], 0};
    return {nullptr, 0, table};
  }

  void transfer(ValueId id, void* storage, ValueId store) {
    switch (code_[id].element_bytes) {
      case 1:
        return transfer_as<uint8_t>(id, storage, store);
      case 2:
        return transfer_as<uint16_t>(id, storage, store);
      case 4:
        return transfer_as<uint32_t>(id, storage, store);
      default:
        return transfer_as<uint64_t>(id, storage, store);
    }
  }

  template <class T>
  void transfer_as(ValueId id, void* storage, ValueId store) {
    const Instruction& access = code_[id];
    if (access.kind == Kind::Store) {
      copy<T>(access, locate(id, nullptr), operand(access, kStored));
    } else if ((access.varies & kColumns) && has_dense_rows(access)) {
      // Dense rows are read where they lie. The register holds only a row of the fill.
      if (access.has(kRowCondition))
        std::fill_n(static_cast<T*>(storage), columns_, fill_of<T>(access));
      slots_[id].view = locate(id, storage);
      if (store != kNoValue) slots_[store].is_stored = false;
    } else {
      const View& tile = settle(id, storage, store);
      const View memory = locate(id, nullptr);
      access.has_scattered_columns() ? gather<T>(id, memory, tile) : copy<T>(access, memory, tile);
    }
  }

  template <class T>
  void copy(const Instruction& access, const View& memory, const View& tile) {
    const AxisMap& columns = access.address.columns;
    const int64_t first = first_column(access);
    const int64_t origin = columns.offset(first);
    const auto copy_run = [&](int64_t c, int64_t offset, int64_t step, int64_t count) {
      const Columns in_memory{memory, offset - origin, step};
      const Columns in_tile{tile, tile.splat ? 0 : c, tile.splat ? 0 : 1};
      if (access.kind == Kind::Store) {
        copy_columns<T>(program_.simd_, in_tile, in_memory, rows_, count, 0);
      } else {
        copy_columns<T>(program_.simd_, in_memory, in_tile, rows_, count, fill_of<T>(access));
      }
    };
    const auto fill_run = [&](int64_t c, int64_t count) {
      for (int64_t r = 0; r < rows_; ++r) {
        T* target = tile.row<T>(r) + c;
        if (count == 1) {
          *target = fill_of<T>(access);
        } else {
          std::fill_n(target, count, fill_of<T>(access));
        }
      }
    };
    const bool is_scattered_store = access.kind == Kind::Store && !columns.is_linear() &&
                                    columns.run(0).length < Instruction::kShortestRun;
    if (access.has_plain_columns() && !is_scattered_store) {
      return columns.for_each_run(first, columns_, [&](int64_t c, int64_t offset, int64_t count) {
        copy_run(c, offset, columns.step(), count);
      });
    }
    const bool only_shifts = access.kind == Kind::Load && access.has(kElementShift) &&
                             !columns.varies() && !access.has(kColumnShift) &&
                             !access.has(kRowCondition) && !access.has(kColumnCondition) &&
                             !access.has(kElementCondition);
    if (only_shifts)
      return gather_in_rows<T>(memory, operand(access, kElementShift), tile, rows_, columns_);
    if (access.kind == Kind::Store || access.has(kElementShift) || access.has(kElementCondition)) {
      find_offsets(access, offsets_);
      return copy_elements<T>(access, offsets_, memory, tile);
    }
    // Only a condition on the columns, as from a pad or a concat.
    const auto* condition = operand(access, kColumnCondition).row<const uint8_t>(0);
    for (int64_t c = 0, end = 0; c < columns_; c = end) {
      const void* change = std::memchr(condition + c, !condition[c], columns_ - c);
      end = change ? static_cast<const uint8_t*>(change) - condition : columns_;
      condition[c] ? copy_run(c, origin + c * columns.step(), columns.step(), end - c)
                   : fill_run(c, end - c);
    }
  }

  /// From where `locate` puts each row.
  void find_offsets(const Instruction& access, int64_t* offsets) const {
    const int64_t columns = columns_;
    access.address.columns.offsets(first_column(access), nullptr, columns, offsets);
    const int64_t origin = offsets[0];
    const int64_t* shift = access.has(kColumnShift)
                               ? operand(access, kColumnShift).row<const int64_t>(0)
                               : no_shifts.data();
    for (int64_t c = 0; c < columns; ++c) offsets[c] += shift[c] - origin;
    if (access.has(kColumnCondition)) {
      const auto* condition = operand(access, kColumnCondition).row<const uint8_t>(0);
      for (int64_t c = 0; c < columns; ++c) offsets[c] = condition[c] ? offsets[c] : kMasked;
    }
  }

  template <class T>
  void gather(ValueId id, const View& memory, const View& tile) {
    constexpr int64_t kRowsWorthShuffling = 6;
    const Program::Tables& tables = program_.tables_[id];
    const simd::Shuffler& shuffler =
        sizeof(T) == 1 ? program_.simd_.shuffle_bytes : program_.simd_.shuffle_words;
    auto* offsets = piece_at<int64_t>(scratch_, tables.offsets);
    simd::Shuffles& shuffles = slots_[id].shuffles;
    if (!same_columns_ || !tables.stand) {
      find_offsets(code_[id], offsets);
      shuffles = {piece_at<int64_t>(scratch_, tables.starts), scratch_ + tables.lanes, 0, false};
      const bool is_reused =
          (code_[id].varies & kRows) && (tables.stand || rows_ >= kRowsWorthShuffling);
      if (is_reused && (sizeof(T) == 1 || sizeof(T) == 4))
        shuffler.plan(offsets, columns_, shuffles);
    }
    if (shuffles.vectors == 0) return copy_elements<T>(code_[id], offsets, memory, tile);
    shuffler.run(shuffles, memory, tile, rows_, columns_, code_[id].literal.data());
  }

  template <class T>
  void copy_elements(const Instruction& access, const int64_t* offsets, const View& memory,
                     const View& tile) {
    const int64_t columns = columns_;
    const T fill = fill_of<T>(access);
    int64_t r = 0;
    if (access.has_scattered_columns() && !access.has(kRowCondition)) {
      for (; r + 4 <= rows_; r += 4) gather_four_rows(offsets, columns, memory, tile, r, fill);
    }
    for (; r < rows_; ++r) {
      T* there = memory.row<T>(r);
      T* here = tile.row<T>(r);
      if (!there) {
        std::fill_n(here, columns, fill);
        continue;
      }
      const int64_t* shift = access.has(kElementShift)
                                 ? operand(access, kElementShift).row<const int64_t>(r)
                                 : no_shifts.data();
      if (access.kind == Kind::Store) {
        const int64_t step = !tile.splat;
        for (int64_t c = 0; c < columns; ++c) there[offsets[c] + shift[c]] = here[c * step];
      } else if (access.has(kElementCondition)) {
        const auto* condition = operand(access, kElementCondition).row<const uint8_t>(r);
        for (int64_t c = 0; c < columns; ++c) {
          here[c] = offsets[c] != kMasked && condition[c] ? there[offsets[c] + shift[c]] : fill;
        }
      } else if (access.has(kColumnCondition)) {
#pragma GCC unroll 4
        for (int64_t c = 0; c < columns; ++c) {
          const bool is_valid = offsets[c] != kMasked;
          here[c] = is_valid ? there[offsets[c] + shift[c]] : fill;
        }
      } else if (access.has(kElementShift)) {
#pragma GCC unroll 4
        for (int64_t c = 0; c < columns; ++c) here[c] = there[offsets[c] + shift[c]];
      } else {
#pragma GCC unroll 4
        for (int64_t c = 0; c < columns; ++c) here[c] = there[offsets[c]];
      }
    }
  }

  const Program& program_;
  const Instruction* code_;
  Frame& frame_;
  std::byte* scratch_;
  Program::Slot* slots_;
  int64_t* offsets_;
  const Tile& tile_;
  const View& given_;
  bool same_columns_;
  // Of the value at hand.
  std::array<View, Instruction::kOperandCount> operands_;
  int64_t rows_ = 0;
  int64_t columns_ = 0;
};

void Program::run(Frame& frame, std::byte* scratch, Tile tile, const View& given,
                  bool same_columns) const {
  TileRun run(*this, frame, scratch, tile, given, same_columns);
  for (const Pass& pass : passes_) {
    for (int64_t at = 0; at < (pass.sweeps ? reduced_count_ : 1); at += reduced_step_) {
      const int64_t count = std::min(reduced_step_, reduced_count_ - at);
      if (tiling_.reduced == kOuter) {
        tile.outer = at;
      } else {
        (tiling_.reduced == kRows ? tile.row : tile.column) = at;
        (tiling_.reduced == kRows ? tile.rows : tile.columns) = count;
      }
      run.execute(pass, at);
    }
  }
}

}  // namespace ingot::cpu

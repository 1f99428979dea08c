// Puts a program's instructions in order and gives them registers.

#include "cpu/program.h"

#include <map>

namespace ingot::cpu {

using Kind = Instruction::Kind;

Program::Program(const Binding& binding, Tiling tiling, ScratchLayout& scratch, plan::ExprId given)
    : tiling_(std::move(tiling)),
      reduced_count_(tiling_.count(tiling_.reduced)),
      reduced_step_(tiling_.reduced == kOuter  ? 1
                    : tiling_.reduced == kRows ? tiling_.tile_rows
                                               : tiling_.tile_columns),
      code_(select_instructions(binding, tiling_, given)) {
  arrange_passes();
  allocate_tables(scratch);
  allocate_storage(scratch);
}

bool Program::is_one_loop() const {
  if (passes_.size() != 1) return false;
  const auto loops = [&](const Operation& operation) {
    const Instruction& instruction = code_[operation.value];
    if (!(instruction.varies & kColumns) || operation.stands) return false;
    if (instruction.kind == Kind::Store)
      return operation.store == kNoValue || instruction.address.columns.step() != 1;
    return instruction.kind != Kind::Load || !instruction.has_dense_columns();
  };
  return std::ranges::count_if(passes_[0].operations, loops) <= 1;
}

bool Program::has_dense_loads() const {
  return std::ranges::all_of(code_, [](const Instruction& load) {
    return load.kind != Kind::Load || !(load.varies & kColumns) || load.has_dense_columns();
  });
}

void Program::arrange_passes() {
  const auto size = static_cast<ValueId>(code_.size());
  const bool is_one_tile = reduced_count_ <= reduced_step_;
  const auto sweeps = [&](ValueId id) {
    return is_one_tile || code_[id].kind == Kind::Reduce || (code_[id].varies & tiling_.reduced);
  };
  // A value's level is the number of passes over the reduced set that must precede it.
  std::vector<int> levels(size);
  for (ValueId id = 0; id < size && !is_one_tile; ++id) {
    for (const ValueId operand : code_[id].operands) {
      if (operand == kNoValue) continue;
      levels[id] = std::max(levels[id], levels[operand] + (code_[operand].kind == Kind::Reduce));
    }
  }
  const auto with_operands = [&](std::vector<bool> chosen, const auto& admits) {
    for (ValueId id = size; id-- > 0;) {
      for (const ValueId operand : code_[id].operands) {
        if (chosen[id] && operand != kNoValue && admits(operand)) chosen[operand] = true;
      }
    }
    return chosen;
  };
  const auto add_pass = [&](const std::vector<bool>& chosen, bool is_sweep) {
    Pass pass{{}, is_sweep};
    for (ValueId id = 0; id < size; ++id) {
      if (chosen[id]) pass.operations.push_back({id});
    }
    pair_stores(pass);
    for (Operation& operation : pass.operations) {
      const Instruction& instruction = code_[operation.value];
      operation.stands = is_one_tile && tiling_.reduced == kOuter && operation.store == kNoValue &&
                         !(instruction.varies & kRows) && instruction.kind != Kind::Store &&
                         tiling_.count(kRows) > 1;
      shares_columns_ |=
          operation.stands && (instruction.varies & kColumns) && instruction.kind != Kind::Load;
    }
    if (!pass.operations.empty()) passes_.push_back(std::move(pass));
  };

  std::vector<bool> used(size);
  for (ValueId id = 0; id < size; ++id) used[id] = code_[id].kind == Kind::Store;
  used = with_operands(used, [](ValueId) { return true; });
  if (is_one_tile) return add_pass(used, true);
  for (int level = 0, last = std::ranges::max(levels); level <= last; ++level) {
    std::vector<bool> once(size);
    std::vector<bool> ends(size);
    for (ValueId id = 0; id < size; ++id) {
      if (!used[id] || levels[id] != level) continue;
      once[id] = !sweeps(id);
      ends[id] = sweeps(id) && (code_[id].kind == Kind::Reduce || code_[id].kind == Kind::Store);
    }
    add_pass(once, false);
    add_pass(with_operands(ends, [&](ValueId id) { return code_[id].varies & tiling_.reduced; }),
             true);
  }
}

void Program::pair_stores(Pass& pass) const {
  for (Operation& operation : pass.operations) {
    const Instruction& store = code_[operation.value];
    if (store.kind != Kind::Store || store.has(Instruction::kRowShift)) continue;
    const ValueId stored = store.operands[Instruction::kStored];
    const uint8_t varies = code_[stored].varies;
    const bool fills_tile = (varies & kColumns) && ((varies & kRows) || tiling_.count(kRows) == 1);
    const auto source = std::ranges::find(pass.operations, stored, &Operation::value);
    const bool is_made = code_[stored].kind == Kind::Map || code_[stored].kind == Kind::Load;
    if (is_made && fills_tile && source != pass.operations.end() && source->store == kNoValue) {
      source->store = operation.store = operation.value;
    }
  }
}

int64_t Program::elements_of(const Instruction& instruction) const {
  return (instruction.varies & kRows ? tiling_.tile_rows : 1) *
         (instruction.varies & kColumns ? tiling_.tile_columns : 1);
}

void Program::allocate_tables(ScratchLayout& scratch) {
  slots_ = scratch.take<Slot>(std::ssize(code_));
  offsets_ = scratch.take<int64_t>(std::max(tiling_.tile_rows, tiling_.tile_columns));
  tables_.resize(code_.size());
  for (size_t id = 0; id < code_.size(); ++id) {
    const Instruction& access = code_[id];
    if (access.kind != Kind::Load && access.kind != Kind::Store) continue;
    Tables& tables = tables_[id];
    tables.rows = scratch.take<void*>(access.varies & kRows ? tiling_.tile_rows : 1);
    if (!access.has_scattered_columns()) continue;
    tables.offsets = scratch.take<int64_t>(tiling_.tile_columns);
    tables.starts = scratch.take<int64_t>(tiling_.tile_columns / 4 + 1);
    tables.lanes = scratch.take<std::byte>(tiling_.tile_columns * access.element_bytes + 64);
    tables.stand = tiling_.reduced == kOuter && reduced_count_ == 1 && tiling_.count(kRows) > 1;
    shares_columns_ |= tables.stand;
  }
}

void Program::allocate_storage(ScratchLayout& scratch) {
  // A register is shared only among values that live within one round of one pass.
  std::multimap<int64_t, size_t> vacant;
  for (Pass& pass : passes_) {
    std::vector<ValueId> last_user(code_.size(), kNoValue);
    for (const Operation& operation : pass.operations) {
      for (const ValueId operand : code_[operation.value].operands) {
        if (operand != kNoValue) last_user[operand] = operation.value;
      }
    }
    std::multimap<ValueId, std::pair<int64_t, size_t>> held;
    for (Operation& operation : pass.operations) {
      for (; !held.empty() && held.begin()->first < operation.value; held.erase(held.begin())) {
        vacant.insert(held.begin()->second);
      }
      const Instruction& instruction = code_[operation.value];
      const Kind kind = instruction.kind;
      if (kind == Kind::Literal || kind == Kind::Accumulator || kind == Kind::Store) continue;
      if (kind == Kind::Reduce) {
        // Room for positions and values.
        operation.storage = scratch.take<int64_t>(2 * (elements_of(instruction) + kFoldSlack));
        continue;
      }
      const int64_t bytes = elements_of(instruction) * instruction.element_bytes;
      if (const auto found = vacant.find(bytes); found != vacant.end() && !operation.stands) {
        operation.storage = found->second;
        vacant.erase(found);
      } else {
        operation.storage = scratch.take<std::byte>(bytes);
      }
      if (pass.sweeps && !operation.stands)
        held.emplace(last_user[operation.value], std::pair(bytes, operation.storage));
    }
    for (const auto& [user, piece] : held) vacant.insert(piece);
  }
}

}  // namespace ingot::cpu

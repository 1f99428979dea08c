#include <ingot/error.h>

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include "plan/schedule.h"

namespace ingot::plan {
namespace {

struct Block {
  int buffer = 0;
  int first = -1;
  int last = -1;
  size_t bytes = 0;
};

size_t bytes_of(const Buffer& buffer, ir::Bindings bindings) {
  constexpr int64_t kMostElements = int64_t{1} << 44;
  const int64_t size = buffer.size.evaluate(bindings);
  if (size < 0 || size > kMostElements) {
    throw OutOfMemory("an intermediate tensor would have " + std::to_string(size) + " elements");
  }
  const size_t unit = ArenaLayout::kAlignment;
  return (static_cast<size_t>(size) * size_of(buffer.dtype) + unit - 1) / unit * unit;
}

/// Lengthens lifetimes a little, the smallest blocks' first, while no step needs more than `room`.
std::vector<Block> prolonged(std::vector<Block> blocks, size_t steps, size_t room) {
  constexpr int kDelay = 16;
  std::vector<size_t> live(steps);
  for (const Block& block : blocks) {
    for (int step = block.first; step <= block.last; ++step) live[step] += block.bytes;
  }
  for (Block& block : std::views::reverse(blocks)) {
    const int limit = std::min(block.last + kDelay, static_cast<int>(steps) - 1);
    while (block.last < limit && live[block.last + 1] + block.bytes <= room)
      live[++block.last] += block.bytes;
  }
  return blocks;
}

/// Puts each block in the lowest gap that is free for its whole life.
ArenaLayout pack(const std::vector<Block>& blocks, size_t buffers, size_t steps) {
  ArenaLayout layout;
  layout.offsets.resize(buffers);
  using Span = std::pair<size_t, size_t>;
  std::vector<std::vector<Span>> taken_at(steps);
  std::vector<std::vector<Span>> taken_from(steps);
  std::vector<Span> taken;
  for (const Block& block : blocks) {
    taken = taken_at[block.first];
    for (int step = block.first + 1; step <= block.last; ++step) {
      taken.insert(taken.end(), taken_from[step].begin(), taken_from[step].end());
    }
    std::ranges::sort(taken);
    size_t offset = 0;
    for (const auto& [begin, end] : taken) {
      if (begin >= offset + block.bytes) break;
      offset = std::max(offset, end);
    }
    layout.offsets[block.buffer] = offset;
    taken_from[block.first].emplace_back(offset, offset + block.bytes);
    layout.bytes = std::max(layout.bytes, offset + block.bytes);
    for (int step = block.first; step <= block.last; ++step) {
      taken_at[step].emplace_back(offset, offset + block.bytes);
    }
  }
  return layout;
}

/// Goes through the steps, and puts each new block in the smallest gap that holds it. That is less
/// tight than `pack`, whose time grows with the square of the blocks that live side by side.
ArenaLayout pack_in_order(const std::vector<Block>& blocks, size_t buffers, size_t steps) {
  std::vector<std::vector<const Block*>> starting(steps);
  std::vector<std::vector<const Block*>> ending(steps);
  for (const Block& block : blocks) {
    starting[block.first].push_back(&block);
    ending[block.last].push_back(&block);
  }
  ArenaLayout layout;
  layout.offsets.resize(buffers);
  std::multimap<size_t, size_t> gaps;  // Their offsets, by size.
  for (size_t step = 0; step < steps; ++step) {
    for (const Block* block : starting[step]) {
      const auto gap = gaps.lower_bound(block->bytes);
      if (gap == gaps.end()) {
        layout.offsets[block->buffer] = std::exchange(layout.bytes, layout.bytes + block->bytes);
        continue;
      }
      const auto [size, offset] = *gap;
      gaps.erase(gap);
      layout.offsets[block->buffer] = offset;
      if (size > block->bytes) gaps.emplace(size - block->bytes, offset + block->bytes);
    }
    for (const Block* block : ending[step])
      gaps.emplace(block->bytes, layout.offsets[block->buffer]);
  }
  return layout;
}

bool is_crowded(const std::vector<Block>& blocks, size_t steps) {
  constexpr size_t kMostLiveOnAverage = 256;
  size_t lives = 0;
  for (const Block& block : blocks) lives += block.last - block.first + 1;
  return lives > kMostLiveOnAverage * steps;
}

}  // namespace

ArenaLayout lay_out_arena(const Schedule& schedule, ir::Bindings bindings) {
  std::vector<Block> blocks(schedule.buffers.size());
  for (int step = 0; step < std::ssize(schedule.groups); ++step) {
    for (const auto& used :
         {buffers_read(schedule.groups[step]), buffers_written(schedule.groups[step])}) {
      for (const int buffer : used) {
        Block& block = blocks[buffer];
        if (schedule.buffers[buffer].kind != Buffer::Kind::Arena) continue;
        if (block.first < 0)
          block = {buffer, step, step, bytes_of(schedule.buffers[buffer], bindings)};
        block.last = step;
      }
    }
  }
  std::erase_if(blocks, [](const Block& block) { return block.first < 0; });
  std::ranges::stable_sort(blocks, std::greater{}, &Block::bytes);

  if (is_crowded(blocks, schedule.groups.size())) {
    return pack_in_order(blocks, schedule.buffers.size(), schedule.groups.size());
  }
  ArenaLayout tight = pack(blocks, schedule.buffers.size(), schedule.groups.size());
  if (!schedule.delays_reuse) return tight;
  for (const size_t room : {tight.bytes / 4 * 3, tight.bytes / 2, tight.bytes / 3}) {
    ArenaLayout loose = pack(prolonged(blocks, schedule.groups.size(), room),
                             schedule.buffers.size(), schedule.groups.size());
    if (loose.bytes <= tight.bytes + tight.bytes / 16) return loose;
  }
  return tight;
}

}  // namespace ingot::plan

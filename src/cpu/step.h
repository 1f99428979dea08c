#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <string>

#include "plan/schedule.h"
#include "support/thread_pool.h"

namespace ingot::cpu {

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t unit) { return divide_up(a, unit) * unit; }
/// The size of pieces that cut `total` as evenly as multiples of `unit` can, into as few as pieces
/// of `most` would.
constexpr int64_t even_piece(int64_t total, int64_t most, int64_t unit = 1) {
  return round_up(divide_up(total, divide_up(total, most)), unit);
}

/// Whether so many floats are unlikely to be found in any cache.
constexpr bool exceeds_cache(int64_t floats) { return floats > (int64_t{3200} << 10) / 4; }

/// Calls `body(begin, end, slot)` for ranges that cover [0, count): enough to even out the threads'
/// work, but few, since each claim of one waits for all pending stores.
template <class Body>
void parallel_ranges(int64_t count, int threads, const Body& body) {
  const int64_t ranges = threads == 1 ? 1 : std::min(count, int64_t{24} * threads);
  parallel_for(ranges, threads, [&](int64_t i, int slot) {
    body(count * i / ranges, count * (i + 1) / ranges, slot);
  });
}

/// What the steps of one call share.
struct Frame {
  void* const* buffers = nullptr;
  ir::Bindings bindings;
  std::byte* scratch = nullptr;
  size_t scratch_stride = 0;
  std::byte* shared = nullptr;  // Scratch memory for all threads.
  std::atomic<bool> overflow = false;
  std::atomic<bool> bad_index = false;

  std::byte* scratch_of(int slot) const { return scratch + slot * scratch_stride; }
  void take_faults(const Frame& other) {
    if (other.overflow) overflow = true;
    if (other.bad_index) bad_index = true;
  }
};

/// Divides one thread's scratch memory.
class ScratchLayout {
 public:
  /// The offset, in bytes, of a new piece that starts on a cache line.
  template <class T>
  size_t take(int64_t count) {
    const size_t offset = bytes_;
    bytes_ += round_up(count * static_cast<int64_t>(sizeof(T)), 64);
    return offset;
  }
  size_t bytes() const { return bytes_; }

 private:
  size_t bytes_ = 0;
};

template <class T>
T* piece_at(std::byte* scratch, size_t offset) {
  return reinterpret_cast<T*>(scratch + offset);
}

/// A group, and the shapes and threads that it is to run with.
struct Binding {
  const plan::Schedule& schedule;
  const plan::Group& group;
  ir::Bindings bindings;
  int threads;

  int64_t operator()(const ir::Dim& dim) const { return dim.evaluate(bindings); }
  std::vector<int64_t> operator()(const ir::Shape& dims) const {
    return ir::evaluate(dims, bindings);
  }
  /// Of the group that comes so much later in the schedule.
  Binding later(size_t count) const { return {schedule, (&group)[count], bindings, threads}; }
  /// As many threads as have enough to do, given about how many cycles one would take.
  int threads_for(double cycles) const {
    constexpr double kCyclesWorthAThread = 6000;
    return cycles >= threads * kCyclesWorthAThread
               ? threads
               : 1 + static_cast<int>(cycles / kCyclesWorthAThread);
  }
};

/// An anchor's F32 operand in memory.
struct Strided {
  int buffer;
  int64_t offset;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;

  Strided(const Binding& binding, const plan::Operand& operand)
      : buffer(operand.access.buffer),
        offset(binding(operand.access.offset)),
        shape(binding(operand.shape)),
        strides(binding(operand.access.strides)) {}
  float* data(const Frame& frame) const {
    return static_cast<float*>(frame.buffers[buffer]) + offset;
  }
};

/// A group bound to one set of shapes.
class Step {
 public:
  virtual ~Step() = default;
  virtual void run(Frame& frame) const = 0;
  /// The method and its block sizes, for profiles.
  virtual std::string name() const = 0;
  /// For each thread.
  size_t scratch_bytes() const { return scratch_.bytes(); }
  size_t shared_bytes() const { return shared_.bytes(); }

 protected:
  ScratchLayout scratch_;
  ScratchLayout shared_;
};

}  // namespace ingot::cpu

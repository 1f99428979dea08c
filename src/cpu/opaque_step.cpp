#include <hwy/contrib/sort/vqsort.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "cpu/arithmetic.h"
#include "cpu/simd/simd.h"
#include "cpu/steps.h"
#include "ir/interpreter.h"
#include "plan/leading.h"

namespace ingot::cpu {
namespace {

namespace prim = ir::prim;
using ir::ReduceOp;

/// Calls `use` with the function that combines an earlier element with a later one.
template <class Use>
void visit_combiner(ReduceOp op, Use use) {
  if (op == ReduceOp::Sum) return use([](auto a, auto b) { return plus(a, b); });
  if (op == ReduceOp::Prod) return use([](auto a, auto b) { return times(a, b); });
  if (op == ReduceOp::Max) return use([](auto a, auto b) { return beats<true>(b, a) ? b : a; });
  use([](auto a, auto b) { return beats<false>(b, a) ? b : a; });
}

/// Works on the last axis of one operand, a row at a time.
class RowStep : public Step {
 public:
  RowStep(const Binding& binding, const plan::Opaque& opaque, double cycles_an_element)
      : opaque_(opaque),
        dtype_(opaque.node->inputs[0]->dtype),
        length_(binding(opaque.node->shape.back())),
        rows_(binding(opaque.node->size()) / length_),
        threads_(binding.threads_for(cycles_an_element * static_cast<double>(rows_ * length_))) {}

 protected:
  template <class In, class Out, class Use>
  void for_each_row(const Frame& frame, const Use& use) const {
    const auto* in = static_cast<const In*>(frame.buffers[opaque_.operands[0]]);
    auto* out = static_cast<Out*>(frame.buffers[opaque_.result]);
    parallel_ranges(rows_, threads_, [&](int64_t begin, int64_t end, int slot) {
      for (int64_t r = begin; r < end; ++r) use(in + r * length_, out + r * length_, slot);
    });
  }

  const plan::Opaque& opaque_;
  DType dtype_;
  int64_t length_;

 private:
  int64_t rows_;
  int threads_;
};

class ScanStep final : public RowStep {
 public:
  ScanStep(const Binding& binding, const plan::Opaque& opaque) : RowStep(binding, opaque, 3) {}

  void run(Frame& frame) const override {
    visit_arithmetic(dtype_, [&]<class T>(T) {
      using Running = std::conditional_t<std::is_integral_v<T>, T, double>;
      visit_combiner(opaque_.node->as<prim::Scan>()->op, [&](auto combine) {
        for_each_row<T, T>(frame, [combine, length = length_](const T* in, T* out, int) {
          Running so_far = out[0] = in[0];
          for (int64_t i = 1; i < length; ++i) {
            so_far = combine(so_far, Running{in[i]});
            out[i] = static_cast<T>(so_far);
          }
        });
      });
    });
  }

  std::string name() const override { return "scan"; }
};

/// A scan down the columns of matrices, which is one vector operation for each row.
class ColumnScanStep final : public Step {
 public:
  ColumnScanStep(const Binding& binding, const plan::Opaque& opaque)
      : opaque_(opaque),
        extents_(binding(binding.group.extents)),
        threads_(binding.threads_for(static_cast<double>(binding(opaque.node->size())) / 4)),
        piece_(even_piece(extents_[2], divide_up(extents_[2], divide_up(threads_, extents_[0])),
                          16)) {}

  void run(Frame& frame) const override {
    const int64_t row_bytes = extents_[2] * int64_t{sizeof(float)};
    const int64_t pieces = divide_up(extents_[2], piece_);
    parallel_for(extents_[0] * pieces, threads_, [&](int64_t task) {
      const int64_t column = task % pieces * piece_;
      const int64_t columns = std::min(piece_, extents_[2] - column);
      const int64_t offset = task / pieces * extents_[1] * extents_[2] + column;
      float* in = static_cast<float*>(frame.buffers[opaque_.operands[0]]) + offset;
      float* out = static_cast<float*>(frame.buffers[opaque_.result]) + offset;
      std::copy_n(in, columns, out);
      const simd::View operands[] = {{out, row_bytes}, {in + extents_[2], row_bytes}};
      add_(operands, {out + extents_[2], row_bytes}, extents_[1] - 1, columns);
    });
  }

  std::string name() const override { return "scan columns"; }

 private:
  const plan::Opaque& opaque_;
  simd::MapFunction add_ = simd::find_map(ir::ScalarOp::Add, DType::F32, DType::F32);
  std::vector<int64_t> extents_;
  int threads_;
  int64_t piece_;
};

/// An unsigned integer that orders as the value does, with NaN last and both zeros equal.
template <class T>
auto sort_key(T value) {
  using Key = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  constexpr Key kSign = Key{1} << (8 * sizeof(Key) - 1);
  if constexpr (std::is_integral_v<T>) {
    return static_cast<Key>(value) ^ (std::is_signed_v<T> ? kSign : 0);
  } else {
    const auto bits = std::bit_cast<Key>(value + T{0});
    return std::isnan(value) ? ~Key{0} : bits ^ (-(bits / kSign) | kSign);
  }
}

/// Puts the `wanted` smallest of `length` keys in order at the front of `keys`. `skip(i, limit)`
/// may pass over positions from i on whose keys are not below the limit.
template <class Key, class KeyAt, class Skip>
void sort_smallest(Key* keys, size_t length, size_t wanted, const KeyAt& key_at, const Skip& skip) {
  constexpr size_t kMostInserted = 8;
  const bool inserts = wanted <= kMostInserted;
  // Once the buffer has been full, only keys below the largest wanted one enter it.
  const size_t capacity = inserts ? wanted : std::min(length, 2 * wanted + 48);
  for (size_t i = 0; i < capacity; ++i) keys[i] = key_at(i);
  hwy::VQSort(keys, capacity, hwy::SortAscending());
  Key limit = keys[wanted - 1];
  size_t count = wanted;
  for (size_t i = capacity; (i = skip(i, limit)) < length; ++i) {
    const Key key = key_at(i);
    if (!(key < limit)) continue;
    if (inserts) {
      size_t place = wanted - 1;
      for (; place > 0 && key < keys[place - 1]; --place) keys[place] = keys[place - 1];
      keys[place] = key;
    } else {
      keys[count++] = key;
      if (count < capacity) continue;
      hwy::VQSort(keys, std::exchange(count, wanted), hwy::SortAscending());
    }
    limit = keys[wanted - 1];
  }
  if (count > wanted) hwy::VQSort(keys, count, hwy::SortAscending());
}

/// Sorts keys that end in their position, which makes the order stable.
class SortStep final : public RowStep {
 public:
  SortStep(const Binding& binding, const plan::Opaque& opaque)
      : RowStep(binding, opaque, 10),
        wanted_(std::min(length_, binding(leading_elements_read(binding.schedule, opaque.result,
                                                                opaque.node->shape.back())))),
        is_wide_(size_of(dtype_) == 8 || length_ > std::numeric_limits<uint32_t>::max()),
        wide_keys_(scratch_.take<hwy::uint128_t>(is_wide_ ? length_ : 0)) {}

  void run(Frame& frame) const override {
    const uint64_t flip = opaque_.node->as<prim::ArgSort>()->descending ? ~uint64_t{0} : 0;
    if (dtype_ == DType::Bool) {
      return for_each_row<uint8_t, int64_t>(frame, [&](const uint8_t* in, int64_t* out, int) {
        const int64_t found = simd_.find_flags(flip != 0, in, length_, out, wanted_);
        simd_.find_flags(flip == 0, in, length_, out + found, wanted_ - found);
      });
    }
    visit_arithmetic(dtype_, [&]<class T>(T) {
      for_each_row<T, uint64_t>(frame, [&](const T* in, uint64_t* out, int slot) {
        if (is_wide_) {
          auto* keys = piece_at<hwy::uint128_t>(frame.scratch_of(slot), wide_keys_);
          sort_smallest(
              keys, length_, wanted_,
              [=](uint64_t i) { return hwy::uint128_t{i, sort_key(in[i]) ^ flip}; },
              [](size_t i, auto) { return i; });
          for (int64_t i = 0; i < wanted_; ++i) out[i] = keys[i].lo;
        } else {
          const auto skip = [&](size_t i, [[maybe_unused]] uint64_t limit) {
            if constexpr (std::is_same_v<T, float>) {
              i += simd_.skip_beaten(flip != 0, in + i, length_ - i,
                                     in[static_cast<uint32_t>(limit)]);
            }
            return i;
          };
          sort_smallest(
              out, length_, wanted_, [=](uint64_t i) { return (sort_key(in[i]) ^ flip) << 32 | i; },
              skip);
          for (int64_t i = 0; i < wanted_; ++i) out[i] = static_cast<uint32_t>(out[i]);
        }
      });
    });
  }

  std::string name() const override { return "sort"; }

 private:
  const simd::Elementwise& simd_ = simd::elementwise();
  int64_t wanted_;
  bool is_wide_;
  size_t wide_keys_;
};

class ScatterStep final : public Step {
 public:
  ScatterStep(const Binding& binding, const plan::Opaque& opaque)
      : opaque_(opaque), scatter_(*opaque.node->as<prim::Scatter>()) {
    const std::span<const ir::Dim> shape = opaque.node->shape;
    outer_ = binding(ir::product(shape.first(scatter_.axis)));
    extent_ = binding(shape[scatter_.axis]);
    inner_ = binding(ir::product(shape.subspan(scatter_.axis + 1)));
    updates_ = binding(opaque.node->inputs[1]->shape[scatter_.axis]);
    threads_ =
        binding.threads_for(static_cast<double>(outer_ * (extent_ + 8 * updates_) * inner_) / 4);
  }

  void run(Frame& frame) const override {
    const DType dtype = opaque_.node->dtype;
    if (!scatter_.combine) {
      return visit_bits(dtype, [&]<class T>(T) { scatter<T>(frame, [](T, T b) { return b; }); });
    }
    visit_arithmetic(dtype, [&]<class T>(T) {
      visit_combiner(*scatter_.combine, [&](auto combine) { scatter<T>(frame, combine); });
    });
  }

  std::string name() const override { return "scatter"; }

 private:
  /// Applies the updates whose indices lie in [begin, end). Returns whether all were in range.
  template <class T, class Combine>
  bool apply(T* part, const int64_t* indices, const T* updates, uint64_t begin, uint64_t end,
             Combine combine) const {
    const uint64_t extent = extent_;
    const int64_t inner = inner_;
    const int64_t count = updates_ * inner;
    bool is_valid = true;
    if (end - begin == extent) {
      for (int64_t u = 0, i = 0; u < count; ++u, i = i + 1 == inner ? 0 : i + 1) {
        if (static_cast<uint64_t>(indices[u]) < extent) {
          T& target = part[indices[u] * inner + i];
          target = combine(target, updates[u]);
        } else {
          is_valid = false;
        }
      }
      return is_valid;
    }
    // Listing them first spares a branch that cannot be predicted.
    std::array<int64_t, 256> chosen;
    for (int64_t u = 0; u < count;) {
      size_t found = 0;
      for (const int64_t stop = std::min(count, u + std::ssize(chosen)); u < stop; ++u) {
        const auto index = static_cast<uint64_t>(indices[u]);
        chosen[found] = u;
        found += index - begin < end - begin;
        is_valid &= index < extent;
      }
      for (const int64_t one : std::span(chosen).first(found)) {
        T& target = part[inner == 1 ? indices[one] : indices[one] * inner + one % inner];
        target = combine(target, updates[one]);
      }
    }
    return is_valid;
  }

  /// Each thread updates what it has itself copied, and so has in its cache.
  template <class T, class Combine>
  void scatter(Frame& frame, Combine combine) const {
    const auto* x = static_cast<const T*>(frame.buffers[opaque_.operands[0]]);
    const auto* indices = static_cast<const int64_t*>(frame.buffers[opaque_.operands[1]]);
    const auto* updates = static_cast<const T*>(frame.buffers[opaque_.operands[2]]);
    auto* result = static_cast<T*>(frame.buffers[opaque_.result]);
    const int64_t size = extent_ * inner_;
    const int64_t count = updates_ * inner_;
    const int64_t cuts =
        std::clamp<int64_t>(extent_ / (2 * updates_ + 1), 1, divide_up(threads_, outer_));
    parallel_ranges(outer_ * cuts, threads_, [&](int64_t task, int64_t last, int) {
      for (; task < last; ++task) {
        const int64_t o = task / cuts;
        const int64_t begin = extent_ * (task % cuts) / cuts;
        const int64_t end = extent_ * (task % cuts + 1) / cuts;
        T* part = result + o * size;
        std::copy_n(x + o * size + begin * inner_, (end - begin) * inner_, part + begin * inner_);
        if (!apply(part, indices + o * count, updates + o * count, begin, end, combine)) {
          frame.bad_index = true;
        }
      }
    });
  }

  const plan::Opaque& opaque_;
  prim::Scatter scatter_;
  int64_t outer_;
  int64_t extent_;
  int64_t inner_;
  int64_t updates_;
  int threads_;
};

/// Compares each candidate with the boxes kept so far, a vector of them at a time.
class SuppressStep final : public Step {
 public:
  SuppressStep(const Binding& binding, const plan::Opaque& opaque)
      : opaque_(opaque),
        lists_(binding(opaque.node->shape[0])),
        length_(binding(opaque.node->shape[1])),
        stride_((divide_up(length_, 16) | 1) * 16),
        threads_(binding.threads_for(static_cast<double>(lists_ * length_) * 20)),
        kept_(scratch_.take<float>(5 * stride_)) {}

  void run(Frame& frame) const override {
    const auto* boxes = static_cast<const float*>(frame.buffers[opaque_.operands[0]]);
    const auto* candidates = static_cast<const uint8_t*>(frame.buffers[opaque_.operands[1]]);
    const float threshold = *static_cast<const float*>(frame.buffers[opaque_.operands[2]]);
    auto* result = static_cast<uint8_t*>(frame.buffers[opaque_.result]);
    const int64_t enough = opaque_.operands.size() > 3
                               ? *static_cast<const int64_t*>(frame.buffers[opaque_.operands[3]])
                               : length_;
    parallel_for(lists_, threads_, [&](int64_t list, int slot) {
      auto* kept = piece_at<float>(frame.scratch_of(slot), kept_);
      int64_t count = 0;
      std::fill_n(result + list * length_, length_, 0);
      for (int64_t i = list * length_; i < (list + 1) * length_ && count < enough; ++i) {
        const float* box = boxes + 4 * i;
        if (!candidates[i] || simd_.overlaps_any(box, kept, stride_, count, threshold)) continue;
        result[i] = 1;
        for (int side = 0; side < 4; ++side) kept[side * stride_ + count] = box[side];
        kept[4 * stride_ + count++] = (box[2] - box[0]) * (box[3] - box[1]);
      }
    });
  }

  std::string name() const override { return "suppress"; }

 private:
  const plan::Opaque& opaque_;
  const simd::Elementwise& simd_ = simd::elementwise();
  int64_t lists_;
  int64_t length_;
  int64_t stride_;
  int threads_;
  size_t kept_;
};

/// Contractions of integers or F64.
class ReferenceStep final : public Step {
 public:
  explicit ReferenceStep(const plan::Opaque& opaque) : opaque_(opaque) {}

  void run(Frame& frame) const override {
    std::vector<Tensor> operands;
    for (size_t i = 0; i < opaque_.operands.size(); ++i) {
      const ir::Node& operand = *opaque_.node->inputs[i];
      operands.emplace_back(operand.dtype, ir::evaluate(operand.shape, frame.bindings),
                            frame.buffers[opaque_.operands[i]]);
    }
    const Tensor result = ir::interpret(*opaque_.node, operands, frame.bindings);
    std::memcpy(frame.buffers[opaque_.result], result.data(), result.bytes());
  }

  std::string name() const override { return "reference"; }

 private:
  const plan::Opaque& opaque_;
};

}  // namespace

std::unique_ptr<Step> make_opaque_step(const Binding& binding) {
  const plan::Opaque& opaque = *binding.group.as<plan::Opaque>();
  if (opaque.node->is<prim::Scan>() && binding.group.extents.size() == 3) {
    return std::make_unique<ColumnScanStep>(binding, opaque);
  }
  if (opaque.node->is<prim::Suppress>()) return std::make_unique<SuppressStep>(binding, opaque);
  if (opaque.node->is<prim::Scan>()) return std::make_unique<ScanStep>(binding, opaque);
  if (opaque.node->is<prim::ArgSort>()) return std::make_unique<SortStep>(binding, opaque);
  if (opaque.node->is<prim::Scatter>()) return std::make_unique<ScatterStep>(binding, opaque);
  return std::make_unique<ReferenceStep>(opaque);
}

}  // namespace ingot::cpu

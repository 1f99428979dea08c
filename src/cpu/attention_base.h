#pragma once

#include <optional>
#include <utility>

#include "cpu/step.h"

namespace ingot::cpu {

/// What the attention steps of all types share. A thread packs a head's keys and values once for
/// all the tasks that it has of that head.
class AttentionBase : public Step {
 protected:
  AttentionBase(const Binding& binding, const plan::Attention& attention)
      : attributes_(attention.attributes),
        q_(binding, attention.q),
        k_(binding, attention.k),
        v_(binding, attention.v),
        result_(binding, attention.result),
        queries_(q_.shape[1]),
        keys_(k_.shape[1]),
        depth_(q_.shape[3]),
        width_(v_.shape[3]),
        heads_(q_.shape[0] * q_.shape[2]),
        packed_head_(scratch_.take<int64_t>(1)) {
    if (attention.bias) bias_.emplace(binding, *attention.bias);
  }

  template <class T = float>
  T* head_of(const Strided& operand, const Frame& frame, int64_t head, int axis = 2) const {
    return static_cast<T*>(frame.buffers[operand.buffer]) + operand.offset +
           head / q_.shape[2] * operand.strides[0] + head % q_.shape[2] * operand.strides[axis];
  }

  void forget_packed_heads(const Frame& frame, int threads) const {
    for (int slot = 0; slot < threads; ++slot) {
      *piece_at<int64_t>(frame.scratch_of(slot), packed_head_) = -1;
    }
  }

  /// Whether the thread has yet to pack this head, which it must then do.
  bool turn_to_head(std::byte* scratch, int64_t head) const {
    return std::exchange(*piece_at<int64_t>(scratch, packed_head_), head) != head;
  }

  /// The factor for a query's sums, given the total of its weights.
  float reciprocal_of(float total) const {
    return total == 0 && attributes_.zero_if_masked ? 0 : 1 / total;
  }

  ir::prim::Attention attributes_;
  Strided q_;
  Strided k_;
  Strided v_;
  Strided result_;
  std::optional<Strided> bias_;
  int64_t queries_;
  int64_t keys_;
  int64_t depth_;
  int64_t width_;
  int64_t heads_;  // Of all the batch.

 private:
  size_t packed_head_;
};

}  // namespace ingot::cpu

// Attention whose two products are in BF16.

#include <fmt/format.h>

#include <cstring>

#include "cpu/attention_base.h"
#include "cpu/narrow/blocks.h"
#include "cpu/simd/simd.h"

namespace ingot::cpu::narrow {
namespace {

/// A task takes a strip of one head's queries through all the keys.
class AttentionStep final : public AttentionBase {
 public:
  AttentionStep(const Binding& binding, const plan::Attention& attention)
      : AttentionBase(binding, attention),
        result_type_(binding.schedule.buffers[result_.buffer].dtype),
        threads_(binding.threads_for(static_cast<double>(heads_ * (queries_ + 8)) *
                                     static_cast<double>(keys_ * (depth_ + width_)) / 128)),
        depth_steps_(round_up(depth_ / 2, multiplier_.step_unit)),
        key_steps_(round_up(divide_up(keys_, 2), multiplier_.step_unit)),
        score_stride_(spaced_row(8 * key_steps_ + kOverrun) / 4),
        sums_stride_(padded(width_)),
        zeros_(padded(std::max(keys_, width_))),
        packed_keys_(scratch_.take<int32_t>(padded(keys_) * depth_steps_)),
        packed_values_(scratch_.take<int32_t>(padded(width_) * key_steps_)),
        queries_at_(
            scratch_.take<std::byte>(multiplier_.block_rows * spaced_row(4 * depth_steps_))),
        scores_(scratch_.take<float>(multiplier_.block_rows * score_stride_)),
        weights_(scratch_.take<std::byte>(multiplier_.block_rows * spaced_row(4 * key_steps_))),
        sums_(scratch_.take<float>(2 * multiplier_.block_rows * sums_stride_)),
        totals_(scratch_.take<float>(multiplier_.block_rows)) {}

  void run(Frame& frame) const override {
    forget_packed_heads(frame, threads_);
    const int64_t strips = divide_up(queries_, multiplier_.block_rows);
    // With few heads, threads have to share them.
    const int64_t cuts = std::min(strips, divide_up(int64_t{3} * threads_, heads_));
    parallel_for(heads_ * cuts, threads_, [&](int64_t task, int slot) {
      std::byte* scratch = frame.scratch_of(slot);
      const int64_t head = task / cuts;
      if (turn_to_head(scratch, head)) pack(frame, scratch, head);
      if (multiplier_.begin) multiplier_.begin();
      for (int64_t i = strips * (task % cuts) / cuts; i < strips * (task % cuts + 1) / cuts; ++i) {
        attend(frame, scratch, head, i * multiplier_.block_rows);
      }
      if (multiplier_.end) multiplier_.end();
    });
  }

  std::string name() const override {
    return fmt::format("bfloat16 {} attention", multiplier_.name);
  }

 private:
  int64_t padded(int64_t columns) const { return round_up(columns, multiplier_.lanes); }

  void pack(const Frame& frame, std::byte* scratch, int64_t head) const {
    const auto* keys = head_of<const uint16_t>(k_, frame, head);
    for (int64_t key = 0; key < keys_; key += multiplier_.panel_width) {
      const int64_t count = std::min(multiplier_.panel_width, keys_ - key);
      float* panel = piece_at<float>(scratch, packed_keys_) + key * depth_steps_;
      if (count < padded(count) || depth_ < 2 * depth_steps_) {
        std::fill_n(panel, padded(count) * depth_steps_, 0.0F);
      }
      // Each pair of terms moves as one element.
      elementwise_.transpose(reinterpret_cast<const float*>(keys + key * k_.strides[1]),
                             k_.strides[1] / 2, panel, padded(count), count, depth_ / 2);
    }
    for (int64_t column = 0; column < width_; column += multiplier_.panel_width) {
      const int64_t count = std::min(multiplier_.panel_width, width_ - column);
      auto* panel = piece_at<uint32_t>(scratch, packed_values_) + column * key_steps_;
      const int64_t filled = count < padded(count) ? 0 : keys_ / 2;
      std::fill(panel + filled * padded(count), panel + key_steps_ * padded(count), 0);
      pair_rows({head_of<const uint16_t>(v_, frame, head) + column, v_.strides[1], keys_, count,
                 panel, padded(count)});
    }
  }

  void attend(const Frame& frame, std::byte* scratch, int64_t head, int64_t query) const {
    const int64_t rows = std::min(multiplier_.block_rows, queries_ - query);
    Product product{.rows = rows,
                    .columns = keys_,
                    .steps = depth_steps_,
                    .a = scratch + queries_at_,
                    .a_bytes = spaced_row(4 * depth_steps_),
                    .b = scratch + packed_keys_,
                    .starts_at_zero = true,
                    .starts = zeros_.data(),
                    .sums = piece_at<int32_t>(scratch, scores_),
                    .sums_stride = score_stride_};
    const uint16_t* from = head_of<const uint16_t>(q_, frame, head) + query * q_.strides[1];
    for (int64_t r = 0; r < rows; ++r) {
      auto* row = piece_at<uint16_t>(scratch, queries_at_ + r * product.a_bytes);
      std::fill(std::copy_n(from + r * q_.strides[1], depth_, row), row + 2 * depth_steps_, 0);
    }
    multiplier_.multiply(product);

    auto* totals = piece_at<float>(scratch, totals_);
    weigh_scores(
        {.scores = piece_at<float>(scratch, scores_),
         .stride = score_stride_,
         .rows = rows,
         .keys = keys_,
         .scale = static_cast<float>(attributes_.scale),
         .bias = bias_ ? head_of<const float>(*bias_, frame, head, 1) + query * bias_->strides[2]
                       : nullptr,
         .bias_stride = bias_ ? bias_->strides[2] : 0,
         .weights = piece_at<uint16_t>(scratch, weights_),
         .weights_stride = spaced_row(4 * key_steps_) / 2,
         .padded_keys = 2 * key_steps_,
         .totals = totals});

    product.columns = width_;
    product.steps = key_steps_;
    product.a = scratch + weights_;
    product.a_bytes = spaced_row(4 * key_steps_);
    product.b = scratch + packed_values_;
    product.sums = piece_at<int32_t>(scratch, sums_);
    product.sums_stride = sums_stride_;
    multiplier_.multiply(product);

    for (int64_t r = 0; r < rows; ++r) {
      totals[r] = reciprocal_of(totals[r]);
    }
    const simd::View operands[] = {{product.sums, sums_stride_ * 4}, {totals, 4, nullptr, true}};
    const int64_t stride = result_.strides[1];
    if (result_type_ == DType::F32) {
      scale_(operands, {head_of<float>(result_, frame, head) + query * stride, stride * 4}, rows,
             width_);
      return;
    }
    const simd::View scaled{product.sums + multiplier_.block_rows * sums_stride_, sums_stride_ * 4};
    scale_(operands, scaled, rows, width_);
    narrow_(&scaled, {head_of<uint16_t>(result_, frame, head) + query * stride, stride * 2}, rows,
            width_);
  }

  const Multiplier& multiplier_ = *multipliers(DType::BF16)[0];
  const simd::Elementwise& elementwise_ = simd::elementwise();
  simd::MapFunction scale_ = simd::find_map(ir::ScalarOp::Mul, DType::F32, DType::F32);
  simd::MapFunction narrow_ = simd::find_map(ir::ScalarOp::Cast, DType::F32, DType::BF16);
  DType result_type_;
  int threads_;
  int64_t depth_steps_;
  int64_t key_steps_;
  int64_t score_stride_;
  int64_t sums_stride_;
  std::vector<int32_t> zeros_;
  size_t packed_keys_;
  size_t packed_values_;
  size_t queries_at_;
  size_t scores_;
  size_t weights_;
  size_t sums_;
  size_t totals_;
};

}  // namespace

bool attends_in_bf16(const plan::Schedule& schedule, const plan::Attention& attention) {
  const auto type_of = [&](const plan::Operand& operand) {
    return operand.access.strides[3].is(1) ? schedule.buffers[operand.access.buffer].dtype
                                           : DType::Bool;
  };
  const plan::Access& keys = attention.k.access;
  const auto is_even = [](const ir::Dim& dim) { return is_multiple(dim, 2); };
  return multiplies_bf16() && type_of(attention.q) == DType::BF16 &&
         type_of(attention.k) == DType::BF16 && type_of(attention.v) == DType::BF16 &&
         (type_of(attention.result) == DType::BF16 || type_of(attention.result) == DType::F32) &&
         is_even(attention.k.shape[3]) && is_even(keys.offset) &&
         std::ranges::all_of(std::span(keys.strides).first(3), is_even);
}

std::unique_ptr<Step> make_attention_step(const Binding& binding) {
  return std::make_unique<AttentionStep>(binding, *binding.group.as<plan::Attention>());
}

}  // namespace ingot::cpu::narrow

#include <fmt/format.h>

#include <algorithm>

#include "cpu/attention_base.h"
#include "cpu/simd/simd.h"
#include "cpu/steps.h"

namespace ingot::cpu {
namespace {

/// A task takes a block of one head's queries through the keys, a block at a time, with an online
/// softmax.
class AttentionStep final : public AttentionBase {
 public:
  AttentionStep(const Binding& binding, const plan::Attention& attention)
      : AttentionBase(binding, attention) {
    // Keys and values that outgrow the L2 cache need more queries to pay for fetching them.
    const int64_t most_queries = keys_ * (depth_ + width_) > 65536 ? 96 : 48;
    constexpr int64_t kMostKeys = 320;
    threads_ = binding.threads_for(static_cast<double>(heads_ * (queries_ + 8)) *
                                   static_cast<double>(keys_ * (depth_ + width_)) / 16);
    block_queries_ = even_piece(queries_, most_queries, simd::kProductRows);
    block_keys_ = even_piece(keys_, kMostKeys, simd_.panel_width);
    packed_keys_ = scratch_.take<float>(panel_floats(keys_, depth_));
    packed_values_ = scratch_.take<float>(panel_floats(width_, keys_));
    scaled_queries_ = scratch_.take<float>(block_queries_ * depth_);
    scores_ = scratch_.take<float>(block_queries_ * block_keys_);
    sums_ = scratch_.take<float>(2 * block_queries_ * width_);
    statistics_ = scratch_.take<float>(3 * block_queries_);
  }

  void run(Frame& frame) const override {
    forget_packed_heads(frame, threads_);
    const int64_t blocks = divide_up(queries_, block_queries_);
    parallel_for(heads_ * blocks, threads_, [&](int64_t task, int slot) {
      const int64_t query = task % blocks * block_queries_;
      pack(frame, frame.scratch_of(slot), task / blocks);
      attend(frame, frame.scratch_of(slot), task / blocks, query,
             std::min(block_queries_, queries_ - query));
    });
  }

  std::string name() const override {
    return fmt::format("attention {}x{}", block_queries_, block_keys_);
  }

 private:
  bool packs() const { return queries_ > simd::kUnpackedRows; }

  /// `product.b` is packed if anything is. Otherwise it becomes `operand`, from that key on.
  void multiply(simd::Product product, const Frame& frame, const Strided& operand, int64_t head,
                int64_t key, int column_axis, int depth_axis) const {
    if (packs()) return simd_.multiply(product);
    product.b = head_of(operand, frame, head) + key * operand.strides[1];
    simd_.multiply_unpacked(product, operand.strides[column_axis], operand.strides[depth_axis]);
  }

  void pack(const Frame& frame, std::byte* scratch, int64_t head) const {
    if (!packs() || !turn_to_head(scratch, head)) return;
    pack_panels(head_of(k_, frame, head), k_.strides[1], k_.strides[3], keys_, depth_,
                piece_at<float>(scratch, packed_keys_));
    pack_panels(head_of(v_, frame, head), v_.strides[3], v_.strides[1], width_, keys_,
                piece_at<float>(scratch, packed_values_));
  }

  /// Adds what the task that starts at this query reads first. A head's rows lie too far apart for
  /// the processor to foresee them.
  void look_ahead(simd::Lookahead& lookahead, const Frame& frame, int64_t head,
                  int64_t query) const {
    const auto add = [&](const Strided& operand, int64_t first, int64_t count) {
      if (operand.strides[3] != 1) return;
      lookahead.add(head_of(operand, frame, head) + first * operand.strides[1], count,
                    operand.shape[3], operand.strides[1]);
    };
    if (query == queries_) {
      if (++head == heads_) return;
      query = 0;
      add(k_, 0, keys_);
      add(v_, 0, keys_);
    }
    add(q_, query, std::min(block_queries_, queries_ - query));
  }

  /// to[r][c] = from[r][c] * factors[r * factor_stride]
  void scale(simd::Matrix<float> from, float* factors, int64_t factor_stride,
             simd::Matrix<float> to, int64_t rows, int64_t columns) const {
    const simd::View operands[] = {{from.data, from.stride * 4},
                                   {factors, factor_stride * 4, nullptr, true}};
    multiply_elements_(operands, {to.data, to.stride * 4}, rows, columns);
  }

  void attend(const Frame& frame, std::byte* scratch, int64_t head, int64_t query,
              int64_t rows) const {
    const auto* packed_keys = piece_at<float>(scratch, packed_keys_);
    const auto* values = piece_at<float>(scratch, packed_values_);
    auto* queries = piece_at<float>(scratch, scaled_queries_);
    auto* scores = piece_at<float>(scratch, scores_);
    auto* sums = piece_at<float>(scratch, sums_);
    float* rescaled = sums + block_queries_ * width_;
    auto* maxima = piece_at<float>(scratch, statistics_);
    float* totals = maxima + block_queries_;
    float* factors = totals + block_queries_;
    auto factor = static_cast<float>(attributes_.scale);
    scale({head_of(q_, frame, head) + query * q_.strides[1], q_.strides[1]}, &factor, 0,
          {queries, depth_}, rows, depth_);
    std::fill_n(maxima, rows, -std::numeric_limits<float>::infinity());
    std::fill_n(totals, rows, 0.0F);

    for (int64_t key = 0; key < keys_; key += block_keys_) {
      const int64_t keys = std::min(block_keys_, keys_ - key);
      simd::Product score{.rows = rows,
                          .columns = keys,
                          .depth = depth_,
                          .a = {queries, depth_},
                          .b = packed_keys + key * depth_,
                          .panel_depth = depth_,
                          .next_b = values + key * simd_.panel_width,
                          .c = {scores, block_keys_}};
      if (bias_) {
        score.addends[1] = {head_of(*bias_, frame, head, 1) + query * bias_->strides[2] + key,
                            bias_->strides[2]};
      }
      simd::Lookahead lookahead;
      if (key + keys == keys_) {
        look_ahead(lookahead, frame, head, query + rows);
        lookahead.pace(divide_up(rows, simd::kProductRows) * divide_up(keys, simd_.panel_width));
        score.lookahead = &lookahead;
      }
      multiply(score, frame, k_, head, key, 1, 3);
      elementwise_.softmax(scores, block_keys_, rows, keys, maxima, totals, factors);
      simd::Product mix{.rows = rows,
                        .columns = width_,
                        .depth = keys,
                        .a = {scores, block_keys_},
                        .b = values,
                        .panel_depth = keys_,
                        .panel_row = key,
                        .next_b = packed_keys + (key + keys == keys_ ? 0 : key + keys) * depth_,
                        .c = {sums, width_}};
      if (key > 0) {
        scale({sums, width_}, factors, 1, {rescaled, width_}, rows, width_);
        mix.addends[0] = {rescaled, width_};
      }
      multiply(mix, frame, v_, head, key, 3, 1);
    }

    for (int64_t r = 0; r < rows; ++r) {
      factors[r] = reciprocal_of(totals[r]);
    }
    scale({sums, width_}, factors, 1,
          {head_of(result_, frame, head) + query * result_.strides[1], result_.strides[1]}, rows,
          width_);
  }

  const simd::Contractions& simd_ = simd::contractions();
  const simd::Elementwise& elementwise_ = simd::elementwise();
  simd::MapFunction multiply_elements_ = simd::find_map(ir::ScalarOp::Mul, DType::F32, DType::F32);
  int threads_;
  int64_t block_queries_;
  int64_t block_keys_;
  size_t packed_keys_;
  size_t packed_values_;
  size_t scaled_queries_;
  size_t scores_;
  size_t sums_;
  size_t statistics_;
};

}  // namespace

std::unique_ptr<Step> make_attention_step(const Binding& binding) {
  return std::make_unique<AttentionStep>(binding, *binding.group.as<plan::Attention>());
}

}  // namespace ingot::cpu

// The online softmax of flash attention, on the two rows of scores that a thread has a part of.
#pragma once

#include "scalar.cuh"

constexpr int kScores = kKeys / 2;
constexpr int kOutputs = kValueDepth / 2;

class Attender {
 public:
  f32 scores[kScores];
  u32 weights[kScores / 2];  // The scores' exponentials, as the left operand of the next product.
  f32 outputs[kOutputs] = {};
  f32 peak[2] = {-infinity(), -infinity()};
  f32 total[2] = {};  // This thread's part.

  DEVICE Attender(const Params& p, Index batch, Index head, Index first_query)
      : p(p), batch_(batch), head_(head), query_(first_query + threadIdx.x % 32 / 4) {}

  DEVICE void fetch_bias(Index first_key) {
#ifdef BIASED
    FOR(i, kScores) {
      const Index query = least<Index>(query_ + 8 * row_of(i), p.queries - 1);
      const Index key = least<Index>(first_key + column_of(i), p.keys - 1);
      bias_[i] = p.bias[batch_ * p.bias_batch + head_ * p.bias_head + query * p.bias_query +
                        key * p.bias_key];
    }
#endif
  }

  /// Turns the scores into exponentials. The outputs need `rescale` afterwards.
  DEVICE void exponentiate(Index first_key) {
    FOR(i, kScaleFirst ? kScores : 0) scores[i] = scores[i] * kScale + bias_[i];
    if (first_key + kKeys > p.keys) {
      const int limit = p.keys - first_key - column_of(0);
      FOR(i, kScores) scores[i] = i / 4 * 8 + i % 2 < limit ? scores[i] : -infinity();
    }
    FOR(row, 2) {
      f32 highest[2] = {peak[row], scores[2 * row]};
      FOR(i, kScores / 2)
      highest[i % 2] = fmaxf(highest[i % 2], scores[i / 2 * 4 + 2 * row + i % 2]);
      f32 next = fmaxf(highest[0], highest[1]);
      FOR(i, 2) next = fmaxf(next, __shfl_xor_sync(~0u, next, 1 << i));
      const f32 base = move_peak(row, next);
      f32 sums[2] = {};
      FOR(i, kScores / 2) {
        f32& score = scores[i / 2 * 4 + 2 * row + i % 2];
        // A mask near the lowest float would overflow if it were scaled before the subtraction.
        score = fast_exp2(kScaleFirst ? (score - base) * kUnit : fmaf(score, kUnit, -base * kUnit));
        sums[i % 2] += score;
      }
      total[row] += sums[0] + sums[1];
    }
  }

  DEVICE void rescale() { FOR(i, kOutputs) outputs[i] *= decay_[row_of(i)]; }

  DEVICE void pack_weights() {
    FOR(i, kScores / 2) weights[i] = narrow_pair<Operand>(scores[2 * i], scores[2 * i + 1]);
  }

  /// State for `absorb`: word i of this thread goes to `state[i * stride]`.
  DEVICE void save(f32* state, int stride) const {
    FOR(i, kOutputs) state[i * stride] = outputs[i];
    FOR(row, 2) {
      state[(kOutputs + row) * stride] = peak[row];
      state[(kOutputs + 2 + row) * stride] = total[row];
    }
  }

  /// Adds what another thread found for the same queries among other keys.
  DEVICE void absorb(const f32* state, int stride) {
    f32 share[2];
    FOR(row, 2) {
      const f32 other = state[(kOutputs + row) * stride];
      share[row] = fast_exp2((other - move_peak(row, fmaxf(peak[row], other))) * kUnit);
      total[row] += share[row] * state[(kOutputs + 2 + row) * stride];
    }
    rescale();
    FOR(i, kOutputs) outputs[i] += share[row_of(i)] * state[i * stride];
  }

  DEVICE void store() {
    Writer writer;
    FOR(row, 2) {
      FOR(i, 2) total[row] += __shfl_xor_sync(~0u, total[row], 1 << i);
      // Scores so large that their rounding spoils the exponentials need the wider plan.
      if (!kScaleFirst && fabsf(peak[row]) * kUnit > 0x1p22f) p.faults->overflow = 1;
      const f32 factor = kZeroIfMasked && total[row] == 0 ? 0 : __fdividef(1, total[row]);
      const Index query = query_ + 8 * row;
      auto* line =
          p.result + batch_ * p.result_batch + query * p.result_query + head_ * p.result_head;
      FOR(i, kOutputs / 4) {
        const Lanes<f32, 2> pair = {outputs[4 * i + 2 * row] * factor,
                                    outputs[4 * i + 2 * row + 1] * factor};
        writer.store_pack(line + column_of(4 * i), pair,
                          query < p.queries && 8 * i < p.value_depth);
      }
    }
    writer.report(p.faults);
  }

 private:
  static constexpr f32 kUnit = kScaleFirst ? kLog2E : kScale * kLog2E;

  DEVICE static int row_of(int i) { return i / 2 % 2; }
  DEVICE static int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

  /// Returns what to subtract from the row's scores from now on.
  DEVICE f32 move_peak(int row, f32 next) {
    const f32 base = next == -infinity() ? 0 : next;
    decay_[row] = fast_exp2(kScaleFirst ? (peak[row] - base) * kUnit
                                        : __fmul_rn(peak[row], kUnit) - __fmul_rn(base, kUnit));
    peak[row] = next;
    total[row] *= decay_[row];
    return base;
  }

  const Params& p;
  const Index batch_;
  const Index head_;
  const Index query_;
  f32 decay_[2];
  f32 bias_[kScores] = {};
};

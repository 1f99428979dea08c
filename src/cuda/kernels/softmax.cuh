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
    if constexpr (kBiasByKey) {
      const f32* line = p.bias + batch_ * p.bias_batch + head_ * p.bias_head;
      FOR(i, kKeys / 32) {
        bias_[i] =
            line[least<Index>(first_key + 32 * i + threadIdx.x % 32, p.keys - 1) * p.bias_key];
      }
      return;
    }
    if (kBiasInPairs && first_key + kKeys <= p.keys) {
      FOR(row, 2) {
        const f32* line = p.bias + batch_ * p.bias_batch + head_ * p.bias_head + first_key +
                          least<Index>(query_ + 8 * row, p.queries - 1) * p.bias_query +
                          column_of(0);
        FOR(i, kScores / 4) {
          const Pack<f32, 2> pair = load_pack<2>(line + 8 * i);
          FOR(j, 2) bias_[4 * i + 2 * row + j] = pair.v[j];
        }
      }
      return;
    }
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
    add_bias();
    cut_off(first_key);
    subtract_new_peaks();
    f32 sums[4] = {};
    FOR(i, kScores) sums[i % 4] += scores[i] = fast_exp2(scores[i]);
    add_to_totals(sums);
  }

  /// Whether the next function may be tried. A padding mask leaves most tiles as they are.
  DEVICE bool may_keep_peaks() const {
    if constexpr (!kBiasByKey) return !kScaleFirst;
    bool is_plain = fabsf(peak[0]) < kHighestPeak && fabsf(peak[1]) < kHighestPeak;
    FOR(i, kKeys / 32) is_plain &= bias_[i] == 0;
    return __all_sync(~0u, is_plain);
  }

  /// The same, without seeking the peaks first: any reference will do that keeps the exponentials
  /// within FP16, so the old ones seldom need to move. If it fails, the scores are lost.
  DEVICE bool exponentiate_from_old_peaks(Index first_key) {
    cut_off(first_key);
    f32 sums[4] = {};
    FOR(i, kScores) {
      sums[i % 4] += scores[i] = fast_exp2(fmaf(scores[i], kProductUnit, -peak[row_of(i)]));
    }
    const f32 all = sums[0] + sums[1] + sums[2] + sums[3];
    has_moved_ = __any_sync(~0u, !(all < 0x1p15f));
    if (has_moved_) {
      if (__any_sync(~0u, !(all < 0x1p100f))) return false;
      FOR(row, 2) move_peak(row, peak[row] + __log2f(fmaxf(highest_score(row), 1)));
      FOR(i, kScores) scores[i] *= decay_[row_of(i)];
      FOR(i, 4) sums[i] *= decay_[row_of(i)];
    }
    add_to_totals(sums);
    return true;
  }

  DEVICE void rescale() {
    if (has_moved_) {
      FOR(i, kOutputs) outputs[i] *= decay_[row_of(i)];
    }
  }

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
      share[row] = fast_exp2((other - move_peak(row, fmaxf(peak[row], other))) * kPeakUnit);
      total[row] += share[row] * state[(kOutputs + 2 + row) * stride];
    }
    rescale();
    FOR(i, kOutputs) outputs[i] += share[row_of(i)] * state[i * stride];
  }

  DEVICE void store() {
    Writer writer;
    FOR(row, 2) {
      FOR(i, 2) total[row] += __shfl_xor_sync(~0u, total[row], 1 << i);
      if (!kScaleFirst && !kBiasByKey && fabsf(peak[row]) > kHighestPeak) p.faults->overflow = 1;
      const f32 factor = kZeroIfMasked && total[row] == 0 ? 0 : __fdividef(1, total[row]);
      const Index query = query_ + 8 * row;
      auto* line =
          p.result + batch_ * p.result_batch + query * p.result_query + head_ * p.result_head;
      FOR(i, kOutputs / 4) {
        const Lanes<f32, 2> pair = {outputs[4 * i + 2 * row] * factor,
                                    outputs[4 * i + 2 * row + 1] * factor};
        store_pair(writer, line + column_of(4 * i), pair,
                   query < p.queries && 8 * i < p.value_depth);
      }
    }
    writer.report(p.faults);
  }

 private:
  /// Beyond this, scaling a product and subtracting the peak in one step spoils the exponentials.
  static constexpr f32 kHighestPeak = 0x1p22f;
  // Peaks are in powers of two, unless each score has a bias: the lowest float would overflow.
  static constexpr f32 kProductUnit = kScale * kLog2E;
  static constexpr f32 kScoreUnit = kScaleFirst || kBiasByKey ? 1 : kProductUnit;
  static constexpr f32 kPeakUnit = kScaleFirst ? kLog2E : 1;

  DEVICE static int row_of(int i) { return i / 2 % 2; }
  DEVICE static int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

  template <class T>
  DEVICE void store_pair(Writer& writer, T* to, Lanes<f32, 2> pair, bool is_inside) const {
    if constexpr (kIsByte<T>) {
      FOR(i, 2) pair.v[i] = fmaf(pair.v[i], RESULT_SCALE, RESULT_ZERO);
      writer.store_packed(to, pack_levels<T, true>(pair), is_inside);
    } else {
      writer.store_pack(to, pair, is_inside);
    }
  }

  /// Returns what to subtract from the row's scores from now on.
  DEVICE f32 move_peak(int row, f32 next) {
    const f32 base = next == -infinity() ? 0 : next;
    decay_[row] = fast_exp2((peak[row] - base) * kPeakUnit);
    has_moved_ = true;
    peak[row] = next;
    total[row] *= decay_[row];
    return base;
  }

  DEVICE f32 highest_score(int row) const {
    f32 highest[2] = {-infinity(), -infinity()};
    FOR(i, kScores / 2) highest[i % 2] = fmaxf(highest[i % 2], scores[i / 2 * 4 + 2 * row + i % 2]);
    f32 result = fmaxf(highest[0], highest[1]);
    FOR(i, 2) result = fmaxf(result, __shfl_xor_sync(~0u, result, 1 << i));
    return result;
  }

  DEVICE void subtract_new_peaks() {
    f32 bases[2];
    FOR(row, 2) bases[row] = move_peak(row, fmaxf(peak[row], highest_score(row) * kScoreUnit));
    FOR(i, kScores) scores[i] = fmaf(scores[i], kScoreUnit, -bases[row_of(i)]) * kPeakUnit;
  }

  DEVICE void add_bias() {
    FOR(i, kScaleFirst ? kScores : 0) scores[i] = scores[i] * kScale + bias_[i];
    FOR(part, kBiasByKey ? kKeys / 32 : 0) {
      constexpr f32 kLargest = 0x1.fffffep127f;
      f32 own = bias_[part] * kLog2E;
      if (fabsf(own) > kLargest && fabsf(bias_[part]) <= kLargest) own = copysignf(kLargest, own);
      FOR(j, 8) {
        const int i = 16 * part + j / 2 * 4 + j % 2;
        const f32 bias = __shfl_sync(~0u, own, column_of(i) % 32);
        FOR(row, 2) scores[i + 2 * row] = fmaf(scores[i + 2 * row], kProductUnit, bias);
      }
    }
  }

  DEVICE void cut_off(Index first_key) {
    if (first_key + kKeys > p.keys) {
      const int limit = p.keys - first_key - column_of(0);
      FOR(i, kScores) scores[i] = i / 4 * 8 + i % 2 < limit ? scores[i] : -infinity();
    }
  }

  DEVICE void add_to_totals(const f32 (&sums)[4]) {
    FOR(row, 2) total[row] += sums[2 * row] + sums[2 * row + 1];
  }

  const Params& p;
  const Index batch_;
  const Index head_;
  const Index query_;
  f32 decay_[2];
  bool has_moved_ = false;
  f32 bias_[kScores] = {};  // Of each score, or with `kBiasByKey` of every 32nd key.
};

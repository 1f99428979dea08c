#include "cpu/simd/targets.h"

#include <cmath>

#include "cpu/simd/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/softmax.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ingot::cpu::simd::HWY_NAMESPACE {
namespace {

/// A row takes three passes: for its maximum, its exponentials and its results. One loop makes them
/// for three neighbouring rows, so that reading, arithmetic and writing overlap.
template <bool kLogarithm>
class Softmax {
 public:
  static bool run(const View* operands, const View& result, int64_t rows, int64_t columns) {
    Softmax softmax(operands[0], result, columns);
    softmax.sweep<true, false, false>(-1);
    if (rows == 1) {
      softmax.sweep<false, true, false>(0);
    } else {
      softmax.sweep<true, true, false>(0);
      for (int64_t r = 1; r + 1 < rows; ++r) softmax.sweep<true, true, true>(r);
      softmax.sweep<false, true, true>(rows - 1);
    }
    softmax.sweep<false, false, true>(rows);
    return false;
  }

 private:
  Softmax(const View& x, const View& result, int64_t columns)
      : x_(x), result_(result), columns_(columns) {}

  /// A NaN may miss the maximum, but reaches the sum.
  template <bool kSeeks, bool kSums, bool kFinishes>
  HWY_NOINLINE void sweep(int64_t r) {
    const float* ahead = kSeeks ? x_.row<const float>(r + 1) : nullptr;
    const float* scores = kSums ? x_.row<const float>(r) : nullptr;
    float* weights = kSums ? result_.row<float>(r) : nullptr;
    float* results = kFinishes ? result_.row<float>(r - 1) : nullptr;
    const float* behind = kFinishes && kLogarithm ? x_.row<const float>(r - 1) : results;
    const Vector maximum = splat(maximum_);
    const Vector earlier_maximum = splat(earlier_maximum_);
    const Vector correction = splat(correction_);
    const auto finished = [&](int64_t c) HWY_ATTR {
      return kLogarithm ? load(behind + c) - earlier_maximum - correction
                        : load(behind + c) * correction;
    };
    const auto weigh = [&](int64_t c) HWY_ATTR {
      const Vector weight = softmax_weight(load(scores + c), maximum);
      if (!kLogarithm) store(weight, weights + c);
      return weight;
    };

    // The last vector overlaps its neighbour, and so is read before that is overwritten.
    const int64_t last = columns_ - kLanes;
    const Vector last_results = kFinishes ? finished(last) : splat(0);
    Vector largest = kSeeks ? load(ahead + last) : splat(0);
    Vector sum = splat(0);
    int64_t c = 0;
    for (; c + kLanes < last; c += 2 * kLanes) {
      if (kSeeks) largest = hn::Max(largest, hn::Max(load(ahead + c), load(ahead + c + kLanes)));
      if (kFinishes) {
        store(finished(c), results + c);
        store(finished(c + kLanes), results + c + kLanes);
      }
      if (kSums) sum = sum + (weigh(c) + weigh(c + kLanes));
    }
    if (c < last) {
      if (kSeeks) largest = hn::Max(largest, load(ahead + c));
      if (kFinishes) store(finished(c), results + c);
      if (kSums) sum = sum + weigh(c);
      c += kLanes;
    }
    if (kFinishes) store(last_results, results + last);
    if (kSums) {
      sum = sum + hn::IfThenZeroElse(hn::FirstN(kFloats, c - last), weigh(last));
      const float total = hn::ReduceSum(kFloats, sum);
      correction_ = kLogarithm ? std::log(total) : 1 / total;
      earlier_maximum_ = maximum_;
    }
    if (kSeeks) maximum_ = hn::ReduceMax(kFloats, largest);
  }

  const View& x_;
  const View& result_;
  int64_t columns_;
  float maximum_ = 0;
  float earlier_maximum_ = 0;
  float correction_ = 0;
};

MapFunction softmax_for_target(bool logarithm) {
  return logarithm ? Softmax<true>::run : Softmax<false>::run;
}

}  // namespace
}  // namespace ingot::cpu::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ingot::cpu::simd {

HWY_EXPORT(softmax_for_target);
MapFunction find_softmax(bool logarithm) {
  return HWY_DYNAMIC_DISPATCH(softmax_for_target)(logarithm);
}

}  // namespace ingot::cpu::simd
#endif

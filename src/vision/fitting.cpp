// Each of the input's pixels is a sum over rows of taps, and within a row over runs of a fixed
// number of taps. The counts of both are sizes, so one kernel serves every scale.

#include "vision/fitting.h"

#include <algorithm>

#include "onnx/ops/tools.h"

namespace ingot::vision {
namespace {

using ir::Dim;
using ir::ScalarOp;
using ir::Value;

/// An antialiased filter's run holds all its taps as long as the picture shrinks by at most half.
int run_of(Filter filter) {
  const int taps = plain_taps(filter.interpolation);
  return filter.antialias && taps > 1 ? 2 * taps : taps;
}

/// int32 with a column for each of the input's pixels along the axis. The first row is 0 for
/// padding, and then each tap has a row of offsets into the picture and a row of weights.
Tensor table_of(const AxisPlacement& axis, Filter filter, int stride, int run) {
  const std::vector<Taps> all = taps_along(axis.picture, axis.visible(), filter);
  int64_t count = 0;
  for (const Taps& taps : all) count = std::max(count, std::ssize(taps.weights));
  Tensor table(DType::I32, {1 + 2 * run * ((count + run - 1) / run), axis.input});
  const std::span<int32_t> cells = table.values<int32_t>();
  std::ranges::fill(cells, 0);
  int64_t column = std::max<int64_t>(axis.offset, 0);
  for (const Taps& taps : all) {
    cells[column] = 1;
    for (int tap = 0; tap < std::ssize(taps.weights); ++tap) {
      cells[(2 * tap + 1) * axis.input + column] = (taps.first + tap) * stride;
      cells[(2 * tap + 2) * axis.input + column] = taps.weights[tap];
    }
    ++column;
  }
  return table;
}

Value shifted(ScalarOp op, const Value& x, int bits) { return map(op, {x, onnx::like(bits, x)}); }

Value to_level(const Value& x, int fraction_bits) {
  const auto half = static_cast<double>(int64_t{1} << (fraction_bits - 1));
  return onnx::clamp(cast(shifted(ScalarOp::ShiftRight, x + half, fraction_bits), DType::I32), 0,
                     255);
}

/// Works on the axes y, x, tap down and run across.
class FittedPicture {
 public:
  FittedPicture(std::span<const Dim> sizes, Filter filter)
      : run_(run_of(filter)),
        rounds_between_(filter.antialias),
        taps_down_(sizes[3]),
        runs_across_(sizes[4]),
        samples_(ir::input(0, DType::U8, {sizes[0]})),
        down_(ir::input(1, DType::I32, {1 + 2 * taps_down_, sizes[1]})),
        across_(ir::input(2, DType::I32, {1 + 2 * run_ * runs_across_, sizes[2]})) {}

  std::vector<Value> inputs() const { return {samples_, down_, across_}; }

  Value levels(int colour) const {
    Value row;
    for (int tap = 0; tap < run_; ++tap) {
      const Value place = cast(down(1, taps_down_), DType::I64) + colour +
                          cast(across(2 * tap + 1, runs_across_), DType::I64);
      const Value sample = cast(gather(onnx::along(samples_, 3, 4), place, 3), DType::I32);
      row = onnx::plus_optional(sample * across(2 * tap + 2, runs_across_), row);
    }
    if (rounds_between_) {
      // Pillow rounds a row's sum to a level, which only a run that is the whole row can do.
      const Value is_whole = onnx::equal(onnx::number(runs_across_), onnx::number(1));
      row = select(is_whole,
                   shifted(ScalarOp::ShiftLeft, to_level(row, kFractionBits), kFractionBits), row);
    }
    const Value total =
        onnx::sum(cast(row, DType::I64) * cast(down(2, taps_down_), DType::I64), {2, 3});
    const Value level = to_level(total, 2 * kFractionBits);
    return select(cast(down(0, 1) * across(0, 1), DType::Bool), level,
                  onnx::like(kLetterboxGrey, level));
  }

 private:
  Value down(int first, const Dim& count) const {
    return reshape(transpose(slice(down_, 0, first, count, 2), {1, 0}),
                   {down_->shape[1], 1, count, 1});
  }
  Value across(int first, const Dim& count) const {
    return reshape(transpose(slice(across_, 0, first, count, int64_t{2} * run_), {1, 0}),
                   {1, across_->shape[1], 1, count});
  }

  int run_;
  bool rounds_between_;
  Dim taps_down_;
  Dim runs_across_;
  Value samples_;
  Value down_;
  Value across_;
};

ir::Graph build_fitting(const PictureInput& input, std::span<const Dim> sizes) {
  const Settings& settings = input.settings();
  const FittedPicture picture(sizes, settings.filter);
  std::vector<Value> planes{picture.levels(0), picture.levels(1), picture.levels(2)};
  if (input.channels() == 1) {
    const Value luma =
        planes[0] * kLumaWeights[0] + planes[1] * kLumaWeights[1] + planes[2] * kLumaWeights[2];
    planes = {to_level(luma, 16)};
  }
  const DType dtype = input.info().dtype;
  for (size_t colour = 0; colour < planes.size(); ++colour) {
    Value& plane = planes[colour];
    if (is_float(dtype)) {
      plane =
          (cast(plane, DType::F32) * settings.scale - settings.mean[colour]) / settings.std[colour];
    }
    plane = reshape(cast(plane, dtype), {sizes[1], sizes[2]});
  }
  if (settings.bgr) std::ranges::reverse(planes);
  return {picture.inputs(), {onnx::stack(planes, input.channels_last() ? 2 : 0)}};
}

}  // namespace

Fitting::Fitting(const PictureInput& input)
    : filter_(input.settings().filter),
      run_(run_of(filter_)),
      routine_{"fit",
               {int64_t{1920} * 1080 * 3, 512, 512, 4, 2},
               [&input](std::span<const Dim> sizes) { return build_fitting(input, sizes); }} {}

std::vector<Tensor> Fitting::inputs(const Image& image, const Placement& placement) {
  std::vector<Tensor> tensors = tables_.get(placement, [&] {
    return std::vector{table_of(placement.y, filter_, 3 * image.width(), 1),
                       table_of(placement.x, filter_, 3, run_)};
  });
  tensors.insert(tensors.begin(), image.pixels());
  return tensors;
}

std::vector<int64_t> Fitting::sizes(std::span<const Tensor> inputs) const {
  const Shape &down = inputs[1].shape(), &across = inputs[2].shape();
  return {inputs[0].size(), down[1], across[1], down[0] / 2, across[0] / 2 / run_};
}

}  // namespace ingot::vision

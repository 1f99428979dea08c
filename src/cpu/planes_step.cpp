// A depthwise convolution with its vectors along the lines of each channel's plane.

#include <fmt/format.h>

#include "cpu/conv_shape.h"
#include "cpu/epilogue.h"
#include "cpu/steps.h"

namespace ingot::cpu {
namespace {

/// A task copies what a rectangle of one channel reads, with its padding, and sums it line by line.
class PlanesStep final : public Step {
 public:
  PlanesStep(const Binding& binding, const Weights& weights)
      : shape_(binding, *binding.group.as<plan::Conv>()),
        weights_(weights.data.get()),
        threads_(binding.threads_for(static_cast<double>(shape_.pixels() * shape_.groups) *
                                     static_cast<double>(shape_.taps() + 4) / 8)) {
    constexpr int64_t kWidest = 1024;
    constexpr int64_t kMostPixels = 2048;
    const auto& [y, x] = std::tie(shape_.y, shape_.x);
    Tiling tiling = matrix_tiling(binding, 1);
    std::swap(tiling.rows, tiling.columns);
    // Channels that are stored side by side are made together, to fill cache lines.
    const bool interleaves =
        Address(binding, tiling, binding.group.stores[0].access).rows.step() == 1;
    channels_ = interleaves ? std::min<int64_t>(shape_.groups, 16) : 1;
    width_ = even_piece(x.output, kWidest);
    lines_ = width_ < x.output ? 1 : even_piece(y.output, std::max(kMostPixels / width_, y.kernel));
    tiling.tile_rows = channels_;
    tiling.tile_columns = std::min(lines_ * width_, round_up(2 * kMostPixels / channels_, 16));
    program_.emplace(binding, tiling, scratch_);

    line_floats_ = round_up(width_ + (x.kernel - 1) * x.dilation + kMostLanes, 16);
    for (int64_t tap = 0; tap < shape_.taps(); ++tap) {
      taps_.push_back(tap / x.kernel * y.dilation * line_floats_ + tap % x.kernel * x.dilation);
    }
    sums_stride_ = (divide_up(lines_ * width_ + kMostLanes, 16) | 1) * 16;
    padded_ = scratch_.take<float>(lines_read(lines_) * line_floats_);
    sums_ = scratch_.take<float>(channels_ * sums_stride_);
  }

  void run(Frame& frame) const override {
    const int64_t across = divide_up(shape_.x.output, width_);
    const int64_t down = divide_up(shape_.y.output, lines_);
    const int64_t deep = divide_up(shape_.groups, channels_);
    parallel_ranges(shape_.batch * deep * down * across, threads_,
                    [&](int64_t i, int64_t end, int slot) {
                      for (; i < end; ++i) {
                        Box box{.image = i / across / down / deep,
                                .channel = i / across / down % deep * channels_,
                                .top = i / across % down * lines_,
                                .left = i % across * width_};
                        box.lines = std::min(lines_, shape_.y.output - box.top);
                        box.width = std::min(width_, shape_.x.output - box.left);
                        convolve(frame, frame.scratch_of(slot), box);
                      }
                    });
  }

  std::string name() const override {
    return fmt::format("planes {}x{}x{}", channels_, lines_, width_);
  }

 private:
  static constexpr int64_t kMostLanes = 16;

  /// A task's part of the result.
  struct Box {
    int64_t image;
    int64_t channel;
    int64_t top;
    int64_t left;
    int64_t lines;
    int64_t width;
  };

  int64_t lines_read(int64_t lines) const {
    return (lines - 1) * shape_.y.stride + (shape_.y.kernel - 1) * shape_.y.dilation + 1;
  }

  void pad(const float* plane, const Box& box, float* to) const {
    const auto& [y, x] = std::tie(shape_.y, shape_.x);
    const int64_t left = x.source(box.left, 0);
    const int64_t begin = std::clamp<int64_t>(-left, 0, line_floats_);
    const int64_t end = std::clamp(x.input - left, begin, line_floats_);
    for (int64_t i = 0; i < lines_read(box.lines); ++i, to += line_floats_) {
      const int64_t line = y.source(box.top, 0) + i;
      const int64_t count = y.holds(line) ? end - begin : 0;
      std::fill_n(to, begin, 0.0F);
      std::fill(to + begin + count, to + line_floats_, 0.0F);
      if (count == 0) continue;
      const float* from = plane + (line * y.pitch + (left + begin) * x.pitch);
      if (x.pitch == 1) {
        std::copy_n(from, count, to + begin);
      } else {
        for (int64_t c = 0, pitch = x.pitch; c < count; ++c) to[begin + c] = from[c * pitch];
      }
    }
  }

  void convolve(Frame& frame, std::byte* scratch, const Box& box) const {
    const Strided& input = shape_.input;
    auto* padded = piece_at<float>(scratch, padded_);
    auto* sums = piece_at<float>(scratch, sums_);
    const int64_t channels = std::min(channels_, shape_.groups - box.channel);
    for (int64_t c = 0; c < channels; ++c) {
      const int64_t channel = box.channel + c;
      pad(input.data(frame) + box.image * input.strides[0] + channel * input.strides.back(), box,
          padded);
      for (int64_t line = 0; line < box.lines; ++line) {
        simd_.weigh_line(padded + line * shape_.y.stride * line_floats_, taps_,
                         weights_ + channel * shape_.taps(),
                         sums + c * sums_stride_ + line * box.width, box.width);
      }
    }
    const int64_t first = (box.image * shape_.y.output + box.top) * shape_.x.output + box.left;
    const int64_t pixels = box.lines * box.width;
    const int64_t step = program_->tiling().tile_columns;
    for (int64_t done = 0; done < pixels; done += step) {
      program_->run(frame, scratch,
                    {0, box.channel, channels, first + done, std::min(step, pixels - done)},
                    {sums + done, sums_stride_ * 4});
    }
  }

  const simd::Contractions& simd_ = simd::contractions();
  ConvShape shape_;
  const float* weights_;
  int threads_;
  // The extents of a task.
  int64_t channels_ = 0;
  int64_t lines_ = 0;
  int64_t width_ = 0;
  int64_t line_floats_ = 0;
  int64_t sums_stride_ = 0;
  std::vector<int64_t> taps_;
  std::optional<Program> program_;
  size_t padded_ = 0;
  size_t sums_ = 0;
};

}  // namespace

bool can_run_on_planes(const ir::prim::Conv& conv, const ir::Shape& w) {
  return !conv.transposed && w.size() <= 4 && conv.strides.back() == 1 && w[0].is(conv.groups) &&
         w.back().is(1);
}

std::unique_ptr<Step> make_planes_step(const Binding& binding, const Weights& weights) {
  return std::make_unique<PlanesStep>(binding, weights);
}

}  // namespace ingot::cpu

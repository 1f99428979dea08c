// A task widens what a rectangle of pixels reads to floats, with its padding. Their sums are exact.

#include <fmt/format.h>

#include "cpu/narrow/finisher.h"
#include "cpu/narrow/weights.h"

namespace ingot::cpu::narrow {
namespace {

/// Pixels that are summed and then finished at once.
constexpr int64_t kBlockPixels = 48;

int64_t reach_of(const ConvShape::Axis& axis, int64_t outputs) {
  return (outputs - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1;
}

class DepthwiseStep final : public Step {
 public:
  DepthwiseStep(const Binding& binding, const Weights& weights)
      : shape_(shape_of(binding)),
        input_(binding, shape_),
        weights_(weights),
        dtype_(binding.group.operand_type),
        convert_(find_conversion(dtype_, DType::F32)),
        threads_(binding.threads_for(static_cast<double>(shape_.pixels() * shape_.groups) *
                                     static_cast<double>(shape_.taps() + 12) / 24)) {
    choose_rectangle();
    line_floats_ = reach_of(shape_.x, width_) * channels_;
    for (int64_t y = 0; y < shape_.y.kernel; ++y) {
      for (int64_t x = 0; x < shape_.x.kernel; ++x) {
        taps_.push_back(static_cast<int32_t>(y * shape_.y.dilation * line_floats_ +
                                             x * shape_.x.dilation * channels_));
      }
    }
    const int64_t pixels = lines_ * width_;
    finisher_.emplace(binding, pixels, channels_, scratch_);
    floats_ = scratch_.take<float>(reach_of(shape_.y, lines_) * line_floats_);
    offsets_ = scratch_.take<int32_t>(pixels + kStripRows);
    rows_ = scratch_.take<int64_t>(pixels);
    sums_ = scratch_.take<int32_t>(kBlockPixels * channels_);
  }

  void run(Frame& frame) const override {
    const int64_t deep = divide_up(shape_.groups, channels_);
    const int64_t across = divide_up(shape_.x.output, width_);
    const int64_t down = divide_up(shape_.y.output, lines_);
    const int64_t tasks = shape_.batch * down * across * deep;
    parallel_ranges(tasks, threads_, [&](int64_t i, int64_t end, int slot) {
      for (; i < end; ++i) {
        Box box{.image = i / deep / across / down,
                .top = i / deep / across % down * lines_,
                .left = i / deep % across * width_,
                .channel = i % deep * channels_};
        box.lines = std::min(lines_, shape_.y.output - box.top);
        box.width = std::min(width_, shape_.x.output - box.left);
        box.channels = std::min(channels_, shape_.groups - box.channel);
        widen(frame, box, piece_at<float>(frame.scratch_of(slot), floats_));
        convolve(frame, box, frame.scratch_of(slot));
      }
    });
  }

  std::string name() const override {
    return fmt::format("{} depthwise {}x{}x{}, {}", name_of(dtype_), lines_, width_, channels_,
                       finisher_->name());
  }

 private:
  /// A task's part of the result.
  struct Box {
    int64_t image;
    int64_t top;
    int64_t left;
    int64_t channel;
    int64_t lines;
    int64_t width;
    int64_t channels;
  };

  void choose_rectangle() {
    constexpr int64_t kMostFloats = 32 << 10;
    constexpr int64_t kMostPixels = 512;
    constexpr int64_t kWidest = 128;
    // An odd number of cache lines keeps neighbouring pixels out of one another's cache sets.
    channels_ = shape_.groups <= 80 ? round_up(shape_.groups, 16) : 48;
    width_ = even_piece(shape_.x.output, std::max<int64_t>(kWidest / shape_.x.stride, 1));
    const int64_t line = reach_of(shape_.x, width_) * channels_;
    const int64_t others =
        shape_.batch * divide_up(shape_.groups, channels_) * divide_up(shape_.x.output, width_);
    const int64_t most = std::min({kMostFloats / line / shape_.y.stride, kMostPixels / width_,
                                   divide_up(shape_.y.output, divide_up(threads_, others))});
    lines_ = even_piece(shape_.y.output, std::max<int64_t>(most, 1));
  }

  void widen(const Frame& frame, const Box& box, float* floats) const {
    const auto& [y, x] = std::tie(shape_.y, shape_.x);
    const int64_t size = input_.element_bytes;
    const int64_t left = x.source(box.left, 0);
    const int64_t reach = reach_of(x, box.width);
    const int64_t begin = std::clamp<int64_t>(-left, 0, reach);
    const int64_t end = std::clamp(x.input - left, begin, reach);
    for (int64_t i = 0; i < reach_of(y, box.lines); ++i, floats += line_floats_) {
      const int64_t line = y.source(box.top, 0) + i;
      const int64_t filled = y.holds(line) ? end : begin;
      std::fill_n(floats, begin * channels_, 0.0F);
      std::fill(floats + filled * channels_, floats + reach * channels_, 0.0F);
      if (filled == begin) continue;
      const int64_t offset = box.image * shape_.input.strides[0] + line * y.pitch +
                             (left + begin) * x.pitch + box.channel;
      convert_({input_.data(frame) + offset * size, x.pitch * size,
                reinterpret_cast<std::byte*>(floats + begin * channels_), channels_ * 4,
                end - begin, box.channels, input_.end(frame)});
    }
  }

  void convolve(Frame& frame, const Box& box, std::byte* scratch) const {
    const auto& [y, x] = std::tie(shape_.y, shape_.x);
    auto* offsets = piece_at<int32_t>(scratch, offsets_);
    int64_t* rows = box.width < x.output ? piece_at<int64_t>(scratch, rows_) : nullptr;
    const int64_t first = (box.image * y.output + box.top) * x.output + box.left;
    int64_t pixels = 0;
    for (int64_t r = 0; r < box.lines; ++r) {
      for (int64_t c = 0; c < box.width; ++c, ++pixels) {
        offsets[pixels] =
            static_cast<int32_t>(r * y.stride * line_floats_ + c * x.stride * channels_);
        if (rows) rows[pixels] = first + r * x.output + c;
      }
    }
    std::fill_n(offsets + pixels, kStripRows, 0);
    const Finisher::Rows finisher(*finisher_, frame, scratch, first, pixels, rows);
    Stencil stencil{.input = piece_at<float>(scratch, floats_),
                    .taps = taps_,
                    .weights = reinterpret_cast<const float*>(weights_.data.get()) + box.channel,
                    .weights_stride = weights_.padded(shape_.groups),
                    .channels = box.channels,
                    .sums = piece_at<int32_t>(scratch, sums_),
                    .sums_stride = channels_,
                    .is_integer = !is_float(dtype_)};
    for (int64_t done = 0; done < pixels; done += kBlockPixels) {
      const int64_t count = std::min(kBlockPixels, pixels - done);
      stencil.pixels = std::span(offsets + done, count);
      apply_stencil(stencil);
      finisher.finish(stencil.sums, channels_, done, count, box.channel, box.channels);
    }
  }

  ConvShape shape_;
  Input input_;
  const Weights& weights_;
  DType dtype_;
  ConvertFunction convert_;
  int threads_;
  // The extents of a task.
  int64_t lines_ = 0;
  int64_t width_ = 0;
  int64_t channels_ = 0;
  int64_t line_floats_ = 0;
  std::vector<int32_t> taps_;
  std::optional<Finisher> finisher_;
  size_t floats_ = 0;
  size_t offsets_ = 0;
  size_t rows_ = 0;
  size_t sums_ = 0;
};

}  // namespace

std::unique_ptr<Step> make_depthwise_step(const Binding& binding, const Weights& weights) {
  return std::make_unique<DepthwiseStep>(binding, weights);
}

}  // namespace ingot::cpu::narrow

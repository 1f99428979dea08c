#include "cpu/conv_shape.h"
#include "cpu/epilogue.h"
#include "cpu/steps.h"

namespace ingot::cpu {
namespace {

using simd::kDepthwisePixels;

class DepthwiseStep final : public BandedStep {
 public:
  DepthwiseStep(const Binding& binding, const Weights& weights)
      : shape_(binding, *binding.group.as<plan::Conv>()),
        weights_(weights.data.get()),
        threads_(binding.threads_for(static_cast<double>(shape_.pixels() * shape_.groups) *
                                     static_cast<double>(shape_.taps()) / 8)),
        channel_blocks_(divide_up(shape_.groups, kBlockChannels)),
        epilogue_(binding, std::min(shape_.groups, kBlockChannels + 16), scratch_) {
    const simd::Contractions& simd = simd::contractions();
    const ConvShape::Axis& x = shape_.x;
    // Pixels that lie a dilation apart share their inputs as neighbours do without one.
    const bool has_runs = x.dilation == 1 || (x.stride == 1 && x.output >= 5 * x.dilation);
    kernel_ = has_runs ? simd.depthwise(x.kernel, x.stride) : nullptr;
    if (kernel_) {
      spacing_ = x.dilation;
      for (int64_t i = 0; i < (kDepthwisePixels - 1) * x.stride + x.kernel; ++i)
        reach_.push_back(i * spacing_);
      filter_rows_ = shape_.taps() / x.kernel;
    } else {
      // Any filter is a column of single taps.
      kernel_ = simd.depthwise(1, 1);
      for (int64_t tap = 0; tap < x.kernel; ++tap) {
        for (int64_t p = 0; p < kDepthwisePixels; ++p)
          reach_.push_back(p * x.stride + tap * x.dilation);
      }
      filter_rows_ = shape_.taps();
    }
    inputs_ = scratch_.take<const float*>(shape_.z.kernel * shape_.y.kernel * std::ssize(reach_));
  }

  void run(Frame& frame) const override {
    const int64_t lines = shape_.pixels() / shape_.x.output;
    const int64_t bands = std::min(lines, int64_t{8} * threads_);
    parallel_for(bands * channel_blocks_, threads_, [&](int64_t task, int slot) {
      const int64_t band = task / channel_blocks_;
      make_lines(frame, frame.scratch_of(slot), {lines * band / bands, lines * (band + 1) / bands},
                 task % channel_blocks_, true);
    });
  }

  int64_t band_unit() const override { return shape_.x.output; }

  /// Only where there are two spatial axes.
  Band band_read(Band band) const override {
    const ConvShape::Axis& y = shape_.y;
    const auto first_pixel = [&](int64_t row, int64_t tap, int64_t lines_after) {
      const int64_t line = row / shape_.x.output;
      const int64_t from =
          std::clamp<int64_t>(y.source(line % y.output, tap) + lines_after, 0, y.input);
      return (line / y.output * y.input + from) * shape_.x.input;
    };
    return {first_pixel(band.begin, 0, 0), first_pixel(band.end - 1, y.kernel - 1, 1)};
  }

  void run_band(Frame& frame, std::byte* scratch, Band band) const override {
    for (int64_t block = 0; block < channel_blocks_; ++block) {
      make_lines(frame, scratch, {band.begin / band_unit(), band.end / band_unit()}, block, false);
    }
  }

  std::string name() const override { return "depthwise"; }

 private:
  static constexpr int64_t kBlockChannels = 256;

  int64_t first_channel(int64_t block) const {
    return block == channel_blocks_ ? shape_.groups
                                    : shape_.groups * block / channel_blocks_ / 16 * 16;
  }

  /// The kernel's calls interleave, `spacing_` at a time.
  int64_t next_start(int64_t x) const {
    return spacing_ > 1 && (x + 1) % spacing_ != 0 ? x + 1
                                                   : x + 1 + (kDepthwisePixels - 1) * spacing_;
  }

  void make_lines(Frame& frame, std::byte* scratch, Band lines, int64_t block,
                  bool looks_ahead) const {
    const int64_t channel = first_channel(block);
    const int64_t channels = first_channel(block + 1) - channel;
    auto** inputs = piece_at<const float*>(scratch, inputs_);
    PixelEpilogue::Writer writer(epilogue_, frame, scratch, channel, channels);
    std::array<int64_t, kDepthwisePixels> rows;
    for (int64_t line = lines.begin; line < lines.end; ++line) {
      for (int64_t x = 0; x < shape_.x.output; x = next_start(x)) {
        find_inputs(shape_.input.data(frame) + channel, line, x, inputs);
        for (int64_t p = 0; p < kDepthwisePixels; ++p) {
          const int64_t column = x + p * spacing_;
          rows[p] =
              column < shape_.x.output ? line * shape_.x.output + column : PixelEpilogue::kNoPixel;
        }
        simd::Lookahead lookahead;
        if (looks_ahead) {
          look_ahead(lookahead, frame, inputs,
                     {.row = rows[0], .column = channel, .columns = channels});
        }
        kernel_(inputs, filter_rows_, weights_ + channel, shape_.groups, channels,
                writer.next(rows), lookahead);
      }
    }
    writer.flush();
  }

  /// Adds the pixels that come two blocks later: the results, and the inputs that no earlier line
  /// has read.
  void look_ahead(simd::Lookahead& lookahead, const Frame& frame, const float* const* inputs,
                  Tile block) const {
    constexpr int64_t kDistance = 2 * kDepthwisePixels;
    if (!exceeds_cache(shape_.pixels() * shape_.groups)) return;
    const ConvShape::Axis& x = shape_.x;
    for (int64_t i = 1; i <= std::min(shape_.y.stride, shape_.y.kernel); ++i) {
      const float* pixel = inputs[(shape_.z.kernel * shape_.y.kernel - i) * std::ssize(reach_) + 2];
      if (pixel == PixelEpilogue::zeros()) continue;
      lookahead.add(pixel + kDistance * x.stride * x.pitch, kDepthwisePixels * x.stride,
                    block.columns, x.pitch);
    }
    block.row += kDistance;
    block.rows = kDepthwisePixels;
    epilogue_.blocks().look_ahead(lookahead, frame, block);
    lookahead.pace(divide_up(block.columns, lanes_));
  }

  void find_inputs(const float* input, int64_t line, int64_t position, const float** inputs) const {
    const auto& [z, y, x] = std::tie(shape_.z, shape_.y, shape_.x);
    const float* zeros = PixelEpilogue::zeros();
    const int64_t plane = line / y.output;
    const int64_t left = x.source(position, 0);
    input += plane / z.output * shape_.input.strides[0];
    for (int64_t tap_z = 0; tap_z < z.kernel; ++tap_z) {
      for (int64_t tap_y = 0; tap_y < y.kernel; ++tap_y) {
        const int64_t from_z = z.source(plane % z.output, tap_z);
        const int64_t from_y = y.source(line % y.output, tap_y);
        const uint64_t width = z.holds(from_z) && y.holds(from_y) ? x.input : 0;
        const int64_t offset = from_z * z.pitch + from_y * y.pitch;
        for (const int64_t step : reach_) {
          const int64_t from_x = left + step;
          *inputs++ =
              static_cast<uint64_t>(from_x) < width ? input + offset + from_x * x.pitch : zeros;
        }
      }
    }
  }

  int64_t lanes_ = simd::contractions().lanes;
  ConvShape shape_;
  const float* weights_;
  int threads_;
  int64_t channel_blocks_;
  PixelEpilogue epilogue_;
  simd::DepthwiseFunction kernel_;
  std::vector<int64_t> reach_;  // The pixels of one input line that the kernel takes, in order.
  int64_t spacing_ = 1;         // Of the pixels that it makes.
  int64_t filter_rows_;
  size_t inputs_;
};

}  // namespace

std::unique_ptr<BandedStep> make_depthwise_step(const Binding& binding, const Weights& weights) {
  return std::make_unique<DepthwiseStep>(binding, weights);
}

}  // namespace ingot::cpu

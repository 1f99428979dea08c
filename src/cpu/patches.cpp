#include "cpu/patches.h"

#include <algorithm>

namespace ingot::cpu {

Patches::Patches(ConvShape shape)
    : shape_(std::move(shape)),
      taps_adjoin_(!shape_.transposed && shape_.x.dilation * shape_.x.pitch == shape_.channels) {}

std::optional<int64_t> Patches::stride_in_place() const {
  std::optional<int64_t> stride;
  int64_t rows = 1;
  const ConvShape::Axis batch{shape_.batch, shape_.batch, 1, 1, 1, 0, shape_.input.strides[0]};
  for (const ConvShape::Axis& axis : {shape_.x, shape_.y, shape_.z, batch}) {
    if (axis.kernel != 1 || axis.stride != 1 || axis.pad != 0 || axis.input != axis.output)
      return {};
    if (axis.input == 1) continue;
    if (!stride) stride = axis.pitch;
    if (axis.pitch != *stride * rows) return {};
    rows *= axis.input;
  }
  return stride.value_or(0);
}

int64_t Patches::source(const ConvShape::Axis& axis, int64_t position, int64_t tap) const {
  if (!shape_.transposed) {
    const int64_t at = axis.source(position, tap);
    return axis.holds(at) ? at : -1;
  }
  const int64_t scaled = position + axis.pad - tap * axis.dilation;
  return scaled % axis.stride == 0 && axis.holds(scaled / axis.stride) ? scaled / axis.stride : -1;
}

void Patches::gather(const float* input, int64_t row, int64_t rows, int64_t column, int64_t columns,
                     simd::Matrix<float> block) const {
  const auto& [z, y, x] = std::tie(shape_.z, shape_.y, shape_.x);
  const int64_t tap = column / shape_.channels;
  const Stretch start{tap % x.kernel, column % shape_.channels, 0};
  const int64_t start_y = tap / x.kernel % y.kernel;
  const int64_t start_z = tap / x.kernel / y.kernel;
  for (int64_t done = 0, count = 0; done < rows; done += count) {
    const int64_t first = (row + done) % x.output;
    const int64_t line = (row + done) / x.output;
    const int64_t plane = line / y.output;
    const float* image = input + plane / z.output * shape_.input.strides[0];
    count = std::min(rows - done, x.output - first);
    const int64_t at_y = line % y.output;
    const int64_t at_z = plane % z.output;
    Stretch stretch = start;
    int64_t tap_y = start_y;
    int64_t tap_z = start_z;
    for (int64_t c = 0; c < columns;) {
      const int64_t taps = taps_adjoin_ ? x.kernel - stretch.tap : 1;
      stretch.length = std::min(columns - c, taps * shape_.channels - stretch.channel);
      const int64_t from_y = source(y, at_y, tap_y);
      const int64_t from_z = source(z, at_z, tap_z);
      float* to = block.data + done * block.stride + c;
      if (from_y < 0 || from_z < 0) {
        for (int64_t r = 0; r < count; ++r)
          std::fill_n(to + r * block.stride, stretch.length, 0.0F);
      } else {
        gather_line(image + from_z * z.pitch + from_y * y.pitch, first, count, stretch,
                    stretch.tap + taps - 1, {to, block.stride});
      }
      c += stretch.length;
      stretch = {stretch.tap + taps, 0, 0};
      if (stretch.tap < x.kernel) continue;
      stretch.tap = 0;
      if (++tap_y < y.kernel) continue;
      tap_y = 0;
      ++tap_z;
    }
  }
}

bool Patches::overlap_along_lines() const {
  constexpr int64_t kShortestLine = 12;
  const ConvShape::Axis& x = shape_.x;
  return taps_adjoin_ && x.dilation == 1 && x.kernel > x.stride && x.output >= kShortestLine;
}

int64_t Patches::span_of(int64_t count) const {
  return ((count - 1) * shape_.x.stride + shape_.x.kernel) * shape_.channels;
}

void Patches::copy_lines(const float* input, int64_t row, int64_t count,
                         simd::Matrix<float> lines) const {
  const auto& [z, y, x] = std::tie(shape_.z, shape_.y, shape_.x);
  const int64_t line = row / x.output;
  const int64_t plane = line / y.output;
  const int64_t span = span_of(count);
  const int64_t left = x.source(row % x.output, 0) * x.pitch;
  const int64_t begin = std::clamp<int64_t>(-left, 0, span);
  const int64_t end = std::clamp(x.input * x.pitch - left, begin, span);
  input += plane / z.output * shape_.input.strides[0];
  for (int64_t tap_z = 0; tap_z < z.kernel; ++tap_z) {
    for (int64_t tap_y = 0; tap_y < y.kernel; ++tap_y, lines.data += lines.stride) {
      const int64_t from_z = source(z, plane % z.output, tap_z);
      const int64_t from_y = source(y, line % y.output, tap_y);
      if (from_z < 0 || from_y < 0) {
        std::fill_n(lines.data, span, 0.0F);
        continue;
      }
      std::fill_n(lines.data, begin, 0.0F);
      simd_.copy(input + (from_z * z.pitch + from_y * y.pitch + left + begin), 0,
                 lines.data + begin, 0, 1, end - begin);
      std::fill(lines.data + end, lines.data + span, 0.0F);
    }
  }
}

void Patches::gather_line(const float* line, int64_t first, int64_t count, Stretch stretch,
                          int64_t last_tap, simd::Matrix<float> block) const {
  const ConvShape::Axis& x = shape_.x;
  int64_t begin = 0;
  int64_t end = count;
  for (; begin < end && (shape_.transposed || x.source(first + begin, stretch.tap) < 0); ++begin) {
    gather_pixel(line, first + begin, stretch, block.data + begin * block.stride);
  }
  for (; begin < end && x.source(first + end - 1, last_tap) >= x.input; --end) {
    gather_pixel(line, first + end - 1, stretch, block.data + (end - 1) * block.stride);
  }
  if (begin == end) return;
  simd_.copy(line + x.source(first + begin, stretch.tap) * x.pitch + stretch.channel,
             x.stride * x.pitch, block.data + begin * block.stride, block.stride, end - begin,
             stretch.length);
}

void Patches::gather_pixel(const float* line, int64_t position, Stretch stretch, float* to) const {
  for (; stretch.length > 0; ++stretch.tap, stretch.channel = 0) {
    const int64_t count = std::min(stretch.length, shape_.channels - stretch.channel);
    const int64_t from = source(shape_.x, position, stretch.tap);
    to = from < 0 ? std::fill_n(to, count, 0.0F)
                  : std::copy_n(line + from * shape_.x.pitch + stretch.channel, count, to);
    stretch.length -= count;
  }
}

}  // namespace ingot::cpu

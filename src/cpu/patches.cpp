#include "cpu/patches.h"

#include <algorithm>

namespace ingot::cpu {

Patches::Patches(ConvShape shape) : shape_(std::move(shape)) {
  const bool taps_adjoin =
      !shape_.transposed && shape_.x.dilation * shape_.x.pitch == shape_.channels;
  longest_stretch_ = shape_.channels * (taps_adjoin ? shape_.x.kernel : 1);
}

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
  for (int64_t done = 0, count = 0; done < rows; done += count) {
    const int64_t first = (row + done) % x.output;
    const int64_t line = (row + done) / x.output;
    const int64_t plane = line / y.output;
    const float* image = input + plane / z.output * shape_.input.strides[0];
    count = std::min(rows - done, x.output - first);
    for (int64_t c = 0, length = 0; c < columns; c += length) {
      const int64_t tap = (column + c) / shape_.channels;
      length = std::min(columns - c, longest_stretch_ - (column + c) % longest_stretch_);
      const int64_t from_y = source(y, line % y.output, tap / x.kernel % y.kernel);
      const int64_t from_z = source(z, plane % z.output, tap / x.kernel / y.kernel);
      float* to = block.data + done * block.stride + c;
      if (from_y < 0 || from_z < 0) {
        for (int64_t r = 0; r < count; ++r) std::fill_n(to + r * block.stride, length, 0.0F);
      } else {
        gather_line(image + from_z * z.pitch + from_y * y.pitch, first, count,
                    {tap % x.kernel, (column + c) % shape_.channels, length}, {to, block.stride});
      }
    }
  }
}

void Patches::gather_line(const float* line, int64_t first, int64_t count, Stretch stretch,
                          simd::Matrix<float> block) const {
  const ConvShape::Axis& x = shape_.x;
  const int64_t last_tap = stretch.tap + (stretch.channel + stretch.length - 1) / shape_.channels;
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

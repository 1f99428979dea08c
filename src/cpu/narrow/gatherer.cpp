#include "cpu/narrow/gatherer.h"

#include "cpu/narrow/blocks.h"

namespace ingot::cpu::narrow {
namespace {

constexpr int64_t kTileBytes = 64;
constexpr int64_t kTileRows = 16;

}  // namespace

Gatherer::Gatherer(const Binding& binding, const ConvShape& shape, const Weights& weights)
    : shape_(shape),
      input_(binding, shape),
      term_bytes_(4 / weights.multiplier->terms()),
      depth_(shape.taps() * shape.channels),
      // Only a float's excess terms matter, since zero weights do not cancel a NaN.
      excess_(is_float(binding.group.operand_type) ? 2 * weights.steps - depth_ : 0),
      row_bytes_(spaced_row((weights.multiplier->prepare ? 8 : 4) * weights.steps)),
      taps_at_once_(shape.x.dilation * shape.x.pitch == shape.channels ? shape.x.kernel : 1),
      rows_(shape.pixels()),
      convert_(
          find_conversion(binding.group.operand_type, term_bytes_ == 1 ? DType::U8 : DType::I16)),
      zeros_(std::max(taps_at_once_ * shape.channels, excess_) * input_.element_bytes + kOverrun) {
  if (!weights.multiplier->has_tiles() || shape.groups > 1 || shape.input.shape.size() > 4 ||
      shape.channels * term_bytes_ % kTileBytes != 0) {
    return;
  }
  if (shape.taps() > 1) {
    shift_if_it_pays();
    return;
  }
  const auto& [y, x] = std::tie(shape.y, shape.x);
  const auto is_plain = [](const ConvShape::Axis& axis) {
    return axis.stride == 1 && axis.pad == 0 && axis.input == axis.output;
  };
  reads_in_place_ = binding.group.operand_type != DType::I8 && is_plain(y) && is_plain(x) &&
                    (y.input == 1 || y.pitch == x.input * x.pitch) &&
                    (shape.batch == 1 || shape.input.strides[0] == y.input * x.input * x.pitch) &&
                    x.pitch > 0 && x.pitch * term_bytes_ % kTileBytes == 0 &&
                    input_.offset % kTileBytes == 0;
}

void Gatherer::shift_if_it_pays() {
  const auto& [y, x] = std::tie(shape_.y, shape_.x);
  if (y.dilation > 1 || x.dilation > 1 || y.stride > y.kernel || x.stride > x.kernel ||
      y.stride * x.stride * 2 > shape_.taps()) {
    return;
  }
  const int64_t line_rows = x.output + (x.kernel - 1) / x.stride;
  const int64_t image_lines = y.output + (y.kernel - 1) / y.stride;
  const int64_t rows = ((shape_.batch - 1) * image_lines + y.output - 1) * line_rows + x.output;
  // The rows without a pixel are multiplied too.
  if (5 * round_up(rows, kTileRows) > 6 * round_up(rows_, kTileRows)) return;
  line_rows_ = line_rows;
  image_lines_ = image_lines;
  rows_ = rows;
  phases_ = y.stride * x.stride;
  row_bytes_ = (shape_.channels * term_bytes_ / kTileBytes | 1) * kTileBytes;
  taps_at_once_ = 1;
}

int64_t Gatherer::halo() const {
  if (!is_shifted()) return 0;
  return (image_lines_ - shape_.y.output) * line_rows_ + line_rows_ - shape_.x.output;
}

int64_t Gatherer::bytes_for(int64_t rows) const { return (rows + halo()) * bytes_a_row(); }

int64_t Gatherer::pixels_before(int64_t row) const {
  if (!is_shifted()) return row;
  const auto& [y, x] = std::tie(shape_.y, shape_.x);
  const int64_t image = row / line_rows_ / image_lines_;
  const int64_t line = row / line_rows_ % image_lines_;
  if (line >= y.output) return (image + 1) * y.output * x.output;
  return (image * y.output + line) * x.output + std::min(row % line_rows_, x.output);
}

std::vector<int64_t> Gatherer::tile_offsets(int64_t most_rows) const {
  const auto& [y, x] = std::tie(shape_.y, shape_.x);
  std::vector<int64_t> offsets;
  for (int64_t tap = 0; is_shifted() && tap < shape_.taps(); ++tap) {
    const int64_t down = tap / x.kernel;
    const int64_t across = tap % x.kernel;
    const int64_t phase = down % y.stride * x.stride + across % x.stride;
    const int64_t row =
        phase * (most_rows + halo()) + down / y.stride * line_rows_ + across / x.stride;
    for (int64_t byte = 0; byte < shape_.channels * term_bytes_; byte += kTileBytes) {
      offsets.push_back(row * row_bytes_ + byte);
    }
  }
  return offsets;
}

void Gatherer::provide(const Frame& frame, int64_t group, int64_t row, int64_t rows,
                       int64_t most_rows, std::byte* to, Product& product) const {
  // A tile reads all its rows, which the last ones of the input may not fill.
  if (reads_in_place_ && row + round_up(rows, kTileRows) <= rows_) {
    product.a_bytes = shape_.x.pitch * term_bytes_;
    product.a = input_.data(frame) + row * product.a_bytes;
    return;
  }
  product.a = to;
  product.a_bytes = row_bytes_;
  if (!is_shifted()) return gather(frame, group, row, rows, to);
  for (int64_t phase = 0; phase < phases_; ++phase, to += (most_rows + halo()) * row_bytes_) {
    copy_phase(frame, phase, row, rows + halo(), to);
  }
}

std::span<const std::byte> Gatherer::fresh_input(const Frame& frame, int64_t row,
                                                 int64_t rows) const {
  const auto& [y, x] = std::tie(shape_.y, shape_.x);
  if (row >= rows_ || shape_.groups > 1 || shape_.z.input > 1 || x.pitch != shape_.channels ||
      y.kernel < y.stride) {
    return {};
  }
  const int64_t pixel = pixels_before(row);
  const int64_t line = pixel / x.output;
  const int64_t pixel_elements = y.stride * x.stride * x.pitch;
  const int64_t offset = line / y.output * shape_.input.strides[0] +
                         (y.source(line % y.output, y.kernel - 1) - y.stride + 1) * y.pitch +
                         pixel % x.output * pixel_elements;
  return {input_.data(frame) + offset * input_.element_bytes,
          static_cast<size_t>(rows * pixel_elements * input_.element_bytes)};
}

void Gatherer::copy_phase(const Frame& frame, int64_t phase, int64_t row, int64_t rows,
                          std::byte* to) const {
  const auto& [y, x] = std::tie(shape_.y, shape_.x);
  for (int64_t done = 0, count = 0; done < rows; done += count, to += count * row_bytes_) {
    const int64_t first = (row + done) % line_rows_;
    const int64_t line = (row + done) / line_rows_;
    const int64_t from_y = y.source(line % image_lines_, phase / x.stride);
    count = std::min(rows - done, line_rows_ - first);
    if (y.holds(from_y)) {
      gather_line(frame, line / image_lines_ * shape_.input.strides[0] + from_y * y.pitch,
                  x.source(first, phase % x.stride), count, to);
    } else {
      fill(to, count, shape_.channels);
    }
  }
}

void Gatherer::gather(const Frame& frame, int64_t group, int64_t row, int64_t rows,
                      std::byte* to) const {
  const auto& [z, y, x] = std::tie(shape_.z, shape_.y, shape_.x);
  const int64_t tap_bytes = shape_.channels * term_bytes_;
  for (int64_t done = 0, count = 0; done < rows; done += count) {
    const int64_t first = (row + done) % x.output;
    const int64_t line = (row + done) / x.output;
    const int64_t plane = line / y.output;
    const int64_t image = plane / z.output * shape_.input.strides[0] + group * shape_.channels;
    count = std::min(rows - done, x.output - first);
    std::byte* out = to + done * row_bytes_;
    for (int64_t tap_z = 0; tap_z < z.kernel; ++tap_z) {
      for (int64_t tap_y = 0; tap_y < y.kernel; ++tap_y) {
        const int64_t from_z = z.source(plane % z.output, tap_z);
        const int64_t from_y = y.source(line % y.output, tap_y);
        const int64_t start = image + from_z * z.pitch + from_y * y.pitch;
        for (int64_t tap = 0; tap < x.kernel;
             tap += taps_at_once_, out += taps_at_once_ * tap_bytes) {
          if (z.holds(from_z) && y.holds(from_y)) {
            gather_line(frame, start, x.source(first, tap), count, out);
          } else {
            fill(out, count, taps_at_once_ * shape_.channels);
          }
        }
      }
    }
  }
  if (excess_ > 0) fill(to + depth_ * term_bytes_, rows, excess_);
}

void Gatherer::fill(std::byte* to, int64_t rows, int64_t length) const {
  convert_({zeros_.data(), 0, to, row_bytes_, rows, length, zeros_.data() + zeros_.size()});
}

void Gatherer::copy(const Frame& frame, int64_t offset, std::byte* to, int64_t rows,
                    int64_t taps) const {
  const int64_t size = input_.element_bytes;
  convert_({input_.data(frame) + offset * size, shape_.x.stride * shape_.x.pitch * size, to,
            row_bytes_, rows, taps * shape_.channels, input_.end(frame)});
}

void Gatherer::gather_line(const Frame& frame, int64_t line, int64_t source, int64_t count,
                           std::byte* to) const {
  const ConvShape::Axis& x = shape_.x;
  const auto gather_pixel = [&](int64_t pixel) {
    const int64_t left = source + pixel * x.stride;
    const int64_t tap_bytes = shape_.channels * term_bytes_;
    std::byte* out = to + pixel * row_bytes_;
    const int64_t before = std::clamp<int64_t>(divide_up(-left, x.dilation), 0, taps_at_once_);
    const int64_t inside = std::clamp(divide_up(x.input - left, x.dilation), before, taps_at_once_);
    if (before > 0) fill(out, 1, before * shape_.channels);
    if (inside > before)
      copy(frame, line + (left + before * x.dilation) * x.pitch, out + before * tap_bytes, 1,
           inside - before);
    if (inside < taps_at_once_)
      fill(out + inside * tap_bytes, 1, (taps_at_once_ - inside) * shape_.channels);
  };
  const int64_t reach = (taps_at_once_ - 1) * x.dilation;
  int64_t begin = 0;
  int64_t end = count;
  while (begin < end && source + begin * x.stride < 0) gather_pixel(begin++);
  while (begin < end && source + (end - 1) * x.stride + reach >= x.input) gather_pixel(--end);
  if (begin == end) return;
  copy(frame, line + (source + begin * x.stride) * x.pitch, to + begin * row_bytes_, end - begin,
       taps_at_once_);
}

}  // namespace ingot::cpu::narrow

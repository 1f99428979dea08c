// A task gathers its rows once, in the multiplier's type, and then goes along the columns.

#include <fmt/format.h>

#include "cpu/narrow/blocks.h"
#include "cpu/narrow/finisher.h"

namespace ingot::cpu::narrow {
namespace {

/// A convolution's input as a matrix with a row for each output pixel.
class Gatherer {
 public:
  Gatherer(const Binding& binding, const ConvShape& shape, const Weights& weights)
      : shape_(shape),
        input_(binding, shape),
        term_bytes_(4 / weights.multiplier->terms()),
        depth_(shape.taps() * shape.channels),
        // Only a float's excess terms matter, since zero weights do not cancel a NaN.
        excess_(is_float(binding.group.operand_type) ? 2 * weights.steps - depth_ : 0),
        row_bytes_(spaced_row((weights.multiplier->prepare ? 8 : 4) * weights.steps)),
        taps_at_once_(shape.x.dilation * shape.x.pitch == shape.channels ? shape.x.kernel : 1),
        convert_(
            find_conversion(binding.group.operand_type, term_bytes_ == 1 ? DType::U8 : DType::I16)),
        zeros_(std::max(taps_at_once_ * shape.channels, excess_) * input_.element_bytes +
               kOverrun) {}

  int64_t row_bytes() const { return row_bytes_; }

  void gather(const Frame& frame, int64_t group, int64_t row, int64_t rows, std::byte* to) const {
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

 private:
  void fill(std::byte* to, int64_t rows, int64_t length) const {
    convert_({zeros_.data(), 0, to, row_bytes_, rows, length, zeros_.data() + zeros_.size()});
  }

  void copy(const Frame& frame, int64_t offset, std::byte* to, int64_t rows, int64_t taps) const {
    const int64_t size = input_.element_bytes;
    convert_({input_.data(frame) + offset * size, shape_.x.stride * shape_.x.pitch * size, to,
              row_bytes_, rows, taps * shape_.channels, input_.end(frame)});
  }

  /// Some taps of neighbouring pixels, of which the first reads the line from `source` on.
  void gather_line(const Frame& frame, int64_t line, int64_t source, int64_t count,
                   std::byte* to) const {
    const ConvShape::Axis& x = shape_.x;
    const auto gather_pixel = [&](int64_t pixel) {
      const int64_t left = source + pixel * x.stride;
      const int64_t tap_bytes = shape_.channels * term_bytes_;
      std::byte* out = to + pixel * row_bytes_;
      for (int64_t tap = 0; tap < taps_at_once_; ++tap, out += tap_bytes) {
        const int64_t from = left + tap * x.dilation;
        if (x.holds(from)) {
          copy(frame, line + from * x.pitch, out, 1, 1);
        } else {
          fill(out, 1, shape_.channels);
        }
      }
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

  ConvShape shape_;
  Input input_;
  int64_t term_bytes_;
  int64_t depth_;
  int64_t excess_;
  int64_t row_bytes_;
  int64_t taps_at_once_;
  ConvertFunction convert_;
  std::vector<std::byte> zeros_;
};

Work work_of(const ConvShape& shape, const Weights& weights) {
  constexpr int64_t kBytesInFirstCache = 20 << 10;
  constexpr int64_t kBytesInCache = 256 << 10;
  constexpr int64_t kMostRows = 384;
  const Multiplier& multiplier = *weights.multiplier;
  const int64_t row_bytes = 4 * weights.steps;
  const bool weights_stay = shape.filters * weights.column_bytes() <= kBytesInCache;
  // Weights that must be fetched again for each task call for tall ones.
  // The cores with wider vectors have larger caches, and those with tiles the largest.
  const int64_t second = kBytesInCache * multiplier.lanes / 8 * (multiplier.begin ? 2 : 1);
  const int64_t budget = weights_stay ? kBytesInFirstCache : second;
  const int64_t strips = budget / (row_bytes + kOverrun) / multiplier.block_rows;
  return {.count = shape.groups,
          .rows = shape.pixels(),
          .columns = shape.filters,
          .most_rows = std::clamp(strips * multiplier.block_rows, multiplier.block_rows, kMostRows),
          .row_unit = multiplier.row_unit,
          .column_unit = multiplier.panel_width,
          .each_result = static_cast<double>(weights.steps * multiplier.terms()) /
                             multiplier.products_per_cycle +
                         4 / static_cast<double>(multiplier.lanes),
          .each_row = 4 + static_cast<double>(row_bytes) / (shape.taps() > 1 ? 16 : 8),
          .each_column = static_cast<double>(weights.column_bytes()) / (multiplier.begin ? 5 : 8),
          .weights_stay = weights_stay};
}

class GemmStep final : public Step {
 public:
  GemmStep(const Binding& binding, const ConvShape& shape, const Weights& weights)
      : weights_(weights),
        multiplier_(*weights.multiplier),
        dtype_(binding.group.operand_type),
        filters_(shape.filters),
        gatherer_(binding, shape, weights),
        blocks_(binding, work_of(shape, weights)),
        finisher_(binding, blocks_.rows(), std::min(kBlockColumns, filters_), scratch_),
        a_(scratch_.take<std::byte>(blocks_.rows() * gatherer_.row_bytes())),
        sums_(scratch_.take<int32_t>(multiplier_.block_rows * kBlockColumns)),
        note_bytes_(multiplier_.prepare ? spaced_row(multiplier_.note_bytes(weights.steps)) : 0),
        notes_(scratch_.take<std::byte>(divide_up(blocks_.rows(), multiplier_.block_rows) *
                                        note_bytes_)) {}

  void run(Frame& frame) const override {
    blocks_.run(frame, multiplier_, [&](const Blocks::Task& task, std::byte* scratch) {
      run_task(frame, task, scratch);
    });
  }

  std::string name() const override {
    return fmt::format("{} {} gemm {}x{}, {}", name_of(dtype_), multiplier_.name, blocks_.rows(),
                       blocks_.columns(), finisher_.name());
  }

 private:
  void run_task(Frame& frame, const Blocks::Task& task, std::byte* scratch) const {
    auto* a = piece_at<std::byte>(scratch, a_);
    gatherer_.gather(frame, task.product, task.row, task.rows, a);
    const Finisher::Rows finisher(finisher_, frame, scratch, task.row, task.rows);
    const int64_t column_bytes = weights_.column_bytes();
    const int64_t strips = divide_up(task.rows, multiplier_.block_rows);
    Product product{.steps = weights_.steps,
                    .a_bytes = gatherer_.row_bytes(),
                    .starts_at_zero = dtype_ != DType::I8,
                    .has_small_weights = weights_.are_small,
                    .sums = piece_at<int32_t>(scratch, sums_),
                    .sums_stride = kBlockColumns};
    const auto choose_rows = [&](int64_t strip) {
      const int64_t row = strip * multiplier_.block_rows;
      product.rows = std::min(multiplier_.block_rows, task.rows - row);
      product.a = a + row * product.a_bytes;
      product.notes = scratch + notes_ + strip * note_bytes_;
      return row;
    };
    product.columns = task.columns;
    for (int64_t strip = 0; strip < strips && multiplier_.prepare; ++strip) {
      const int64_t row = choose_rows(strip);
      multiplier_.prepare(a + row * product.a_bytes, product,
                          scratch + notes_ + strip * note_bytes_);
    }
    for (int64_t done = 0; done < task.columns; done += kBlockColumns) {
      const int64_t packed = task.product * weights_.padded(filters_) + task.column + done;
      const int64_t column = task.product * filters_ + task.column + done;
      product.columns = std::min(kBlockColumns, task.columns - done);
      product.b = weights_.data.get() + packed * column_bytes;
      product.starts = &weights_.starts[packed];
      product.weight_sums = &weights_.sums[packed];
      product.upcoming = product.b + product.columns * column_bytes;
      const int64_t next_columns = std::min(kBlockColumns, task.columns - done - product.columns);
      product.upcoming_bytes = next_columns * column_bytes / strips;
      for (int64_t strip = 0; strip < strips; ++strip) {
        const int64_t row = choose_rows(strip);
        finisher.prefetch(row, product.rows, column, product.columns);
        multiplier_.multiply(product);
        finisher.finish(product.sums, kBlockColumns, row, product.rows, column, product.columns);
        product.upcoming += product.upcoming_bytes;
      }
    }
  }

  const Weights& weights_;
  const Multiplier& multiplier_;
  DType dtype_;
  int64_t filters_;
  Gatherer gatherer_;
  Blocks blocks_;
  Finisher finisher_;
  size_t a_;
  size_t sums_;
  int64_t note_bytes_;
  size_t notes_;
};

}  // namespace

std::unique_ptr<Step> make_gemm_step(const Binding& binding, const Weights& weights) {
  return std::make_unique<GemmStep>(binding, shape_of(binding), weights);
}

}  // namespace ingot::cpu::narrow

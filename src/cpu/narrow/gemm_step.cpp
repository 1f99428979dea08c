// A task gathers its rows once, in the multiplier's type, and then goes along the columns.

#include <fmt/format.h>

#include "cpu/narrow/blocks.h"
#include "cpu/narrow/finisher.h"
#include "cpu/narrow/gatherer.h"

namespace ingot::cpu::narrow {
namespace {

constexpr int64_t kBytesInCache = 256 << 10;

Work work_of(const ConvShape& shape, const Weights& weights, const Gatherer& gatherer) {
  constexpr int64_t kBytesInFirstCache = 20 << 10;
  constexpr int64_t kMostRows = 384;
  const Multiplier& multiplier = *weights.multiplier;
  const int64_t row_bytes = gatherer.is_shifted() ? gatherer.bytes_a_row() : 4 * weights.steps;
  const bool weights_stay = shape.filters * weights.column_bytes() <= kBytesInCache;
  // Weights that must be fetched again for each task call for tall ones.
  // The cores with wider vectors have larger caches, and those with tiles the largest.
  const int64_t second = kBytesInCache * multiplier.lanes / 8 * (multiplier.has_tiles() ? 2 : 1);
  const int64_t budget =
      !weights_stay ? second : (gatherer.is_shifted() ? kBytesInCache : kBytesInFirstCache);
  const int64_t strips = budget / (row_bytes + kOverrun) / multiplier.block_rows;
  return {
      .count = shape.groups,
      .rows = gatherer.rows(),
      .columns = shape.filters,
      .most_rows = std::clamp(strips * multiplier.block_rows, multiplier.block_rows, kMostRows),
      .row_unit = multiplier.row_unit,
      .column_unit = multiplier.panel_width,
      .each_result =
          static_cast<double>(weights.steps * multiplier.terms()) / multiplier.products_per_cycle +
          4 / static_cast<double>(multiplier.lanes),
      .each_row = 4 + static_cast<double>(row_bytes) / (shape.taps() > 1 ? 16 : 8),
      .each_column = static_cast<double>(weights.column_bytes()) / (multiplier.has_tiles() ? 5 : 8),
      .weights_stay = weights_stay};
}

/// Sums that are still to be finished. While tiles multiply the next block the vector units are
/// idle, and do that a few rows at a time.
class Backlog {
 public:
  Backlog(const Gatherer& gatherer, const Finisher::Rows& finisher, int64_t first_pixel)
      : gatherer_(gatherer), finisher_(finisher), first_pixel_(first_pixel) {}

  /// Finishes what it had, and takes a product's sums.
  void replace(const Product& product, int64_t row, int64_t column) {
    constexpr int64_t kTileSide = 16;
    finish(rows_);
    sums_ = product.sums;
    row_ = row;
    rows_ = product.rows;
    column_ = column;
    columns_ = product.columns;
    const int64_t calls = divide_up(columns_, 2 * kTileSide) * divide_up(product.steps, kTileSide);
    rows_at_once_ = round_up(divide_up(rows_, calls), kStripRows);
    calls_between_ = calls / divide_up(rows_, rows_at_once_);
    calls_left_ = 0;
  }

  void finish_all() { finish(rows_); }

  static void advance(void* backlog) {
    Backlog& self = *static_cast<Backlog*>(backlog);
    if (--self.calls_left_ > 0) return;
    self.calls_left_ = self.calls_between_;
    self.finish(std::min(self.rows_, self.rows_at_once_));
  }

 private:
  void finish(int64_t rows) {
    if (rows == 0) return;
    gatherer_.for_each_run(row_, rows, [&](int64_t row, int64_t pixel, int64_t count) {
      finisher_.finish(sums_ + (row - row_) * kBlockColumns, kBlockColumns, pixel - first_pixel_,
                       count, column_, columns_);
    });
    sums_ += rows * kBlockColumns;
    row_ += rows;
    rows_ -= rows;
  }

  const Gatherer& gatherer_;
  const Finisher::Rows& finisher_;
  int64_t first_pixel_;
  int32_t* sums_ = nullptr;
  int64_t row_ = 0;
  int64_t rows_ = 0;
  int64_t column_ = 0;
  int64_t columns_ = 0;
  int64_t rows_at_once_ = 0;
  int64_t calls_between_ = 0;
  int64_t calls_left_ = 0;
};

class GemmStep final : public Step {
 public:
  GemmStep(const Binding& binding, const ConvShape& shape, const Weights& weights)
      : weights_(weights),
        multiplier_(*weights.multiplier),
        dtype_(binding.group.operand_type),
        filters_(shape.filters),
        gatherer_(binding, shape, weights),
        blocks_(binding, work_of(shape, weights, gatherer_)),
        finisher_(binding, blocks_.rows(), std::min(kBlockColumns, filters_), scratch_),
        tile_offsets_(gatherer_.tile_offsets(blocks_.rows())),
        a_(scratch_.take<std::byte>(gatherer_.bytes_for(blocks_.rows()))),
        sums_(scratch_.take<int32_t>((2 * multiplier_.block_rows + kStripRows) * kBlockColumns)),
        note_bytes_(multiplier_.prepare ? spaced_row(multiplier_.note_bytes(weights.steps)) : 0),
        notes_(scratch_.take<std::byte>(divide_up(blocks_.rows(), multiplier_.block_rows) *
                                        note_bytes_)) {}

  void run(Frame& frame) const override {
    blocks_.run(frame, multiplier_, [&](const Blocks::Task& task, std::byte* scratch) {
      run_task(frame, task, scratch);
    });
  }

  std::string name() const override {
    return fmt::format("{} {} {}gemm {}x{}, {}", name_of(dtype_), multiplier_.name,
                       gatherer_.is_shifted() ? "shifted " : "", blocks_.rows(), blocks_.columns(),
                       finisher_.name());
  }

 private:
  void run_task(Frame& frame, const Blocks::Task& task, std::byte* scratch) const {
    const int64_t first_pixel = gatherer_.pixels_before(task.row);
    const int64_t pixels = gatherer_.pixels_before(task.row + task.rows) - first_pixel;
    if (pixels == 0) return;
    auto* copy = piece_at<std::byte>(scratch, a_);
    Product product{.steps = weights_.steps,
                    .a_offsets = tile_offsets_.empty() ? nullptr : tile_offsets_.data(),
                    .starts_at_zero = dtype_ != DType::I8,
                    .has_small_weights = weights_.are_small,
                    .sums_stride = kBlockColumns};
    gatherer_.provide(frame, task.product, task.row, task.rows, blocks_.rows(), copy, product);
    const Finisher::Rows finisher(finisher_, frame, scratch, first_pixel, pixels);
    Backlog backlog(gatherer_, finisher, first_pixel);
    const bool overlaps = multiplier_.has_tiles() && !finisher_.has_program();
    if (overlaps) product.meanwhile = {Backlog::advance, &backlog};

    const std::byte* a = product.a;
    const int64_t strips = divide_up(task.rows, multiplier_.block_rows);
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
      multiplier_.prepare(copy + row * product.a_bytes, product,
                          scratch + notes_ + strip * note_bytes_);
    }
    int64_t turn = 0;
    for (int64_t done = 0; done < task.columns; done += kBlockColumns) {
      const int64_t column = task.product * filters_ + task.column + done;
      choose_columns(frame, task, done, product);
      product.upcoming_bytes /= strips;
      for (int64_t strip = 0; strip < strips; ++strip, turn ^= overlaps) {
        const int64_t row = choose_rows(strip);
        if (!overlaps && !gatherer_.is_shifted())
          finisher.prefetch(row, product.rows, column, product.columns);
        product.sums =
            piece_at<int32_t>(scratch, sums_) + turn * multiplier_.block_rows * kBlockColumns;
        multiplier_.multiply(product);
        backlog.replace(product, task.row + row, column);
        if (!overlaps) backlog.finish_all();
        product.upcoming += product.upcoming_bytes;
      }
    }
    backlog.finish_all();
  }

  /// Sets the weights for a task's columns from `done` on, and what to fetch during all their rows.
  void choose_columns(const Frame& frame, const Blocks::Task& task, int64_t done,
                      Product& product) const {
    const int64_t column_bytes = weights_.column_bytes();
    const int64_t packed = task.product * weights_.padded(filters_) + task.column + done;
    product.columns = std::min(kBlockColumns, task.columns - done);
    product.b = weights_.data.get() + packed * column_bytes;
    product.starts = &weights_.starts[packed];
    product.weight_sums = &weights_.sums[packed];
    product.upcoming = product.b + product.columns * column_bytes;
    product.upcoming_bytes =
        std::min(kBlockColumns, task.columns - done - product.columns) * column_bytes;
    if (!multiplier_.has_tiles() || filters_ * column_bytes > kBytesInCache) return;
    const std::span input = gatherer_.fresh_input(frame, task.row + task.rows, task.rows);
    if (input.empty()) return;
    product.upcoming_bytes = std::ssize(input) / divide_up(task.columns, kBlockColumns);
    product.upcoming = input.data() + done / kBlockColumns * product.upcoming_bytes;
  }

  const Weights& weights_;
  const Multiplier& multiplier_;
  DType dtype_;
  int64_t filters_;
  Gatherer gatherer_;
  Blocks blocks_;
  Finisher finisher_;
  std::vector<int64_t> tile_offsets_;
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

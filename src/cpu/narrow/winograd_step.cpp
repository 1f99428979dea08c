// A task transforms its tiles once, and then multiplies and transforms back a block of columns at a
// time.

#include <fmt/format.h>

#include <utility>

#include "cpu/narrow/blocks.h"
#include "cpu/narrow/finisher.h"

namespace ingot::cpu::narrow {
namespace {

constexpr int64_t kMostPoints = 36;
constexpr int64_t kMostOutputs = 16;
/// Tiles that are finished at once.
constexpr int64_t kTilesAtOnce = 4;

Work work_of(const ConvShape& shape, const Weights& weights) {
  constexpr int64_t kBytesInCache = 320 << 10;
  const IntegerWinograd& scheme = *weights.winograd;
  const Multiplier& multiplier = *weights.multiplier;
  const int64_t points = scheme.points * scheme.points;
  const int64_t tile_bytes =
      points * (4 * weights.steps + 4 * std::min(kBlockColumns, shape.filters));
  const auto each = static_cast<double>(points);
  const auto lanes = static_cast<double>(multiplier.lanes);
  return {
      .count = 1,
      .rows = shape.batch * winograd_tiles(shape.y, scheme) * winograd_tiles(shape.x, scheme),
      .columns = shape.filters,
      .most_rows = std::clamp<int64_t>(kBytesInCache / tile_bytes / 6 * 6, 18, 48),
      .row_unit = multiplier.row_unit,
      .column_unit = kBlockColumns,
      .each_result =
          each * (static_cast<double>(shape.channels) / multiplier.products_per_cycle + 4 / lanes),
      .each_row = each * static_cast<double>(shape.channels) / lanes,
      .each_column = each * static_cast<double>(weights.column_bytes()) / 8,
      .weights_stay = false};
}

class WinogradStep final : public Step {
 public:
  WinogradStep(const Binding& binding, const Weights& weights)
      : shape_(shape_of(binding)),
        input_(binding, shape_),
        weights_(weights),
        scheme_(*weights.winograd),
        dtype_(binding.group.operand_type),
        outputs_(scheme_.outputs * scheme_.outputs),
        points_(scheme_.points * scheme_.points),
        blocks_(binding, work_of(shape_, weights)),
        block_columns_(weights.padded(std::min(kBlockColumns, shape_.filters))),
        finisher_(binding, blocks_.rows() * outputs_, block_columns_, scratch_),
        tile_bytes_(4 * round_up(weights.steps, 16)),
        a_stride_(spaced_row(blocks_.rows() * tile_bytes_)),
        sums_stride_(spaced_row(blocks_.rows() * block_columns_ * 4) / 4),
        zeros_(shape_.channels),
        a_(scratch_.take<std::byte>(points_ * a_stride_)),
        sums_(scratch_.take<int32_t>(points_ * sums_stride_)),
        results_(
            scratch_.take<int32_t>((kTilesAtOnce * outputs_ + kStripRows + 1) * block_columns_)),
        pixels_(scratch_.take<int64_t>(blocks_.rows() * outputs_)),
        extents_(scratch_.take<Extent>(blocks_.rows())) {}

  void run(Frame& frame) const override {
    blocks_.run(frame, *weights_.multiplier, [&](const Blocks::Task& task, std::byte* scratch) {
      const int64_t pixels = transform_inputs(frame, task, scratch);
      if (pixels == 0) return;
      const Finisher::Rows finisher(finisher_, frame, scratch, 0, pixels,
                                    piece_at<int64_t>(scratch, pixels_));
      for (int64_t done = 0; done < task.columns; done += kBlockColumns) {
        const int64_t columns = std::min(kBlockColumns, task.columns - done);
        multiply(task.rows, task.column + done, columns, scratch);
        transform_outputs(finisher, task.rows, task.column + done, columns, scratch);
      }
    });
  }

  std::string name() const override {
    return fmt::format("{} winograd{} {}x{}, {}", name_of(dtype_), scheme_.outputs, blocks_.rows(),
                       blocks_.columns(), finisher_.name());
  }

 private:
  /// How much of a tile lies within the result.
  struct Extent {
    int64_t lines;
    int64_t width;
  };

  /// With dilation, a tile's pixels lie that far apart.
  int64_t start_of(const ConvShape::Axis& axis, int64_t tile) const {
    return tile / axis.dilation * axis.dilation * scheme_.outputs + tile % axis.dilation;
  }

  int64_t inside(const ConvShape::Axis& axis, int64_t start) const {
    return std::clamp<int64_t>(divide_up(axis.output - start, axis.dilation), 0, scheme_.outputs);
  }

  /// Also lists the tiles' pixels, and gives their number.
  int64_t transform_inputs(const Frame& frame, const Blocks::Task& task, std::byte* scratch) const {
    const auto& [y, x] = std::tie(shape_.y, shape_.x);
    const int64_t across = winograd_tiles(x, scheme_);
    const int64_t down = winograd_tiles(y, scheme_);
    const auto* data = reinterpret_cast<const uint8_t*>(input_.data(frame));
    auto* pixels = piece_at<int64_t>(scratch, pixels_);
    int64_t count = 0;
    for (int64_t i = 0; i < task.rows; ++i) {
      const int64_t tile = task.row + i;
      const int64_t image = tile / across / down;
      const int64_t top = start_of(y, tile / across % down);
      const int64_t left = start_of(x, tile % across);
      std::array<const uint8_t*, kMostPoints> sources;
      for (int64_t r = 0; r < scheme_.points; ++r) {
        const int64_t line = image * shape_.input.strides[0] + y.source(top, r) * y.pitch;
        for (int64_t c = 0; c < scheme_.points; ++c) {
          const bool is_inside = y.holds(y.source(top, r)) && x.holds(x.source(left, c));
          sources[r * scheme_.points + c] =
              is_inside ? data + line + x.source(left, c) * x.pitch : zeros_.data();
        }
      }
      scheme_.input(sources.data(), dtype_ == DType::I8,
                    piece_at<int16_t>(scratch, a_ + i * tile_bytes_), a_stride_ / 2,
                    shape_.channels);
      const Extent extent =
          piece_at<Extent>(scratch, extents_)[i] = {inside(y, top), inside(x, left)};
      for (int64_t r = 0; r < extent.lines; ++r) {
        const int64_t line = image * y.output + top + r * y.dilation;
        for (int64_t c = 0; c < extent.width; ++c) {
          pixels[count++] = line * x.output + left + c * x.dilation;
        }
      }
    }
    return count;
  }

  void multiply(int64_t tiles, int64_t column, int64_t columns, std::byte* scratch) const {
    const int64_t point_bytes = weights_.padded(columns) * weights_.column_bytes();
    Product product{.rows = tiles,
                    .columns = columns,
                    .steps = weights_.steps,
                    .a = piece_at<std::byte>(scratch, a_),
                    .a_bytes = tile_bytes_,
                    .b = weights_.data.get() + column * points_ * weights_.column_bytes(),
                    .starts = weights_.starts.data(),
                    .sums = piece_at<int32_t>(scratch, sums_),
                    .sums_stride = block_columns_,
                    .upcoming_bytes = point_bytes};
    for (int64_t point = 0; point < points_; ++point) {
      product.upcoming = product.b + point_bytes;
      weights_.multiplier->multiply(product);
      product.a += a_stride_;
      product.b += point_bytes;
      product.sums += sums_stride_;
    }
  }

  void transform_outputs(const Finisher::Rows& finisher, int64_t tiles, int64_t column,
                         int64_t columns, std::byte* scratch) const {
    auto* discarded = piece_at<int32_t>(scratch, results_);
    int32_t* results = discarded + block_columns_;
    int64_t row = 0;
    int64_t rows = 0;
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const Extent extent = piece_at<Extent>(scratch, extents_)[tile];
      std::array<int32_t*, kMostOutputs> targets;
      for (int64_t r = 0; r < scheme_.outputs; ++r) {
        for (int64_t c = 0; c < scheme_.outputs; ++c) {
          targets[r * scheme_.outputs + c] =
              r < extent.lines && c < extent.width ? results + rows++ * block_columns_ : discarded;
        }
      }
      scheme_.output(piece_at<int32_t>(scratch, sums_) + tile * block_columns_, sums_stride_,
                     targets.data(), columns);
      if ((tile + 1) % kTilesAtOnce != 0 && tile + 1 < tiles) continue;
      finisher.finish(results, block_columns_, row, rows, column, columns);
      row += std::exchange(rows, 0);
    }
  }

  ConvShape shape_;
  Input input_;
  const Weights& weights_;
  const IntegerWinograd& scheme_;
  DType dtype_;
  int64_t outputs_;
  int64_t points_;
  Blocks blocks_;
  int64_t block_columns_;
  Finisher finisher_;
  int64_t tile_bytes_;
  // From point to point, in bytes and in sums.
  int64_t a_stride_;
  int64_t sums_stride_;
  std::vector<uint8_t> zeros_;
  size_t a_;
  size_t sums_;
  size_t results_;
  size_t pixels_;
  size_t extents_;
};

}  // namespace

std::unique_ptr<Step> make_winograd_step(const Binding& binding, const Weights& weights) {
  return std::make_unique<WinogradStep>(binding, weights);
}

}  // namespace ingot::cpu::narrow

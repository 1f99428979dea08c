#include <fmt/format.h>

#include "cpu/conv_shape.h"
#include "cpu/epilogue.h"
#include "cpu/plain_conv.h"
#include "cpu/steps.h"

namespace ingot::cpu {
namespace {

constexpr int64_t kMostPoints = 9;  // Along an axis.

/// The first output position of each tile along an axis. A dilated convolution is as many plain
/// ones, interleaved, so the positions of one tile are a dilation apart.
std::vector<int64_t> tile_starts(const ConvShape::Axis& axis, int64_t side) {
  std::vector<int64_t> starts;
  for (int64_t base = 0; base < axis.output; base += side * axis.dilation) {
    for (int64_t at = base; at < std::min(base + axis.dilation, axis.output); ++at) {
      starts.push_back(at);
    }
  }
  return starts;
}

/// The binary exponents of the input's tiles. A tile's rounding errors, and its infinities, reach
/// all its outputs, which is harmless only if no input dwarfs the others.
class Magnitudes {
 public:
  void add(int exponent) {
    if (exponent == 0) return;
    lowest_ = std::min(lowest_, exponent);
    highest_ = std::max(highest_, exponent);
    sum_ += exponent;
    ++count_;
  }

  void add(const Magnitudes& other) {
    lowest_ = std::min(lowest_, other.lowest_);
    highest_ = std::max(highest_, other.highest_);
    sum_ += other.sum_;
    count_ += other.count_;
  }

  bool are_alike() const {
    constexpr int kNearOverflow = 127 + 100;
    constexpr int kAboveMean = 11;
    constexpr int kAboveLowest = 22;
    return highest_ < kNearOverflow && (highest_ - kAboveMean) * count_ <= sum_ &&
           highest_ - kAboveLowest <= lowest_;
  }

 private:
  int lowest_ = 255;
  int highest_ = 0;
  int64_t sum_ = 0;
  int64_t count_ = 0;
};

/// A task transforms some tiles of the input, multiplies at each point by the weights of some
/// filters, and transforms the products back, all within its own scratch memory. A block's `outer`
/// is its group. Where tiles are too few for that to keep many threads from all fetching the same
/// weights, they instead do each of the three phases together, and divide the points between them.
class WinogradStep final : public Step {
 public:
  WinogradStep(const Binding& binding, const Weights& weights)
      : shape_(binding, *binding.group.as<plan::Conv>(), weights.merged_groups),
        weights_(weights.data.get()),
        paired_(weights.paired),
        plain_(binding, weights),
        scheme_(*weights.scheme),
        points_(scheme_.points * scheme_.points),
        tops_(tile_starts(shape_.y, scheme_.outputs)),
        lefts_(tile_starts(shape_.x, scheme_.outputs)),
        tiles_(shape_.batch * std::ssize(tops_) * std::ssize(lefts_)) {
    const auto weight_of = [&](int64_t point) { return std::min(point, scheme_.weights - 1); };
    for (int64_t p = 0; p < points_; ++p) {
      products_order_.emplace_back(
          weight_of(p / scheme_.points) * scheme_.weights + weight_of(p % scheme_.points), p);
    }
    std::ranges::sort(products_order_);
    choose_blocks(binding);
    is_phased_ = phases_pay();
    if (is_phased_) {
      block_tiles_ = tiles_;
      block_filters_ = shape_.filters;
      block_channels_ = shape_.channels;
    }
    epilogue_.emplace(binding, block_filters_ + simd_.lanes, scratch_);
    // An odd number of cache lines keeps the points out of one another's cache sets.
    input_stride_ = (divide_up(block_tiles_ * (block_channels_ + simd_.lanes), 16) | 1) * 16;
    product_stride_ = (divide_up(block_tiles_ * (block_filters_ + simd_.lanes), 16) | 1) * 16;
    magnitudes_ = scratch_.take<Magnitudes>(1);
    inputs_ = (is_phased_ ? shared_ : scratch_).take<float>(points_ * input_stride_);
    products_ = (is_phased_ ? shared_ : scratch_).take<float>(points_ * product_stride_);
    if (paired_)
      balanced_ = scratch_.take<float>(block_tiles_ * simd::paired_stride(block_channels_));
  }

  void run(Frame& frame) const override {
    for (int slot = 0; slot < threads_; ++slot) magnitudes_in(frame.scratch_of(slot)) = {};
    is_phased_ ? run_phases(frame) : run_blocks(frame);
    Magnitudes all;
    for (int slot = 0; slot < threads_; ++slot) all.add(magnitudes_in(frame.scratch_of(slot)));
    if (!all.are_alike()) plain_.run(frame);
  }

  std::string name() const override {
    return fmt::format("winograd{} {}x{}x{}{}", scheme_.outputs, block_tiles_, block_filters_,
                       block_channels_, paired_ ? " paired" : (is_phased_ ? " in phases" : ""));
  }

 private:
  struct Corner {
    int64_t image;
    int64_t y;
    int64_t x;
  };

  void run_blocks(Frame& frame) const {
    const int64_t down = divide_up(tiles_, block_tiles_);
    const int64_t across = pieces(shape_.filters, block_filters_);
    // Neighbouring groups share cache lines, so they follow one another.
    parallel_for(down * across * shape_.groups, threads_, [&](int64_t task, int slot) {
      const int64_t place = task / shape_.groups;
      Tile block{.outer = task % shape_.groups,
                 .row = place % down * block_tiles_,
                 .column = place / down * block_filters_};
      block.rows = std::min(block_tiles_, tiles_ - block.row);
      block.columns = piece_from(block.column, shape_.filters, block_filters_);
      std::byte* scratch = frame.scratch_of(slot);
      for (int64_t channel = 0, count = 0; channel < shape_.channels; channel += count) {
        count = piece_from(channel, shape_.channels, block_channels_);
        transform_input(frame, scratch, block, channel, count, piece_at<float>(scratch, inputs_));
        simd::Lookahead lookahead;
        if (count == shape_.channels && shape_.groups == 1) look_ahead(lookahead, frame, block);
        multiply(scratch, block, channel, count, lookahead);
      }
      transform_output(frame, scratch, block, piece_at<float>(scratch, products_));
    });
  }

  /// Compares the floats that a thread has to fetch from beyond its own cache.
  bool phases_pay() const {
    constexpr int64_t kMostDepth = 512;
    if (paired_ || shape_.groups > 1 || shape_.channels > kMostDepth ||
        shape_.filters > kMostDepth || scheme_.weights != scheme_.points) {
      return false;
    }
    const int64_t together =
        shape_.channels * shape_.filters + 2 * tiles_ * (shape_.channels + shape_.filters);
    return threads_ > 2 && 10 * together < 7 * threads_ * shape_.channels *
                                               std::min(block_filters_, shape_.filters);
  }

  void run_phases(Frame& frame) const {
    auto* inputs = piece_at<float>(frame.shared, inputs_);
    auto* products = piece_at<float>(frame.shared, products_);
    const int64_t channels = shape_.channels;
    const int64_t filters = shape_.filters;
    parallel_for(tiles_, threads_, [&](int64_t tile, int slot) {
      transform_input(frame, frame.scratch_of(slot), {.row = tile, .rows = 1}, 0, channels,
                      inputs + tile * channels);
    });
    const int64_t panels = divide_up(filters, simd_.panel_width);
    parallel_for(points_ * panels, threads_, [&](int64_t task) {
      const int64_t point = task / panels;
      const int64_t column = task % panels * simd_.panel_width;
      const int64_t columns = std::min(simd_.panel_width, filters - column);
      const float* panel = weights_ + point * panel_floats(filters, channels) + column * channels;
      simd_.multiply({.rows = tiles_,
                      .columns = columns,
                      .depth = channels,
                      .a = {inputs + point * input_stride_, channels},
                      .b = panel,
                      .panel_depth = channels,
                      .next_b = panel + panel_floats(columns, channels),
                      .c = {products + point * product_stride_ + column, filters}});
    });
    parallel_for(tiles_, threads_, [&](int64_t tile, int slot) {
      transform_output(frame, frame.scratch_of(slot), {.row = tile, .rows = 1, .columns = filters},
                       products + tile * filters);
    });
  }

  Magnitudes& magnitudes_in(std::byte* scratch) const {
    return *piece_at<Magnitudes>(scratch, magnitudes_);
  }

  int64_t patch_rows() const { return paired_ ? simd::kPairedRows : simd::kProductRows; }

  // The transforms need a whole vector, so a shorter remainder joins the piece before it.
  int64_t pieces(int64_t total, int64_t size) const {
    return divide_up(total - simd_.lanes + 1, size);
  }
  int64_t piece_from(int64_t start, int64_t total, int64_t size) const {
    return total - start < size + simd_.lanes ? total - start : size;
  }

  void choose_blocks(const Binding& binding) {
    constexpr int64_t kMostChannels = 256;
    constexpr int64_t kMostFilters = 512;
    const auto cycles_of = [&](int64_t tiles, int64_t filters) {
      const auto lanes = static_cast<double>(simd_.lanes);
      const auto m = static_cast<double>(tiles);
      const auto n = static_cast<double>(filters);
      return static_cast<double>(points_ * shape_.channels) *
             (m * n / (2 * lanes) + m * (paired_ ? 6 : 4) / lanes + n * 0.3);
    };
    threads_ = binding.threads_for(cycles_of(shape_.groups * tiles_, shape_.filters));
    block_channels_ =
        paired_ ? paired_->block_depth() : even_piece(shape_.channels, kMostChannels, 16);
    // The larger the weights, the more tiles it takes to pay for fetching them.
    const int64_t weight_bytes =
        scheme_.weights * scheme_.weights * shape_.channels * shape_.filters * 4;
    const int64_t most_tiles =
        weight_bytes > (16 << 20) ? 96 : (weight_bytes > (1 << 20) ? 48 : 24);
    const int64_t tile_cuts = divide_up(tiles_, most_tiles);
    const int64_t filter_cuts = divide_up(shape_.filters, kMostFilters);
    double least = std::numeric_limits<double>::infinity();
    for (int64_t i = tile_cuts; i < tile_cuts + threads_; ++i) {
      for (int64_t j = filter_cuts; j < filter_cuts + threads_; ++j) {
        const int64_t tiles = std::min(tiles_, round_up(divide_up(tiles_, i), patch_rows()));
        const int64_t filters = round_up(divide_up(shape_.filters, j), simd_.panel_width);
        const int64_t tasks =
            shape_.groups * divide_up(tiles_, tiles) * pieces(shape_.filters, filters);
        const double cycles =
            static_cast<double>(divide_up(tasks, threads_)) * cycles_of(tiles, filters);
        if (cycles < least) {
          least = cycles;
          block_tiles_ = tiles;
          block_filters_ = filters;
        }
      }
    }
  }

  Corner corner_of(int64_t tile) const {
    const int64_t line = tile / std::ssize(lefts_);
    return {line / std::ssize(tops_), tops_[line % std::ssize(tops_)],
            lefts_[tile % std::ssize(lefts_)]};
  }

  void transform_input(const Frame& frame, std::byte* scratch, const Tile& block, int64_t channel,
                       int64_t channels, float* inputs) const {
    const auto& [y, x] = std::tie(shape_.y, shape_.x);
    const float* zeros = PixelEpilogue::zeros();
    const int64_t points = scheme_.points;
    std::array<const float*, kMostPoints * kMostPoints> pixels;
    for (int64_t t = 0; t < block.rows; ++t) {
      const Corner corner = corner_of(block.row + t);
      const float* image = shape_.input.data(frame) + corner.image * shape_.input.strides[0] +
                           block.outer * shape_.channels + channel;
      const int64_t left = x.source(corner.x, 0);
      const int64_t spacing = x.dilation * x.pitch;
      int64_t begin = 0;
      int64_t end = points;
      while (begin < end && !x.holds(x.source(corner.x, begin))) ++begin;
      while (begin < end && !x.holds(x.source(corner.x, end - 1))) --end;
      for (int64_t i = 0; i < points; ++i) {
        const float** line = &pixels[i * points];
        const int64_t from_y = y.source(corner.y, i);
        if (end - begin < points || !y.holds(from_y)) std::fill_n(line, points, zeros);
        if (!y.holds(from_y)) continue;
        const int64_t offset = from_y * y.pitch + left * x.pitch;
        for (int64_t j = begin; j < end; ++j) line[j] = image + (offset + j * spacing);
      }
      const int exponent =
          scheme_.input(pixels.data(), inputs + t * channels, input_stride_, channels);
      if (block.column == 0) magnitudes_in(scratch).add(exponent);
    }
  }

  /// Calls `use(corner, width)` for each line of tiles in a range. The width counts output pixels.
  template <class Use>
  void for_each_line(int64_t begin, int64_t end, const Use& use) const {
    while (begin < end) {
      const Corner corner = corner_of(begin);
      begin = std::min(end, round_up(begin + 1, std::ssize(lefts_)));
      use(corner, std::min(corner_of(begin - 1).x + scheme_.outputs, shape_.x.output) - corner.x);
    }
  }

  /// Adds the block's results and the next block's inputs.
  void look_ahead(simd::Lookahead& lookahead, const Frame& frame, const Tile& block) const {
    const auto& [y, x] = std::tie(shape_.y, shape_.x);
    if (y.dilation > 1 || x.dilation > 1) return;
    const int64_t end = block.row + block.rows;
    for_each_line(block.row, end, [&](const Corner& corner, int64_t width) {
      const int64_t row = (corner.image * y.output + corner.y) * x.output + corner.x;
      epilogue_->blocks().look_ahead(lookahead, frame, {0, row, width, block.column, block.columns},
                                     scheme_.outputs, x.output);
    });
    if (x.pitch <= 2 * shape_.channels && exceeds_cache(shape_.batch * y.input * y.pitch)) {
      for_each_line(
          end, std::min(tiles_, end + block_tiles_), [&](const Corner& corner, int64_t width) {
            const int64_t shared = 3 - y.stride;  // Lines that the tiles above have read.
            lookahead.add(shape_.input.data(frame) + corner.image * shape_.input.strides[0] +
                              y.source(corner.y, shared) * y.pitch + corner.x * x.stride * x.pitch,
                          scheme_.points - shared, width * x.stride * x.pitch, y.pitch);
          });
    }
    lookahead.pace(points_ * divide_up(block.rows, patch_rows()) *
                   divide_up(block.columns, simd_.panel_width));
  }

  void multiply(std::byte* scratch, const Tile& block, int64_t channel, int64_t channels,
                simd::Lookahead& lookahead) const {
    const int64_t matrix_floats = round_up(shape_.filters, simd_.lanes) * shape_.channels;
    simd::Product product{.rows = block.rows,
                          .columns = block.columns,
                          .depth = channels,
                          .panel_depth = shape_.channels,
                          .panel_row = channel,
                          .lookahead = lookahead.empty() ? nullptr : &lookahead};
    for (const auto& [weight, point] : products_order_) {
      product.a = {piece_at<float>(scratch, inputs_) + point * input_stride_, channels};
      const int64_t matrix = block.outer * scheme_.weights * scheme_.weights + weight;
      product.b = weights_ + matrix * matrix_floats + block.column * shape_.channels;
      product.next_b = product.b + matrix_floats + channel * simd_.panel_width;
      product.c = {piece_at<float>(scratch, products_) + point * product_stride_, block.columns};
      if (channel > 0) product.addends[0] = {product.c.data, product.c.stride};
      if (paired_) {
        paired_->multiply(product, matrix, block.column, piece_at<float>(scratch, balanced_));
      } else {
        simd_.multiply(product);
      }
    }
  }

  void transform_output(Frame& frame, std::byte* scratch, const Tile& block,
                        const float* products) const {
    const auto& [y, x] = std::tie(shape_.y, shape_.x);
    PixelEpilogue::Writer writer(*epilogue_, frame, scratch,
                                 block.outer * shape_.filters + block.column, block.columns);
    std::array<int64_t, PixelEpilogue::kMaxPixels> rows;
    for (int64_t t = 0; t < block.rows; ++t) {
      const Corner corner = corner_of(block.row + t);
      auto* row = rows.data();
      for (int64_t i = 0, at_y = corner.y; i < scheme_.outputs; ++i, at_y += y.dilation) {
        for (int64_t j = 0, at_x = corner.x; j < scheme_.outputs; ++j, at_x += x.dilation) {
          *row++ = at_y < y.output && at_x < x.output
                       ? (corner.image * y.output + at_y) * x.output + at_x
                       : PixelEpilogue::kNoPixel;
        }
      }
      scheme_.output(products + t * block.columns, product_stride_, block.columns,
                     writer.next({rows.data(), row}));
    }
    writer.flush();
  }

  const simd::Contractions& simd_ = simd::contractions();
  ConvShape shape_;
  const float* weights_;
  std::optional<PairedPanels> paired_;
  PlainConv plain_;
  const simd::WinogradScheme& scheme_;
  int64_t points_;
  std::vector<std::pair<int64_t, int64_t>> products_order_;  // Weight and point.
  std::vector<int64_t> tops_;
  std::vector<int64_t> lefts_;
  int64_t tiles_;
  int threads_ = 1;
  bool is_phased_ = false;
  int64_t block_tiles_ = 0;
  int64_t block_filters_ = 0;
  int64_t block_channels_ = 0;
  std::optional<PixelEpilogue> epilogue_;
  int64_t input_stride_ = 0;
  int64_t product_stride_ = 0;
  size_t magnitudes_ = 0;
  size_t inputs_ = 0;
  size_t products_ = 0;
  size_t balanced_ = 0;
};

}  // namespace

std::unique_ptr<Step> make_winograd_step(const Binding& binding, const Weights& weights) {
  return std::make_unique<WinogradStep>(binding, weights);
}

}  // namespace ingot::cpu

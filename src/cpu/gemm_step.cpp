#include <fmt/format.h>

#include <cmath>

#include "cpu/epilogue.h"
#include "cpu/patches.h"
#include "cpu/plain_conv.h"
#include "cpu/steps.h"
#include "cpu/strands.h"

namespace ingot::cpu {
namespace {

// What a block of one operand may take of the L2 cache.
constexpr int64_t kFloatsInCache = 65536;

/// `count` products of an m x k and a k x n matrix: a MatMul's batch, or a Conv's groups.
struct Problem {
  int64_t count;
  int64_t m;
  int64_t n;
  int64_t k;
};

/// One task makes rows x columns results, from `depth` terms at a time.
struct Blocks {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  int threads;
};

/// Handing half of a short round of a recurrence to another core takes as long as it saves.
bool is_short_round(const Binding& binding, const Problem& problem) {
  constexpr int64_t kMostCycles = 20000;
  const int64_t products = problem.count * problem.m * problem.n * problem.k;
  return binding.threads > 1 && products <= kMostCycles * 2 * simd::contractions().lanes &&
         is_small_recurrence(binding);
}

/// The blocks that finish soonest. Each task has to fetch its part of both operands, which favours
/// large ones, and the threads should all have as many.
Blocks choose_blocks(const Binding& binding, const Problem& problem, bool gathers_a, bool packs_b,
                     const std::optional<PairedPanels>& paired) {
  constexpr int64_t kMostRows = 192;
  constexpr int64_t kMostColumns = 512;
  const simd::Contractions& simd = simd::contractions();
  const int64_t most_depth = simd.panel_width <= 16 ? 768 : 384;
  const auto cycles_of = [&](int64_t rows, int64_t columns) {
    const auto m = static_cast<double>(rows);
    const auto n = static_cast<double>(columns);
    return 500 +
           static_cast<double>(problem.k + 8) *
               (m * n / static_cast<double>(2 * simd.lanes) +
                m * ((gathers_a ? 0.4 : 0.15) + (paired ? 0.3 : 0)) + n * (packs_b ? 0.6 : 0.3));
  };
  const int threads = is_short_round(binding, problem)
                          ? 1
                          : binding.threads_for(static_cast<double>(problem.count) *
                                                cycles_of(problem.m, problem.n));
  // Small weights stay in the cache from task to task, which low blocks then do too.
  constexpr int64_t kFloatsInFirstCache = 6144;
  const int64_t low_rows =
      std::clamp<int64_t>(kFloatsInFirstCache / (problem.n + problem.k), 24, 96);
  const int64_t most_rows =
      !packs_b && problem.n * problem.k <= kFloatsInCache ? low_rows : kMostRows;
  const int64_t row_cuts = divide_up(problem.m, most_rows);
  const int64_t column_cuts = divide_up(problem.n, kMostColumns);
  Blocks best{0, 0, std::min(problem.k, even_piece(problem.k, most_depth, 16)), threads};
  if (paired) best.depth = paired->block_depth();
  const int64_t patch_rows = paired ? simd::kPairedRows : simd::kProductRows;
  double least = std::numeric_limits<double>::infinity();
  for (int64_t i = row_cuts; i < row_cuts + threads; ++i) {
    for (int64_t j = column_cuts; j < column_cuts + threads; ++j) {
      const int64_t columns =
          std::min(problem.n, round_up(divide_up(problem.n, j), simd.panel_width));
      for (const int64_t unit : {patch_rows, int64_t{1}}) {
        const int64_t rows = std::min(problem.m, round_up(divide_up(problem.m, i), unit));
        const int64_t tasks =
            problem.count * divide_up(problem.m, rows) * divide_up(problem.n, columns);
        // Lower patches keep the multipliers a little less busy.
        const double cycles = static_cast<double>(divide_up(tasks, threads)) *
                              cycles_of(rows, columns) * (unit == 1 ? 1.04 : 1);
        if (cycles < least) {
          least = cycles;
          best.rows = rows;
          best.columns = columns;
        }
      }
    }
  }
  return best;
}

/// Matrices in memory, by their strides.
struct Matrices {
  Strided memory;
  int64_t matrix_stride;
  int64_t row_stride;
  int64_t depth_stride;

  const float* at(const Frame& frame, int64_t matrix, int64_t row, int64_t k) const {
    return memory.data(frame) + matrix * matrix_stride + row * row_stride + k * depth_stride;
  }
};

/// Looks at all the memory from an operand's first element to its last.
bool sums_to_finite(const Strided& operand, const Frame& frame, int threads) {
  float* first = operand.data(frame);
  int64_t count = 1;
  for (size_t axis = 0; axis < operand.shape.size(); ++axis) {
    const int64_t reach = (operand.shape[axis] - 1) * operand.strides[axis];
    first += std::min<int64_t>(reach, 0);
    count += std::abs(reach);
  }
  const simd::FoldFunction add = simd::elementwise().fold(ir::ReduceOp::Sum, simd::Fold::EachRow);
  std::atomic<bool> is_finite = true;
  const int64_t parts = std::min<int64_t>(threads, count);
  parallel_for(parts, threads, [&](int64_t i) {
    const simd::View part{first + count * i / parts};
    float sum = 0;
    add(&part, &sum, 1, count * (i + 1) / parts - count * i / parts);
    if (!std::isfinite(sum)) is_finite = false;
  });
  return is_finite;
}

class GemmStep final : public BandedStep {
 public:
  GemmStep(const Binding& binding, const Weights* weights)
      : weights_(weights ? weights->data.get() : nullptr),
        paired_(weights ? weights->paired : std::nullopt) {
    if (const auto* matmul = binding.group.as<plan::MatMul>()) {
      describe(binding, *matmul);
    } else {
      describe(binding, *binding.group.as<plan::Conv>(), weights ? weights->merged_groups : 1);
      if (weights && weights->merged_groups > 1) {
        unmerged_.emplace(binding, *weights);
        input_.emplace(binding, binding.group.as<plan::Conv>()->x);
      }
    }
    blocks_ = choose_blocks(binding, problem_, patches_.has_value(), b_.has_value(), paired_);
    reads_lines_ =
        patches_ && !paired_ && patches_->overlap_along_lines() && blocks_.depth == problem_.k;
    if (reads_lines_) fit_blocks_to_lines(patches_->shape().x.output);
    epilogue_.emplace(binding, blocks_.columns, scratch_);
    // An odd number of cache lines keeps the rows out of one another's cache sets.
    a_stride_ =
        (divide_up(reads_lines_ ? patches_->span_of(blocks_.rows) : blocks_.depth, 16) | 1) * 16;
    if (patches_) {
      const ConvShape& shape = patches_->shape();
      const int64_t rows = reads_lines_ ? shape.taps() / shape.x.kernel : blocks_.rows;
      a_block_ = scratch_.take<float>(rows * a_stride_);
    }
    if (b_) b_block_ = scratch_.take<float>(panel_floats(blocks_.columns, blocks_.depth));
    if (paired_)
      balanced_ = scratch_.take<float>(blocks_.rows * simd::paired_stride(blocks_.depth));
    sums_ = scratch_.take<float>(blocks_.rows * blocks_.columns);
  }

  void run(Frame& frame) const override {
    // The zeros between merged groups would turn an infinity into NaN in its neighbours.
    if (unmerged_ && !sums_to_finite(*input_, frame, blocks_.threads)) return unmerged_->run(frame);
    const int64_t down = divide_up(problem_.m, blocks_.rows);
    const int64_t across = divide_up(problem_.n, blocks_.columns);
    // Neighbouring tasks share their part of the larger operand.
    const bool share_rows = problem_.m >= problem_.n;
    const auto block_of = [&](int64_t task) {
      const int64_t i = task % (down * across);
      Tile block{.outer = task / (down * across),
                 .row = (share_rows ? i / across : i % down) * blocks_.rows,
                 .column = (share_rows ? i % across : i / down) * blocks_.columns};
      block.rows = std::min(blocks_.rows, problem_.m - block.row);
      block.columns = std::min(blocks_.columns, problem_.n - block.column);
      return block;
    };
    const int64_t tasks = problem_.count * down * across;
    parallel_ranges(tasks, blocks_.threads, [&](int64_t task, int64_t end, int slot) {
      for (Tile next = block_of(task); task < end;) {
        const Tile block = next;
        if (++task < tasks) next = block_of(task);
        multiply_block(frame, frame.scratch_of(slot), block, &next);
      }
    });
  }

  /// Only where there is one product.
  void run_band(Frame& frame, std::byte* scratch, Band band) const override {
    const int64_t step =
        std::min(blocks_.rows, even_piece(band.end - band.begin, blocks_.rows, 12));
    for (int64_t row = band.begin; row < band.end; row += step) {
      for (int64_t column = 0; column < problem_.n; column += blocks_.columns) {
        const Tile block{0, row, std::min(step, band.end - row), column,
                         std::min(blocks_.columns, problem_.n - column)};
        multiply_block(frame, scratch, block, nullptr);
      }
    }
  }

  std::string name() const override {
    return fmt::format("gemm {}x{}x{}{}", blocks_.rows, blocks_.columns, blocks_.depth,
                       paired_ ? " paired" : "");
  }

 private:
  void describe(const Binding& binding, const plan::MatMul& matmul) {
    const Strided a(binding, matmul.a);
    problem_ = {a.shape[0], a.shape[1], binding(matmul.b.shape[1]), a.shape[2]};
    a_ = {a, a.strides[0], a.strides[1], 1};
    if (weights_) return;
    const Strided b(binding, matmul.b);
    b_ = {b, b.strides[0], b.strides[1], b.strides[2]};
  }

  void describe(const Binding& binding, const plan::Conv& conv, int64_t merged_groups) {
    const ConvShape& shape = patches_.emplace(ConvShape(binding, conv, merged_groups)).shape();
    problem_ = {shape.groups, shape.pixels(), shape.filters, shape.taps() * shape.channels};
    stacks_columns_ = true;
    if (!weights_) b_ = {Strided(binding, conv.w), problem_.n * problem_.k, problem_.k, 1};
    if (const auto stride = patches_->stride_in_place()) {
      a_ = {shape.input, shape.channels, *stride, 1};
      patches_.reset();
    }
  }

  void fit_blocks_to_lines(int64_t line) {
    if (blocks_.rows >= line) {
      blocks_.rows -= blocks_.rows % line;
    } else if (const int64_t cuts = line / blocks_.rows; line % cuts == 0) {
      blocks_.rows = line / cuts;
    }
  }

  /// Makes a block line by line. The patches are never gathered, but read from copies of the
  /// input's lines, where they overlap.
  void multiply_lines(const Frame& frame, std::byte* scratch, const Tile& block,
                      simd::Product product) const {
    const ConvShape& shape = patches_->shape();
    auto* lines = piece_at<float>(scratch, a_block_);
    product.a = {lines, shape.x.stride * shape.channels};
    product.depth = shape.x.kernel * shape.channels;
    product.segments = shape.taps() / shape.x.kernel;
    product.segment_stride = a_stride_;
    for (int64_t row = block.row, end = row + block.rows; row < end; row += product.rows) {
      product.rows = std::min(end - row, shape.x.output - row % shape.x.output);
      patches_->copy_lines(shape.input.data(frame), row, product.rows, {lines, a_stride_});
      simd_.multiply(product);
      product.c.data += product.rows * product.c.stride;
      for (simd::Matrix<const float>& addend : product.addends) {
        if (addend.data) addend.data += product.rows * addend.stride;
      }
    }
  }

  simd::Matrix<const float> rows_of_a(const Frame& frame, std::byte* scratch, int64_t matrix,
                                      const Tile& block, int64_t k, int64_t depth) const {
    if (a_) return {a_->at(frame, matrix, block.row, k), a_->row_stride};
    const ConvShape& shape = patches_->shape();
    auto* gathered = piece_at<float>(scratch, a_block_);
    patches_->gather(shape.input.data(frame) + matrix * shape.channels, block.row, block.rows, k,
                     depth, {gathered, a_stride_});
    return {gathered, a_stride_};
  }

  /// Where a block of one product lies in the epilogue's matrix.
  Tile place(Tile block) const {
    (stacks_columns_ ? block.column : block.row) +=
        block.outer * (stacks_columns_ ? problem_.n : problem_.m);
    block.outer = 0;
    return block;
  }

  /// What to fetch during the part of `block` that ends at depth `k`.
  void look_ahead(simd::Lookahead& lookahead, const Frame& frame, const Tile& block, int64_t k,
                  const Tile& next) const {
    const bool is_last = k == problem_.k;
    if (is_last && block.rows * block.columns <= kFloatsInCache / 2) {
      epilogue_->look_ahead(lookahead, frame, place(epilogue_->is_direct() ? next : block));
    }
    const bool keeps_a =
        blocks_.depth == problem_.k && next.row == block.row && next.outer == block.outer;
    // Pairing reads `a` in a pass of its own, where no multiplications hide the wait.
    const bool is_far = paired_ || exceeds_cache(problem_.count * problem_.m * problem_.k);
    if (a_ && !keeps_a && is_far) {
      const Tile& user = is_last ? next : block;
      if (is_last) k = 0;
      lookahead.add(a_->at(frame, user.outer, user.row, k), user.rows,
                    std::min(blocks_.depth, problem_.k - k), a_->row_stride);
    }
    lookahead.pace(divide_up(block.rows, paired_ ? simd::kPairedRows : simd::kProductRows) *
                   divide_up(block.columns, simd_.panel_width));
  }

  /// The tiles' `outer` tells the product. Without a `next`, only weights are fetched ahead.
  void multiply_block(Frame& frame, std::byte* scratch, const Tile& block, const Tile* next) const {
    const int64_t matrix = block.outer;
    const Tile placed = place(block);
    auto* sums = piece_at<float>(scratch, sums_);
    simd::Product product{.rows = block.rows, .columns = block.columns};
    product.c = {sums, block.columns};
    product.addends[0] = epilogue_->bias(frame, placed.column);
    for (int64_t k = 0; k < problem_.k; k += blocks_.depth) {
      product.depth = std::min(blocks_.depth, problem_.k - k);
      const bool is_last = k + product.depth == problem_.k;
      if (!reads_lines_) product.a = rows_of_a(frame, scratch, matrix, block, k, product.depth);
      const bool is_unpacked =
          b_ && (problem_.m <= simd::kUnpackedRows || (!reads_lines_ && simd_.is_narrow(product)));
      if (is_unpacked) {
        product.b = b_->at(frame, matrix, block.column, k);
      } else if (b_) {
        auto* panels = piece_at<float>(scratch, b_block_);
        pack_panels(b_->at(frame, matrix, block.column, k), b_->row_stride, b_->depth_stride,
                    block.columns, product.depth, panels);
        product.b = panels;
        product.panel_depth = product.depth;
      } else {
        product.b =
            weights_ + (matrix * round_up(problem_.n, simd_.lanes) + block.column) * problem_.k;
        product.panel_depth = problem_.k;
        product.panel_row = k;
        product.next_b = product.b + (is_last ? block.columns * problem_.k
                                              : (k + product.depth) * simd_.panel_width);
      }
      if (is_last) {
        product.addends[1] = epilogue_->residual(frame, placed.row, placed.column);
        product.bounds = epilogue_->bounds();
        if (epilogue_->is_direct()) {
          product.c = epilogue_->destination(frame, placed.row, placed.column);
        }
      }
      simd::Lookahead lookahead;
      if (next) look_ahead(lookahead, frame, block, k + product.depth, *next);
      product.lookahead = lookahead.empty() ? nullptr : &lookahead;
      if (is_unpacked) {
        simd_.multiply_unpacked(product, b_->row_stride, b_->depth_stride);
      } else if (paired_) {
        paired_->multiply(product, matrix, block.column, piece_at<float>(scratch, balanced_));
      } else if (reads_lines_) {
        multiply_lines(frame, scratch, block, product);
      } else {
        simd_.multiply(product);
      }
      product.addends[0] = {sums, block.columns};
    }
    if (!epilogue_->is_direct()) epilogue_->finish(frame, scratch, placed, sums);
  }

  const simd::Contractions& simd_ = simd::contractions();
  Problem problem_{};
  bool stacks_columns_ = false;  // Whether the products lie side by side, or one below another.
  bool reads_lines_ = false;
  // One of each pair.
  std::optional<Matrices> a_;
  std::optional<Patches> patches_;
  std::optional<Matrices> b_;
  const float* weights_;
  std::optional<PairedPanels> paired_;
  Blocks blocks_{};
  std::optional<Epilogue> epilogue_;
  std::optional<PlainConv> unmerged_;
  std::optional<Strided> input_;  // Only with the above.
  int64_t a_stride_ = 0;
  size_t a_block_ = 0;
  size_t b_block_ = 0;
  size_t balanced_ = 0;
  size_t sums_ = 0;
};

}  // namespace

std::unique_ptr<BandedStep> make_gemm_step(const Binding& binding, const Weights* weights) {
  return std::make_unique<GemmStep>(binding, weights);
}

}  // namespace ingot::cpu

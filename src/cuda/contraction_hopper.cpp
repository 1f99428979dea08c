#include <algorithm>
#include <cmath>

#include "cuda/epilogue.h"
#include "cuda/geometry.h"
#include "cuda/site.h"
#include "cuda/sparse.h"
#include "cuda/wgmma.h"

namespace ingot::cuda {
namespace {

constexpr int kBarrierBytes = 1024;
constexpr int kMostStages = 24;
constexpr int64_t kMostQuickReads = 4;
constexpr int64_t kMostFp8Terms = 1152;  // That tensor cores may add up by themselves.

/// How A reaches shared memory.
enum class Feed : uint8_t { Rows, Pixels, Patches };

/// The choices of `contraction_hopper.cuh`.
struct Tiling {
  Feed feed = Feed::Rows;
  int consumers = 1;
  int blocks = 1;
  int columns = 64;
  int row_bytes = 128;
  bool sums_in_pieces = false;
  bool sparse = false;
  bool take_turns = false;
  int splits = 1;
  bool paired = false;
  bool resident = false;
  bool persistent = false;
  int blocks_per_sm = 1;  // That shared memory leaves room for.

  int rows() const { return 64 * blocks * (take_turns || sparse ? 1 : consumers); }
  int sums() const { return blocks * (sparse ? kSparseColumns : columns) / 2; }
  int sum_registers() const { return sums() * (sums_in_pieces ? 2 : 1); }
  int cluster() const { return paired ? 2 : splits; }
  /// Two warpgroups with many sums need the registers that a third one gives up.
  bool trades_registers() const { return consumers == 2 && (sum_registers() > 96 || sparse); }
  int threads() const { return 128 * consumers + (trades_registers() ? 128 : 64); }

  /// For each consumer thread. Each quarter of an SM has 512 a lane, for its share of the warps.
  int registers() const {
    const int warps = (threads() / 32 * blocks_per_sm + 3) / 4;
    return trades_registers() ? 232 : std::min(512 / warps / 8 * 8, 232);
  }

  std::string label() const {
    return fmt::format("{} {}x{}x{}B {}w{}{}{}{}{}{} /{}", sparse ? "sparse" : "wgmma", rows(),
                       columns, row_bytes, consumers, feed == Feed::Patches ? " patch" : "",
                       take_turns ? " turns" : "",
                       splits > 1 ? fmt::format(" split{}", splits) : "", paired ? " pair" : "",
                       resident ? " resident" : "", persistent ? " loop" : "", blocks_per_sm);
  }
};

/// What follows from a tiling for one problem.
struct Layout {
  int lanes = 0;
  int64_t taps = 1;  // That one stage of A serves.
  int64_t patch_width = 0;
  int64_t patch_height = 0;
  Dim chunks;
  Dim steps;
  Dim tiles_x = 1;
  Dim tiles_m;
  Dim tiles_n;
  Dim row_tiles;
  Dim tiles;
  int64_t copy_a = 0;
  int64_t stage_a = 0;
  int64_t stage_b = 0;
  int64_t inbox = 0;
  int64_t staged = 0;  // Bytes of the epilogue's constants.
  int ahead = 1;
  int64_t stages_a = 0;
  int64_t stages_b = 0;
  int64_t most_blocks = 0;

  int64_t shared_bytes() const {
    return stages_a * stage_a + stages_b * stage_b + inbox + staged + kBarrierBytes;
  }
};

int lanes_of(const Problem& problem, const Geometry& g) {
  const int lanes = epilogue_lanes(problem.group, g.b->constant ? 8 : 2);
  return g.is_grouped() ? largest_divisor(g.columns, lanes) : lanes;
}

/// Loads that do not all fit in registers before the main loop would stall the epilogue.
void plan_epilogue(const Problem& problem, const Tiling& tiling, Layout& layout) {
  const auto [constants, others] = epilogue_loads(problem, layout.lanes);
  int spare = tiling.registers() - tiling.sum_registers() - (tiling.sparse ? 88 : 48);
  int fetched = others + (tiling.sparse ? 0 : constants * layout.lanes / 2);
  if (constants > 0 && layout.lanes >= 4 && !tiling.sparse &&
      spare < fetched * tiling.sums() / layout.lanes) {
    layout.staged = int64_t{4} * constants * tiling.columns * tiling.consumers;
    spare -= constants * layout.lanes / 2;
    fetched = others;
  }
  layout.ahead = std::clamp(spare / std::max(fetched, 1) / 2 * 2, 1, 16);
}

/// Shares out shared memory. Weights get the larger part, since they load ahead of time.
bool choose_stages(const Problem& problem, const Tiling& tiling, Layout& layout) {
  const int64_t room = (problem.hardware.shared_bytes + 1024) / tiling.blocks_per_sm - 1024 -
                       kBarrierBytes - layout.inbox - layout.staged;
  const int64_t steps = ceil_div(layout.steps, tiling.splits).hint();
  const bool is_bounded = !tiling.persistent && layout.steps.is_static();
  const int64_t most_a = is_bounded ? std::min<int64_t>(steps, kMostStages) : kMostStages;
  const int64_t most_b =
      is_bounded ? std::min<int64_t>(steps * layout.taps, kMostStages) : kMostStages;
  if (tiling.resident) {
    layout.stages_b = steps * layout.taps;
    layout.stages_a =
        std::min({most_a, (room - layout.stages_b * layout.stage_b) / layout.stage_a, int64_t{12}});
  } else {
    layout.stages_a = layout.taps > 1 ? 2 : room / (layout.stage_a + layout.stage_b);
    layout.stages_a = std::min({layout.stages_a, most_a, int64_t{12}});
    layout.stages_b = std::min(most_b, (room - layout.stages_a * layout.stage_a) / layout.stage_b);
  }
  const int64_t fewest = layout.taps > 1 ? 2 : 3;
  return layout.stages_a >= std::min(fewest, most_a) &&
         (tiling.resident || layout.stages_b >= std::min<int64_t>(3, most_b));
}

std::optional<Layout> lay_out(const Problem& problem, const Geometry& g, const Tiling& tiling) {
  const Geometry::Axis& y = g.axes[1];
  const Geometry::Axis& x = g.axes[2];
  Layout layout;
  layout.lanes = lanes_of(problem, g);
  if (tiling.splits == 1 && !tiling.sparse && problem.group.moments_written.buffer < 0) {
    if (layout.lanes == 8 && tiling.columns % 64 == 0 &&
        (!g.is_grouped() || is_multiple(g.columns, 16))) {
      layout.lanes = epilogue_lanes(problem.group, widest_vector(problem));
    }
    layout.lanes = aligned_lanes(problem, layout.lanes);
  }
  plan_epilogue(problem, tiling, layout);
  layout.chunks = ceil_div(g.channels, tiling.row_bytes / size_of(problem.group.operand_type));
  layout.tiles_n = ceil_div(g.columns, tiling.columns) * (g.is_conv ? g.slices : 1);
  if (tiling.feed == Feed::Patches) {
    layout.taps = g.taps().hint();
    layout.patch_width = 8 + x.reach();
    layout.patch_height = tiling.rows() / 8 + y.reach();
    layout.copy_a = layout.patch_width * layout.patch_height * tiling.row_bytes;
    layout.steps = layout.chunks;
    layout.tiles_x = ceil_div(x.out, 8);
    layout.tiles_m = ceil_div(y.out, tiling.rows() / 8);
    layout.row_tiles = g.images * layout.tiles_m * layout.tiles_x;
  } else {
    layout.copy_a = int64_t{tiling.rows()} * tiling.row_bytes;
    layout.steps = layout.chunks * g.taps();
    layout.tiles_m = ceil_div(g.rows(), tiling.rows());
    layout.row_tiles = (g.is_conv ? 1 : g.slices) * layout.tiles_m;
  }
  layout.tiles = ceil_div(layout.row_tiles, tiling.paired ? 2 : 1) * layout.tiles_n;
  layout.stage_a = (layout.copy_a + 1023) / 1024 * 1024;
  layout.stage_b = int64_t{tiling.columns} * tiling.row_bytes;
  if (tiling.sparse) {
    layout.stage_b =
        layout.stage_b / 2 +
        tiling.columns * static_cast<int64_t>(16 / size_of(problem.group.operand_type));
  }
  const int64_t vectors = tiling.sums() / 8;
  layout.inbox = (vectors + tiling.splits - 1) / tiling.splits * 4 * tiling.consumers *
                 (tiling.splits - 1) * 1024;

  if (tiling.persistent) {
    // A block that keeps its weights must meet the same columns in every tile.
    const int64_t unit = tiling.resident ? layout.tiles_n.hint() : tiling.cluster();
    layout.most_blocks =
        int64_t{problem.hardware.multiprocessors} * tiling.blocks_per_sm / unit * unit;
    if (layout.tiles.hint() * tiling.cluster() <= layout.most_blocks || layout.most_blocks == 0) {
      return std::nullopt;
    }
  }
  if (tiling.splits > 1 &&
      (layout.lanes != 8 || !layout.steps.is_static() || layout.steps.hint() < tiling.splits)) {
    return std::nullopt;
  }
  if (!choose_stages(problem, tiling, layout)) return std::nullopt;
  return layout;
}

/// A rough model in cycles: a tile is bound by the tensor cores, by shared memory or by L2.
double estimate_us(const Problem& problem, const Tiling& tiling, const Layout& layout) {
  const auto real = [](int64_t value) { return static_cast<double>(value); };
  const double sms = problem.hardware.multiprocessors;
  const double blocks = real(layout.tiles.hint() * tiling.cluster());
  const double steps = real(ceil_div(layout.steps, tiling.splits).hint());
  const double parts = steps * real(layout.taps);
  const double multiply = parts * tiling.rows() / 64 * tiling.row_bytes / 32 *
                          std::max(tiling.columns / 2.0, 20 + tiling.columns / 4.0) *
                          (tiling.sparse ? 0.6 + 0.2 / tiling.blocks : 1);
  const double early_parts = tiling.resident     ? parts
                             : tiling.persistent ? 0
                                                 : real(layout.stages_b) / 2;
  const double bytes = steps * real(layout.copy_a) +
                       (parts - early_parts) * real(layout.stage_b) * (tiling.paired ? 0.8 : 1);
  const double in_flight = real(
      layout.stages_a * (layout.stage_a + (tiling.resident ? 0 : layout.stage_b * layout.taps)));
  const double rate = std::min(blocks < sms / 2 ? 64.0 : 52.0,
                               in_flight * (blocks > sms ? tiling.blocks_per_sm : 1) / 1200);
  const bool refills = tiling.persistent || bytes > 1200 * 52;
  const double load = bytes / std::max(rate, refills ? 1.0 : 52.0);
  const double signals = tiling.resident ? steps * 90 : parts * 140;
  // Loads and products that take nearly as long get in each other's way.
  const double loop = std::max({multiply, load, signals}) + 0.1 * std::min(multiply, load);
  const double finish =
      200 + 12.0 * tiling.sums() * (tiling.take_turns ? 1 : tiling.consumers) / tiling.splits;
  const bool overlaps = tiling.take_turns || (tiling.blocks_per_sm > 1 && tiling.persistent);
  const double tile = overlaps ? std::max(loop, (loop + finish) / 1.8)
                               : loop + finish + (tiling.persistent ? 0 : 500);
  const double exchange = tiling.splits > 1
                              ? 650 + 140 * tiling.splits + 10.0 * tiling.sums() * tiling.consumers
                          : tiling.paired && !tiling.persistent ? 500
                                                                : 0;
  const double usable = tiling.persistent   ? real(layout.most_blocks) / tiling.blocks_per_sm
                        : tiling.splits > 2 ? sms * 0.9
                                            : sms;
  return (std::ceil(blocks / usable) * (tile + exchange) + (overlaps ? finish : 0)) / 1700 + 1.5;
}

TensorMap matrix_map(Address address, DType dtype, const ir::Shape& extents, const Dim& row_stride,
                     const Dim& batch_stride, uint32_t depth, uint32_t rows) {
  const bool is_shared = batch_stride.is(0);
  return {std::move(address),
          dtype,
          {extents[2], extents[1], is_shared ? 1 : extents[0]},
          {row_stride, batch_stride},
          {depth, rows, 1}};
}

TensorMap map_of_a(const Problem& problem, const Geometry& g, const Tiling& tiling,
                   const Layout& layout) {
  const DType dtype = problem.group.operand_type;
  const auto depth = static_cast<uint32_t>(tiling.row_bytes / size_of(dtype));
  const auto rows = static_cast<uint32_t>(tiling.rows());
  const Geometry::Axis& y = g.axes[1];
  const Geometry::Axis& x = g.axes[2];
  Address address = address_of(problem, g.a->access);
  if (tiling.feed == Feed::Rows) {
    return matrix_map(std::move(address), dtype, g.a->shape, x.a_stride, g.a_slice_stride, depth,
                      rows);
  }
  TensorMap map{std::move(address),
                dtype,
                {g.channels * g.slices, x.in, y.in, g.images},
                {x.a_stride, y.a_stride, g.a_image_stride},
                {depth, rows}};
  if (tiling.feed == Feed::Patches) {
    map.box = {depth, static_cast<uint32_t>(layout.patch_width),
               static_cast<uint32_t>(layout.patch_height), 1};
    return map;
  }
  if (g.is_volume()) {
    map.extents.insert(map.extents.end() - 1, g.axes[0].in);
    map.strides.insert(map.strides.end() - 1, g.axes[0].a_stride);
  }
  TensorMap::Window& window = map.window.emplace();
  for (size_t i = 0; i < 3; ++i) {
    const Geometry::Axis& axis = g.axes[2 - i];
    window.lower[i] = static_cast<int>(-axis.pad);
    window.upper[i] = static_cast<int>(axis.pad_after - axis.reach());
    window.strides[i] = static_cast<uint32_t>(axis.stride);
  }
  return map;
}

TensorMap map_of_b(Source& source, const Geometry& g, const Tiling& tiling, const Layout& layout) {
  const DType dtype = weight_type(source.problem().group);
  auto depth = static_cast<uint32_t>(tiling.row_bytes / size_of(dtype));
  const auto rows = static_cast<uint32_t>(tiling.columns / (tiling.paired ? 2 : 1));
  if (!g.b->constant) {
    return matrix_map(address_of(source.problem(), g.b->access), dtype, g.b->shape, g.b_row_stride,
                      g.b_slice_stride, depth, rows);
  }
  ir::Value weights = pack_weights(g.weights(), dtype, layout.lanes, depth);
  if (tiling.sparse) {
    const SparseWeights sparse = compress_weights(weights, tiling.columns);
    source.pointer("positions", DType::U8, {-1, sparse.positions});
    weights = sparse.kept;
    depth /= 2;
  }
  source.kernel().weights = weights;
  const Dim length = weights->shape[2] * weights->shape[3];
  return matrix_map({-1, weights}, dtype, {g.slices, weights->shape[1], length}, length,
                    length * weights->shape[1], depth, rows);
}

Wgmma instruction_of(const plan::Group& group, const Tiling& tiling) {
  if (tiling.sparse)
    return {weight_type(group), group.operand_type, tiling.rows(), Wgmma::Left::Sparse};
  return {group.operand_type, weight_type(group), tiling.columns};
}

Geometry geometry_of(const plan::Group& group) {
  Geometry g(group);
  // The planes of a volume that the filter keeps apart are images.
  if (Geometry::Axis& z = g.axes[0]; g.is_volume() && z.taps.is(1) && z.stride == 1 && z.pad == 0 &&
                                     z.pad_after == 0 &&
                                     same(g.a_image_stride, z.in * z.a_stride)) {
    g.images = g.images * z.in;
    g.a_image_stride = z.a_stride;
    z = {};
  }
  // Rows shorter than a product's 32 bytes would be padded, so neighbouring taps become one row.
  Geometry::Axis& x = g.axes[2];
  const auto bytes = static_cast<int64_t>(size_of(group.operand_type));
  if (g.is_conv && !g.is_transposed && g.slices.is(1) && g.channels.is(16 / bytes) && x.pad == 0 &&
      x.pad_after == 0 && x.dilation == 1 && same(x.a_stride, g.channels)) {
    g.channels = g.channels * x.taps;
    x.in = x.in - x.taps + 1;
    x.taps = 1;
  }
  return g;
}

Kernel generate(const Problem& problem, const Tiling& tiling, bool is_probe) {
  const Geometry g = geometry_of(problem.group);
  const Layout layout =
      lay_out(problem, g, tiling).value();  // NOLINT(bugprone-unchecked-optional-access)
  const auto& [z, y, x] = g.axes;
  const bool patches = tiling.feed == Feed::Patches;
  Source source(problem, is_probe);
  const std::string epilogue = is_probe ? write_probe_epilogue(source, layout.lanes)
                                        : write_epilogue(source, layout.lanes, layout.staged > 0);
  const int64_t steps_per_piece =
      std::max<int64_t>(kMostFp8Terms / (layout.taps * tiling.row_bytes), 1);
  if (tiling.sparse) source.declare("#define SPARSE");
  source.type("Operand", problem.group.operand_type);
  source.type("Sum", problem.sum_type());
  source.constant("kSparse", tiling.sparse);
  source.constant("kStepsPerPiece", tiling.sums_in_pieces ? steps_per_piece : 0);
  source.constant("kConsumers", tiling.consumers);
  source.constant("kBlocks", tiling.blocks);
  source.constant("kTileN", tiling.columns);
  source.constant("kRowBytes", tiling.row_bytes);
  source.constant("kTakeTurns", tiling.take_turns);
  source.constant("kSplits", tiling.splits);
  source.constant("kPaired", tiling.paired);
  source.constant("kResident", tiling.resident);
  source.constant("kPersistent", tiling.persistent);
  source.constant("kConstantB", g.b->constant != nullptr);
  source.constant("kPixels", tiling.feed == Feed::Pixels);
  source.constant("kPatches", patches);
  source.constant("kVolume", g.is_volume());
  source.constant("kGrouped", g.is_grouped());
  source.constant("kPatchTapsY", patches ? y.taps.hint() : 1);
  source.constant("kPatchTapsX", patches ? x.taps.hint() : 1);
  source.constant("kPatchDilationY", patches ? y.dilation : 1);
  source.constant("kPatchDilationX", patches ? x.dilation : 1);
  source.constant("kPatchWidth", layout.patch_width);
  source.constant("kCopyBytesA", layout.copy_a);
  source.constant("kStageBytesA", static_cast<int>(layout.stage_a));
  source.constant("kInboxBytes", static_cast<int>(layout.inbox));
  source.constant("kConsumerRegisters", tiling.trades_registers() ? tiling.registers() : 0);
  source.constant("kLanes", layout.lanes);
  source.constant("kAhead", is_probe ? 1 : layout.ahead);
  source.declare(wgmma_function("multiply_tiles", instruction_of(problem.group, tiling)));

  source.map("a", map_of_a(problem, g, tiling, layout));
  source.map("b", map_of_b(source, g, tiling, layout));
  const std::vector<std::pair<const char*, Dim>> integers = {
      {"stages_a", layout.stages_a},
      {"stages_b", layout.stages_b},
      {"steps", layout.steps},
      {"chunks", layout.chunks},
      {"tiles", layout.tiles},
      {"row_tiles", layout.row_tiles},
      {"tiles_m", layout.tiles_m},
      {"tiles_n", layout.tiles_n},
      {"tiles_x", layout.tiles_x},
      {"rows", g.rows()},
      {"columns", g.columns},
      {"channels", g.channels},
      {"out_depth", z.out},
      {"stride_z", z.stride},
      {"dilation_z", z.dilation},
      {"pad_z", z.pad},
      {"taps_y", y.taps},
      {"out_height", y.out},
      {"out_width", x.out},
      {"taps_x", x.taps},
      {"stride_y", y.stride},
      {"stride_x", x.stride},
      {"dilation_y", y.dilation},
      {"dilation_x", x.dilation},
      {"pad_y", y.pad},
      {"pad_x", x.pad},
      {"a_has_batch", g.a_slice_stride.is(0) ? 0 : 1},
      {"b_has_batch", g.b->constant ? (g.slices.is(1) ? 0 : 1) : (g.b_slice_stride.is(0) ? 0 : 1)}};
  for (const auto& [name, value] : integers) source.integer(name, value);
  // Short of re-reading it for each tap or for many columns, a block is soon done with a tile of A.
  if (tiling.feed != Feed::Pixels && ceil_div(g.columns, tiling.columns).hint() <= kMostQuickReads)
    source.kernel().streamed_buffer = g.a->access.buffer;
  source.kernel().most_blocks = layout.most_blocks;
  return source.finish(
      epilogue + "#include \"contraction_hopper.cuh\"",
      {layout.tiles * tiling.cluster(), tiling.threads(), static_cast<int>(layout.shared_bytes()),
       tiling.cluster(), tiling.blocks_per_sm});
}

std::vector<Feed> feeds_for(const Geometry& g, size_t operand_bytes) {
  // A tensor map cannot repeat a row.
  if (g.axes[2].a_stride.is(0)) return {};
  if (!g.is_conv) return {Feed::Rows};
  if (g.is_transposed || !g.b->constant) return {};
  // A group's last stage may reach into the next group, and zero weights then meet its values.
  // Only the narrow types, in which an infinity is a fault anyway, can afford that.
  const int64_t multiple = operand_bytes > 2 ? 32 : static_cast<int64_t>(16 / operand_bytes);
  if (g.is_grouped() && !is_multiple(g.channels, multiple)) return {};
  const int64_t farthest = g.is_volume() ? 15 : 127;
  bool fits_im2col = true;
  bool fits_patch = !g.is_volume() && g.taps().hint() > 1;
  for (const Geometry::Axis& axis : g.axes) {
    fits_im2col &=
        axis.stride <= 8 && std::max({axis.reach(), std::abs(axis.pad),
                                      std::abs(axis.pad_after - axis.reach())}) <= farthest;
    fits_patch &= axis.stride == 1 && axis.reach() <= 8;
  }
  if (!fits_im2col) return {};
  return fits_patch ? std::vector{Feed::Pixels, Feed::Patches} : std::vector{Feed::Pixels};
}

/// The shapes of tile that suit the problem, not yet with a schedule.
std::vector<Tiling> tile_shapes(const Problem& problem, const Geometry& g) {
  const int64_t depth =
      g.channels.hint() * static_cast<int64_t>(size_of(problem.group.operand_type));
  std::vector<int> row_bytes = {depth <= 32 ? 32 : depth <= 64 ? 64 : 128};
  if (depth > 128 && depth < 512 && (depth - 1) % 128 < 64) row_bytes.push_back(64);
  const int narrowest = std::max(4 * lanes_of(problem, g), 16);

  const bool in_pieces =
      problem.group.operand_type == DType::F8 && (g.channels * g.taps()).hint() > kMostFp8Terms;

  std::vector<Tiling> shapes;
  for (const Feed feed : feeds_for(g, size_of(problem.group.operand_type))) {
    if (problem.is_sparse && !in_pieces && depth > 64 && lanes_of(problem, g) == 8) {
      for (const int blocks : {1, 2})
        shapes.push_back({feed, 2, blocks, 2 * kSparseColumns, 128, false, true});
    }
    for (const int columns : {16, 32, 64, 96, 128, 160, 192, 256}) {
      const int64_t tiles = ceil_div(g.columns, columns).hint();
      // A narrower tile must not do with as many.
      if (columns < narrowest ||
          (columns > narrowest && tiles * std::max(columns - 32, 16) >= g.columns.hint())) {
        continue;
      }
      for (const auto& [consumers, blocks] : {std::pair{1, 1}, {1, 2}, {2, 1}, {2, 2}}) {
        if (blocks * columns > (in_pieces ? 160 : 256)) continue;
        for (const int bytes : row_bytes)
          shapes.push_back({feed, consumers, blocks, columns, bytes, in_pieces});
      }
    }
  }
  return shapes;
}

std::vector<Tiling> schedules_of(const Tiling& shape, const Geometry& g) {
  const bool has_fixed_weights = g.b->constant && (g.is_conv || g.slices.is(1));
  const bool fits_twice = shape.sum_registers() <= (shape.consumers == 1 ? 96 : 32);
  std::vector<Tiling> tilings;
  const auto add = [&](Tiling tiling) {
    tilings.push_back(tiling);
    tiling.paired = true;
    const bool is_large = tiling.persistent ? shape.trades_registers() : shape.sums() >= 48;
    if (has_fixed_weights && is_large && !tiling.resident && tiling.blocks_per_sm == 1)
      tilings.push_back(tiling);
  };
  for (const int blocks_per_sm : {1, 2}) {
    if (blocks_per_sm == 2 && !fits_twice) continue;
    for (const bool resident : {false, true}) {
      if (resident && (!has_fixed_weights || shape.sparse)) continue;
      Tiling tiling = shape;
      tiling.blocks_per_sm = blocks_per_sm;
      tiling.resident = resident;
      add(tiling);
      for (tiling.splits = 2; tiling.splits <= 8; tiling.splits *= 2) {
        if (shape.blocks == 1 && !shape.sparse) tilings.push_back(tiling);
      }
      tiling.splits = 1;
      tiling.persistent = true;
      add(tiling);
      tiling.take_turns = true;
      if (shape.consumers == 2 && !shape.sparse) add(tiling);
    }
  }
  return tilings;
}

}  // namespace

std::vector<Candidate> hopper_contraction_candidates(const Problem& problem) {
  if (!problem.hardware.hopper_kernels || problem.is_huge || !problem.uses_tensor_cores()) {
    return {};
  }
  const Geometry g = geometry_of(problem.group);
  std::vector<Candidate> candidates;
  for (const Tiling& shape : tile_shapes(problem, g)) {
    for (const Tiling& tiling : schedules_of(shape, g)) {
      const std::optional<Layout> layout = lay_out(problem, g, tiling);
      if (!layout) continue;
      const int64_t blocks = layout->tiles.hint() * tiling.cluster();
      const int64_t room = int64_t{problem.hardware.multiprocessors} * tiling.blocks_per_sm;
      const bool is_same_as_smaller = tiling.blocks_per_sm == 1 && !tiling.persistent &&
                                      layout->shared_bytes() < problem.hardware.shared_bytes / 2 &&
                                      tiling.sums() <= 32;
      if ((!tiling.persistent && blocks > (tiling.splits > 1 ? room : 2 * room)) ||
          is_same_as_smaller)
        continue;
      candidates.push_back({tiling.label(), estimate_us(problem, tiling, *layout),
                            [&problem, tiling] { return generate(problem, tiling, false); },
                            [&problem, tiling] { return generate(problem, tiling, true); }});
    }
  }
  return candidates;
}

}  // namespace ingot::cuda

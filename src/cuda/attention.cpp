#include <ingot/error.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "cuda/source.h"
#include "cuda/wgmma.h"

namespace ingot::cuda {
namespace {

struct Tiling {
  int groups = 1;  // Of 64 queries.
  int splits = 1;
  int keys = 64;
  bool take_turns = false;

  int consumers() const { return groups * splits; }
  /// For each consumer thread. Several warpgroups get these by taking the producer's.
  int register_limit() const { return std::array{250, 240, 160, 112}[consumers() - 1]; }
};

/// The head size as the kernels see it.
int padded_depth(const plan::Operand& operand) {
  return static_cast<int>(std::bit_ceil(std::max<uint64_t>(operand.shape[3].specialize(), 32)));
}

/// Whether the bias is the same for all queries, as a padding mask is.
bool has_bias_by_key(const plan::Attention& attention) {
  return attention.bias && attention.attributes.scale > 0 &&
         (attention.bias->access.strides[2].is(0) || attention.q.shape[1].is(1));
}

void describe_strides(Source& source, std::string_view name, const plan::Access& access,
                      const std::vector<const char*>& axes) {
  const Problem& problem = source.problem();
  source.pointer(name, problem.buffer(access.buffer).dtype, address_of(problem, access));
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    source.integer(fmt::format("{}_{}", name, axes[axis]), access.strides[axis]);
  }
}

/// What both kernels share. Returns the number of blocks.
Dim describe(Source& source, int queries, int keys) {
  const plan::Group& group = source.problem().group;
  const plan::Attention& attention = *group.as<plan::Attention>();
  const ir::Shape& shape = attention.q.shape;
  const Dim query_tiles = ceil_div(shape[1], queries);
  source.type("Operand", group.operand_type);
  source.constant("kKeys", keys);
  source.constant("kDepth", padded_depth(attention.q));
  source.constant("kValueDepth", padded_depth(attention.v));
  source.constant("kScale", fmt::format("f32({:a})", attention.attributes.scale));
  source.constant("kBiasByKey", has_bias_by_key(attention));
  source.constant("kScaleFirst", (attention.bias && !has_bias_by_key(attention)) ||
                                     attention.attributes.scale <= 0);
  source.declare("#define RESULT_SCALE " + source.real(attention.attributes.result_scale));
  source.declare("#define RESULT_ZERO " + source.real(attention.attributes.result_zero));
  source.constant("kZeroIfMasked", attention.attributes.zero_if_masked);
  source.integer("queries", shape[1]);
  source.integer("keys", attention.k.shape[1]);
  source.integer("heads", shape[2]);
  source.integer("depth", shape[3]);
  source.integer("value_depth", attention.v.shape[3]);
  source.integer("query_tiles", query_tiles);
  describe_strides(source, "result", attention.result.access, {"batch", "query", "head"});
  if (attention.bias) {
    const plan::Access& bias = attention.bias->access;
    source.declare("#define BIASED");
    source.constant("kBiasInPairs",
                    bias.strides[3].is(1) && is_multiple(bias.offset, 2) &&
                        std::all_of(bias.strides.begin(), bias.strides.end() - 1,
                                    [](const Dim& stride) { return is_multiple(stride, 2); }));
    describe_strides(source, "bias", attention.bias->access, {"batch", "head", "query", "key"});
  }
  return shape[0] * shape[2] * query_tiles;
}

Kernel generate_portable(const Problem& problem, int warps) {
  constexpr int kKeys = 64;
  const plan::Attention& attention = *problem.group.as<plan::Attention>();
  Source source(problem);
  const Dim blocks = describe(source, 16 * warps, kKeys);
  describe_strides(source, "q", attention.q.access, {"batch", "query", "head"});
  describe_strides(source, "k", attention.k.access, {"batch", "query", "head"});
  describe_strides(source, "v", attention.v.access, {"batch", "query", "head"});
  const int pitch = 2 * padded_depth(attention.q) + 16;
  const int value_pitch = 2 * padded_depth(attention.v) + 16;
  return source.finish(
      "#include \"attention.cuh\"",
      {blocks, 32 * warps, 16 * warps * pitch + 2 * kKeys * (pitch + value_pitch)});
}

TensorMap map_of(const Problem& problem, const plan::Operand& operand, int rows) {
  const ir::Shape& shape = operand.shape;
  const std::vector<Dim>& strides = operand.access.strides;
  return {address_of(problem, operand.access),
          problem.group.operand_type,
          {shape[3], shape[1], shape[2], shape[0]},
          {strides[1], strides[2], strides[0]},
          {static_cast<uint32_t>(std::min(padded_depth(operand), 64)), static_cast<uint32_t>(rows),
           1, 1}};
}

int stages_of(const Tiling& tiling) { return tiling.splits == 1 ? 3 : 2 * tiling.splits; }

int shared_bytes(const plan::Attention& attention, const Tiling& tiling) {
  const int depth = padded_depth(attention.q);
  const int value_depth = padded_depth(attention.v);
  return tiling.groups * 128 * depth + stages_of(tiling) * tiling.keys * 2 * (depth + value_depth) +
         tiling.groups * (tiling.splits - 1) * 512 * (value_depth / 2 + 4) +
         8 * (4 * stages_of(tiling) + 1);
}

int registers_of(const plan::Attention& attention, const Tiling& tiling) {
  const int quarters = attention.bias && !has_bias_by_key(attention) ? 5 : 3;
  return tiling.keys * quarters / 4 + padded_depth(attention.v) / 2 + 28;
}

/// Blocks of one warpgroup share an SM, so that one's start and end overlap the others' loops.
int blocks_per_sm(const Problem& problem, const Tiling& tiling) {
  const plan::Attention& attention = *problem.group.as<plan::Attention>();
  const int registers = registers_of(attention, tiling);
  if (tiling.consumers() > 1 || registers > 160) return 1;
  return std::min(registers <= 112 ? 3 : 2, (problem.hardware.shared_bytes + 1024) /
                                                (shared_bytes(attention, tiling) + 1024));
}

Kernel generate_hopper(const Problem& problem, const Tiling& tiling) {
  const plan::Attention& attention = *problem.group.as<plan::Attention>();
  const DType dtype = problem.group.operand_type;
  const int consumers = tiling.consumers();
  Source source(problem);
  const Dim blocks = describe(source, 64 * tiling.groups, tiling.keys);
  source.constant("kGroups", tiling.groups);
  source.constant("kSplits", tiling.splits);
  source.constant("kStages", stages_of(tiling));
  source.constant("kTakeTurns", tiling.take_turns);
  source.constant("kConsumerRegisters", consumers == 1 ? 0 : tiling.register_limit());
  source.declare(wgmma_function("multiply_scores", {dtype, dtype, tiling.keys}));
  source.declare(wgmma_function("multiply_values",
                                {dtype, dtype, padded_depth(attention.v), Wgmma::Left::Registers}));
  source.map("q", map_of(problem, attention.q, 64));
  source.map("k", map_of(problem, attention.k, tiling.keys));
  source.map("v", map_of(problem, attention.v, tiling.keys));
  return source.finish("#include \"attention_hopper.cuh\"",
                       {blocks, consumers == 1 ? 160 : 128 * (consumers + 1),
                        shared_bytes(attention, tiling), 1, blocks_per_sm(problem, tiling)});
}

void add_hopper_candidates(const Problem& problem, std::vector<Candidate>& candidates) {
  const plan::Attention& attention = *problem.group.as<plan::Attention>();
  const ir::Shape& shape = attention.q.shape;
  for (const auto& [groups, splits] :
       {std::pair{1, 1}, {2, 1}, {3, 1}, {1, 2}, {1, 3}, {2, 2}, {1, 4}}) {
    for (const int keys : {128, 64}) {
      Tiling tiling{groups, splits, keys};
      const Dim tiles = ceil_div(attention.k.shape[1], keys);
      if (registers_of(attention, tiling) > tiling.register_limit() || splits > tiles.hint() ||
          shared_bytes(attention, tiling) > problem.hardware.shared_bytes) {
        continue;
      }
      const Dim blocks = shape[0] * shape[2] * ceil_div(shape[1], 64 * groups);
      const double waves =
          std::ceil(static_cast<double>(blocks.hint()) / problem.hardware.multiprocessors);
      const auto rounds = static_cast<double>(ceil_div(tiles, splits).hint());
      const double together = std::min<double>(waves, blocks_per_sm(problem, tiling));
      const double round_us = (keys + 8) * (0.0022 + 0.0036 * tiling.consumers() * together);
      for (const bool take_turns : {true, false}) {
        // The rotation needs every warpgroup to make as many rounds.
        tiling.take_turns = take_turns;
        if (take_turns && (tiling.consumers() == 1 || rounds < 3 || !is_multiple(tiles, splits)))
          continue;
        candidates.push_back({fmt::format("flash {}x{} split{}{}", 64 * groups, keys, splits,
                                          take_turns ? " turns" : ""),
                              waves / together * (1.5 + 0.2 * splits + rounds * round_us),
                              [&problem, tiling] { return generate_hopper(problem, tiling); }});
      }
    }
  }
}

}  // namespace

std::vector<Candidate> attention_candidates(const Problem& problem) {
  const plan::Attention& attention = *problem.group.as<plan::Attention>();
  if (size_of(problem.group.operand_type) != 2)
    throw ModelError("the GPU's attention needs 16-bit operands");
  // A tensor map cannot repeat an axis.
  const auto is_repeated = [](const plan::Operand& operand) {
    return std::ranges::any_of(operand.access.strides,
                               [](const Dim& stride) { return stride.is(0); });
  };
  std::vector<Candidate> candidates;
  if (problem.hardware.hopper_kernels && !problem.is_huge && !is_repeated(attention.q) &&
      !is_repeated(attention.k) && !is_repeated(attention.v)) {
    add_hopper_candidates(problem, candidates);
  }
  if (candidates.empty() || attention.k.shape[1].hint() <= 256) {
    for (const int warps : {4, 2}) {
      candidates.push_back({fmt::format("mma flash {}x64", 16 * warps),
                            candidates.empty() ? 0 : candidates.front().estimate_us + 0.1,
                            [&problem, warps] { return generate_portable(problem, warps); }});
    }
  }
  return candidates;
}

}  // namespace ingot::cuda

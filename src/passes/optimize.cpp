#include <algorithm>

#include "passes/passes.h"
#include "passes/quantized.h"
#include "passes/rules.h"

namespace ingot::passes {
namespace {

/// On the graph as it was exported, where its patterns are whole.
constexpr Rule kRecognize[] = {
    {"uniform constant", shrink_uniform_constant, true},
    {"index of uniform", index_uniform, true},
    {"sign of positions", compare_positions, true},
    {"neutral operand", drop_neutral_operand, true},
    {"cast round trip", drop_cast_round_trip},
    {"small power", expand_power},
    {"gelu", recognize_gelu},
    {"attention", recognize_attention},
    {"adjacent slices", join_adjacent_slices},
    {"rotation", rotate_by_views},
    {"weights on the right", put_weights_right},
    {"pointwise conv", pointwise_conv_to_matmul},
    {"patch conv", patch_conv_to_matmul},
    {"transposed conv", transposed_conv_by_phases},
};

/// Before any algebra hides which values lie on a grid.
constexpr Rule kQuantize[] = {
    {"kept levels", keep_levels},
    {"early quantisation", quantize_early},
    {"8-bit anchor", multiply_levels},
    {"8-bit anchor as floats", multiply_levels_as_floats},
};

/// Once channels are last, and anchors stand next to what surrounds them.
constexpr Rule kFold[] = {
    {"neutral operand", drop_neutral_operand},
    {"map before reshape", map_before_reshape},
    {"map before row view", map_before_row_view},
    {"negated constant", add_negated_constant},
    {"reciprocal", multiply_by_reciprocal},
    {"map into table", map_into_table, true},
    {"joined offsets", join_offsets},
    {"combined constants", combine_constants},
    {"sums scaled first", scale_sums_first},
    {"absorbed scale", absorb_scale},
    {"saturated clamp", drop_saturated_clamp},
    {"output scale", fold_output_scale},
    {"slice of one part", slice_of_one_part},
    {"conv padding", fold_padding},
    {"frames as a batch", frames_to_batch},
    {"constant projected apart", project_constant_apart},
};

/// Once siblings are merged, so that their operand has one user.
constexpr Rule kReorder[] = {
    {"merged projections", merge_projections},
    {"sum of projections", project_sum_at_once},
    {"sum of 8-bit projections", add_levels_at_once},
    {"norm affine", fold_norm_affine},
    {"projection before upsampling", project_before_upsampling},
    {"projection of concat", split_projection_of_concat},
    {"concat of whole producer", concat_whole_producer},
    {"long reduction", split_long_reduction},
    {"wide pool", separate_wide_pool},
    {"space to depth", space_to_depth},
    {"narrow groups", merge_narrow_groups},
    {"spread gate", spread_gate},
    {"one column", sum_for_one_column},
    {"combined constants", combine_constants},
};

constexpr Rule kTidy[] = {
    {"combined constants", combine_constants},
    {"combined biases", combine_biases},
};

bool has_levels(const ir::Graph& graph) {
  return std::ranges::any_of(ir::topological_order(graph.outputs),
                             [](const ir::Value& x) { return holds_levels(x->dtype); });
}

}  // namespace

ir::Graph optimize(const ir::Graph& graph, const plan::Target& target) {
  ir::Graph result = Rewriter::run(graph, target, kRecognize);
  result = choose_layouts(result);
  if (has_levels(result)) result = Rewriter::run(result, target, kQuantize);
  result = Rewriter::run(result, target, kFold);
  result = merge_siblings(result, target);
  result = Rewriter::run(result, target, kReorder);
  result = narrow_to_slices(result);
  if (!target.matmul_row_moments) return result;
  return Rewriter::run(fold_norms(result, target), target, kTidy);
}

}  // namespace ingot::passes

#pragma once

#include "passes/rewriter.h"

/// The rewrites that `optimize` puts in order. docs/rewrites.md says what each is for.
namespace ingot::passes {

using RuleFunction = ir::Value(const ir::Value& node, const Rewriter& context);

// uniform.cpp
RuleFunction shrink_uniform_constant;
RuleFunction index_uniform;
RuleFunction compare_positions;
RuleFunction drop_neutral_operand;

// arithmetic.cpp
RuleFunction drop_cast_round_trip;
RuleFunction expand_power;
RuleFunction recognize_gelu;
RuleFunction add_negated_constant;
RuleFunction multiply_by_reciprocal;
RuleFunction combine_constants;
RuleFunction combine_biases;

// attention.cpp
RuleFunction recognize_attention;

// concats.cpp
RuleFunction join_adjacent_slices;
RuleFunction slice_of_one_part;
RuleFunction rotate_by_views;
RuleFunction concat_whole_producer;

// reductions.cpp
RuleFunction split_long_reduction;
RuleFunction separate_wide_pool;
RuleFunction sum_for_one_column;

// convolutions.cpp
RuleFunction fold_padding;
RuleFunction frames_to_batch;
RuleFunction pointwise_conv_to_matmul;
RuleFunction patch_conv_to_matmul;
RuleFunction transposed_conv_by_phases;
RuleFunction space_to_depth;
RuleFunction merge_narrow_groups;

// epilogues.cpp
RuleFunction map_before_reshape;
RuleFunction map_before_row_view;
RuleFunction spread_gate;

// weights.cpp
RuleFunction put_weights_right;
RuleFunction fold_output_scale;
RuleFunction fold_norm_affine;
RuleFunction project_constant_apart;
RuleFunction merge_projections;
RuleFunction project_sum_at_once;

// upsampling.cpp
RuleFunction project_before_upsampling;
RuleFunction split_projection_of_concat;

// quantized_anchors.cpp
RuleFunction multiply_levels;
RuleFunction multiply_levels_as_floats;

// requantize.cpp
RuleFunction keep_levels;
RuleFunction quantize_early;
RuleFunction map_into_table;
RuleFunction join_offsets;
RuleFunction scale_sums_first;
RuleFunction absorb_scale;
RuleFunction add_levels_at_once;
RuleFunction drop_saturated_clamp;

// These need to see more than a node and what it depends on.

/// Computes each node in the order in which its main operand lies in memory.
ir::Graph choose_layouts(const ir::Graph& graph);
/// Turns the projections of one value into a single wider one.
ir::Graph merge_siblings(const ir::Graph& graph, const plan::Target& target);
/// Leaves a norm's statistics to the kernels of the projections that read it.
ir::Graph fold_norms(const ir::Graph& graph, const plan::Target& target);
/// Computes only the part of each node that slices go on to read.
ir::Graph narrow_to_slices(const ir::Graph& graph);

}  // namespace ingot::passes

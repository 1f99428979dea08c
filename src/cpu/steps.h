#pragma once

#include "cpu/chain.h"
#include "cpu/step.h"
#include "cpu/weights.h"

/// One way each to run a kind of group. Anchors must be as `normalize_anchors` leaves them.
namespace ingot::cpu {

/// Pointwise and Rows.
std::unique_ptr<Step> make_expression_step(const Binding& binding);
/// Rows that are one sum or maximum over a small window. Null for any other group.
std::unique_ptr<Step> make_window_step(const Binding& binding);
/// Any MatMul or Conv. `weights` is null where the second operand is not constant.
std::unique_ptr<BandedStep> make_gemm_step(const Binding& binding, const Weights* weights);
std::unique_ptr<Step> make_winograd_step(const Binding& binding, const Weights& weights);
std::unique_ptr<BandedStep> make_depthwise_step(const Binding& binding, const Weights& weights);
/// Whether a convolution with constant F32 weights is depthwise, and has a stride of 1 along its
/// lines. The next step then takes an input with any strides.
bool can_run_on_planes(const ir::prim::Conv& conv, const ir::Shape& w);
/// Shorter lines leave too many lanes idle.
constexpr int64_t kNarrowestPlane = 32;
std::unique_ptr<Step> make_planes_step(const Binding& binding, const Weights& weights);
std::unique_ptr<Step> make_attention_step(const Binding& binding);
std::unique_ptr<Step> make_opaque_step(const Binding& binding);

}  // namespace ingot::cpu

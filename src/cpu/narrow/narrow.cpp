// Which anchors have a narrow kernel, and which kernel.

#include "cpu/narrow/weights.h"

namespace ingot::cpu::narrow {
namespace {

/// A depthwise kernel keeps all that a tile reaches in floats, whose sums are exact for so many.
constexpr int64_t kWidestStencil = 400;
/// Groups of fewer filters leave most of each vector idle.
constexpr int64_t kFewestFilters = 8;

/// `w` has the shape that the primitive or the plan gives it.
bool suits(const ir::prim::Conv* conv, const ir::Shape& w, DType operands) {
  const bool is_integer = operands == DType::U8 || operands == DType::I8;
  if (!is_integer && !(operands == DType::BF16 && multiplies_bf16())) return false;
  if (conv == nullptr) return ir::product(std::span(w).first(w.size() - 2)).is(1);
  if (conv->transposed) return false;
  const int64_t filters = w[0].hint() / conv->groups;
  if (conv->groups == 1 || filters >= kFewestFilters) return true;
  int64_t reach = 1;
  for (size_t i = 0; i < conv->dilations.size() && reach <= kWidestStencil; ++i) {
    reach *= (w[i + 1].hint() - 1) * conv->dilations[i] + conv->strides[i];
  }
  return filters == 1 && w.back().is(1) && w.size() <= 4 && reach <= kWidestStencil;
}

/// Winograd's method in FP32 does a third of the work, which outruns BF16 in vector registers.
bool favours_winograd(const ir::Node& node) {
  constexpr int64_t kFewestPixels = 400;
  const auto* conv = node.as<ir::prim::Conv>();
  if (conv == nullptr || node.rank() != 4 || conv->groups != 1) return false;
  const ir::Shape& w = node.inputs[1]->shape;
  return w[1].is(3) && w[2].is(3) && w[3].hint() >= kWinogradChannels &&
         conv->strides == std::vector<int64_t>{1, 1} &&
         node.size().hint() / w[0].hint() >= kFewestPixels &&
         !multipliers(DType::BF16)[0]->has_tiles();
}

}  // namespace

bool multiplies_bf16() { return !multipliers(DType::BF16).empty(); }

bool has_kernel(const ir::Node& anchor, DType operands) {
  return anchor.is<ir::prim::MatMul, ir::prim::Conv>() && anchor.inputs[1]->is_constant &&
         suits(anchor.as<ir::prim::Conv>(), anchor.inputs[1]->shape, operands);
}

bool has_kernel(const plan::Group& group) {
  const auto* conv = group.as<plan::Conv>();
  if (conv == nullptr && group.as<plan::MatMul>() == nullptr) return false;
  const std::vector<const plan::Operand*> operands = operands_of(group);
  return operands[1]->constant &&
         suits(conv ? &conv->attributes : nullptr, operands[1]->shape, group.operand_type);
}

bool prefers_bf16(const ir::Node& node) {
  if (!multiplies_bf16()) return false;
  if (node.is<ir::prim::Attention>()) {
    constexpr int64_t kFewestQueries = 16;  // To pay for packing the keys and values.
    return node.shape[1].hint() >= kFewestQueries;
  }
  return !node.is_anchor() || (has_kernel(node, DType::BF16) && !favours_winograd(node));
}

ConvShape shape_of(const Binding& binding) {
  if (const auto* conv = binding.group.as<plan::Conv>()) return {binding, *conv};
  const auto& [a, b, column_axes] = *binding.group.as<plan::MatMul>();
  const plan::Conv along_rows{.attributes = {{1}, {1}, {0}, {0}},
                              .x = a,
                              .w = {.shape = {b.shape[1], 1, b.shape[2]}},
                              .result = {a.shape[0], a.shape[1], b.shape[1]}};
  return {binding, along_rows};
}

Input::Input(const Binding& binding, const ConvShape& shape)
    : buffer(shape.input.buffer),
      element_bytes(static_cast<int64_t>(size_of(binding.group.operand_type))),
      offset(shape.input.offset * element_bytes),
      buffer_bytes(binding(binding.schedule.buffers[buffer].size) * element_bytes) {}

std::unique_ptr<Step> make_step(const Binding& binding, const Weights& weights) {
  if (weights.multiplier == nullptr) return make_depthwise_step(binding, weights);
  return weights.winograd ? make_winograd_step(binding, weights) : make_gemm_step(binding, weights);
}

}  // namespace ingot::cpu::narrow

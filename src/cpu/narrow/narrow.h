#pragma once

#include "cpu/step.h"

/// What the rest of the back end knows of the INT8 and BF16 kernels.
namespace ingot::cpu::narrow {

struct Weights;

/// Whether a MatMul or Conv has a kernel here, if its operands are of this type.
bool has_kernel(const ir::Node& anchor, DType operands);
bool has_kernel(const plan::Group& group);

/// Whether the processor has instructions for BF16 products.
bool multiplies_bf16();
/// Whether a node is best given the type BF16 where that is allowed, and not F32.
bool prefers_bf16(const ir::Node& node);

/// How to pack a group's constant operand.
struct Packing {
  uint64_t key;  // Equal for packings that serve each other's groups.
  /// `allocate` is called once, and the result keeps what it gave.
  std::function<std::shared_ptr<Weights>(
      const Tensor& values, const std::function<std::shared_ptr<std::byte>(size_t)>& allocate)>
      pack;
};

/// The shapes in `binding`, which must outlive the result, choose the method.
Packing choose_packing(const Binding& binding);
std::unique_ptr<Step> make_step(const Binding& binding, const Weights& weights);

/// Whether its operands lie as the next step needs them, apart from the bias.
bool attends_in_bf16(const plan::Schedule& schedule, const plan::Attention& attention);
std::unique_ptr<Step> make_attention_step(const Binding& binding);

}  // namespace ingot::cpu::narrow

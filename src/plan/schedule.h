#pragma once

#include <functional>

#include "plan/group.h"

namespace ingot::plan {

struct Buffer {
  enum class Kind : uint8_t { Input, Output, Constant, Arena };

  Kind kind = Kind::Arena;
  DType dtype = DType::F32;  // As stored, which for F32 values may be narrower.
  Dim size;                  // In elements.
  int position = 0;          // Among the inputs or the outputs, which are dense and row-major.
  ir::Value constant;        // To evaluate, dense and row-major. It has type `dtype`.
};

/// A whole graph as kernels, in an order in which they can run. It serves all shapes that its
/// symbols admit.
struct Schedule {
  std::vector<Buffer> buffers;
  std::vector<Group> groups;
  /// Small buffers' memory is not reused at once, where that takes little more of it, so that
  /// independent groups can run side by side.
  bool delays_reuse = false;
};

/// What fusion needs to know of a back end.
struct Target {
  /// The type in which an anchor multiplies, or an F32 activation may be stored.
  std::function<DType(const ir::Node&)> float_type = [](const ir::Node&) { return DType::F32; };
  /// Whether an anchor can read its operand at `position` in place. If not, it gets a row-major
  /// copy whose rows are padded to `row_alignment`. For Attention, position -1 asks about the
  /// result.
  std::function<bool(const ir::Node& anchor, int position, const Operand&)> accepts =
      [](const ir::Node&, int, const Operand&) { return true; };
  /// Whether the back end has a kernel for an Attention node. If not, it stays in pieces.
  std::function<bool(const ir::Node&)> has_attention = [](const ir::Node&) { return true; };
  /// Whether the back end has a kernel for a MatMul or Conv of 8-bit operands. If not, they are
  /// dequantised first. The second operand need not be constant.
  std::function<bool(const ir::Node& anchor)> multiplies_8_bits = [](const ir::Node&) {
    return false;
  };
  /// Whether its attention can also quantise the result.
  bool attention_stores_8_bits = false;
  /// In elements, of more than a byte and of one.
  int64_t row_alignment = 1;
  int64_t byte_row_alignment = 1;
  /// A strided convolution of very few channels is rearranged to have a multiple of this many.
  int64_t conv_channel_multiple = 1;
  /// Whether a MatMul of 16-bit operands, with a constant b, can give RowSum and RowSquares.
  bool matmul_row_moments = false;
  /// The arithmetic that takes as long as starting one more dependent kernel.
  double flops_per_launch = 0;
  /// Reductions with fewer rows than this leave the device idle, and are split if they are long.
  int64_t parallel_rows = 1;
  /// Compute constant expressions like any other. This is how they get evaluated.
  bool computes_constants = false;

  int64_t row_alignment_of(DType dtype) const {
    return size_of(dtype) == 1 ? byte_row_alignment : row_alignment;
  }
};

/// Where each Arena buffer lies for one set of shapes. Buffers share memory only if their
/// lifetimes, from the first group that writes them to the last that reads them, are disjoint.
struct ArenaLayout {
  static constexpr size_t kAlignment = 256;
  std::vector<size_t> offsets;  // By buffer, in bytes.
  size_t bytes = 0;
};

ArenaLayout lay_out_arena(const Schedule& schedule, ir::Bindings bindings);

/// The work that a group cannot avoid.
struct Work {
  double flops = 0;
  double bytes = 0;
};

Work work_of(const Schedule& schedule, const Group& group, ir::Bindings bindings);

/// Such as "conv 3x3 [1, 56, 56, 64] -> 64".
std::string summary(const Group& group);
/// Every group with its expressions, for diagnostics.
std::string text(const Schedule& schedule);

}  // namespace ingot::plan

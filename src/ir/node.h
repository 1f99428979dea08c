#pragma once

#include <ingot/tensor.h>

#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ir/dim.h"
#include "ir/scalar_op.h"

/// The primitives. Each struct holds the attributes of one; `ir/ops.h` builds them.
namespace ingot::ir::prim {

// Sources.

struct Input {
  int position;
};
struct Constant {
  Tensor tensor;
};
/// I64 [n]: 0, 1, ... n - 1.
struct Iota {};
/// A small I64 tensor, in row-major order, whose elements are not all static.
struct Dims {
  std::vector<Dim> values;
};

/// Element by element. Every operand has the node's shape.
struct Map {
  ScalarOp op;
};

// Views. The node's shape completes the attributes.

struct Reshape {};
/// Axis i of the result is axis `order[i]` of the operand.
struct Transpose {
  std::vector<int> order;
};
/// Repeats axes of extent 1. The rank stays.
struct Broadcast {};
/// result[i] = x[start + i * step] on each axis. Steps may be negative.
struct Slice {
  std::vector<Dim> starts;
  std::vector<int64_t> steps;
};
/// Appends an axis k: result[.., i, .., k] = x[.., i * stride + k * dilation, ..].
struct Window {
  int axis;
  int64_t stride;
  int64_t dilation;
};
/// (x, fill): `before` elements of the rank-0 `fill` precede x on each axis; more complete the
/// shape.
struct Pad {
  std::vector<Dim> before;
};
struct Concat {
  int axis;
};

// Indexing. Indices are I64 and within range; `ScalarOp::CheckIndex` makes them so.

/// (x, indices): result[.., i, ..] = x[.., indices[.., i, ..], ..]. The indices have the result's
/// shape, and x differs from it on `axis` only.
struct Gather {
  int axis;
};
/// (x, indices [n, taps], weights [n, taps]), with a static number of taps:
/// result[.., i, ..] = sum over t of weights[i, t] * x[.., indices[i, t], ..].
struct Resample {
  int axis;
};
/// (x, indices, updates): x, but result[.., indices[.., i, ..], ..] takes or is combined with
/// updates[.., i, ..], in order of i. Indices and updates share a shape, which differs from x's on
/// `axis` only.
struct Scatter {
  int axis;
  std::optional<ReduceOp> combine;
};

// Along axes.

/// Keeps the reduced axes, which ascend, at extent 1. ArgMin and ArgMax take one axis.
struct Reduce {
  ReduceOp op;
  std::vector<int> axes;
};
/// The inclusive running Sum, Prod, Min or Max along the last axis.
struct Scan {
  ReduceOp op;
};
/// The I64 positions that sort the last axis, stably. NaN counts as the largest value.
struct ArgSort {
  bool descending;
};
/// Greedy non-maximum suppression. (boxes F32 [b, n, 4] as min y, min x, max y, max x, best first;
/// candidates Bool [b, n]; threshold F32 []) gives Bool [b, n]: the candidates whose IoU with no
/// kept earlier box exceeds the threshold.
struct Suppress {};

// Anchors. The operands of MatMul and Conv share a type, which is also the result's, unless they
// have 8 bits: U8 or I8 times I8 gives I32, exactly, and F8 times F8 gives F32. Padding is level 0.

/// Contracts the LAST axis of both operands: (a [.., k], b [n, k]) gives [.., n], and
/// (a [batch.., m, k], b [batch.., n, k]) with equal batch extents gives [batch.., m, n].
struct MatMul {};
/// (x [n, spatial.., c], w [o, kernel.., c / groups]) gives [n, spatial.., o], with one to three
/// spatial axes. x[i * stride + k * dilation - pad_before] meets w[k] in result[i]; when
/// `transposed`, x[i] meets w[k] in result[i * stride + k * dilation - pad_before].
struct Conv {
  std::vector<int64_t> strides;
  std::vector<int64_t> dilations;
  std::vector<int64_t> pads_before;
  std::vector<int64_t> pads_after;  // When transposed, negative ones extend the result.
  int64_t groups = 1;
  bool transposed = false;
};
/// (q [b, queries, h, d], k [b, keys, h, d], v [b, keys, h, e], optional bias [b, h, queries,
/// keys]) gives softmax(scale * q.k + bias) v as [b, queries, h, e]. Operands are F32.
struct Attention {
  double scale;
  bool zero_if_masked;  // A row whose scores are all minus infinity gives 0, and not NaN.
  /// A result of 8 bits is `cast(round(y * result_scale) + result_zero)`, without the round for F8.
  DType result_type = DType::F32;
  double result_scale = 1;
  double result_zero = 0;
};

}  // namespace ingot::ir::prim

namespace ingot::ir {

using Primitive = std::variant<prim::Input, prim::Constant, prim::Iota, prim::Dims, prim::Map,
                               prim::Reshape, prim::Transpose, prim::Broadcast, prim::Slice,
                               prim::Window, prim::Pad, prim::Concat, prim::Gather, prim::Resample,
                               prim::Scatter, prim::Reduce, prim::Scan, prim::ArgSort,
                               prim::Suppress, prim::MatMul, prim::Conv, prim::Attention>;

/// The ONNX node that a primitive came from, for errors, selectors and profiles.
struct Origin {
  std::string name;
  std::string op_type;
  std::vector<std::string> outputs;
};

struct Node;
/// A tensor in a graph. Nodes are immutable, so a rewrite builds new ones.
using Value = std::shared_ptr<const Node>;

/// Only a Constant can be empty: the builder folds whatever else has or reads no elements, and
/// guards the other extents to be positive.
struct Node {
  Primitive primitive;
  std::vector<Value> inputs;
  DType dtype = DType::F32;
  Shape shape;
  std::shared_ptr<const Origin> origin;  // May be null.
  /// Equal for nodes that compute the same from the same, in any process. Ignores origins.
  uint64_t fingerprint = 0;
  /// Depends on no input and no symbol. Large constants stay unevaluated until a back end asks.
  bool is_constant = false;

  Node() = default;
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();  // Iterative, since chains can be deeper than the stack.

  int rank() const { return static_cast<int>(shape.size()); }
  Dim size() const { return product(shape); }
  template <class P>
  const P* as() const {
    return std::get_if<P>(&primitive);
  }
  template <class... P>
  bool is() const {
    return (std::holds_alternative<P>(primitive) || ...);
  }
  bool is(ScalarOp op) const { return is<prim::Map>() && as<prim::Map>()->op == op; }
  bool is_anchor() const { return is<prim::MatMul, prim::Conv, prim::Attention>(); }
  bool is_8_bit_anchor() const { return is_anchor() && size_of(inputs[1]->dtype) == 1; }
  /// Whether each element is the operand's element at an affine function of its position.
  bool is_strided_view() const {
    return is<prim::Reshape, prim::Transpose, prim::Broadcast, prim::Slice, prim::Window>();
  }
};

/// Nodes built on this thread while it lives get this origin.
class OriginScope {
 public:
  explicit OriginScope(std::shared_ptr<const Origin> origin);
  OriginScope(const OriginScope&) = delete;
  OriginScope& operator=(const OriginScope&) = delete;
  ~OriginScope();

 private:
  std::shared_ptr<const Origin> previous_;
};

/// Such as "matmul" or "sigmoid".
std::string name_of(const Node& node);

}  // namespace ingot::ir

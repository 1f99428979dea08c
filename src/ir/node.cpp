#include "ir/node.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "ir/build.h"
#include "ir/fold.h"
#include "support/hash.h"
#include "support/overloaded.h"

namespace ingot::ir {
namespace {

thread_local std::shared_ptr<const Origin> current_origin;

/// The words that make up a fingerprint.
class Words {
 public:
  template <class... Items>
  void add(const Items&... items) {
    (push(items), ...);
  }
  uint64_t hash() const { return hash_bytes(words_.data(), words_.size() * sizeof(uint64_t)); }

 private:
  void push(const Dim& dim) { words_.push_back(dim.hash()); }
  void push(const Value& value) { words_.push_back(value->fingerprint); }
  template <class T>
    requires std::integral<T> || std::is_enum_v<T>
  void push(T word) {
    words_.push_back(static_cast<uint64_t>(word));
  }
  template <class T>
  void push(const std::vector<T>& items) {
    push(items.size());
    for (const T& item : items) push(item);
  }

  std::vector<uint64_t> words_;
};

uint64_t fingerprint_of(const Node& node) {
  Words words;
  words.add(node.primitive.index(), node.dtype, node.shape, node.inputs);
  std::visit(Overloaded{
                 [&](const prim::Input& p) { words.add(p.position); },
                 [&](const prim::Constant& p) {
                   words.add(hash_bytes(p.tensor.data(), p.tensor.bytes()));
                 },
                 [&](const prim::Dims& p) { words.add(p.values); },
                 [&](const prim::Map& p) { words.add(p.op); },
                 [&](const prim::Transpose& p) { words.add(p.order); },
                 [&](const prim::Slice& p) { words.add(p.starts, p.steps); },
                 [&](const prim::Window& p) { words.add(p.axis, p.stride, p.dilation); },
                 [&](const prim::Pad& p) { words.add(p.before); },
                 [&](const prim::Concat& p) { words.add(p.axis); },
                 [&](const prim::Gather& p) { words.add(p.axis); },
                 [&](const prim::Resample& p) { words.add(p.axis); },
                 [&](const prim::Scatter& p) {
                   words.add(p.axis, p.combine.has_value(), p.combine.value_or(ReduceOp::Sum));
                 },
                 [&](const prim::Reduce& p) { words.add(p.op, p.axes); },
                 [&](const prim::Scan& p) { words.add(p.op); },
                 [&](const prim::ArgSort& p) { words.add(p.descending); },
                 [&](const prim::Conv& p) {
                   words.add(p.strides, p.dilations, p.pads_before, p.pads_after, p.groups,
                             p.transposed);
                 },
                 [&](const prim::Attention& p) {
                   words.add(std::bit_cast<uint64_t>(p.scale), p.zero_if_masked, p.result_type,
                             std::bit_cast<uint64_t>(p.result_scale),
                             std::bit_cast<uint64_t>(p.result_zero));
                 },
                 []<class P>(const P&) { static_assert(std::is_empty_v<P>); },
             },
             node.primitive);
  return words.hash();
}

bool is_static(const std::vector<Dim>& dims) { return std::ranges::all_of(dims, &Dim::is_static); }

bool is_constant(const Node& node) {
  if (node.is<prim::Input, prim::Dims>() || !is_static(node.shape)) return false;
  if (const auto* slice = node.as<prim::Slice>(); slice && !is_static(slice->starts)) return false;
  if (const auto* pad = node.as<prim::Pad>(); pad && !is_static(pad->before)) return false;
  return std::ranges::all_of(node.inputs, [](const Value& x) { return x->is_constant; });
}

void check_size(const Shape& shape, DType dtype) {
  auto bytes = static_cast<int64_t>(size_of(dtype));
  for (const Dim& extent : shape) {
    if (__builtin_mul_overflow(bytes, extent.hint(), &bytes)) {
      build::fail("a tensor of shape {} is too large", text(shape));
    }
  }
}

}  // namespace

Node::~Node() {
  std::vector<Value> pending = std::move(inputs);
  while (!pending.empty()) {
    const Value last = std::move(pending.back());
    pending.pop_back();
    // Holding the operands here ends the recursion in the destructor of `last`.
    if (last.use_count() == 1) {
      pending.insert(pending.end(), last->inputs.begin(), last->inputs.end());
    }
  }
}

OriginScope::OriginScope(std::shared_ptr<const Origin> origin)
    : previous_(std::exchange(current_origin, std::move(origin))) {}

OriginScope::~OriginScope() { current_origin = std::move(previous_); }

std::string name_of(const Node& node) {
  static constexpr auto kNames = std::to_array<std::string_view>(
      {"input", "constant", "iota",     "dims",   "map",    "reshape",  "transpose", "broadcast",
       "slice", "window",   "pad",      "concat", "gather", "resample", "scatter",   "reduce",
       "scan",  "arg_sort", "suppress", "matmul", "conv",   "attention"});
  static_assert(kNames.size() == std::variant_size_v<Primitive>);
  if (const auto* map = node.as<prim::Map>()) return std::string(name_of(map->op));
  if (const auto* reduce = node.as<prim::Reduce>()) {
    return fmt::format("reduce_{}", name_of(reduce->op));
  }
  return std::string(kNames[node.primitive.index()]);
}

Value build::node(Primitive primitive, std::vector<Value> inputs, DType dtype, Shape shape) {
  if (!is_empty(shape)) {
    check_size(shape, dtype);
  } else if (!std::holds_alternative<prim::Constant>(primitive)) {
    return empty(dtype, shape);
  }
  auto node = std::make_shared<Node>();
  node->primitive = std::move(primitive);
  node->inputs = std::move(inputs);
  node->dtype = dtype;
  node->shape = std::move(shape);
  node->origin = current_origin;
  node->fingerprint = fingerprint_of(*node);
  node->is_constant = is_constant(*node);
  return fold(node);
}

}  // namespace ingot::ir

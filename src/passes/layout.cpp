// Lets reshapes and transposes sink through a graph until they cancel or meet an anchor.

#include <algorithm>
#include <tuple>

#include "passes/arrangement.h"
#include "passes/match.h"
#include "passes/rules.h"
#include "passes/walk.h"

namespace ingot::passes {
namespace {

using namespace ir;

/// Who chose the order of a tensor's data. Where operands disagree, the later kind wins.
enum class Source : uint8_t { Constant, Input, Product, Conv };

class LayoutPass {
 public:
  explicit LayoutPass(const Graph& graph)
      : graph_(graph),
        walk_(graph),
        tensors_(walk_.size()),
        values_(walk_.size()),
        sources_(walk_.size()) {}

  Graph run() {
    for (int index = 0; index < walk_.size(); ++index) {
      const Value& node = walk_[index];
      // A Broadcast is arranged on demand, since most readers only need its operand.
      if (node->inputs.empty() || (node->is_constant && !node->is_strided_view())) {
        tensors_[index] = Arrangement(node);
        sources_[index] = node->is<prim::Input>() ? Source::Input : Source::Constant;
        continue;
      }
      const OriginScope origin(node->origin);
      const Value& main = main_operand(node);
      sources_[index] = !node->is_anchor()       ? sources_[walk_.index_of(main)]
                        : node->is<prim::Conv>() ? Source::Conv
                                                 : Source::Product;
      if (!node->is<prim::Broadcast>()) tensors_[index] = arrange(node, main);
    }
    Graph result{graph_.inputs, {}};
    for (const Value& x : graph_.outputs) result.outputs.push_back(value_of(x));
    return result;
  }

 private:
  const Arrangement& tensor_of(const Value& x) {
    Arrangement& tensor = tensors_[walk_.index_of(x)];
    if (tensor.data()) return tensor;
    Arrangement small = tensor_of(x->inputs[0]);
    const std::vector<int> axes = changed_axes(x, small);
    Shape shape = small.data()->shape;
    for (int axis : axes) shape[small.parts(axis)[0]] = x->shape[axis];
    return tensor = small.with_data(broadcast(small.data(), shape), x->shape);
  }

  const Value& value_of(const Value& x) {
    Value& value = values_[walk_.index_of(x)];
    if (value) return value;
    const OriginScope origin(x->origin);
    return value = x->is<prim::Broadcast>() ? broadcast(value_of(x->inputs[0]), x->shape)
                                            : tensor_of(x).value();
  }

  Value in_frame(const Value& x, const Arrangement& frame, int free_axis = -1) {
    return tensor_of(unbroadcast(x)).in_frame_of(frame, free_axis);
  }

  /// The operand whose order the result takes.
  const Value& main_operand(const Value& node) {
    if (!node->is<prim::Map, prim::Concat>() || node->inputs.size() == 1) return node->inputs[0];
    const auto weight = [&](const Value& x) {
      const Value& small = unbroadcast(x);
      const int64_t size = small->size().hint();
      return std::tuple(small == x, small == x ? 0 : size, sources_[walk_.index_of(x)],
                        node->is<prim::Concat>() ? size : 0, !tensor_of(small).is_permuted(),
                        -tensor_of(small).data()->rank());
    };
    return *std::ranges::max_element(node->inputs, {}, weight);
  }

  /// Isolates, and lists, the axes that a Broadcast, Pad or Slice changes.
  static std::vector<int> changed_axes(const Value& node, Arrangement& x) {
    std::vector<int> axes;
    const auto* slice = node->as<prim::Slice>();
    for (int axis = 0; axis < node->rank(); ++axis) {
      if (same(node->shape[axis], node->inputs[0]->shape[axis]) &&
          !(slice && slice->steps[axis] != 1)) {
        continue;
      }
      x.isolate(axis);
      axes.push_back(axis);
    }
    return axes;
  }

  static int isolated(Arrangement& x, int axis) {
    x.isolate(axis);
    return x.parts(axis)[0];
  }

  Arrangement arrange(const Value& node, const Value& main) {
    Arrangement x = tensor_of(main);
    if (node->is<prim::Reshape>()) {
      x.reshape(node->shape);
      return x;
    }
    if (const auto* transpose = node->as<prim::Transpose>()) {
      x.transpose(transpose->order);
      return x;
    }
    if (const auto* attention = node->as<prim::Attention>(); attention && node->shape[2].is(1)) {
      return find_heads(node, x);
    }
    if (const Value data = on_data(node, x)) return x.with_data(data, node->shape);
    std::vector<Value> operands;
    for (const Value& operand : node->inputs) operands.push_back(value_of(operand));
    return Arrangement(rebuild(node, std::move(operands)));
  }

  /// The node's work done on the data of its main operand, if it can be.
  Value on_data(const Value& node, Arrangement& x) {
    if (node->is<prim::Map>()) {
      std::vector<Value> operands;
      for (const Value& operand : node->inputs) operands.push_back(in_frame(operand, x));
      return broadcast(map_like(node, std::move(operands)), x.data()->shape);
    }
    if (const auto* p = node->as<prim::Reduce>()) {
      std::vector<int> axes;
      for (int axis : p->axes) {
        if (gives_position(p->op)) x.isolate(axis);
        axes.insert(axes.end(), x.parts(axis).begin(), x.parts(axis).end());
      }
      return reduce(p->op, x.data(), axes);
    }
    if (const auto* p = node->as<prim::Window>()) {
      const int axis = isolated(x, p->axis);
      return window(x.data(), axis, node->shape.back(), p->stride, p->dilation);
    }
    if (const auto* p = node->as<prim::Resample>()) {
      const int axis = isolated(x, p->axis);
      return resample(x.data(), value_of(node->inputs[1]), value_of(node->inputs[2]), axis);
    }
    if (const auto* p = node->as<prim::Gather>()) {
      const int axis = isolated(x, p->axis);
      const Value indices = in_frame(node->inputs[1], x, p->axis);
      return gather(x.data(),
                    broadcast(indices, with_extent(x.data()->shape, axis, node->shape[p->axis])),
                    axis);
    }
    if (const auto* p = node->as<prim::Concat>()) {
      const int axis = isolated(x, p->axis);
      std::vector<Value> parts;
      for (const Value& part : node->inputs) {
        parts.push_back(broadcast(in_frame(part, x, p->axis),
                                  with_extent(x.data()->shape, axis, part->shape[p->axis])));
      }
      return concat(std::move(parts), axis);
    }
    if (node->is<prim::Slice>()) return slice_data(node, x);
    if (node->is<prim::Pad>()) return pad_data(node, x);
    if (node->is<prim::MatMul>() && node->inputs[1]->rank() == 2 && !x.is_permuted()) {
      if (isolated(x, node->rank() - 1) != x.data()->rank() - 1) return nullptr;
      return matmul(x.data(), value_of(node->inputs[1]));
    }
    return nullptr;
  }

  static Value slice_data(const Value& node, Arrangement& x) {
    const prim::Slice& original = *node->as<prim::Slice>();
    const std::vector<int> axes = changed_axes(node, x);
    Shape shape = x.data()->shape;
    std::vector<Dim> starts(shape.size(), 0);
    std::vector<int64_t> steps(shape.size(), 1);
    for (int axis : axes) {
      const int part = x.parts(axis)[0];
      shape[part] = node->shape[axis];
      starts[part] = original.starts[axis];
      steps[part] = original.steps[axis];
    }
    return slice(x.data(), starts, steps, shape);
  }

  Value pad_data(const Value& node, Arrangement& x) {
    const std::vector<int> axes = changed_axes(node, x);
    const std::vector<Dim> original_after = padding_after(*node);
    std::vector<Dim> before(x.data()->rank(), 0);
    std::vector<Dim> after = before;
    for (int axis : axes) {
      before[x.parts(axis)[0]] = node->as<prim::Pad>()->before[axis];
      after[x.parts(axis)[0]] = original_after[axis];
    }
    return pad(x.data(), before, after, value_of(node->inputs[1]));
  }

  /// Attention of rank 3 has its heads in the batch. They are the parts of the batch that lie
  /// inside the tokens.
  Arrangement find_heads(const Value& node, const Arrangement& q) {
    Dim heads = 1;
    const std::vector<int>& batch = q.parts(0);
    for (auto part = batch.rbegin(); part != batch.rend(); ++part) {
      if (q.parts(1).empty() || *part < q.parts(1).front()) break;
      heads = heads * q.data()->shape[*part];
    }
    const Dim rest = node->shape[0] / heads;
    const auto split = [&](int position) {
      Arrangement x = tensor_of(node->inputs[position]);
      x.reshape({rest, heads, x.shape()[1], x.shape()[3]});
      x.transpose({0, 2, 1, 3});
      return x.value();
    };
    Value bias;
    if (node->inputs.size() > 3) {
      bias = value_of(node->inputs[3]);
      bias = reshape(bias, {rest, heads, bias->shape[2], bias->shape[3]});
    }
    Arrangement result(attention(split(0), split(1), split(2), bias, *node->as<prim::Attention>()));
    result.transpose({0, 2, 1, 3});
    result.reshape(node->shape);
    return result;
  }

  const Graph& graph_;
  const Walk walk_;
  std::vector<Arrangement> tensors_;
  std::vector<Value> values_;
  std::vector<Source> sources_;
};

}  // namespace

Graph choose_layouts(const Graph& graph) { return LayoutPass(graph).run(); }

}  // namespace ingot::passes

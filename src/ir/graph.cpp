#include "ir/graph.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstring>
#include <unordered_map>

#include "ir/elements.h"
#include "ir/flat_index.h"
#include "support/overloaded.h"

namespace ingot::ir {
namespace {

std::string attributes_text(const Node& node) {
  constexpr int64_t kShownElements = 6;
  return std::visit(
      Overloaded{
          [](const prim::Input& p) { return fmt::format(" {}", p.position); },
          [](const prim::Constant& p) {
            if (p.tensor.size() > kShownElements) return std::string();
            return fmt::format(" [{:g}]", fmt::join(to_reals(p.tensor), ", "));
          },
          [](const prim::Dims& p) { return " " + text(p.values); },
          [](const prim::Transpose& p) { return fmt::format(" {}", p.order); },
          [](const prim::Slice& p) {
            return fmt::format(" from {} by {}", text(p.starts), p.steps);
          },
          [](const prim::Window& p) {
            return fmt::format(" axis {} stride {} dilation {}", p.axis, p.stride, p.dilation);
          },
          [](const prim::Pad& p) { return " before " + text(p.before); },
          [](const prim::Reduce& p) { return fmt::format(" axes {}", p.axes); },
          [](const prim::Scan& p) { return fmt::format(" {}", name_of(p.op)); },
          [](const prim::Conv& p) {
            return fmt::format(" strides {} dilations {} pads {} {} groups {}{}", p.strides,
                               p.dilations, p.pads_before, p.pads_after, p.groups,
                               p.transposed ? " transposed" : "");
          },
          [](const prim::Attention& p) { return fmt::format(" scale {:g}", p.scale); },
          [](const auto& p) {
            if constexpr (requires { p.axis; }) return fmt::format(" axis {}", p.axis);
            return std::string();
          },
      },
      node.primitive);
}

}  // namespace

std::vector<Value> topological_order(std::span<const Value> roots,
                                     const std::function<bool(const Node&)>& is_leaf) {
  struct Visit {
    const Value* node;
    size_t next_operand;
  };
  std::vector<Value> order;
  std::vector<Visit> stack;
  FlatIndex seen;
  const auto enter = [&](const Value& node) {
    if (!seen.add(node.get())) return;
    stack.push_back({&node, is_leaf && is_leaf(*node) ? node->inputs.size() : 0});
  };
  for (const Value& root : roots) {
    enter(root);
    while (!stack.empty()) {
      const Value& node = *stack.back().node;
      if (stack.back().next_operand < node->inputs.size()) {
        enter(node->inputs[stack.back().next_operand++]);
      } else {
        order.push_back(node);
        stack.pop_back();
      }
    }
  }
  return order;
}

std::optional<double> uniform_value(const Value& x) {
  const Node* source = x.get();
  while (source->is_strided_view()) source = source->inputs[0].get();
  const auto* constant = source->as<prim::Constant>();
  if (!constant || constant->tensor.size() == 0) return std::nullopt;
  const Tensor& tensor = constant->tensor;
  const size_t size = size_of(tensor.dtype());
  const auto* bytes = static_cast<const char*>(tensor.data());
  if (std::memcmp(bytes, bytes + size, tensor.bytes() - size) != 0) return std::nullopt;
  return to_reals(Tensor(tensor.dtype(), {}, tensor.data()))[0];
}

std::string text(const Graph& graph) {
  std::unordered_map<const Node*, std::string> names;
  const auto list = [&](const std::vector<Value>& values) {
    std::vector<std::string> items;
    for (const Value& x : values) items.push_back(names.at(x.get()));
    return fmt::to_string(fmt::join(items, ", "));
  };
  std::string result;
  for (const Value& node : topological_order(graph.outputs)) {
    const std::string name = fmt::format("{}{}", node->is_constant ? '$' : '%', names.size());
    names.emplace(node.get(), name);
    result += fmt::format("{} = {}({}){} : {} {}", name, name_of(*node), list(node->inputs),
                          attributes_text(*node), name_of(node->dtype), text(node->shape));
    result += node->origin ? fmt::format("  # {}\n", node->origin->name) : "\n";
  }
  return result + fmt::format("return {}\n", list(graph.outputs));
}

}  // namespace ingot::ir

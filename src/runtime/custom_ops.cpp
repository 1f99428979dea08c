#include "runtime/custom_ops.h"

#include <fmt/format.h>
#include <ingot/custom_op.h>
#include <ingot/error.h>

#include <cstring>
#include <mutex>
#include <utility>

#include "support/overloaded.h"

namespace ingot {
namespace {

using Registry = std::map<std::pair<std::string, std::string>, CustomOp>;

std::mutex registry_mutex;
Registry registry;

/// A domain for the functions, since those of the default one may not be redefined.
constexpr const char* kDomain = "ingot.custom";

class FunctionBuilder : public GraphBuilder {
 public:
  explicit FunctionBuilder(onnx::Graph& body) : body_(body) {}

  std::vector<std::string> add_node(std::string op_type, std::vector<std::string> inputs,
                                    const Attributes& attributes, int outputs) override {
    if (outputs < 1) throw ModelError(fmt::format("a {} node needs an output", op_type));
    onnx::Node node{std::move(op_type), std::move(inputs)};
    for (int i = 0; i < outputs; ++i)
      node.outputs.push_back(fmt::format("v{}_{}", body_.nodes.size(), i));
    for (const auto& [name, value] : attributes) {
      node.attributes[name] = std::visit(
          Overloaded{[](const Tensor& tensor) { return onnx::Attribute(own_copy(tensor)); },
                     [](const auto& plain) { return onnx::Attribute(plain); }},
          value);
    }
    return body_.nodes.emplace_back(std::move(node)).outputs;
  }

 private:
  static onnx::Initializer own_copy(const Tensor& tensor) {
    if (tensor.device() != Device()) throw ModelError("a constant must be in host memory");
    const Tensor copy(tensor.dtype(), tensor.shape());
    std::memcpy(copy.data(), tensor.data(), tensor.bytes());
    return {"", copy};
  }

  onnx::Graph& body_;
};

Attributes public_attributes(const onnx::Node& node) {
  Attributes attributes;
  for (const auto& [name, value] : node.attributes) {
    attributes[name] = std::visit(
        [&]<class T>(const T& held) -> Attribute {
          if constexpr (std::is_same_v<T, onnx::Initializer>) {
            return held.tensor;
          } else if constexpr (std::is_constructible_v<Attribute, T>) {
            return held;
          } else {
            throw ModelError(
                fmt::format("the attribute '{}' of the custom {} '{}' is not a plain value", name,
                            node.op_type, node.name));
          }
        },
        value);
  }
  return attributes;
}

class Expander {
 public:
  explicit Expander(Registry definitions) : definitions_(std::move(definitions)) {}

  void expand(onnx::Graph& graph) {
    for (onnx::Node& node : graph.nodes) {
      for (auto& attribute : node.attributes) {
        if (auto* body = std::get_if<std::shared_ptr<const onnx::Graph>>(&attribute.second)) {
          const auto copy = std::make_shared<onnx::Graph>(**body);
          expand(*copy);
          *body = copy;
        }
      }
      const auto found = definitions_.find({node.domain, node.op_type});
      if (found != definitions_.end()) replace(node, found->second);
    }
  }

  std::vector<onnx::Function> functions;

 private:
  void replace(onnx::Node& node, const CustomOp& definition) {
    onnx::Function function{.name = node.op_type,
                            .domain = kDomain,
                            .overload = std::to_string(functions.size()),
                            .opsets = {{"", GraphBuilder::kOpset}}};
    std::vector<std::string> inputs;
    for (const std::string& given : node.inputs) {
      const std::string name = fmt::format("input{}", inputs.size());
      function.body.inputs.push_back({name});
      inputs.push_back(given.empty() ? "" : name);
    }
    FunctionBuilder builder(function.body);
    const std::vector<std::string> outputs = definition(builder, inputs, public_attributes(node));
    if (outputs.size() < node.outputs.size()) {
      throw ModelError(fmt::format("the custom {} gives {} outputs, but the node '{}' has {}",
                                   node.op_type, outputs.size(), node.name, node.outputs.size()));
    }
    for (const std::string& output : outputs) {
      function.body.outputs.push_back({builder.op("Identity", {output})});
    }
    node.domain = function.domain;
    node.overload = function.overload;
    node.attributes.clear();
    functions.push_back(std::move(function));
  }

  Registry definitions_;
};

}  // namespace

void register_op(const std::string& domain, const std::string& op_type, CustomOp definition) {
  const Registry::key_type key(domain == "ai.onnx" ? "" : domain, op_type);
  const std::scoped_lock lock(registry_mutex);
  registry[key].swap(definition);  // The old one is destroyed after the lock is gone.
  if (!registry[key]) registry.erase(key);
}

void runtime::expand_custom_ops(onnx::Model& model) {
  std::unique_lock lock(registry_mutex);
  if (registry.empty()) return;
  Expander expander(registry);
  lock.unlock();
  expander.expand(model.graph);
  for (onnx::Function& function : model.functions) {
    const size_t before = expander.functions.size();
    expander.expand(function.body);
    if (expander.functions.size() > before) function.opsets[kDomain] = 1;
  }
  if (expander.functions.empty()) return;
  constexpr int64_t kFirstWithOverloads = 10;
  model.ir_version = std::max(model.ir_version, kFirstWithOverloads);
  model.opsets[kDomain] = 1;
  model.functions.insert(model.functions.end(), expander.functions.begin(),
                         expander.functions.end());
}

}  // namespace ingot

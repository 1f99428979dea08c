#pragma once

#include <ingot/tensor.h>

#include <functional>
#include <map>
#include <string>
#include <variant>

namespace ingot {

using Attribute = std::variant<int64_t, float, std::string, std::vector<int64_t>,
                               std::vector<float>, std::vector<std::string>, Tensor>;
using Attributes = std::map<std::string, Attribute>;

/// Writes a custom operator's body with ONNX's standard operators. A value is known by its name,
/// and an empty name leaves an optional input out.
class GraphBuilder {
 public:
  /// The version of the standard operators, whatever the model's own is.
  static constexpr int kOpset = 21;

  virtual ~GraphBuilder() = default;
  virtual std::vector<std::string> add_node(std::string op_type, std::vector<std::string> inputs,
                                            const Attributes& attributes, int outputs) = 0;

  std::string op(std::string op_type, std::vector<std::string> inputs,
                 const Attributes& attributes = {}) {
    return add_node(std::move(op_type), std::move(inputs), attributes, 1)[0];
  }
  std::string constant(const Tensor& tensor) { return op("Constant", {}, {{"value", tensor}}); }
  std::string constant(float value) { return op("Constant", {}, {{"value_float", value}}); }
};

/// Gives a node's outputs, from its inputs and attributes.
using CustomOp = std::function<std::vector<std::string>(
    GraphBuilder& graph, const std::vector<std::string>& inputs, const Attributes& attributes)>;

/// Defines an operator for all later builds, or with null forgets it. It fuses like any other, on
/// both devices. An engine stores the body, so loading needs no registration.
void register_op(const std::string& domain, const std::string& op_type, CustomOp definition);

}  // namespace ingot

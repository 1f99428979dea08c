#include <ingot/custom_op.h>
#include <ingot/error.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace ingot::python {
namespace {

using Names = std::vector<std::string>;

nb::dict to_dict(const Attributes& attributes) {
  nb::dict dict;
  for (const auto& [name, value] : attributes) {
    const Tensor* tensor = std::get_if<Tensor>(&value);
    dict[to_str(name)] = tensor ? to_array(*tensor).attr("copy")() : nb::cast(value);
  }
  return dict;
}

Attributes to_attributes(const nb::dict& dict) {
  Attributes attributes;
  for (const auto [key, value] : dict) {
    const auto name = nb::cast<std::string>(key);
    if (nb::hasattr(value, "dtype")) {
      attributes[name] = to_tensor(value, name, Use::Input);
    } else if (!nb::try_cast(value, attributes[name])) {
      throw ModelError("the attribute '" + name + "' is no number, text, list of those or array");
    }
  }
  return attributes;
}

void register_function(const std::string& domain, const std::string& op_type, nb::handle function) {
  if (function.is_none()) return register_op(domain, op_type, nullptr);
  register_op(
      domain, op_type,
      [held = share(function)](GraphBuilder& graph, const Names& inputs,
                               const Attributes& attributes) {
        const nb::gil_scoped_acquire gil;
        // Python may keep the function for longer than the builder lives.
        const auto alive = std::make_shared<GraphBuilder*>(&graph);
        const nb::object add_node = nb::cpp_function(
            [builder = std::weak_ptr(alive)](const std::string& type, const Names& operands,
                                             const nb::dict& settings, int outputs) {
              const auto locked = builder.lock();
              if (!locked) throw Error("a graph builder serves only while its op is defined");
              return (*locked)->add_node(type, operands, to_attributes(settings), outputs);
            });
        return nb::cast<Names>(nb::handle(held.get())(add_node, inputs, to_dict(attributes)));
      });
}

}  // namespace

void bind_custom_ops(nb::module_& module) {
  module.def("register_op", register_function, nb::arg(), nb::arg(), nb::arg().none());
}

}  // namespace ingot::python

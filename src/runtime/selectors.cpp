#include "runtime/selectors.h"

#include <fmt/format.h>
#include <ingot/error.h>

#include <algorithm>
#include <ranges>

#include "cpu/backend.h"
#include "runtime/tensors.h"

namespace ingot::runtime {
namespace {

/// Only `*` is special, since brackets and question marks occur in real names.
bool matches(std::string_view pattern, std::string_view name) {
  size_t star = pattern.find('*');
  if (star == std::string_view::npos) return pattern == name;
  if (!name.starts_with(pattern.substr(0, star))) return false;
  name.remove_prefix(star);
  while (true) {
    pattern.remove_prefix(star + 1);
    star = pattern.find('*');
    if (star == std::string_view::npos) return name.ends_with(pattern);
    const size_t found = name.find(pattern.substr(0, star));
    if (found == std::string_view::npos) return false;
    name.remove_prefix(found + star);
  }
}

void collect_layers(const onnx::Graph& graph, std::vector<ir::Origin>& layers) {
  for (const onnx::Node& node : graph.nodes) {
    layers.push_back(origin_of(node));
    for (const auto& attribute : node.attributes) {
      if (const auto* body = std::get_if<std::shared_ptr<const onnx::Graph>>(&attribute.second)) {
        collect_layers(**body, layers);
      }
    }
  }
}

}  // namespace

ir::Origin origin_of(const onnx::Node& node) {
  const bool borrows_name = node.name.empty() && !node.outputs.empty();
  return {borrows_name ? node.outputs[0] : node.name, node.op_type, node.outputs};
}

const std::string& layer_name(const ir::Origin& origin) {
  const auto named = std::ranges::find_if_not(origin.outputs, &std::string::empty);
  return named == origin.outputs.end() ? origin.name : *named;
}

std::vector<ir::Origin> all_layers(const onnx::Model& model) {
  std::vector<ir::Origin> layers;
  collect_layers(model.graph, layers);
  for (const onnx::Function& function : model.functions) collect_layers(function.body, layers);
  return layers;
}

bool matches(const Selector& selector, const ir::Origin& origin) {
  const auto fits = [&](const std::string& name) { return matches(selector.pattern, name); };
  return fits(origin.op_type) || fits(origin.name) || std::ranges::any_of(origin.outputs, fits);
}

void check_selector(const Selector& selector, std::span<const ir::Origin> layers,
                    std::string_view option) {
  if (selector.may_match_nothing) return;
  std::vector<std::string> names;
  for (const ir::Origin& layer : layers) {
    if (matches(selector, layer)) return;
    names.insert(names.end(), {layer.op_type, layer.name});
  }
  throw OptionError(fmt::format("{}: '{}' matches no op type, node or output of the model{}",
                                option, selector.pattern, suggest(selector.pattern, names)));
}

DType float_type_of(Precision precision) {
  if (precision == Precision::Fp32 || precision == Precision::Tf32) return DType::F32;
  return precision == Precision::Bf16 ? DType::BF16 : DType::F16;
}

FloatTypes::FloatTypes(Precision precision, std::vector<LayerPrecision> pins, Widening widening)
    : usual_(widening.everything ? Precision::Fp32 : precision),
      pins_(widening.everything ? std::vector<LayerPrecision>() : std::move(pins)),
      widening_(std::move(widening)) {}

FloatTypes::FloatTypes(const Settings& settings)
    : FloatTypes(settings.precision, settings.pins, settings.widening) {
  // Disabled nodes run in FP32, so their weights must stay that wide.
  for (const Selector& selector : settings.disabled_ops)
    pins_.push_back({selector, Precision::Fp32});
}

DType FloatTypes::operator()(const ir::Node& node) const {
  const DType allowed = node.origin ? of(*node.origin) : float_type_of(usual_);
  return is_for_cpu_ ? cpu::fastest_type(node, allowed) : allowed;
}

Precision FloatTypes::precision_of(const ir::Origin& origin) const {
  if (widening_.layers.contains(layer_name(origin))) return Precision::Fp32;
  for (const LayerPrecision& pin : pins_ | std::views::reverse) {
    if (matches(pin.selector, origin)) return pin.precision;
  }
  return usual_;
}

bool FloatTypes::is_pinned(const ir::Origin& origin) const {
  return std::ranges::any_of(
      pins_, [&](const LayerPrecision& pin) { return matches(pin.selector, origin); });
}

bool FloatTypes::may_use(DType dtype) const {
  return float_type_of(usual_) == dtype ||
         std::ranges::any_of(pins_, [&](const LayerPrecision& pin) {
           return float_type_of(pin.precision) == dtype;
         });
}

}  // namespace ingot::runtime

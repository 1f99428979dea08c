#pragma once

#include "ir/node.h"
#include "onnx/model.h"
#include "runtime/settings.h"

/// Picking a model's layers by name, and the float type that each of them gets.
namespace ingot::runtime {

ir::Origin origin_of(const onnx::Node& node);
/// The name by which a widened layer is known: its first output.
const std::string& layer_name(const ir::Origin& origin);
/// Every node, those inside subgraphs and functions included.
std::vector<ir::Origin> all_layers(const onnx::Model& model);

bool matches(const Selector& selector, const ir::Origin& origin);
/// Throws OptionError, naming `option`, if a selector that must match a layer matches none.
void check_selector(const Selector& selector, std::span<const ir::Origin> layers,
                    std::string_view option);

/// F32, F16 or BF16.
DType float_type_of(Precision precision);

/// The type that the settings ask for at each layer.
class FloatTypes {
 public:
  explicit FloatTypes(const Settings& settings);
  FloatTypes(Precision precision, std::vector<LayerPrecision> pins, Widening widening);

  /// Leaves nodes only the types that pay on this machine's CPU.
  void fit_to_cpu() { is_for_cpu_ = true; }

  DType operator()(const ir::Node& node) const;
  DType of(const ir::Origin& origin) const { return float_type_of(precision_of(origin)); }
  Precision precision_of(const ir::Origin& origin) const;
  bool is_pinned(const ir::Origin& origin) const;
  /// Whether any layer may get that type.
  bool may_use(DType dtype) const;
  const Widening& widening() const { return widening_; }

 private:
  Precision usual_;
  std::vector<LayerPrecision> pins_;
  Widening widening_;
  bool is_for_cpu_ = false;
};

}  // namespace ingot::runtime

#include "onnx/derivations.h"

#include <ingot/error.h>

#include "ir/elements.h"
#include "ir/fold.h"
#include "ir/interpreter.h"

namespace ingot::onnx {

std::optional<std::vector<ir::Dim>> Derivations::dims_of(const ir::Value& x) {
  if (x->is<ir::prim::Constant, ir::prim::Dims>()) return ir::known_dims(x);
  for (const Derivation& earlier : derivations_) {
    if (earlier.graph.outputs[0]->fingerprint == x->fingerprint) return earlier.dims;
  }
  const std::optional<ir::ShapeArithmetic> known = ir::shape_arithmetic(x);
  if (!known) return std::nullopt;
  Derivation derivation{.graph = {{}, {x}}, .first_symbol = symbols_->size()};
  for (const int64_t value : ir::to_integers(known->value)) {
    const size_t position = derivation.dims.size();
    const auto& [changes, dim] = known->elements[position];
    if (!changes || dim) {
      derivation.dims.push_back(dim.value_or(value));
      continue;
    }
    using Range = ir::Symbols::Range;
    derivation.elements.push_back(position);
    derivation.dims.push_back(symbols_->add("derived_" + std::to_string(symbols_->size()), value,
                                            value > 0 ? Range::Extent : Range::Value));
  }
  if (!derivation.elements.empty()) derivations_.push_back(derivation);
  return derivation.dims;
}

bool Derivations::complete(std::vector<int64_t>& bindings) const {
  try {
    for (const Derivation& derivation : derivations_) {
      if (derivation.first_symbol > bindings.size()) return false;
      const auto values = ir::to_integers(ir::interpret(derivation.graph, {}, bindings)[0]);
      auto place = bindings.begin() + static_cast<ptrdiff_t>(derivation.first_symbol);
      for (const size_t element : derivation.elements) {
        place = bindings.insert(place, values[element]) + 1;
      }
    }
  } catch (const InputError&) {
    return false;  // An index is out of range, which lowering for these shapes will report.
  }
  return true;
}

std::vector<size_t> Derivations::positions() const {
  std::vector<size_t> positions;
  for (const Derivation& derivation : derivations_) {
    for (size_t i = 0; i < derivation.elements.size(); ++i) {
      positions.push_back(derivation.first_symbol + i);
    }
  }
  return positions;
}

}  // namespace ingot::onnx

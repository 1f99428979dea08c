#pragma once

#include "runtime/cases.h"
#include "runtime/engine_state.h"

namespace ingot::quantization {

/// Int8 or Fp8, if the settings ask for either anywhere. Throws OptionError if they ask for both.
std::optional<Precision> eight_bit_precision(const runtime::Settings& settings);

/// Gives the QDQ graph that an engine stores. With `checks`, it meets the tolerance, and `settings`
/// gain the error and the layers that were widened for it. Without `samples`, the options must name
/// a calibration cache.
onnx::Model quantize_for_engine(const std::shared_ptr<const onnx::Importer>& source,
                                runtime::Settings& settings, const BuildOptions& options,
                                const runtime::Placement& placement,
                                const runtime::Samples& samples, bool checks);

}  // namespace ingot::quantization

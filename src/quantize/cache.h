#pragma once

#include <filesystem>

#include "quantize/ranges.h"

/// Calibration caches: Ingot's own, and TensorRT's.
namespace ingot::quantization {

/// Reads either kind. Throws InputError, naming the line.
Ranges read_ranges(const std::filesystem::path& file);
void write_ranges(const std::filesystem::path& file, const Ranges& ranges);
void write_tensorrt_cache(const std::filesystem::path& file, const Ranges& ranges);

}  // namespace ingot::quantization

#pragma once

#include <string_view>

namespace ingot::cuda {

/// The text of src/cuda/kernels/`file_name`, embedded by the build and followed by a NUL.
/// Throws std::out_of_range if there is no such file.
std::string_view kernel_source(std::string_view file_name);

}  // namespace ingot::cuda

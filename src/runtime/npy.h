#pragma once

#include <ingot/engine.h>

/// NumPy's array files. Readers throw InputError, naming the file.
namespace ingot::runtime {

Tensor parse_npy(std::string_view bytes);
Tensor read_npy(const std::filesystem::path& path);
NamedTensors read_npz(const std::filesystem::path& path);

/// Replaces the file in one step. BF16, which the format lacks, is written as two raw bytes.
void write_npz(const std::filesystem::path& path, const NamedTensors& tensors);
std::string encode_npy(const Tensor& tensor);

}  // namespace ingot::runtime

#pragma once

#include <ingot/engine.h>

/// Checking, ordering and describing the tensors of a call.
namespace ingot::runtime {

/// The inverse of `name_of`. Throws InputError.
DType parse_dtype(std::string_view name);

/// Such as "[1, 3, 224, 224]" and "[batch, 3]".
std::string text(const Shape& shape);
std::string text(const TensorInfo& info);
/// Such as "'a', 'b'".
std::string list_names(std::span<const TensorInfo> infos);

/// "; did you mean 'x'?" with the nearest candidate, or nothing if there is none.
std::string suggest(std::string_view word, std::span<const std::string> candidates);

// `role` is "input" or "output". All of these throw InputError, naming the tensor.

size_t position_of(std::span<const TensorInfo> infos, std::string_view name, std::string_view role);
std::vector<Tensor> by_position(std::span<const TensorInfo> infos, const NamedTensors& tensors,
                                std::string_view role);
void check_count(std::span<const TensorInfo> infos, size_t count, std::string_view role);
void check_type(const TensorInfo& info, DType dtype, std::string_view role);
void check_shape(const TensorInfo& input, const Shape& shape);

NamedTensors by_name(std::span<const TensorInfo> infos, std::vector<Tensor> tensors);
std::vector<Shape> shapes_of(std::span<const Tensor> tensors);
bool is_fixed(const TensorInfo& info);

/// The bytes of such a tensor. Throws OutOfMemory if no machine could hold it.
size_t checked_bytes(DType dtype, const Shape& shape);

}  // namespace ingot::runtime

#pragma once

#include <ingot/engine.h>
#include <nanobind/nanobind.h>

namespace ingot::python {

namespace nb = nanobind;

/// Only an Input may be copied to make it dense. Enqueued tensors are not waited for.
enum class Use : uint8_t { Input, Output, EnqueuedInput, EnqueuedOutput };

/// Shares the memory of a NumPy array, an `ingot.Tensor` or anything else with DLPack. Throws
/// InputError, which names it.
Tensor to_tensor(nb::handle object, std::string_view name, Use use);

/// From a dictionary by name, or a sequence by position.
std::vector<Tensor> to_tensors(nb::handle objects, std::span<const TensorInfo> infos, Use use);

/// Shares the memory of a host tensor.
nb::object to_array(const Tensor& tensor);
nb::dict to_arrays(std::span<const TensorInfo> infos, std::span<const Tensor> tensors);

nb::object to_numpy_dtype(DType dtype);
DType to_dtype(nb::handle dtype);
/// A name from a model, which need not be valid UTF-8.
nb::str to_str(std::string_view text);

/// A reference that any thread may drop.
std::shared_ptr<PyObject> share(nb::handle object);

template <class Call>
auto without_gil(const Call& call) {
  const nb::gil_scoped_release release;
  return call();
}

void bind_tensor(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_vision(nb::module_& module);
void bind_queue(nb::module_& module);
void bind_custom_ops(nb::module_& module);

}  // namespace ingot::python

#include <dlpack/dlpack.h>
#include <fmt/format.h>
#include <ingot/error.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>

#include "bindings.h"
#include "runtime/devices.h"
#include "runtime/tensors.h"

namespace ingot::python {
namespace {

using namespace nb::literals;

/// In the order of DType.
constexpr std::array<DLDataTypeCode, 13> kCodes = {kDLBool,   kDLInt,   kDLUInt, kDLInt,  kDLUInt,
                                                   kDLInt,    kDLUInt,  kDLInt,  kDLUInt, kDLFloat,
                                                   kDLBfloat, kDLFloat, kDLFloat};

nb::dlpack::dtype dlpack_type(DType dtype) {
  return {static_cast<uint8_t>(kCodes[static_cast<size_t>(dtype)]),
          static_cast<uint8_t>(8 * size_of(dtype)), 1};
}

/// A foreign tensor, whose memory is not held.
struct View {
  void* data;
  int device_type;
  int device_index;
  nb::dlpack::dtype type;
  std::span<const int64_t> shape;
  const int64_t* strides;  // Null if it is dense.

  bool is_dense() const {
    if (!strides || std::ranges::count(shape, 0) > 0) return true;
    int64_t expected = 1;
    for (size_t a = shape.size(); a-- > 0; expected *= shape[a]) {
      if (shape[a] != 1 && strides[a] != expected) return false;
    }
    return true;
  }
  bool is_aligned() const {
    return reinterpret_cast<uintptr_t>(data) % std::max(type.bits / 8, 1) == 0;
  }
  bool is_on_host() const { return device_type == kDLCPU || device_type == kDLCUDAHost; }
};

bool is_output(Use use) { return use == Use::Output || use == Use::EnqueuedOutput; }

const char* role_of(Use use) { return is_output(use) ? "output" : "input"; }

[[noreturn]] void refuse(std::string_view name, Use use, std::string_view fault) {
  throw InputError(fmt::format("the {} '{}' {}", role_of(use), name, fault));
}

Tensor adopt(const View& view, std::shared_ptr<void> owner, std::string_view name, Use use) {
  if (!view.is_dense()) refuse(name, use, "is not contiguous in row-major order");
  if (!view.is_on_host() && view.device_type != kDLCUDA && view.device_type != kDLCUDAManaged) {
    refuse(name, use, "is neither in host memory nor on an NVIDIA GPU");
  }
  const Device device =
      view.is_on_host() ? Device() : Device{Device::Kind::Cuda, view.device_index};
  for (size_t i = 0; i < kCodes.size(); ++i) {
    const auto dtype = static_cast<DType>(i);
    if (kCodes[i] != view.type.code || dlpack_type(dtype) != view.type) continue;
    return {dtype, {view.shape.begin(), view.shape.end()}, view.data, device, std::move(owner)};
  }
  refuse(name, use, "has an element type that engines do not take");
}

/// DLPack's C interface, which skips the microseconds that `__dlpack__` spends in Python, and also
/// its wait for the producer's stream.
std::optional<Tensor> exchange(nb::handle object, std::string_view name, Use use) {
  static PyObject* const kAttribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  const nb::object capsule = nb::getattr(object.type(), nb::handle(kAttribute), nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return std::nullopt;
  const auto* api =
      static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (api->header.version.major != DLPACK_MAJOR_VERSION) return std::nullopt;
  DLManagedTensorVersioned* managed = nullptr;
  if (api->managed_tensor_from_py_object_no_sync(object.ptr(), &managed) != 0) {
    throw nb::python_error();
  }
  std::shared_ptr<void> owner(managed, [](DLManagedTensorVersioned* done) {
    if (done->deleter) done->deleter(done);
  });
  if (is_output(use) && (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY)) {
    refuse(name, use, "is read-only");
  }
  const DLTensor& x = managed->dl_tensor;
  return adopt({static_cast<char*>(x.data) + x.byte_offset,
                x.device.device_type,
                x.device.device_id,
                {x.dtype.code, x.dtype.bits, x.dtype.lanes},
                {x.shape, static_cast<size_t>(x.ndim)},
                x.strides},
               std::move(owner), name, use);
}

std::string dtype_name(nb::handle object) {
  return nb::str(nb::getattr(object, "dtype", nb::none())).c_str();
}

nb::object dense_copy(nb::handle object) {
  if (nb::hasattr(object, "detach")) return object.attr("detach")().attr("contiguous")();
  if (nb::hasattr(object, "copy")) return object.attr("copy")("order"_a = "C");
  return nb::module_::import_("numpy").attr("array")(object, "order"_a = "C");
}

template <class... Traits>
std::optional<Tensor> import_array(nb::handle object, std::string_view name, Use use,
                                   bool may_copy) {
  const auto array = std::make_shared<nb::ndarray<Traits...>>();
  if (!nb::try_cast(object, *array, /*convert=*/false) || !array->is_valid()) return std::nullopt;
  const View view{
      const_cast<void*>(array->data()),    array->device_type(), array->device_id(), array->dtype(),
      {array->shape_ptr(), array->ndim()}, array->stride_ptr()};
  if (may_copy && !(view.is_dense() && view.is_aligned())) return std::nullopt;
  if (!view.is_on_host() && (use == Use::Input || use == Use::Output) &&
      nb::hasattr(object, "__dlpack__")) {
    // Makes the default stream, which `run` follows, wait for the producer's. PyTorch exports only
    // tensors that carry no gradient.
    constexpr int kDefaultStream = 1;
    const nb::object plain =
        nb::hasattr(object, "detach") ? object.attr("detach")() : nb::borrow(object);
    plain.attr("__dlpack__")("stream"_a = kDefaultStream);
  }
  return adopt(view, array, name, use);
}

/// Without being told, a GPU array would order the default stream after its own, which costs time
/// and breaks a graph's capture.
nb::object export_unsynchronised(nb::handle object) {
  constexpr int kNoStream = -1;
  if (!nb::hasattr(object.type(), "__cuda_array_interface__") || nb::hasattr(object, "detach") ||
      !nb::hasattr(object, "__dlpack__"))
    return nb::borrow(object);
  return object.attr("__dlpack__")("stream"_a = kNoStream);
}

template <class Framework>
nb::object export_array(const Tensor& tensor, DType dtype) {
  const nb::capsule owner(new Tensor(tensor),
                          [](void* held) noexcept { delete static_cast<Tensor*>(held); });
  const std::vector<size_t> shape(tensor.shape().begin(), tensor.shape().end());
  const Device device = tensor.device();
  return nb::ndarray<Framework>(tensor.data(), shape.size(), shape.data(), owner, nullptr,
                                dlpack_type(dtype), device == Device() ? kDLCPU : kDLCUDA,
                                device.index)
      .cast(nb::rv_policy::reference);
}

}  // namespace

Tensor to_tensor(nb::handle object, std::string_view name, Use use) {
  if (nb::isinstance<Tensor>(object)) return nb::cast<const Tensor&>(object);
  nb::object source = nb::borrow(object);
  if (use == Use::EnqueuedInput || use == Use::EnqueuedOutput) {
    if (auto tensor = exchange(object, name, use)) return std::move(*tensor);
    source = export_unsynchronised(object);
  }
  if (auto tensor = is_output(use) ? import_array<>(source, name, use, false)
                                   : import_array<nb::ro>(source, name, use, use == Use::Input)) {
    return std::move(*tensor);
  }
  if (dtype_name(object) == "bfloat16") {  // NumPy exports none of ml_dtypes' types.
    const auto bits = std::make_shared<Tensor>(to_tensor(object.attr("view")("uint16"), name, use));
    return {DType::BF16, bits->shape(), bits->data(), bits->device(), bits};
  }
  if (!nb::hasattr(object, "dtype")) {
    refuse(name, use, fmt::format("is a {}, and not an array", nb::inst_name(object).c_str()));
  }
  if (use == Use::Input) {
    if (auto tensor = import_array<nb::ro>(dense_copy(object), name, use, false)) {
      return std::move(*tensor);
    }
  }
  refuse(name, use,
         fmt::format("is an array of {} that cannot be {}", dtype_name(object),
                     is_output(use) ? "written" : "read"));
}

std::vector<Tensor> to_tensors(nb::handle objects, std::span<const TensorInfo> infos, Use use) {
  const char* role = role_of(use);
  std::vector<Tensor> tensors(infos.size());
  if (nb::isinstance<nb::list>(objects) || nb::isinstance<nb::tuple>(objects)) {
    runtime::check_count(infos, nb::len(objects), role);
    for (size_t i = 0; i < infos.size(); ++i)
      tensors[i] = to_tensor(objects[i], infos[i].name, use);
    return tensors;
  }
  const bool is_dict = nb::isinstance<nb::dict>(objects);
  if (!is_dict && !nb::hasattr(objects, "keys")) {
    throw InputError(fmt::format("give the {}s as a dictionary by name, or as a list: {}", role,
                                 runtime::list_names(infos)));
  }
  const nb::dict named =
      is_dict ? nb::borrow<nb::dict>(objects) : nb::borrow<nb::dict>(nb::dict().type()(objects));
  NamedTensors partial;
  for (const auto [key, value] : named) {
    const nb::str name(key);
    const size_t position = runtime::position_of(infos, name.c_str(), role);
    tensors[position] = to_tensor(value, infos[position].name, use);
    if (named.size() < infos.size()) partial[infos[position].name] = tensors[position];
  }
  if (named.size() < infos.size()) return runtime::by_position(infos, partial, role);
  return tensors;
}

nb::object to_array(const Tensor& tensor) {
  if (tensor.dtype() != DType::BF16) return export_array<nb::numpy>(tensor, tensor.dtype());
  return export_array<nb::numpy>(tensor, DType::U16).attr("view")(to_numpy_dtype(DType::BF16));
}

nb::dict to_arrays(std::span<const TensorInfo> infos, std::span<const Tensor> tensors) {
  nb::dict arrays;
  for (size_t i = 0; i < infos.size(); ++i) arrays[to_str(infos[i].name)] = to_array(tensors[i]);
  return arrays;
}

nb::object to_numpy_dtype(DType dtype) {
  if (dtype == DType::BF16) nb::module_::import_("ml_dtypes");
  return nb::module_::import_("numpy").attr("dtype")(name_of(dtype));
}

DType to_dtype(nb::handle dtype) {
  if (nb::isinstance<nb::str>(dtype)) return runtime::parse_dtype(nb::str(dtype).c_str());
  return runtime::parse_dtype(nb::str(nb::module_::import_("numpy").attr("dtype")(dtype)).c_str());
}

nb::str to_str(std::string_view text) {
  return nb::steal<nb::str>(
      PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

void bind_tensor(nb::module_& module) {
  nb::class_<Tensor>(module, "Tensor", "Dense memory on a device. DLPack consumers share it.")
      .def_static(
          "from_pointer",
          [](uintptr_t address, nb::handle dtype, Shape shape, std::string_view device) {
            runtime::checked_bytes(to_dtype(dtype), shape);
            return Tensor(to_dtype(dtype), std::move(shape), reinterpret_cast<void*>(address),
                          runtime::parse_device(device));
          },
          "address"_a, "dtype"_a, "shape"_a, "device"_a = "cuda",
          "Refer to memory that the caller keeps alive.")
      .def_prop_ro("dtype", [](const Tensor& x) { return to_numpy_dtype(x.dtype()); })
      .def_prop_ro("shape", [](const Tensor& x) { return nb::tuple(nb::cast(x.shape())); })
      .def_prop_ro("device", [](const Tensor& x) { return name_of(x.device()); })
      .def_prop_ro("address", [](const Tensor& x) { return reinterpret_cast<uintptr_t>(x.data()); })
      .def("__dlpack__",
           [](const Tensor& x, const nb::kwargs& options) {
             return export_array<nb::array_api>(x, x.dtype()).attr("__dlpack__")(**options);
           })
      .def("__dlpack_device__",
           [](const Tensor& x) {
             return nb::make_tuple(static_cast<int>(x.device() == Device() ? kDLCPU : kDLCUDA),
                                   x.device().index);
           })
      .def("__repr__", [](const Tensor& x) {
        return fmt::format("<ingot.Tensor {} {} on {}>", name_of(x.dtype()),
                           runtime::text(x.shape()), name_of(x.device()));
      });
}

}  // namespace ingot::python

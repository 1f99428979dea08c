#include <ingot/error.h>
#include <ingot/log.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "bindings.h"

namespace ingot::python {
namespace {

using namespace nb::literals;

template <class Exception>
nb::handle bind_error(nb::module_& module, const char* name, nb::handle base, const char* doc) {
  const std::string full_name = std::string("ingot.") + name;
  PyObject* type = PyErr_NewExceptionWithDoc(full_name.c_str(), doc, base.ptr(), nullptr);
  module.attr(name) = nb::handle(type);
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* payload) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Exception& error) {
          PyErr_SetObject(static_cast<PyObject*>(payload), to_str(error.what()).ptr());
        }
      },
      type);
  return type;
}

void bind_errors(nb::module_& module) {
  const nb::handle error =
      bind_error<Error>(module, "Error", PyExc_RuntimeError, "The base of Ingot's errors.");
  bind_error<ModelError>(module, "ModelError", error,
                         "A model or engine that is missing, damaged or unsupported.");
  bind_error<InputError>(module, "InputError", error,
                         "A tensor that does not suit the engine, or an index out of range.");
  bind_error<OptionError>(module, "OptionError", error, "An unknown or unusable option.");
  const nb::handle device = bind_error<DeviceError>(module, "DeviceError", error,
                                                    "A device that is absent or has failed.");
  bind_error<OutOfMemory>(module, "OutOfMemory", device,
                          "Memory ran out. The engine stays usable.");
  bind_error<Overflow>(module, "Overflow", error, "A value did not fit FP16 in an enqueued call.");
}

void set_callback(nb::handle function) {
  if (function.is_none()) return set_log_callback(nullptr);
  set_log_callback([held = share(function)](LogLevel level, std::string_view message) {
    const nb::gil_scoped_acquire gil;
    try {
      nb::handle(held.get())(name_of(level), to_str(message));
    } catch (nb::python_error& error) {
      error.discard_as_unraisable("Ingot's log callback");
    }
  });
}

void bind_logging(nb::module_& module) {
  module.def(
      "set_log_level", [](std::string_view level) { set_log_level(parse_log_level(level)); },
      "level"_a, "The least level that is reported: debug, info, warning, error or off.");
  module.def("set_log_callback", set_callback, "callback"_a.none(),
             "Send messages to `callback(level, message)`, or with None to standard error.");
  nb::module_::import_("atexit").attr("register")(module.attr("set_log_callback"), nb::none());
}

nb::list list_devices() {
  nb::list all;
  for (const DeviceInfo& info : without_gil(devices)) {
    nb::dict entry;
    entry["device"] = name_of(info.device);
    entry["name"] = info.name;
    entry["memory_bytes"] = info.memory_bytes;
    entry["problem"] = info.problem.empty() ? nb::none() : nb::object(to_str(info.problem));
    all.append(entry);
  }
  return all;
}

}  // namespace

std::shared_ptr<PyObject> share(nb::handle object) {
  return {object.inc_ref().ptr(), [](PyObject* held) {
            const nb::gil_scoped_acquire gil;
            Py_DECREF(held);
          }};
}

}  // namespace ingot::python

NB_MODULE(_native, module) {
  using namespace ingot::python;
  nb::set_leak_warnings(false);  // Daemon threads may still hold engines at exit.
  module.attr("__version__") = ingot::version();
  module.def("devices", list_devices, "The CPU and each GPU, with the problem of an unusable one.");
  bind_errors(module);
  bind_logging(module);
  bind_tensor(module);
  bind_engine(module);
  bind_vision(module);
  bind_queue(module);
  bind_custom_ops(module);
}

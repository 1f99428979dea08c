#include <fmt/format.h>
#include <ingot/error.h>
#include <ingot/quantize.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "runtime/interruption.h"
#include "runtime/option_table.h"
#include "runtime/reports.h"
#include "runtime/shapes.h"
#include "runtime/tensors.h"

namespace ingot::python {
namespace {

using namespace nb::literals;
using Path = std::filesystem::path;
using Settings = std::vector<runtime::Setting>;
using MaybeShapes = std::optional<NamedShapes>;

struct EngineContext {
  Engine engine;
  Context context;
};

template <class Runner>
nb::object run(const Engine& engine, Runner& runner, nb::handle inputs, nb::handle outputs) {
  const std::vector<Tensor> tensors = to_tensors(inputs, engine.inputs(), Use::Input);
  if (outputs.is_none()) {
    return to_arrays(engine.outputs(), without_gil([&] { return runner.run(tensors); }));
  }
  const std::vector<Tensor> results = to_tensors(outputs, engine.outputs(), Use::Output);
  without_gil([&] { runner.run(tensors, results); });
  return nb::borrow(outputs);
}

std::vector<Tensor> given_or_random(const Engine& engine, nb::handle inputs,
                                    const MaybeShapes& shape) {
  if (inputs.is_none()) {
    return without_gil([&] { return engine.random_inputs(shape.value_or(NamedShapes())); });
  }
  if (shape) throw OptionError("give either inputs or their shape");
  return to_tensors(inputs, engine.inputs(), Use::Input);
}

template <class Make>
nb::object report(const Make& make) {
  const std::string json = without_gil([&] { return runtime::to_json(make()); });
  return nb::module_::import_("json").attr("loads")(json);
}

/// Without the GIL, but so that Ctrl-C stops it.
template <class Call>
auto interruptibly(const Call& call) {
  const runtime::InterruptionScope scope([] {
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  });
  return without_gil(call);
}

std::span<const std::byte> span_of(const nb::bytes& bytes) {
  return {static_cast<const std::byte*>(bytes.data()), bytes.size()};
}

LoadOptions load_options(const Settings& settings) {
  for (const auto& setting : settings) {
    if (runtime::find_option(setting.first).traits & runtime::Option::kAtLoad) continue;
    throw OptionError(
        fmt::format("'{}' is a build option, which `load` cannot apply", setting.first));
  }
  return runtime::resolve_options(settings, {});
}

void bind_tensor_info(nb::module_& module) {
  nb::class_<TensorInfo>(module, "TensorInfo", "An input or output of a model.")
      .def_prop_ro("name", [](const TensorInfo& info) { return to_str(info.name); })
      .def_prop_ro("dtype", [](const TensorInfo& info) { return to_numpy_dtype(info.dtype); })
      .def_prop_ro(
          "shape",
          [](const TensorInfo& info) -> nb::object {
            if (!info.has_rank) return nb::none();
            nb::list axes;
            for (const Axis& axis : info.shape) {
              axes.append(axis.is_free() ? nb::object(to_str(axis.name)) : nb::cast(axis.extent));
            }
            return nb::tuple(axes);
          },
          "A free axis is a string. None if even the rank is free.")
      .def("__repr__", [](const TensorInfo& info) {
        return to_str(
            fmt::format("<{} {} {}>", info.name, name_of(info.dtype), runtime::text(info)));
      });
}

void bind_context(nb::module_& module) {
  nb::class_<EngineContext>(module, "Context", "One stream and one arena of an engine.")
      .def(
          "run",
          [](EngineContext& self, nb::handle inputs, nb::handle outputs) {
            return run(self.engine, self.context, inputs, outputs);
          },
          "inputs"_a, "outputs"_a = nb::none(), "As Engine.run, on this context's stream.")
      .def(
          "run_borrowing",
          [](EngineContext& self, nb::handle inputs) {
            const auto sources = to_tensors(inputs, self.engine.inputs(), Use::Input);
            return to_arrays(self.engine.outputs(),
                             without_gil([&] { return self.context.run_borrowing(sources); }));
          },
          "inputs"_a,
          "As `run`, but lends the context's buffers. The next such call overwrites them.")
      .def_prop_ro(
          "stream", [](const EngineContext& self) { return self.context.stream(); },
          "The CUDA stream's handle.")
      .def("__cuda_stream__",
           [](const EngineContext& self) { return nb::make_tuple(0, self.context.stream()); })
      .def(
          "enqueue",
          [](EngineContext& self, nb::handle inputs, nb::handle outputs) {
            const auto sources = to_tensors(inputs, self.engine.inputs(), Use::EnqueuedInput);
            const auto results = to_tensors(outputs, self.engine.outputs(), Use::EnqueuedOutput);
            without_gil([&] { self.context.enqueue(sources, results); });
          },
          "inputs"_a, "outputs"_a,
          "Queue a call on contiguous tensors in the engine's device memory, and return at once.")
      .def(
          "wait", [](EngineContext& self) { without_gil([&] { self.context.wait(); }); },
          "Wait for the stream. Raises Overflow or InputError if a queued call went wrong.");
}

void bind_memory(nb::class_<Engine>& engine) {
  engine
      .def(
          "allocate",
          [](const Engine& self, nb::handle dtype, const Shape& shape) {
            return self.allocate(to_dtype(dtype), shape);
          },
          "dtype"_a, "shape"_a, "Uninitialised memory on the engine's device.")
      .def(
          "allocate_host",
          [](const Engine& self, nb::handle dtype, const Shape& shape) {
            return to_array(self.allocate_host(to_dtype(dtype), shape));
          },
          "dtype"_a, "shape"_a, "An uninitialised array that the device reaches without staging.")
      .def(
          "to_device",
          [](const Engine& self, nb::handle array) {
            const Tensor source = to_tensor(array, "array", Use::Input);
            return without_gil([&] { return self.to_device(source); });
          },
          "array"_a, "A copy on the engine's device.")
      .def(
          "to_host",
          [](const Engine& self, nb::handle tensor) {
            const Tensor source = to_tensor(tensor, "tensor", Use::Input);
            return to_array(without_gil([&] { return self.to_host(source); }));
          },
          "tensor"_a, "A copy as a NumPy array.");
}

void bind_reports(nb::class_<Engine>& engine) {
  engine
      .def(
          "benchmark",
          [](const Engine& self, nb::handle inputs, const MaybeShapes& shape, int iterations,
             std::optional<int> warmup, int streams, bool with_copies, bool per_layer) {
            const std::vector<Tensor> tensors = given_or_random(self, inputs, shape);
            return report([&] {
              return benchmark(self, tensors,
                               {iterations, warmup, streams, with_copies, per_layer});
            });
          },
          "inputs"_a = nb::none(), nb::kw_only(), "shape"_a = nb::none(), "iterations"_a = 0,
          "warmup"_a = nb::none(), "streams"_a = 1, "with_copies"_a = false, "per_layer"_a = false,
          "What `ingot bench --json` prints.")
      .def(
          "inspect",
          [](const Engine& self, const MaybeShapes& shape, bool per_layer) {
            return report(
                [&] { return runtime::inspect(self, shape.value_or(NamedShapes()), per_layer); });
          },
          nb::kw_only(), "shape"_a = nb::none(), "per_layer"_a = false,
          "What `ingot inspect --json` prints: kernels, memory and the error against FP32.")
      .def(
          "verify",
          [](const Engine& self, const Path& model, nb::handle inputs, const MaybeShapes& shape,
             std::optional<double> tolerance, bool per_layer) {
            const std::vector<Tensor> tensors = given_or_random(self, inputs, shape);
            return report(
                [&] { return runtime::verify(self, model, tensors, tolerance, per_layer); });
          },
          "model"_a, "inputs"_a = nb::none(), nb::kw_only(), "shape"_a = nb::none(),
          "tolerance"_a = nb::none(), "per_layer"_a = false, "What `ingot verify --json` prints.");
}

void bind_opening(nb::module_& module) {
  module.def("takes_path", [](std::string_view option) {
    return (runtime::find_option(option).traits & runtime::Option::kPath) != 0;
  });
  module.def("build_bytes", [](const nb::bytes& model, const Settings& settings, bool cache) {
    BuildOptions options = runtime::resolve_options(settings, "model");
    options.cache = cache;
    return interruptibly([&] { return build(span_of(model), options); });
  });
  module.def("build_file", [](const Path& model, const Settings& settings, bool cache) {
    BuildOptions options = runtime::resolve_options(settings, model);
    options.cache = cache;
    return interruptibly([&] { return build(model, options); });
  });
  module.def("quantize",
             [](const Path& model, const Path& output, const Settings& settings, bool symmetric,
                bool power_of_two, const std::optional<Path>& tensorrt_cache) {
               const QuantizeReport result = interruptibly([&] {
                 return quantize(model, output, runtime::resolve_options(settings, model),
                                 {symmetric, power_of_two, tensorrt_cache.value_or("")});
               });
               nb::dict summary;
               summary["quantized_layers"] = result.quantized_layers;
               summary["widened_layers"] = result.widened_layers;
               summary["error"] = result.error;
               return summary;
             });
  module.def("load_bytes", [](const nb::bytes& engine, const Settings& settings) {
    return interruptibly([&] { return load(span_of(engine), load_options(settings)); });
  });
  module.def("load_file", [](const Path& engine, const Settings& settings) {
    return interruptibly([&] { return load(engine, load_options(settings)); });
  });
}

}  // namespace

void bind_engine(nb::module_& module) {
  bind_tensor_info(module);
  bind_context(module);
  nb::class_<Engine> engine(module, "Engine", "A compiled model. Safe from many threads.");
  engine
      .def_prop_ro(
          "name", [](const Engine& self) { return to_str(self.name()); },
          "The model_name option, or the stem of the model's file.")
      .def_prop_ro(
          "device", [](const Engine& self) { return name_of(self.device()); },
          "Such as 'cpu' or 'cuda:0'.")
      .def_prop_ro("device_name", &Engine::device_name, "The processor's or the GPU's own name.")
      .def_prop_ro(
          "precision", [](const Engine& self) { return name_of(self.precision()); },
          "The narrowest type that layers use on this device.")
      .def_prop_ro("is_zero_copy", &Engine::is_zero_copy,
                   "Whether kernels reach host tensors with no transfer.")
      .def_prop_ro("inputs", &Engine::inputs, nb::rv_policy::copy,
                   "In the order of a call by position.")
      .def_prop_ro("outputs", &Engine::outputs, nb::rv_policy::copy,
                   "In the order of a call by position.")
      .def(
          "run",
          [](const Engine& self, nb::handle inputs, nb::handle outputs) {
            return run(self, self, inputs, outputs);
          },
          "inputs"_a, "outputs"_a = nb::none(),
          "Run on arrays by name or position. Gives new NumPy arrays by name, or fills `outputs`.")
      .def(
          "context",
          [](const Engine& self, std::optional<uintptr_t> stream) {
            return EngineContext{self, self.context(stream)};
          },
          "stream"_a = nb::none(), "A context on the given CUDA stream, or else on a new one.")
      .def(
          "output_shapes",
          [](const Engine& self, const MaybeShapes& shape) {
            const std::vector<Shape> shapes = without_gil([&] {
              return self.output_shapes(runtime::complete_shapes(
                  self.inputs(), shape.value_or(NamedShapes()), std::nullopt));
            });
            nb::dict named;
            for (size_t i = 0; i < shapes.size(); ++i) {
              named[to_str(self.outputs()[i].name)] = nb::tuple(nb::cast(shapes[i]));
            }
            return named;
          },
          "shape"_a = nb::none(), "The outputs' shapes, given those of the free inputs.")
      .def(
          "random_inputs",
          [](const Engine& self, const MaybeShapes& shape, uint64_t seed) {
            return to_arrays(self.inputs(), without_gil([&] {
                               return self.random_inputs(shape.value_or(NamedShapes()), seed);
                             }));
          },
          "shape"_a = nb::none(), "seed"_a = 0, "Plausible inputs, with indices in range.")
      .def(
          "warmup",
          [](const Engine& self, int calls, const MaybeShapes& shape) {
            without_gil([&] { self.warmup(calls, shape.value_or(NamedShapes())); });
          },
          "calls"_a = 3, "shape"_a = nb::none(), "Run on random inputs.")
      .def("save", &Engine::save, "path"_a, nb::call_guard<nb::gil_scoped_release>(),
           "Replace the file in one step, or leave it as it was.")
      .def(
          "serialize",
          [](const Engine& self) {
            const std::string content = without_gil([&] { return self.serialize(); });
            return nb::bytes(content.data(), content.size());
          },
          "The bytes that `save` writes.")
      .def("__repr__", [](const Engine& self) {
        return to_str(fmt::format("<ingot.Engine '{}' in {} on {}>", self.name(),
                                  name_of(self.precision()), name_of(self.device())));
      });
  bind_memory(engine);
  bind_reports(engine);
  bind_opening(module);
}

}  // namespace ingot::python

#include <ingot/queue.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace ingot::python {
namespace {

/// `ingot.Queue` closes it before it goes, since its threads need the GIL to finish.
struct EngineQueue {
  Queue queue;
  Engine engine;

  EngineQueue(const std::vector<Engine>& engines, int contexts, int capacity,
              int64_t max_batch_size, int64_t max_delay_us)
      : queue(engines,
              {contexts, capacity, max_batch_size, std::chrono::microseconds(max_delay_us)}),
        engine(engines[0]) {}
};

/// `done` gets a function that gives the outputs or raises, which lets nanobind translate errors.
void submit(EngineQueue& self, nb::handle inputs, nb::handle outputs, nb::handle done) {
  std::vector<Tensor> tensors = to_tensors(inputs, self.engine.inputs(), Use::Input);
  std::vector<Tensor> results;
  if (!outputs.is_none()) results = to_tensors(outputs, self.engine.outputs(), Use::Output);
  Queue::Callback callback = [engine = self.engine, given = share(outputs), held = share(done)](
                                 const std::vector<Tensor>& computed,
                                 const std::exception_ptr& error) {
    const nb::gil_scoped_acquire gil;
    try {
      nb::handle(held.get())(nb::cpp_function([&]() -> nb::object {
        if (error) std::rethrow_exception(error);
        if (given.get() != Py_None) return nb::borrow(given.get());
        return to_arrays(engine.outputs(), computed);
      }));
    } catch (nb::python_error& raised) {
      raised.discard_as_unraisable("a callback of ingot.Queue");
    }
  };
  without_gil(
      [&] { self.queue.submit(std::move(tensors), std::move(results), std::move(callback)); });
}

}  // namespace

void bind_queue(nb::module_& module) {
  nb::class_<EngineQueue>(module, "Queue")
      .def(nb::init<const std::vector<Engine>&, int, int, int64_t, int64_t>())
      .def("submit", submit, nb::arg(), nb::arg().none(), nb::arg())
      .def("close", [](EngineQueue& self) { without_gil([&] { self.queue.close(); }); });
}

}  // namespace ingot::python

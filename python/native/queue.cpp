#include <ingot/queue.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <optional>
#include <utility>

#include "bindings.h"

namespace ingot::python {
namespace {

/// `ingot.Queue` closes it before it goes, since its threads need the GIL to finish.
struct EngineQueue {
  Queue queue;
  Engine engine;

  EngineQueue(const std::vector<Engine>& engines, std::optional<int> contexts, int capacity,
              int64_t max_batch_size, int64_t max_delay_us)
      : queue(engines,
              {contexts, capacity, max_batch_size, std::chrono::microseconds(max_delay_us)}),
        engine(engines[0]) {}
};

/// Threads that closed their own queue from a callback, so that nothing joins them.
std::atomic<int> unjoined_threads = 0;

/// Keeps Python's state for one of a queue's threads. Making and unmapping it for each callback
/// takes longer than a small model does.
class WorkerState {
 public:
  explicit WorkerState(const EngineQueue* queue) : queue_(queue) {}
  WorkerState(const WorkerState&) = delete;
  WorkerState& operator=(const WorkerState&) = delete;
  ~WorkerState() {
    PyEval_RestoreThread(state_);
    PyGILState_Release(before_);
    if (is_unjoined_ && --unjoined_threads == 0) unjoined_threads.notify_all();
  }

  void note_closing(const EngineQueue* queue) {
    if (queue == queue_ && !std::exchange(is_unjoined_, true)) ++unjoined_threads;
  }

 private:
  const EngineQueue* queue_;
  bool is_unjoined_ = false;
  PyGILState_STATE before_ = PyGILState_Ensure();
  PyThreadState* state_ = PyEval_SaveThread();
};

thread_local std::optional<WorkerState> this_worker;

void close_queue(EngineQueue& self) {
  if (this_worker) this_worker->note_closing(&self);
  without_gil([&] { self.queue.close(); });
}

/// A thread that wants the GIL after Python has ended would abort the process.
void await_unjoined_threads() {
  const nb::gil_scoped_release release;
  while (const int count = unjoined_threads) unjoined_threads.wait(count);
}

/// All of a request that takes the GIL to let go, so that taking it once is enough.
struct Held {
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  std::shared_ptr<PyObject> given_outputs;
  std::shared_ptr<PyObject> done;
};

std::vector<Tensor> without_owners(std::span<const Tensor> tensors) {
  std::vector<Tensor> views;
  for (const Tensor& x : tensors) views.emplace_back(x.dtype(), x.shape(), x.data(), x.device());
  return views;
}

/// `done` gets a function that gives the outputs or raises, which lets nanobind translate errors.
void submit(EngineQueue& self, nb::handle inputs, nb::handle outputs, nb::handle done) {
  const auto held = std::make_shared<Held>(to_tensors(inputs, self.engine.inputs(), Use::Input),
                                           std::vector<Tensor>(), share(outputs), share(done));
  if (!outputs.is_none()) held->outputs = to_tensors(outputs, self.engine.outputs(), Use::Output);
  Queue::Callback callback = [engine = self.engine, queue = &self, held](
                                 const std::vector<Tensor>& computed,
                                 const std::exception_ptr& error) {
    if (!this_worker) this_worker.emplace(queue);
    const nb::gil_scoped_acquire gil;
    const Held request = std::move(*held);
    try {
      nb::handle(request.done.get())(nb::cpp_function([&]() -> nb::object {
        if (error) std::rethrow_exception(error);
        if (request.given_outputs.get() != Py_None) return nb::borrow(request.given_outputs.get());
        return to_arrays(engine.outputs(), computed);
      }));
    } catch (nb::python_error& raised) {
      raised.discard_as_unraisable("a callback of ingot.Queue");
    }
  };
  without_gil([&] {
    self.queue.submit(without_owners(held->inputs), without_owners(held->outputs),
                      std::move(callback));
  });
}

}  // namespace

void bind_queue(nb::module_& module) {
  nb::class_<EngineQueue>(module, "Queue")
      .def(nb::init<const std::vector<Engine>&, std::optional<int>, int, int64_t, int64_t>(),
           nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def("submit", submit, nb::arg(), nb::arg().none(), nb::arg())
      .def("close", close_queue);
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(await_unjoined_threads));
}

}  // namespace ingot::python

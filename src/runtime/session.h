#pragma once

#include "runtime/engine_state.h"
#include "runtime/parcel.h"
#include "runtime/stage_pool.h"

namespace ingot::runtime {

/// What stands behind a Context: a stream, the buffers for host tensors, and the latest call.
class Session {
 public:
  /// The engine must outlive the session; `owner` may see to that.
  Session(EngineState& engine, std::unique_ptr<plan::Stream> stream,
          std::shared_ptr<void> owner = nullptr);

  EngineState& engine() const { return engine_; }
  plan::Stream& stream() { return *stream_; }

  std::vector<Tensor> run(std::span<const Tensor> inputs);
  void run(std::span<const Tensor> inputs, std::span<const Tensor> outputs);
  std::vector<Tensor> run_borrowing(std::span<const Tensor> inputs);
  void enqueue(std::span<const Tensor> inputs, std::span<const Tensor> outputs);
  void wait();

 private:
  /// Memory that only grows, so that its address seldom changes.
  struct Slot {
    std::shared_ptr<void> memory;
    size_t bytes = 0;
  };
  /// Supplies the outputs, once their shapes are known. It may adopt the results that stages made.
  using Destination =
      std::function<std::span<const Tensor>(std::span<const Shape>, std::span<const Tensor> made)>;

  /// To the engine's current program, unless another is given.
  void bind(std::span<const Tensor> inputs, std::shared_ptr<Program> program = nullptr);
  void check_memory(const TensorInfo& info, const Tensor& tensor, std::string_view role,
                    bool may_be_on_host) const;
  void check_outputs(std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                     std::span<const Shape> shapes, bool may_be_on_host) const;
  void* reserve(Slot& slot, size_t bytes, bool on_host);
  Tensor new_result(DType dtype, const Shape& shape);
  /// Where kernels find the tensor's own memory, or null if it must go through a slot.
  void* address_in_place(const Tensor& tensor) const;
  /// Whether no kernel of the call reads the output at that position of its arguments.
  bool is_only_written(size_t position);
  void upload(std::span<const Tensor> inputs);
  void launch();
  plan::Faults attempt(std::span<const Tensor> inputs, const Destination& destination);
  /// Queues the stages and the copies of their results. Gives the faults that ended them early.
  std::optional<plan::Faults> start_stages(std::span<const Tensor> inputs,
                                           const Destination& destination);
  void enqueue_stages(std::span<const Tensor> inputs, std::span<const Tensor> outputs);
  plan::Faults attempt_stages(std::span<const Tensor> inputs, const Destination& destination);
  void run_until_right(std::span<const Tensor> inputs, const Destination& destination);
  Tensor to_host(const Tensor& tensor);
  void hold(std::span<const Tensor> tensors);
  /// Waits for enqueued calls, and saves their faults for `wait`.
  void settle();
  /// For when the stream has become idle.
  void save(const plan::Faults& faults);

  std::shared_ptr<void> owner_;
  EngineState& engine_;
  Device device_;
  std::recursive_mutex mutex_;

  std::shared_ptr<Program> program_;
  Call call_;
  std::weak_ptr<const plan::Executable> surveyed_;
  std::vector<int> outputs_read_;  // By the surveyed executable.
  std::vector<Slot> input_slots_;
  std::vector<Slot> output_slots_;
  std::vector<Slot> mapped_slots_;  // For small outputs, which kernels write straight to the host.
  /// Two for each output, so that what one call lent can be the next one's input.
  std::vector<std::array<Slot, 2>> lent_slots_;
  Parcel small_inputs_;
  StagePool stage_pool_;
  StagePool result_pool_;  // On the host.
  std::vector<void*> input_addresses_;
  std::vector<void*> output_addresses_;

  std::shared_ptr<Program> enqueued_program_;  // The narrowest that is in flight.
  std::vector<Tensor> held_;
  size_t held_bytes_ = 0;
  plan::Faults unreported_;

  /// Last, since its destruction waits for the work that uses all of the above.
  std::unique_ptr<plan::Stream> stream_;
};

}  // namespace ingot::runtime

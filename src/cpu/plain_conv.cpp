#include "cpu/plain_conv.h"

#include "cpu/steps.h"
#include "support/log.h"

namespace ingot::cpu {

void PlainConv::run(Frame& frame) const {
  log::debug("{} runs plainly, since its input has outliers", summary(group_));
  const Binding binding{schedule_, group_, frame.bindings, threads_};
  const std::unique_ptr<Step> step = make_gemm_step(binding, &weights_->get(binding));
  const std::shared_ptr<std::byte> scratch = allocate_memory(threads_ * step->scratch_bytes());
  Frame own{frame.buffers, frame.bindings, scratch.get(), step->scratch_bytes()};
  step->run(own);
  frame.take_faults(own);
}

}  // namespace ingot::cpu

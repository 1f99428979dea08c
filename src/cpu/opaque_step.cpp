#include <ingot/error.h>

#include <cstring>

#include "cpu/steps.h"
#include "ir/interpreter.h"

namespace ingot::cpu {
namespace {

class ReferenceStep final : public Step {
 public:
  explicit ReferenceStep(const plan::Opaque& opaque) : opaque_(opaque) {}

  void run(Frame& frame) const override {
    std::vector<Tensor> operands;
    for (size_t i = 0; i < opaque_.operands.size(); ++i) {
      const ir::Node& operand = *opaque_.node->inputs[i];
      operands.emplace_back(operand.dtype, ir::evaluate(operand.shape, frame.bindings),
                            frame.buffers[opaque_.operands[i]]);
    }
    try {
      const Tensor result = ir::interpret(*opaque_.node, operands, frame.bindings);
      std::memcpy(frame.buffers[opaque_.result], result.data(), result.bytes());
    } catch (const InputError&) {
      frame.bad_index = true;
    }
  }

  std::string name() const override { return "reference"; }

 private:
  const plan::Opaque& opaque_;
};

}  // namespace

std::unique_ptr<Step> make_opaque_step(const Binding& binding) {
  return std::make_unique<ReferenceStep>(*binding.group.as<plan::Opaque>());
}

}  // namespace ingot::cpu

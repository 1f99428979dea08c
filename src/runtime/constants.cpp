#include "runtime/constants.h"

#include <ingot/error.h>

#include "cpu/backend.h"
#include "ir/ops.h"
#include "passes/passes.h"

namespace ingot::runtime {

Tensor evaluate_constant(const ir::Value& value, int threads) {
  const std::vector<int64_t> shape = ir::evaluate(value->shape, {});
  if (const auto* constant = value->as<ir::prim::Constant>()) return constant->tensor;
  if (value->is<ir::prim::Reshape>()) {
    return evaluate_constant(value->inputs[0], threads).reshaped(shape);
  }
  // A back end of its own lets go of the operands afterwards.
  const auto backend = cpu::make_backend({.threads = threads, .optimization_level = 0});
  plan::Target target = backend->target([](const ir::Node&) { return DType::F32; });
  target.computes_constants = true;
  const auto executable = backend->compile(passes::fuse({{}, {value}}, target), {});
  Tensor result(value->dtype, shape);
  void* const output = result.data();
  const auto stream = backend->make_stream(std::nullopt);
  stream->launch(executable, {.outputs = {&output, 1}});
  if (stream->wait().bad_index) throw ModelError("a constant index is out of range");
  return result;
}

Tensor convert(const Tensor& tensor, DType dtype, int threads) {
  if (tensor.dtype() == dtype) return tensor;
  return evaluate_constant(ir::cast(ir::constant(tensor), dtype), threads);
}

}  // namespace ingot::runtime

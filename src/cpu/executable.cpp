#include "cpu/executable.h"

#include "cpu/steps.h"
#include "cpu/strands.h"

namespace ingot::cpu {
namespace {

using plan::Buffer;

std::unique_ptr<Step> make_step(const Binding& binding, const std::optional<Weights>& weights) {
  const plan::Group& group = binding.group;
  if (auto step = make_window_step(binding)) return step;
  if (group.as<plan::Pointwise>() || group.as<plan::Rows>()) return make_expression_step(binding);
  if (const auto* attention = group.as<plan::Attention>()) {
    return narrow::attends_in_bf16(binding.schedule, *attention)
               ? narrow::make_attention_step(binding)
               : make_attention_step(binding);
  }
  if (group.as<plan::Opaque>()) return make_opaque_step(binding);
  if (!weights) return make_gemm_step(binding, nullptr);
  if (weights->narrow) return narrow::make_step(binding, *weights->narrow);
  if (weights->method == Weights::Method::Gemm) return make_gemm_step(binding, &*weights);
  if (weights->method == Weights::Method::Depthwise) return make_depthwise_step(binding, *weights);
  if (weights->method == Weights::Method::Planes) return make_planes_step(binding, *weights);
  return make_winograd_step(binding, *weights);
}

}  // namespace

Executable::Executable(plan::Schedule schedule, ir::Bindings hints, int threads, WeightStore& store)
    : schedule_(std::move(schedule)), normalized_(normalize_anchors(schedule_)), threads_(threads) {
  const plan::Schedule& steps = normalized_.schedule;
  constants_.resize(steps.buffers.size());
  for (const plan::Group& group : steps.groups) {
    for (const int buffer : buffers_read(group)) {
      if (steps.buffers[buffer].kind != Buffer::Kind::Constant) continue;
      constants_[buffer] = store.plain(steps.buffers[buffer].constant);
    }
    std::optional<Weights>& weights = weights_.emplace_back();
    for (const plan::Operand* operand : operands_of(group)) {
      if (operand->constant) weights = store.packed({steps, group, hints, threads}, *operand);
    }
  }
}

BoundPlan Executable::bind(ir::Bindings bindings) const {
  const plan::Schedule& schedule = normalized_.schedule;
  BoundPlan bound;
  std::optional<plan::Schedule> chained;  // With each chain's groups as one.
  while (bound.steps.size() < schedule.groups.size()) {
    const size_t i = bound.steps.size();
    const Binding binding{schedule, schedule.groups[i], bindings, threads_};
    std::optional<Chain> chain = find_chain(binding, std::span(weights_).subspan(i));
    if (!chain) chain = find_strands(binding, std::span(weights_).subspan(i));
    bound.steps.push_back(chain ? std::move(chain->step) : make_step(binding, weights_[i]));
    bound.scratch_bytes = std::max(bound.scratch_bytes, bound.steps.back()->scratch_bytes());
    bound.shared_bytes = std::max(bound.shared_bytes, bound.steps.back()->shared_bytes());
    if (!chain) continue;
    if (!chained) chained = schedule;
    std::fill_n(&chained->groups[i], chain->length, chain->footprint);
    while (bound.steps.size() < i + chain->length) bound.steps.push_back(make_chained_step());
  }
  bound.arena = lay_out_arena(chained ? *chained : schedule, bindings);
  return bound;
}

void Executable::locate_buffers(const BoundPlan& bound, const plan::Arguments& arguments,
                                std::byte* arena, std::vector<void*>& buffers) const {
  buffers.resize(constants_.size());
  for (size_t i = 0; i < buffers.size(); ++i) {
    const Buffer& buffer = normalized_.schedule.buffers[i];
    switch (buffer.kind) {
      case Buffer::Kind::Input:
        buffers[i] = arguments.inputs[buffer.position];
        break;
      case Buffer::Kind::Output:
        buffers[i] = arguments.outputs[buffer.position];
        break;
      case Buffer::Kind::Constant:
        buffers[i] = constants_[i].get();
        break;
      case Buffer::Kind::Arena:
        buffers[i] = arena + bound.arena.offsets[i];
        break;
    }
  }
}

}  // namespace ingot::cpu

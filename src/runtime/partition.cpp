#include "runtime/partition.h"

#include <algorithm>
#include <ranges>

#include "runtime/constants.h"
#include "runtime/devices.h"
#include "runtime/model_edits.h"
#include "runtime/tensors.h"

namespace ingot::runtime {
namespace {

struct Run {
  bool is_disabled = false;
  std::vector<onnx::Node> nodes;
};

/// A model's nodes, split into those that depend on no input, and runs of the others.
struct Division {
  std::vector<onnx::Node> constant_nodes;
  std::vector<Run> runs;
  std::set<std::string> varying;
};

Division divide(const onnx::Graph& graph, std::span<const Selector> disabled) {
  Division division;
  for (const onnx::ValueInfo& input : graph.inputs) division.varying.insert(input.name);
  const auto varies = [&](const std::string& name) { return division.varying.contains(name); };
  for (const size_t i : node_order(graph)) {
    const onnx::Node& node = graph.nodes[i];
    if (std::ranges::none_of(tensors_read(node), varies)) {
      division.constant_nodes.push_back(node);
      continue;
    }
    division.varying.insert(node.outputs.begin(), node.outputs.end());
    const ir::Origin origin = origin_of(node);
    const bool is_disabled =
        std::ranges::any_of(disabled, [&](const Selector& each) { return matches(each, origin); });
    if (is_disabled || division.runs.empty() || division.runs.back().is_disabled) {
      division.runs.push_back({is_disabled});
    }
    division.runs.back().nodes.push_back(node);
  }
  return division;
}

/// The run's nodes with the constants that they need. `needed` is what later runs read.
onnx::Model extract(const onnx::Model& whole, const Division& division, const Run& run,
                    const std::set<std::string>& needed) {
  onnx::Model model{
      .ir_version = whole.ir_version, .opsets = whole.opsets, .functions = whole.functions};
  onnx::Graph all{.nodes = division.constant_nodes};
  all.nodes.insert(all.nodes.end(), run.nodes.begin(), run.nodes.end());
  std::set<std::string> made;
  for (const onnx::Node& node : run.nodes) made.insert(node.outputs.begin(), node.outputs.end());
  std::set<std::string> read;
  for (const std::string& name : needed) {
    if (run.nodes.empty() ? division.varying.contains(name) : !made.contains(name)) continue;
    all.outputs.push_back({name});
    read.insert(name);
  }

  model.graph.outputs = all.outputs;
  for (const size_t i : node_order(all)) {
    model.graph.nodes.push_back(all.nodes[i]);
    for (std::string& name : tensors_read(all.nodes[i])) read.insert(std::move(name));
  }
  for (const onnx::Initializer& weight : whole.graph.initializers) {
    if (read.contains(weight.name)) model.graph.initializers.push_back(weight);
  }
  for (const std::string& name : read) {
    if (division.varying.contains(name) && !made.contains(name))
      model.graph.inputs.push_back({name});
  }
  return model;
}

StagedRunner::Result run_program(Program& program, plan::Backend& backend, plan::Stream& stream,
                                 std::span<const Tensor> inputs) {
  const Call call = program.bind(shapes_of(inputs));
  if (call.is_staged) return program.run_staged(stream, inputs);
  StagedRunner::Result result;
  std::vector<void*> sources;
  std::vector<void*> targets;
  for (const Tensor& input : inputs) sources.push_back(input.data());
  for (size_t i = 0; i < call.output_shapes.size(); ++i) {
    const Tensor& output =
        result.outputs.emplace_back(allocate(backend, call.output_types[i], call.output_shapes[i]));
    if (output.size() > 0) targets.push_back(output.data());
  }
  if (call.executable) stream.launch(call.executable, {call.bindings, sources, targets});
  result.faults = stream.wait();
  return result;
}

}  // namespace

Partition::Partition(const onnx::Model& model, std::shared_ptr<plan::Backend> backend,
                     FloatTypes types, const Program::Options& options)
    : backend_(std::move(backend)),
      host_(backend_->device() == Device()
                ? backend_
                : make_backend({}, {.threads = options.threads,
                                    .evaluate =
                                        [threads = options.threads](const ir::Value& value) {
                                          return evaluate_constant(value, threads);
                                        }})),
      types_(std::move(types)),
      workspace_size_(options.workspace_size),
      inputs_(model.graph.inputs),
      outputs_(model.graph.outputs) {
  Division division = divide(model.graph, options.disabled_ops);
  std::vector<Run>& runs = division.runs;
  for (size_t i = 1; i + 1 < runs.size(); ++i) {
    runs[i].is_disabled |= std::ssize(runs[i].nodes) < options.min_subgraph_size;
  }
  runs.emplace_back();  // For outputs that are constant.

  std::set<std::string> needed;
  for (const onnx::ValueInfo& output : outputs_) needed.insert(output.name);
  for (const Run& run : runs | std::views::reverse) {
    Segment segment{run.is_disabled, extract(model, division, run, needed)};
    for (const onnx::ValueInfo& input : segment.model.graph.inputs) {
      if (needed.insert(input.name).second) segment.last_uses.push_back(input.name);
    }
    if (!segment.model.graph.outputs.empty()) segments_.push_back(std::move(segment));
  }
  std::ranges::reverse(segments_);
}

std::shared_ptr<Program> Partition::program_for(Segment& segment, std::vector<Pattern> inputs) {
  const auto is_alike = [](const Pattern& a, const Pattern& b) {
    return a.first == b.first && a.second.size() == b.second.size();
  };
  const std::scoped_lock lock(mutex_);
  for (const Variant& variant : segment.variants) {
    if (!std::ranges::equal(variant.inputs, inputs, is_alike)) continue;
    for (size_t i = 0; i < inputs.size(); ++i) {
      Shape& shape = inputs[i].second;
      std::ranges::transform(shape, variant.inputs[i].second, shape.begin(),
                             [](int64_t own, int64_t known) { return own == known ? own : -1; });
    }
    if (inputs == variant.inputs) return variant.program;
  }
  onnx::Model model = segment.model;
  for (size_t i = 0; i < inputs.size(); ++i) {
    onnx::ValueInfo& input = model.graph.inputs[i];
    input.type = onnx::element_type(inputs[i].first);
    input.shape.emplace();
    for (const int64_t extent : inputs[i].second) {
      input.shape->push_back({extent < 0 ? std::nullopt : std::optional(extent)});
    }
  }
  auto program = std::make_shared<Program>(
      std::make_shared<onnx::Importer>(std::move(model)), segment.is_disabled ? host_ : backend_,
      segment.is_disabled ? FloatTypes(Settings()) : types_, Program::Options{workspace_size_});
  return segment.variants.emplace_back(std::move(inputs), std::move(program)).program;
}

Tensor Partition::move_to(Device device, const Tensor& tensor, plan::Stream& stream) const {
  if (tensor.device() == device) return tensor;
  Tensor moved = allocate(device == Device() ? *host_ : *backend_, tensor.dtype(), tensor.shape());
  copy(stream, moved, tensor);
  return moved;
}

StagedRunner::Result Partition::run(plan::Stream& stream, std::span<const Tensor> inputs) {
  const std::unique_ptr<plan::Stream> host_stream =
      host_ == backend_ ? nullptr : host_->make_stream(std::nullopt);
  NamedTensors values;
  for (size_t i = 0; i < inputs.size(); ++i) values[inputs_[i].name] = inputs[i];
  for (Segment& segment : segments_) {
    plan::Backend& backend = segment.is_disabled ? *host_ : *backend_;
    std::vector<Tensor> operands;
    std::vector<Pattern> patterns;
    for (const onnx::ValueInfo& input : segment.model.graph.inputs) {
      operands.push_back(move_to(backend.device(), values.at(input.name), stream));
      patterns.emplace_back(operands.back().dtype(), operands.back().shape());
    }
    const auto program = program_for(segment, std::move(patterns));
    const StagedRunner::Result part = run_program(
        *program, backend, segment.is_disabled && host_stream ? *host_stream : stream, operands);
    if (part.outputs.empty() || part.faults.bad_index ||
        (part.faults.overflow && program->types().may_use(DType::F16))) {
      return {.faults = part.faults};
    }
    for (const std::string& name : segment.last_uses) values.erase(name);
    for (size_t i = 0; i < part.outputs.size(); ++i) {
      values[segment.model.graph.outputs[i].name] = part.outputs[i];
    }
  }
  StagedRunner::Result result;
  for (const onnx::ValueInfo& output : outputs_) result.outputs.push_back(values.at(output.name));
  return result;
}

std::optional<std::vector<TrialOutput>> Partition::rehearse(Trial& trial,
                                                            std::span<const ir::Shape> terms) {
  std::map<std::string, TrialOutput> values;
  for (size_t i = 0; i < terms.size(); ++i) {
    values[inputs_[i].name] = {onnx::storage_type(inputs_[i].type), terms[i]};
  }
  for (Segment& segment : segments_) {
    std::vector<ir::Shape> operands;
    std::vector<Pattern> patterns;
    for (const onnx::ValueInfo& input : segment.model.graph.inputs) {
      const TrialOutput& value = values.at(input.name);
      operands.push_back(value.shape);
      Shape& extents = patterns.emplace_back(value.dtype, Shape()).second;
      for (const ir::Dim& term : value.shape)
        extents.push_back(term.is_static() ? term.hint() : -1);
    }
    const auto part = program_for(segment, std::move(patterns))->rehearse(trial, operands);
    if (!part) return std::nullopt;
    for (size_t i = 0; i < part->size(); ++i)
      values[segment.model.graph.outputs[i].name] = (*part)[i];
  }
  std::vector<TrialOutput> outputs;
  for (const onnx::ValueInfo& output : outputs_) outputs.push_back(values.at(output.name));
  return outputs;
}

}  // namespace ingot::runtime

#include "onnx/program.h"

#include <ingot/error.h>

#include <algorithm>
#include <set>
#include <unordered_map>

#include "onnx/fail.h"
#include "onnx/operators.h"
#include "onnx/ops/convert.h"
#include "onnx/sizes.h"
#include "onnx/strands.h"

namespace ingot::onnx {
namespace {

constexpr int kMaxNesting = 64;
constexpr size_t kMaxNodes = 1'000'000;

/// The names that a graph or a function's body defines.
struct Scope {
  const Scope* parent = nullptr;
  const Opsets* opsets = nullptr;
  /// The attributes of the function call that this lies in.
  const Attributes* arguments = nullptr;
  /// Goes before node names, so that those in a function tell their caller.
  std::string prefix;
  int depth = 0;
  std::unordered_map<std::string, Variable> variables;

  std::optional<Variable> find(const std::string& name) const {
    if (name.empty()) return kAbsent;
    for (const Scope* scope = this; scope != nullptr; scope = scope->parent) {
      if (auto it = scope->variables.find(name); it != scope->variables.end()) return it->second;
    }
    return std::nullopt;
  }
};

std::string qualified(const std::string& domain, const std::string& name) {
  return domain.empty() ? name : domain + "." + name;
}

/// The steps that the outputs need, each after those that it needs, and otherwise in file order.
std::vector<Step> sort_and_prune(std::vector<Step> steps, const std::vector<Variable>& outputs) {
  std::unordered_map<Variable, size_t> producers;
  for (size_t i = 0; i < steps.size(); ++i) {
    for (const Variable output : steps[i].outputs) producers[output] = i;
  }
  producers.erase(kAbsent);

  std::vector<bool> is_needed(steps.size());
  for (std::vector<Variable> open = outputs; !open.empty();) {
    const auto producer = producers.find(open.back());
    open.pop_back();
    if (producer == producers.end() || is_needed[producer->second]) continue;
    is_needed[producer->second] = true;
    const std::vector<Variable>& needs = steps[producer->second].needs;
    open.insert(open.end(), needs.begin(), needs.end());
  }

  enum class State : uint8_t { New, Open, Placed };
  std::vector<State> states(steps.size());
  std::vector<Step> sorted;
  std::vector<std::pair<size_t, size_t>> path;  // Steps, and how many of their needs are placed.
  for (size_t root = 0; root < steps.size(); ++root) {
    if (is_needed[root] && states[root] == State::New) path.emplace_back(root, 0);
    while (!path.empty()) {
      const auto [step, placed] = path.back();
      states[step] = State::Open;
      if (placed == steps[step].needs.size()) {
        states[step] = State::Placed;
        sorted.push_back(std::move(steps[step]));
        path.pop_back();
        continue;
      }
      ++path.back().second;
      const auto producer = producers.find(steps[step].needs[placed]);
      if (producer == producers.end() || states[producer->second] == State::Placed) continue;
      if (states[producer->second] == State::Open) {
        fail("the graph has a cycle through {} and {}", steps[producer->second].title(),
             steps[step].title());
      }
      path.emplace_back(producer->second, 0);
    }
  }
  return sorted;
}

/// The first node of each operator that has no lowering.
void find_unsupported(const Block& block, std::map<std::string, std::string>& found) {
  for (const Step& step : block.steps) {
    if (step.op == nullptr) found.emplace(step.origin->op_type, step.origin->name);
    for (const auto& [name, inner] : step.blocks) find_unsupported(*inner, found);
  }
}

/// See `Step::only_grows`.
bool only_grows(const Block& body, size_t carried) {
  const Variable before = body.inputs[2 + carried];
  const Variable after = body.outputs[1 + carried];
  const auto uses = [&](Variable variable) {
    ptrdiff_t count = std::ranges::count(body.outputs, variable);
    for (const Step& step : body.steps) count += std::ranges::count(step.needs, variable);
    return count;
  };
  const auto appends = [&](const Step& step) {
    const auto axis = step.attributes.find("axis");
    const auto* number =
        axis == step.attributes.end() ? nullptr : std::get_if<int64_t>(&axis->second);
    return step.op == find_operator("Concat") && number != nullptr && *number == 0 &&
           step.inputs.size() > 1 && step.inputs[0] == before && step.outputs == std::vector{after};
  };
  return std::ranges::any_of(body.steps, appends) && uses(before) == 1 && uses(after) == 1;
}

class Preparer {
 public:
  explicit Preparer(const Model& model) {
    for (const Function& function : model.functions) {
      functions_[{qualified(function.domain, function.name), function.overload}] = &function;
    }
    program_.entropy = program_.add_variable("entropy");
    program_.main = block(model.graph, {.opsets = &model.opsets});
  }

  Program take() { return std::move(program_); }

 private:
  Variable define(Scope& scope, const std::string& name) {
    if (name.empty()) return kAbsent;
    const Variable variable = program_.add_variable(name);
    if (!scope.variables.emplace(name, variable).second) fail("'{}' is defined twice", name);
    return variable;
  }

  Block block(const Graph& graph, Scope scope) {
    const auto first_own = static_cast<Variable>(program_.names.size());
    Block block{.declared_outputs = graph.outputs};
    for (const Initializer& weight : graph.initializers) {
      const Variable variable = define(scope, weight.name);
      if (variable != kAbsent) program_.constants[variable] = constant_item(weight);
    }
    for (const ValueInfo& input : graph.inputs) {
      if (input.name.empty()) fail("an input of graph '{}' has no name", graph.name);
      block.inputs.push_back(define(scope, input.name));
    }
    std::vector<Step> steps;
    block.outputs = add_nodes(graph, scope, steps);
    block.steps = sort_and_prune(std::move(steps), block.outputs);
    trace_strands(block, program_);
    trace_sizes(block.steps, sizes_);

    std::set<Variable> used(block.outputs.begin(), block.outputs.end());
    for (const Step& step : block.steps) used.insert(step.needs.begin(), step.needs.end());
    block.captures.assign(used.upper_bound(kAbsent), used.lower_bound(first_own));
    return block;
  }

  /// Gives the graph's outputs.
  std::vector<Variable> add_nodes(const Graph& graph, Scope& scope, std::vector<Step>& steps) {
    if (scope.depth > kMaxNesting) {
      fail("subgraphs and functions nest more than {} deep, or recurse", kMaxNesting);
    }
    for (const Node& node : graph.nodes) {
      for (const std::string& output : node.outputs) define(scope, output);
    }
    for (const Node& node : graph.nodes) add_node(node, scope, steps);
    std::vector<Variable> outputs;
    for (const ValueInfo& output : graph.outputs) {
      outputs.push_back(scope.find(output.name).value_or(kAbsent));
      if (outputs.back() == kAbsent) fail("nothing computes the output '{}'", output.name);
    }
    return outputs;
  }

  void add_node(const Node& node, const Scope& scope, std::vector<Step>& steps) {
    if (++node_count_ > kMaxNodes) fail("the model has more than {} nodes", kMaxNodes);
    const std::string op_type = qualified(node.domain, node.op_type);
    Step step = resolve(node, scope);
    step.op = find_operator(op_type);
    const std::string& name =
        node.name.empty() && !node.outputs.empty() ? node.outputs[0] : node.name;
    step.origin = std::make_shared<ir::Origin>(
        scope.prefix + name, step.op != nullptr ? node.op_type : op_type, node.outputs);
    try {
      step.inputs = find_inputs(node, scope);
      // A model may define an operator of ours for the sake of other runtimes.
      const bool is_own = step.op != nullptr && node.domain == kOwnDomain;
      if (const auto it = functions_.find({op_type, node.overload});
          it != functions_.end() && !is_own) {
        return inline_call(*it->second, step, scope, steps);
      }
      if (step.op != nullptr) step.opset = opset_of(node, scope);
      if (op_type == "Constant" && step.outputs.size() == 1 && step.outputs[0] != kAbsent) {
        program_.constants[step.outputs[0]] = constant_item(step.attributes);
        return;
      }
      if (step.op != nullptr && step.op->expand != nullptr) {
        return inline_call(step.op->expand(step), step, scope, steps);
      }
    } catch (const ModelError& error) {
      if (scope.arguments != nullptr) throw;
      fail("{}: {}", step.title(), error.what());
    }
    step.needs = step.inputs;
    step.memory = program_.add_variable(step.origin->name);
    add_blocks(step, scope);
    if (op_type == "Loop") describe_loop(step);
    steps.push_back(std::move(step));
  }

  static Step resolve(const Node& node, const Scope& scope) {
    Step step;
    for (const std::string& output : node.outputs) step.outputs.push_back(*scope.find(output));
    for (const auto& [name, attribute] : node.attributes) {
      const auto* reference = std::get_if<AttributeReference>(&attribute);
      if (reference == nullptr) {
        step.attributes[name] = attribute;
      } else if (scope.arguments != nullptr && scope.arguments->contains(reference->name)) {
        step.attributes[name] = scope.arguments->at(reference->name);
      }
    }
    return step;
  }

  static std::vector<Variable> find_inputs(const Node& node, const Scope& scope) {
    std::vector<Variable> inputs;
    for (const std::string& input : node.inputs) {
      const auto variable = scope.find(input);
      if (!variable) fail("nothing computes its input '{}'", input);
      inputs.push_back(*variable);
    }
    return inputs;
  }

  static int64_t opset_of(const Node& node, const Scope& scope) {
    const auto opset = scope.opsets->find(node.domain);
    if (!node.domain.empty()) return opset == scope.opsets->end() ? 1 : opset->second;
    if (opset == scope.opsets->end()) fail("the model imports no opset of the default domain");
    // These had other rules of broadcasting. The rest are unchanged, or lack an input.
    const bool is_obsolete = opset->second < kOldestOpset &&
                             (node.attributes.contains("broadcast") || node.op_type == "PRelu");
    if (is_obsolete || opset->second > kNewestOpset) {
      fail("opset {} is not supported; convert the model to one from {} to {}", opset->second,
           kOldestOpset, kNewestOpset);
    }
    return opset->second;
  }

  void add_blocks(Step& step, const Scope& scope) {
    for (const auto& [name, attribute] : step.attributes) {
      const auto* graph = std::get_if<std::shared_ptr<const Graph>>(&attribute);
      if (graph == nullptr) continue;
      const auto inner = std::make_shared<const Block>(
          block(**graph, {&scope, scope.opsets, scope.arguments, scope.prefix, scope.depth + 1}));
      step.needs.insert(step.needs.end(), inner->captures.begin(), inner->captures.end());
      step.blocks[name] = inner;
    }
  }

  /// Leaves a malformed one for its lowering to refuse.
  void describe_loop(Step& loop) {
    const auto found = loop.blocks.find("body");
    if (found == loop.blocks.end()) return;
    const Block& body = *found->second;
    const size_t inputs = body.inputs.size();
    if (inputs < 2 || body.outputs.size() + 1 < inputs) return;
    for (size_t i = 0; i + 2 < inputs; ++i) loop.only_grows.push_back(only_grows(body, i));

    Block batch{.captures = body.captures};
    const std::string& name = loop.origin->name;
    for (const Variable input : body.inputs) {
      batch.inputs.push_back(program_.add_variable(program_.names[input]));
    }
    while (batch.outputs.size() < body.outputs.size() + 2)
      batch.outputs.push_back(program_.add_variable(name));
    Step step{.op = find_operator("ingot.LoopBatch"),
              .inputs = batch.inputs,
              .outputs = batch.outputs,
              .needs = batch.inputs,
              .memory = program_.add_variable(name),
              .blocks = loop.blocks,
              .origin = loop.origin,
              .only_grows = loop.only_grows};
    step.needs.insert(step.needs.end(), body.captures.begin(), body.captures.end());
    batch.steps.push_back(std::move(step));
    loop.batch = std::make_shared<const Block>(std::move(batch));
  }

  void inline_call(const Function& function, const Step& call, const Scope& caller,
                   std::vector<Step>& steps) {
    const Graph& body = function.body;
    if (call.inputs.size() > body.inputs.size() || call.outputs.size() > body.outputs.size()) {
      fail("it has more inputs or outputs than '{}' takes", function.name);
    }
    Attributes arguments = call.attributes;
    arguments.insert(function.default_attributes.begin(), function.default_attributes.end());
    Opsets opsets = function.opsets;
    opsets.insert(caller.opsets->begin(), caller.opsets->end());
    // An operator's expansion holds the node's subgraphs, which see the names around the node.
    const Scope* parent = call.op != nullptr ? &caller : nullptr;
    Scope scope{parent, &opsets, parent != nullptr ? caller.arguments : &arguments,
                call.origin->name + "/", caller.depth + 1};
    for (size_t i = 0; i < body.inputs.size(); ++i) {
      scope.variables[body.inputs[i].name] = i < call.inputs.size() ? call.inputs[i] : kAbsent;
    }
    const std::vector<Variable> results = add_nodes(body, scope, steps);
    for (size_t i = 0; i < call.outputs.size(); ++i) {
      steps.push_back({.op = find_operator("Identity"),
                       .inputs = {results[i]},
                       .outputs = {call.outputs[i]},
                       .needs = {results[i]},
                       .origin = call.origin});
    }
  }

  Program program_;
  std::map<std::pair<std::string, std::string>, const Function*> functions_;
  std::unordered_set<Variable> sizes_;
  size_t node_count_ = 0;
};

void check_is_plain_tensor(const ValueInfo& info, std::string_view role) {
  if (info.is_sequence || info.is_optional) {
    fail("{} '{}' is a sequence or an optional; an engine takes and gives only tensors", role,
         info.name);
  }
  const bool may_be_inferred = role == "output" && info.type == ElementType::Undefined;
  if (!may_be_inferred && bit_width(info.type) == 0) {
    fail("{} '{}' has {} type, which is not supported", role, info.name, name_of(info.type));
  }
}

}  // namespace

Variable Program::add_variable(std::string name) {
  names.push_back(std::move(name));
  constants.emplace_back();
  strands.push_back(kAbsent);
  return static_cast<Variable>(names.size() - 1);
}

const Block& Step::block(std::string_view name) const {
  const auto found = blocks.find(name);
  if (found == blocks.end()) fail("it lacks the subgraph '{}'", name);
  return *found->second;
}

std::string Step::title() const { return "node '" + origin->name + "' (" + origin->op_type + ")"; }

Program prepare(const Model& model) {
  Program program = Preparer(model).take();

  std::map<std::string, std::string> unsupported;
  find_unsupported(program.main, unsupported);
  std::string list;
  for (const auto& [op_type, node] : unsupported) {
    list.append(list.empty() ? "" : ", ").append(op_type).append(" (node '" + node + "')");
  }
  if (!list.empty()) fail("unsupported operators: {}", list);

  if (model.graph.outputs.empty()) fail("the model has no outputs");
  for (const ValueInfo& output : model.graph.outputs) check_is_plain_tensor(output, "output");
  for (const ValueInfo& input : model.graph.inputs) {
    check_is_plain_tensor(input, "input");
    program.input_types.push_back(input.type);
  }
  return program;
}

}  // namespace ingot::onnx

#include "onnx/ops/control.h"

#include <algorithm>

#include "onnx/lowering.h"
#include "onnx/ops/convert.h"
#include "onnx/ops/tools.h"

namespace ingot::onnx {

LoopLayout::LoopLayout(const Step& step)
    : body(step.block("body")),
      carried(step.inputs.size() - 2),
      scanned(body.outputs.size() - 1 - carried) {
  if (step.inputs.size() < 2 || body.inputs.size() != step.inputs.size() ||
      body.outputs.size() < 1 + carried) {
    fail("its inputs do not match those or the outputs of its body");
  }
}

Item LoopLayout::empty_scan(size_t position) const {
  const ValueInfo& declared = body.declared_outputs[1 + carried + position];
  const ElementType type =
      declared.type == ElementType::Undefined ? ElementType::F32 : declared.type;
  Shape shape = {0};
  for (const Axis& axis : declared.shape.value_or(std::vector<Axis>()))
    shape.emplace_back(axis.extent.value_or(0));
  return {ir::full(shape, 0, working_type(type)), type};
}

Node own_node(std::string op_type, std::vector<std::string> inputs,
              std::vector<std::string> outputs, Attributes attributes) {
  return {op_type, std::move(inputs),      std::move(outputs), std::move(attributes),
          op_type, std::string(kOwnDomain)};
}

std::vector<std::string> own_names(std::string_view stem, size_t count) {
  std::vector<std::string> names;
  for (size_t i = 0; i < count; ++i)
    names.push_back("ingot::" + std::string(stem) + std::to_string(i));
  return names;
}

std::vector<ValueInfo> undeclared(const std::vector<std::string>& names) {
  std::vector<ValueInfo> infos;
  for (const std::string& name : names) infos.push_back({name});
  return infos;
}

std::vector<std::string> chained(std::initializer_list<std::vector<std::string>> lists) {
  std::vector<std::string> all;
  for (const auto& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

namespace {

Dim known_or_hosted(const Op& op, const Value& x) {
  if (!x || x->size() != 1) fail("a condition or a trip count must be a single number");
  const auto known = op.lowering().known_dims(cast(x, DType::I64));
  if (!known) throw NeedsHost{};
  return known->front();
}

Outputs branch(Op& op) {
  const bool holds = known_or_hosted(op, op[0]) != 0;
  return op.lowering().lower(op.step().block(holds ? "then_branch" : "else_branch"), {});
}

/// As `stack`, but with no view between a round's result and the whole, so that the kernel which
/// computes the one can store it in the other.
Value stacked(const std::vector<Value>& rounds) {
  const Shape& shape = rounds[0]->shape;
  const auto is_alike = [&](const Value& round) { return ir::same(round->shape, shape); };
  if (shape.empty() || !std::ranges::all_of(rounds, is_alike)) return stack(rounds, 0);
  return split_axis(concat(rounds, 0), 0, {rounds.size(), shape[0]});
}

/// Rounds of a Loop, one after another in one graph.
class Unrolled {
 public:
  explicit Unrolled(const Op& op) : op_(op), layout_(op.step()), scans_(layout_.scanned) {
    for (size_t i = 0; i < layout_.carried; ++i) state_.push_back(op.item(2 + i));
  }

  /// Gives the round's condition.
  Value add(const Value& round) {
    state_.insert(state_.begin(), {Item(round, ElementType::I64),
                                   Item(ir::scalar(1, DType::Bool), ElementType::Bool)});
    outputs_ = op_.lowering().lower(layout_.body, std::move(state_));
    state_.assign(outputs_.begin() + 1, outputs_.end() - std::ssize(scans_));
    for (size_t i = 0; i < scans_.size(); ++i) {
      scans_[i].push_back(scanned(i).tensor);
      if (!scans_[i].back()) fail("a scan output is not a tensor");
    }
    return outputs_[0].tensor;
  }

  const std::vector<Item>& state() const { return state_; }

  /// What the Loop gives after these rounds.
  std::vector<Item> results() const {
    std::vector<Item> results = state_;
    for (size_t i = 0; i < scans_.size(); ++i) {
      results.push_back(outputs_.empty() ? layout_.empty_scan(i)
                                         : Item(stacked(scans_[i]), scanned(i).type));
    }
    return results;
  }

 private:
  const Item& scanned(size_t position) const { return outputs_[1 + layout_.carried + position]; }

  const Op& op_;
  LoopLayout layout_;
  std::vector<Item> state_;
  std::vector<std::vector<Value>> scans_;
  std::vector<Item> outputs_;
};

/// Unrolls a short loop. Any other runs from the host, where one compiled body serves all rounds.
Outputs loop(Op& op) {
  // A recurrent layer's round is two or three small kernels, and a line of text has up to 128.
  const int64_t most_rounds = op.flag("of_recurrent_layer") ? 128 : 32;
  constexpr int64_t kMaxRoundsFromShapes = 1;  // Each count is compiled anew.
  constexpr size_t kMaxSteps = 5000;
  Unrolled unrolled(op);
  const std::optional<Dim> rounds =
      op.has(0) ? std::optional(known_or_hosted(op, op[0])) : std::nullopt;
  const bool serves_all_counts =
      op.lowering().is_stage() && op.lowering().derivations().is_general();
  if (rounds && !rounds->is_static() && serves_all_counts) throw NeedsHost{};
  if (rounds && *rounds > (rounds->is_static() ? most_rounds : kMaxRoundsFromShapes))
    throw NeedsHost{};
  const size_t step_limit = op.lowering().step_count() + kMaxSteps;
  Value condition = op.has(1) ? op.optional(1) : ir::scalar(1, DType::Bool);
  for (int64_t round = 0; (!rounds || round < *rounds) && known_or_hosted(op, condition) != 0;
       ++round) {
    if (round == most_rounds || op.lowering().step_count() > step_limit) throw NeedsHost{};
    condition = unrolled.add(number(round));
  }
  return unrolled.results();
}

/// See `Step::batch`.
Outputs loop_batch(Op& op) {
  const Shape settings = op.dims(0);
  const int64_t size = settings.at(0).specialize();
  const bool gives_between = settings.at(1) != 0;
  Unrolled unrolled(op);
  std::vector<Value> conditions;
  std::vector<Item> between;
  for (int64_t i = 0; i < size; ++i) {
    const Value condition = unrolled.add(op[1] + number(i));
    if (!condition) fail("a condition must be a single number");
    conditions.push_back(reshape(cast(condition, DType::Bool), {}));
    for (size_t k = 0; gives_between && k < unrolled.state().size(); ++k) {
      const Item& item = unrolled.state()[k];
      if (!op.step().only_grows[k] && item.tensor && is_float(item.tensor->dtype))
        between.push_back(item);
    }
  }
  std::vector<Item> results = unrolled.results();
  results.insert(results.begin(), {stack(conditions, 0), Item(between)});
  results.emplace_back(op[1] + number(size));
  return results;
}

// Scan is a Loop between three operators of our own.

/// The step of a Scan, split into its parts.
struct ScanLayout {
  explicit ScanLayout(const Step& step, size_t first_input) : attributes(step.attributes) {
    const auto* graph = get<std::shared_ptr<const Graph>>("body");
    const auto* count = get<int64_t>("num_scan_inputs");
    if (graph == nullptr || count == nullptr) fail("it needs a body and num_scan_inputs");
    body = **graph;
    const size_t inputs = body.inputs.size();
    const auto scanned = static_cast<size_t>(*count);
    if (step.inputs.size() != first_input + inputs || scanned < 1 || scanned > inputs ||
        body.outputs.size() < inputs - scanned) {
      fail("its inputs do not match those or the outputs of its body");
    }
    initial = own_names("initial", inputs - scanned);
    sources = own_names("source", scanned);
    final = own_names("final", initial.size());
    results = own_names("result", body.outputs.size() - initial.size());
  }

  template <class T>
  const T* get(std::string_view name) const {
    const auto found = attributes.find(name);
    return found == attributes.end() ? nullptr : std::get_if<T>(&found->second);
  }

  /// The axis and the direction of one scan input or output.
  Attributes course(const std::string& side, size_t position) const {
    const auto element = [&](const std::string& name) -> int64_t {
      const auto* values = get<std::vector<int64_t>>("scan_" + side + name);
      if (values != nullptr && position >= values->size())
        fail("scan_{}{} is too short", side, name);
      return values != nullptr ? (*values)[position] : 0;
    };
    return {{"axis", element("_axes")}, {"reverse", element("_directions")}};
  }

  const Attributes& attributes;
  Graph body;
  std::vector<std::string> initial;
  std::vector<std::string> sources;
  std::vector<std::string> final;
  std::vector<std::string> results;
};

Function scan_as_loop(const Step& step) {
  ScanLayout scan(step, 0);
  const std::vector<std::string> controls = own_names("control", 2);
  const std::vector<std::string> rows = own_names("rows", scan.sources.size());
  const std::vector<std::string> stacks = own_names("stack", scan.results.size());
  const std::vector<std::string> length = own_names("length", 1);
  Graph& body = scan.body;
  Graph outer{.inputs = undeclared(chained({scan.initial, scan.sources})),
              .outputs = undeclared(chained({scan.final, scan.results}))};
  for (size_t i = 0; i < rows.size(); ++i) {
    outer.nodes.push_back(own_node("ScanInput", {scan.sources[i], i == 0 ? "" : length[0]},
                                   {rows[i], i == 0 ? length[0] : ""}, scan.course("input", i)));
    body.nodes.push_back(
        {"Gather", {rows[i], controls[0]}, {body.inputs[scan.initial.size() + i].name}});
  }
  body.inputs.resize(scan.initial.size());
  body.inputs.insert(body.inputs.begin(), {{controls[0]}, {controls[1]}});
  body.outputs.insert(body.outputs.begin(), {controls[1]});
  outer.nodes.push_back({"Loop",
                         chained({length, {""}, scan.initial}),
                         chained({scan.final, stacks}),
                         {{"body", std::make_shared<const Graph>(body)}},
                         "Loop"});
  for (size_t i = 0; i < stacks.size(); ++i) {
    outer.nodes.push_back(
        own_node("ScanOutput", {stacks[i]}, {scan.results[i]}, scan.course("output", i)));
  }
  return {.name = "Scan", .body = outer};
}

/// Opset 8 has a batch axis before all others, which is one more scan around the scan.
Function expand_scan(const Step& step) {
  if (step.opset >= 9) return scan_as_loop(step);
  const ScanLayout scan(step, 1);
  if (step.inputs[0] != kAbsent) fail("sequence_lens is not supported");
  const std::vector<std::string> inputs = chained({scan.initial, scan.sources});
  const std::vector<std::string> outputs = chained({scan.final, scan.results});
  Attributes attributes = step.attributes;
  if (attributes.contains("directions"))
    attributes["scan_input_directions"] = attributes["directions"];
  Graph graph{.nodes = {own_node("Scan", inputs, outputs, attributes)},
              .inputs = undeclared(inputs),
              .outputs = undeclared(outputs)};
  graph.nodes[0].attributes = {{"body", std::make_shared<const Graph>(graph)},
                               {"num_scan_inputs", int64_t{std::ssize(inputs)}}};
  graph.inputs.insert(graph.inputs.begin(), {own_names("lengths", 1)[0]});
  return {.name = "Scan", .body = graph};
}

Outputs scan_input(Op& op) {
  const Value rows = move_axis(op[0], op.axis(0), 0);
  if (op.has(1) && op.dim(1) != rows->shape[0]) fail("the scan inputs differ in length");
  return {op.flag("reverse") ? reversed(rows, 0) : rows, number(rows->shape[0])};
}

Outputs scan_output(Op& op) {
  const int axis = op.axis(0);
  return move_axis(op.flag("reverse") ? reversed(op[0], 0) : op[0], 0, axis);
}

constexpr Operator kOperators[] = {
    {"If", branch, "Resolved when compiling if shapes decide it; otherwise staged."},
    {"Loop", loop, "Unrolled if it is short and shapes decide it; otherwise staged."},
    {"Scan", nullptr, "As Loop. Not opset 8's `sequence_lens`.", expand_scan},
    {"ingot.LoopBatch", loop_batch},
    {"ingot.Scan", nullptr, "", scan_as_loop},
    {"ingot.ScanInput", scan_input},
    {"ingot.ScanOutput", scan_output},
};

}  // namespace

Operators control_operators() { return kOperators; }

}  // namespace ingot::onnx

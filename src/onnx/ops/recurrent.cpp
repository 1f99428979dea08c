// RNN, GRU and LSTM expand to one Loop for each direction, between operators of our own.

#include <algorithm>
#include <cctype>

#include "onnx/lowering.h"
#include "onnx/ops/activations.h"
#include "onnx/ops/control.h"
#include "onnx/ops/tools.h"

namespace ingot::onnx {
namespace {

// Our operators take the layer's own inputs first.
enum Input : uint8_t {
  kX,
  kW,
  kR,
  kBias,
  kLengths,
  kInitialH,
  kInitialC,
  kPeepholes,
  kLayerInputs
};
enum StepInput : uint8_t { kProjected = kLayerInputs, kRound, kH, kC };

bool is_backward(const Op& op, int64_t direction) {
  return direction == 1 ||
         op.choice("direction", {"forward", "reverse", "bidirectional"}) == "reverse";
}

/// One direction's part of a weight.
Value own_part(const Op& op, Input input) { return pick(op[input], 0, op.integer("index")); }

/// The bias of the input (0) or of the recurrence (1).
Value bias_half(const Op& op, int half) {
  if (!op.has(kBias)) return nullptr;
  const Value all = own_part(op, kBias);
  return pick(reshape(all, {2, all->size() / 2}), 0, half);
}

/// The `position`th activation of this direction, which has as many as there are defaults.
Value activate(const Op& op, const std::vector<std::string>& defaults, size_t position, Value x) {
  std::vector<std::string> names = op.texts("activations");
  if (names.empty()) {
    names = defaults;
  } else {
    position += static_cast<size_t>(op.integer("index")) * defaults.size();
  }
  if (position >= names.size()) fail("it has too few activations");
  for (std::string& name : names) {
    std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  }
  // The lists of parameters skip the activations that take none.
  const auto parameter = [&](std::string_view list, std::string_view takers, double fallback) {
    const auto takes_one = [&](const std::string& name) {
      return takers.find(" " + name + " ") != std::string_view::npos;
    };
    const auto index =
        static_cast<size_t>(std::ranges::count_if(std::span(names).first(position), takes_one));
    const std::vector<float> values = op.reals(list);
    return index < values.size() ? values[index] : fallback;
  };
  const auto alpha = [&](double fallback) {
    return parameter("activation_alpha",
                     " affine leakyrelu thresholdedrelu scaledtanh hardsigmoid elu ", fallback);
  };
  const auto beta = [&](double fallback) {
    return parameter("activation_beta", " affine scaledtanh hardsigmoid ", fallback);
  };

  const std::string& name = names[position];
  if (name == "sigmoid") return sigmoid(x);
  if (name == "tanh") return tanh(x);
  if (name == "relu") return relu(x);
  if (name == "affine") return x * alpha(1) + beta(0);
  if (name == "leakyrelu") return leaky_relu(x, like(alpha(0.01), x));
  if (name == "thresholdedrelu") return thresholded_relu(x, alpha(1));
  if (name == "scaledtanh") return tanh(x * beta(1)) * alpha(1);
  if (name == "hardsigmoid") return hard_sigmoid(x, alpha(0.2), beta(0.5));
  if (name == "elu") return elu(x, alpha(1));
  if (name == "softsign") return softsign(x);
  if (name == "softplus") return softplus(x);
  fail("the activation '{}' is not supported", name);
}

Value clipped(const Op& op, const Value& x) {
  return op.has("clip") ? clamp(x, -op.real("clip", 0), op.real("clip", 0)) : x;
}

struct State {
  Value h;
  Value c;
};

State rnn_cell(const Op& op, const Value& projected, const State& state) {
  const Value sums =
      plus_optional(contract(state.h, own_part(op, kR)), bias_half(op, 1)) + projected;
  return {activate(op, {"tanh"}, 0, clipped(op, sums))};
}

State gru_cell(const Op& op, const Value& projected, const State& state) {
  const Dim& size = state.h->shape[1];
  const auto gate = [&](size_t position, const Value& x) {
    return activate(op, {"sigmoid", "tanh"}, position, clipped(op, x));
  };
  const auto recur = [&](const Value& h, int first, int count) {
    const Value bias = bias_half(op, 1);
    const Value sums = contract(h, slice(own_part(op, kR), 0, size * first, size * count));
    return split(bias ? sums + slice(bias, 0, size * first, size * count) : sums, 1,
                 Shape(count, size));
  };
  const bool resets_late = op.flag("linear_before_reset");
  const std::vector<Value> x = split(projected, 1, Shape(3, size));
  const std::vector<Value> h = recur(state.h, 0, resets_late ? 3 : 2);
  const Value update = gate(0, x[0] + h[0]);
  const Value reset = gate(0, x[1] + h[1]);
  const Value candidate =
      gate(1, x[2] + (resets_late ? reset * h[2] : recur(reset * state.h, 2, 1)[0]));
  return {candidate + update * (state.h - candidate)};
}

State lstm_cell(const Op& op, const Value& projected, const State& state) {
  const Dim& size = state.h->shape[1];
  const auto apply = [&](size_t position, const Value& x) {
    return activate(op, {"sigmoid", "tanh", "tanh"}, position, x);
  };
  const std::vector<Value> sums =
      split(plus_optional(contract(state.h, own_part(op, kR)), bias_half(op, 1)) + projected, 1,
            Shape(4, size));
  const auto gate = [&](int position, const Value& c) {
    const Value peek = op.has(kPeepholes)
                           ? c * slice(own_part(op, kPeepholes), 0, size * position, size)
                           : nullptr;
    return apply(0, clipped(op, plus_optional(sums[position], peek)));
  };
  if (!state.c) fail("it lacks the cell state");
  const Value input = gate(0, state.c);
  const Value forget = op.flag("input_forget") ? like(1, input) - input : gate(2, state.c);
  const Value c = forget * state.c + input * apply(1, clipped(op, sums[3]));
  return {gate(1, c) * apply(2, c), c};
}

/// Projects all inputs at once. Gives those, their count and the initial state.
Outputs recurrent_start(Op& op) {
  const bool is_batch_first = op.flag("layout");
  const Value x = move_axis(with_rank(op[kX], 3), is_batch_first ? 1 : 0, 0);
  const Shape shape = {x->shape[1], with_rank(op[kR], 3)->shape[2]};
  const auto initial = [&](Input input) {
    if (!op.has(input)) return ir::full(shape, 0, x->dtype);
    return broadcast(pick(op[input], is_batch_first ? 1 : 0, op.integer("index")), shape);
  };
  return {plus_optional(contract(x, with_rank(own_part(op, kW), 2)), bias_half(op, 0)),
          number(x->shape[0]), initial(kInitialH), initial(kInitialC)};
}

/// Gives this round's output, and the next state.
template <State (*kCell)(const Op&, const Value&, const State&)>
Outputs recurrent_step(Op& op) {
  const Value& projected = with_rank(op[kProjected], 3);
  const Value& round = op[kRound];
  const Value time =
      is_backward(op, op.integer("index")) ? number(projected->shape[0] - 1) - round : round;
  const auto known = op.lowering().known_dims(time);
  const State before{with_rank(op[kH], 2), op.optional(kC)};
  const State after = kCell(op,
                            known ? pick(projected, 0, known->at(0))
                                  : take(projected, checked_index(time, projected->shape[0]), 0),
                            before);
  if (!op.has(kLengths)) return {after.h, after.h, after.c};
  const Value is_live = less(time, along(cast(op[kLengths], DType::I64), 0, 2));
  return {select(is_live, after.h, like(0, after.h)), select(is_live, after.h, before.h),
          after.c ? select(is_live, after.c, before.c) : nullptr};
}

/// Joins one result of each direction. Those of all times have one axis more than a state.
Outputs recurrent_join(Op& op) {
  std::vector<Value> parts = op.tensors();
  const bool is_batch_first = op.flag("layout");
  if (!op.flag("over_time")) return stack(parts, is_batch_first ? 1 : 0);
  for (int64_t direction = 0; direction < std::ssize(parts); ++direction) {
    if (is_backward(op, direction)) parts[direction] = reversed(with_rank(parts[direction], 3), 0);
  }
  return move_axis(stack(parts, 1), 2, is_batch_first ? 0 : 2);
}

Function expand_layer(const Step& step) {
  const std::string kind(step.op->name);
  const size_t states = kind == "LSTM" ? 2 : 1;
  const auto direction = step.attributes.find("direction");
  const auto* text =
      direction == step.attributes.end() ? nullptr : std::get_if<std::string>(&direction->second);
  const size_t directions = text != nullptr && *text == "bidirectional" ? 2 : 1;

  const std::vector<std::string> inputs = own_names("input", kLayerInputs);
  const std::vector<std::string> outputs = own_names("output", 1 + states);
  Graph graph{.inputs = undeclared(inputs), .outputs = undeclared(outputs)};
  std::vector<std::vector<std::string>> parts(outputs.size());
  for (size_t index = 0; index < directions; ++index) {
    const auto names = [&](std::string_view stem, size_t count) {
      return own_names(std::string(stem) + std::to_string(index), count);
    };
    Attributes attributes = step.attributes;
    attributes["index"] = static_cast<int64_t>(index);
    const auto projected = names("projected", 1);
    const auto length = names("length", 1);
    const auto initial = names("initial", states);
    graph.nodes.push_back(
        own_node("RecurrentStart", inputs, chained({projected, length, initial}), attributes));

    const auto round = names("round", 1);
    const auto condition = names("condition", 1);
    const auto before = names("before", states);
    const auto after = names("after", states);
    const auto y = names("y", 1);
    std::vector<std::string> weights = inputs;
    weights[kX] = weights[kW] = weights[kInitialH] = weights[kInitialC] = "";
    const Graph body{.nodes = {own_node(kind + "Step", chained({weights, projected, round, before}),
                                        chained({y, after}), attributes)},
                     .inputs = undeclared(chained({round, condition, before})),
                     .outputs = undeclared(chained({condition, after, y}))};
    const auto results = names("result", 1 + states);
    graph.nodes.push_back(
        {"Loop",
         chained({length, {""}, initial}),
         results,
         {{"body", std::make_shared<const Graph>(body)}, {"of_recurrent_layer", int64_t{1}}},
         "Loop"});
    // The Loop gives the states first, and the layer gives them last.
    for (size_t i = 0; i < results.size(); ++i)
      parts[(i + 1) % results.size()].push_back(results[i]);
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    graph.nodes.push_back(own_node("RecurrentJoin", parts[i], {outputs[i]}, step.attributes));
    graph.nodes.back().attributes["over_time"] = int64_t{i == 0 ? 1 : 0};
  }
  return {.name = kind, .body = graph};
}

constexpr std::string_view kAsLoop = "Runs as a Loop.";

constexpr Operator kOperators[] = {
    {"GRU", nullptr, kAsLoop, expand_layer},       {"LSTM", nullptr, kAsLoop, expand_layer},
    {"RNN", nullptr, kAsLoop, expand_layer},       {"ingot.GRUStep", recurrent_step<gru_cell>},
    {"ingot.LSTMStep", recurrent_step<lstm_cell>}, {"ingot.RNNStep", recurrent_step<rnn_cell>},
    {"ingot.RecurrentJoin", recurrent_join},       {"ingot.RecurrentStart", recurrent_start},
};

}  // namespace

Operators recurrent_operators() { return kOperators; }

}  // namespace ingot::onnx

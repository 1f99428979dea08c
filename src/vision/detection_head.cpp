#include "vision/detection_head.h"

#include <fmt/format.h>
#include <ingot/error.h>

#include <algorithm>
#include <set>

#include "onnx/operators.h"
#include "runtime/model_edits.h"
#include "vision/settings.h"
#include "vision/yolo_head.h"

namespace ingot::vision {
namespace {

constexpr int64_t kOldestOpset = 11;
constexpr int64_t kFirstVersionWithFunctions = 8;
constexpr int64_t kFloat = static_cast<int64_t>(onnx::ElementType::F32);

using Name = std::string;
using Names = std::vector<std::string>;
using Integers = std::vector<int64_t>;

/// Appends nodes to a graph, under fresh names.
class Builder {
 public:
  Builder(onnx::Graph& graph, int64_t opset) : graph_(graph), opset_(opset) {}

  Name op(const std::string& type, Names inputs, onnx::Attributes attributes = {}) {
    return add(type, std::move(inputs), std::move(attributes), 1)[0];
  }
  Name call(const onnx::Function& function, Names inputs) {
    Name result = op(function.name, std::move(inputs));
    graph_.nodes.back().domain = function.domain;
    return result;
  }
  Name integers(const Integers& values) {
    return constant(DType::I64, values, {std::ssize(values)});
  }
  Name integer(int64_t value) { return constant(DType::I64, Integers{value}, {}); }
  Name real(float value) { return reals({value}, {}); }
  Name reals(const std::vector<float>& values, Integers shape) {
    return constant(DType::F32, values, std::move(shape));
  }
  Name to_float(const Name& x) { return op("Cast", {x}, {{"to", kFloat}}); }
  Name reshape(const Name& x, const Integers& shape) { return op("Reshape", {x, integers(shape)}); }
  Name concat(Names parts, int64_t axis) {
    return op("Concat", std::move(parts), {{"axis", axis}});
  }
  Name slice(const Name& x, int64_t axis, int64_t begin, int64_t end) {
    return op("Slice", {x, integers({begin}), integers({end}), integers({axis})});
  }
  Name extent(const Name& x, int64_t axis) {
    return op("Gather", {op("Shape", {x}), integer(axis)});
  }
  /// Adds to the name of the last node, for the error that it may give.
  void explain(std::string_view purpose) { graph_.nodes.back().name.append(": ").append(purpose); }
  Name range(const Name& count) { return op("Range", {integer(0), count, integer(1)}); }
  Name largest(const Name& x, int64_t axis) {
    constexpr int64_t kOpsetOfAxesInput = 18;
    return opset_ < kOpsetOfAxesInput ? op("ReduceMax", {x}, {{"axes", Integers{axis}}})
                                      : op("ReduceMax", {x, integers({axis})});
  }
  /// The `count` highest of N x boxes scores, and their places. Zeros make up any shortfall.
  Names best(const Name& scores, int64_t count) {
    return add("TopK", {op("Pad", {scores, integers({0, 0, 0, count})}), integers({count})}, {}, 2);
  }
  /// The rows of N x boxes x `columns` at the places that `best` gave.
  Name rows_at(const Name& rows, const Name& places, int64_t count, int64_t columns) {
    const Name indices = op("Expand", {reshape(places, {0, count, 1}), integers({1, 1, columns})});
    const Name padded = op("Pad", {rows, integers({0, 0, 0, 0, count, 0})});
    return op("GatherElements", {padded, indices}, {{"axis", int64_t{1}}});
  }

 private:
  Name fresh(std::string_view kind) { return fmt::format("detection_head/{}_{}", kind, next_++); }

  Names add(const std::string& type, Names inputs, onnx::Attributes attributes, size_t count) {
    Names outputs(count);
    std::ranges::generate(outputs, [&] { return fresh(type); });
    graph_.nodes.push_back({type, std::move(inputs), outputs, std::move(attributes), outputs[0]});
    return outputs;
  }

  template <class T>
  Name constant(DType dtype, const std::vector<T>& values, Integers shape) {
    const Tensor tensor(dtype, std::move(shape));
    std::ranges::copy(values, tensor.values<T>().begin());
    return op("Constant", {}, {{"value", onnx::Initializer{"", tensor}}});
  }

  onnx::Graph& graph_;
  int64_t opset_;
  int next_ = 0;
};

void end_at(onnx::Graph& graph, const YoloHead& head) {
  graph.outputs.clear();
  for (const YoloHead::Level& level : head.levels) {
    const auto makes_it = [&](const onnx::Node& node) {
      return std::ranges::count(node.outputs, level.tensor) > 0;
    };
    if (std::ranges::none_of(graph.nodes, makes_it)) {
      throw ModelError(
          fmt::format("the detection head names the tensor '{}', which no node of the model makes",
                      level.tensor));
    }
    graph.outputs.push_back({level.tensor});
  }
}

/// Drops all that the outputs do not need, such as the model's own decoding.
void prune(onnx::Graph& graph) {
  std::vector<onnx::Node> nodes;
  std::set<Name> needed;
  for (const size_t i : runtime::node_order(graph)) {
    const onnx::Node& node = nodes.emplace_back(graph.nodes[i]);
    for (const Names& names : {runtime::tensors_read(node), node.outputs})
      needed.insert(names.begin(), names.end());
  }
  if (needed.contains(Name(kDetections))) {
    throw ModelError("the detection head needs the name 'detections', which the model uses");
  }
  graph.nodes = std::move(nodes);
  std::erase_if(graph.initializers,
                [&](const auto& weight) { return !needed.contains(weight.name); });
}

/// One level's raw output as N x boxes x (5 + classes).
Name logits_of(Builder& b, const YoloHead& head, const YoloHead::Level& level) {
  const int64_t anchors = std::ssize(level.anchors) / 2, fields = 5 + head.classes;
  const Name cells =
      b.op("Transpose", {b.to_float(level.tensor)}, {{"perm", Integers{0, 2, 3, 1}}});
  const Name logits = b.reshape(cells, {0, 0, 0, anchors, fields});
  b.explain(
      fmt::format("{} as {} anchors x (5 + num_classes {})", level.tensor, anchors, head.classes));
  return b.reshape(logits, {0, -1, fields});
}

/// For each of a level's boxes: its cell's column and row, the stride, and its anchor's size.
Name priors_of(Builder& b, const YoloHead::Level& level, const Name& input_width) {
  const Name width = b.extent(level.tensor, 3);
  const Name column = b.reshape(b.to_float(b.range(width)), {-1, 1, 1});
  const Name row = b.reshape(b.to_float(b.range(b.extent(level.tensor, 2))), {-1, 1, 1, 1});
  const Name stride = b.op("Div", {b.to_float(input_width), b.to_float(width)});
  const auto in_place = [&](const Name& x, int place) {
    std::vector<float> unit(5);
    unit[place] = 1;
    return b.op("Mul", {x, b.reals(unit, {5})});
  };
  const Name sizes = b.op("Pad", {b.reals(level.anchors, {std::ssize(level.anchors) / 2, 2}),
                                  b.integers({0, 3, 0, 0})});
  return b.reshape(b.op("Sum", {sizes, in_place(stride, 2), in_place(column, 0), in_place(row, 1)}),
                   {-1, 5});
}

Name classes_of(Builder& b, const YoloHead& head, const Name& logits) {
  Name classes = b.slice(logits, 2, 5, 5 + head.classes);
  if (head.background_class < 0 || head.background_class >= head.classes) return classes;
  std::vector<float> penalty(head.classes);
  penalty[head.background_class] = -1e4F;
  return b.op("Add", {classes, b.reals(penalty, {head.classes})});
}

Name corners_of(Builder& b, const YoloHead& head, const Name& logits, const Name& priors) {
  Name offset = b.slice(logits, 2, 0, 2), size = b.slice(logits, 2, 2, 4);
  if (head.code == YoloHead::Code::YoloV5) {
    offset = b.op("Sub", {b.op("Mul", {b.op("Sigmoid", {offset}), b.real(2)}), b.real(0.5F)});
    size = b.op("Mul", {b.op("Sigmoid", {size}), b.real(2)});
    size = b.op("Mul", {size, size});
  } else {
    size = b.op("Exp", {size});
  }
  const Name centre =
      b.op("Mul", {b.op("Add", {offset, b.slice(priors, 2, 0, 2)}), b.slice(priors, 2, 2, 3)});
  const Name half = b.op("Mul", {b.op("Mul", {size, b.slice(priors, 2, 3, 5)}), b.real(0.5F)});
  return b.concat({b.op("Sub", {centre, half}), b.op("Add", {centre, half})}, 2);
}

/// N x `top_k` of each, best first, but for the four corners of a box.
struct Candidates {
  Name corners;
  Name scores;
  Name classes;
};

/// Scores all boxes, and decodes only the best.
Candidates decode(Builder& b, const YoloHead& head, const Name& input_width) {
  Names logits, priors, scores;
  for (const YoloHead::Level& level : head.levels) {
    const Name& own = logits.emplace_back(logits_of(b, head, level));
    priors.push_back(priors_of(b, level, input_width));
    const Name likelihood = b.op("Sigmoid", {b.largest(classes_of(b, head, own), 2)});
    scores.push_back(b.op("Mul", {b.op("Sigmoid", {b.slice(own, 2, 4, 5)}), likelihood}));
  }
  const Names best = b.best(b.reshape(b.concat(scores, 1), {0, -1}), head.top_k);
  const Name rows = b.rows_at(b.concat(logits, 1), best[1], head.top_k, 5 + head.classes);
  const Name all_priors = b.op("Pad", {b.concat(priors, 0), b.integers({0, 0, head.top_k, 0})});
  return {corners_of(b, head, rows, b.op("Gather", {all_priors, best[1]})), best[0],
          b.op("ArgMax", {classes_of(b, head, rows)},
               {{"axis", int64_t{2}}, {"keepdims", int64_t{0}}})};
}

/// `onnx::suppress_by_class` in standard operators. Ingot needs no definition, but with this one an
/// engine's graph runs in other runtimes too.
onnx::Function define_suppression(int64_t opset) {
  onnx::Function function{.name = "SuppressByClass",
                          .domain = std::string(onnx::kOwnDomain),
                          .body = {.inputs = {{"boxes"}, {"labels"}, {"classes"}, {"iou"}}},
                          .opsets = {{"", opset}}};
  Builder b(function.body, opset);
  const Name count = b.extent("labels", 1);
  const Name merit = b.to_float(b.op("Sub", {count, b.range(count)}));
  const Name members =
      b.op("Equal", {b.reshape("labels", {0, 1, -1}), b.reshape("classes", {-1, 1})});
  const Name selected =
      b.op("NonMaxSuppression",
           {"boxes", b.op("Mul", {merit, b.to_float(members)}), count, "iou", b.real(0.5F)});
  const Name places = b.op("Gather", {selected, b.integers({0, 2})}, {{"axis", int64_t{1}}});
  const Name zeros = b.op("ConstantOfShape", {b.op("Shape", {"labels"})});
  const Name ones = b.op("Add", {b.op("GatherND", {zeros, places}), b.real(1)});
  function.body.outputs = {
      {b.op("Greater", {b.op("ScatterND", {zeros, places, ones}), b.real(0)})}};
  return function;
}

/// Keeps the best of the boxes that overlap within a class.
Name suppress(Builder& b, const YoloHead& head, const Candidates& candidates, float threshold,
              const onnx::Function& suppression) {
  const auto& [corners, scores, classes] = candidates;
  const Name labels =
      b.op("Where", {b.op("Greater", {scores, b.real(threshold)}), classes, b.integer(-1)});
  const Name is_kept = b.call(
      suppression, {corners, labels, b.range(b.integer(head.classes)), b.real(head.iou_threshold)});
  const auto column = [&](const Name& x) { return b.reshape(x, {0, 0, 1}); };
  const Name rows = b.concat({corners, column(scores), column(b.to_float(classes))}, 2);
  const Name places = b.best(b.op("Where", {is_kept, scores, b.real(0)}), head.keep_top_k)[1];
  return b.rows_at(b.op("Where", {column(is_kept), rows, b.real(0)}), places, head.keep_top_k, 6);
}

/// The axis of the picture's width, once the input is known to suit the head.
int64_t width_axis(const onnx::ValueInfo& input, const YoloHead& head) {
  if (!input.shape || input.shape->size() != 4) {
    throw ModelError(
        fmt::format("a detection head needs a picture as the model's first input, and '{}' is none",
                    input.name));
  }
  const std::vector<onnx::Axis>& axes = *input.shape;
  const int64_t axis = axes[1].extent != 3 && axes[3].extent == 3 ? 2 : 3;
  const auto require = [&](std::string_view field, int stated, const onnx::Axis& actual) {
    if (stated == 0 || actual.extent.value_or(stated) == stated) return;
    throw ModelError(fmt::format("the detection head has {} {}, but input '{}' has {}", field,
                                 stated, input.name, *actual.extent));
  };
  require("in_width", head.input_width, axes[axis]);
  require("in_height", head.input_height, axes[axis - 1]);
  return axis;
}

}  // namespace

void attach_detection_head(onnx::Model& model, std::string_view settings_text) {
  const Settings settings = parse_settings(settings_text);
  if (settings.detection_head.empty()) return;
  const YoloHead head = parse_yolo_head(settings.detection_head);
  onnx::Graph& graph = model.graph;
  if (model.opsets[""] < kOldestOpset) {
    throw ModelError(fmt::format(
        "a detection head needs opset {} or later, and the model has {}; export it again",
        kOldestOpset, model.opsets[""]));
  }
  if (graph.inputs.empty()) throw ModelError("a detection head needs a model with an input");
  const onnx::ValueInfo& input = graph.inputs[0];
  const int64_t axis = width_axis(input, head);
  end_at(graph, head);
  prune(graph);

  Builder b(graph, model.opsets[""]);
  const Candidates candidates = decode(b, head, b.extent(input.name, axis));
  const onnx::Function& suppression =
      model.functions.emplace_back(define_suppression(model.opsets[""]));
  model.opsets[suppression.domain] = 1;
  model.ir_version = std::max(model.ir_version, kFirstVersionWithFunctions);
  const Name rows = suppress(b, head, candidates, settings.detection_threshold, suppression);
  const Name output(kDetections);
  graph.nodes.push_back({"Identity", {rows}, {output}});
  graph.outputs = {
      {output, onnx::ElementType::F32, {{input.shape->front(), {head.keep_top_k}, {6}}}}};
}

bool end_at_raw_heads(onnx::Model& model, std::string_view settings) {
  const std::string prototxt = parse_settings(settings).detection_head;
  if (!prototxt.empty()) end_at(model.graph, parse_yolo_head(prototxt));
  return !prototxt.empty();
}

}  // namespace ingot::vision

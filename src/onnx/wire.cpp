// Converts between `Model` and protobuf messages. Nothing else includes protobuf.

#include <ingot/error.h>

#include <charconv>
#include <climits>
#include <set>

#include "onnx/fail.h"
#include "onnx/raw_data.h"
#include "onnx/schema.pb.h"

namespace ingot::onnx {
namespace {

namespace wire = ingot_wire;

template <class T>
using Repeated = google::protobuf::RepeatedPtrField<T>;

constexpr int kExternalLocation = 1;

enum AttributeKind {
  kReal = 1,
  kInteger,
  kText,
  kTensor,
  kGraph,
  kReals,
  kIntegers,
  kTexts,
  kType = 13,
};

template <class Field>
auto to_vector(const Field& field) {
  return std::vector(field.begin(), field.end());
}

SharedBytes share(std::string bytes) {
  const auto owner = std::make_shared<std::string>(std::move(bytes));
  return {*owner, owner};
}

/// The low `width` bytes of each number.
template <class Field>
SharedBytes low_bytes(const Field& numbers, size_t width) {
  std::string bytes;
  bytes.reserve(numbers.size() * width);
  for (const auto& number : numbers) bytes.append(reinterpret_cast<const char*>(&number), width);
  return share(std::move(bytes));
}

std::string normal_domain(const std::string& domain) { return domain == "ai.onnx" ? "" : domain; }

Opsets read_opsets(const Repeated<wire::Opset>& messages) {
  Opsets opsets;
  for (const auto& opset : messages) opsets[normal_domain(opset.domain())] = opset.version();
  return opsets;
}

ValueInfo read_type(const wire::Type& message) {
  ValueInfo info;
  const wire::Type* type = &message;
  if ((info.is_optional = type->has_maybe())) type = &type->maybe().element();
  if ((info.is_sequence = type->has_sequence())) type = &type->sequence().element();
  info.type = static_cast<ElementType>(type->tensor().type());
  if (!type->tensor().has_shape()) return info;
  info.shape.emplace();
  for (const auto& axis : type->tensor().shape().axes()) {
    // Some exporters write -1 for a free axis.
    const bool is_fixed = axis.has_extent() && axis.extent() >= 0;
    info.shape->push_back({is_fixed ? std::optional(axis.extent()) : std::nullopt, axis.name()});
  }
  return info;
}

std::vector<ValueInfo> read_infos(const Repeated<wire::ValueInfo>& messages) {
  std::vector<ValueInfo> infos;
  for (const auto& message : messages) {
    infos.push_back(read_type(message.type()));
    infos.back().name = message.name();
  }
  return infos;
}

/// Moves the weights out of the messages that it reads.
class Reader {
 public:
  explicit Reader(const ExternalReader& external) : external_(external) {}

  Graph graph(wire::Graph& message) const {
    if (!message.sparse_initializers().empty()) fail("sparse initializers are not supported");
    Graph graph{.name = message.name(), .nodes = nodes(*message.mutable_nodes())};
    for (auto& tensor : *message.mutable_initializers()) {
      graph.initializers.push_back(initializer(tensor));
    }
    graph.inputs = read_infos(message.inputs());
    graph.outputs = read_infos(message.outputs());
    return graph;
  }

  Function function(wire::Function& message) const {
    Function function{message.name(), normal_domain(message.domain()), message.overload()};
    function.body.nodes = nodes(*message.mutable_nodes());
    for (const auto& name : message.inputs()) function.body.inputs.push_back({name});
    for (const auto& name : message.outputs()) function.body.outputs.push_back({name});
    function.required_attributes = to_vector(message.required_attributes());
    function.default_attributes = attributes(*message.mutable_default_attributes());
    function.opsets = read_opsets(message.opsets());
    return function;
  }

 private:
  std::vector<Node> nodes(Repeated<wire::Node>& messages) const {
    std::vector<Node> nodes;
    for (auto& node : messages) {
      nodes.push_back({node.op_type(), to_vector(node.inputs()), to_vector(node.outputs()),
                       attributes(*node.mutable_attributes()), node.name(),
                       normal_domain(node.domain()), node.overload()});
    }
    return nodes;
  }

  Attributes attributes(Repeated<wire::Attribute>& messages) const {
    Attributes attributes;
    for (auto& message : messages) attributes[message.name()] = attribute(message);
    return attributes;
  }

  Attribute attribute(wire::Attribute& message) const {
    if (!message.reference().empty()) {
      return AttributeReference{message.reference(), message.kind()};
    }
    switch (message.kind()) {
      case kReal:
        return message.real();
      case kInteger:
        return message.integer();
      case kText:
        return message.text();
      case kTensor:
        return initializer(*message.mutable_tensor());
      case kGraph:
        return std::make_shared<const Graph>(graph(*message.mutable_graph()));
      case kReals:
        return to_vector(message.reals());
      case kIntegers:
        return to_vector(message.integers());
      case kTexts:
        return to_vector(message.texts());
      case kType:
        return read_type(message.type());
      default:
        fail("attribute '{}' has the unsupported type {}", message.name(), message.kind());
    }
  }

  Initializer initializer(wire::Tensor& message) const {
    const auto type = static_cast<ElementType>(message.type());
    try {
      // Outside raw data, 6-bit floats take a number each.
      const bool is_unpacked = bit_width(type) == 6 && !message.int32s().empty();
      const ElementType layout = is_unpacked ? ElementType::U8 : type;
      const std::vector<int64_t> shape = to_vector(message.dims());
      return {message.name(), from_raw_data(layout, shape, content(message, type)), type};
    } catch (const ModelError& error) {
      fail("tensor '{}': {}", message.name(), error.what());
    }
  }

  SharedBytes content(wire::Tensor& message, ElementType type) const {
    const size_t width = size_of(storage_type(type));
    if (message.location() == kExternalLocation) return external_content(message, type);
    if (message.has_raw()) return share(std::move(*message.mutable_raw()));
    switch (type) {
      case ElementType::F32:
        return low_bytes(message.floats(), width);
      case ElementType::F64:
        return low_bytes(message.doubles(), width);
      case ElementType::I64:
        return low_bytes(message.int64s(), width);
      case ElementType::U32:
      case ElementType::U64:
        return low_bytes(message.uint64s(), width);
      default:
        return low_bytes(message.int32s(), width);
    }
  }

  SharedBytes external_content(const wire::Tensor& message, ElementType type) const {
    std::string location;
    uint64_t offset = 0;
    uint64_t length = (checked_count(to_vector(message.dims())) * bit_width(type) + 7) / 8;
    for (const auto& entry : message.external()) {
      const std::string& text = entry.value();
      if (entry.key() == "location") location = text;
      if (entry.key() != "offset" && entry.key() != "length") continue;
      const char* end = text.data() + text.size();
      const auto parsed =
          std::from_chars(text.data(), end, entry.key() == "offset" ? offset : length);
      if (parsed.ec != std::errc() || parsed.ptr != end) {
        fail("its external {} '{}' is not a number", entry.key(), text);
      }
    }
    if (!external_) fail("its data is in the file '{}', so the model needs a path", location);
    const SharedBytes file = external_(location);
    if (offset > file.bytes.size() || length > file.bytes.size() - offset) {
      fail("'{}' is cut short: it lacks the {} bytes at offset {}", location, length, offset);
    }
    return {file.bytes.substr(offset, length), file.owner};
  }

  const ExternalReader& external_;
};

void write_entry(const std::string& key, const std::string& value, Repeated<wire::Entry>& entries) {
  wire::Entry& entry = *entries.Add();
  entry.set_key(key);
  entry.set_value(value);
}

void write_opsets(const Opsets& opsets, Repeated<wire::Opset>& messages) {
  for (const auto& [domain, version] : opsets) {
    wire::Opset& message = *messages.Add();
    message.set_domain(domain);
    message.set_version(version);
  }
}

void write_type(const ValueInfo& info, wire::Type* type) {
  if (info.is_optional) type = type->mutable_maybe()->mutable_element();
  if (info.is_sequence) type = type->mutable_sequence()->mutable_element();
  type->mutable_tensor()->set_type(static_cast<int32_t>(info.type));
  if (!info.shape) return;
  wire::Type::Shape& shape = *type->mutable_tensor()->mutable_shape();
  for (const Axis& axis : *info.shape) {
    wire::Type::Axis& message = *shape.add_axes();
    if (axis.extent) {
      message.set_extent(*axis.extent);
    } else if (!axis.name.empty()) {
      message.set_name(axis.name);
    }
  }
}

void write_infos(const std::vector<ValueInfo>& infos, Repeated<wire::ValueInfo>& messages) {
  for (const ValueInfo& info : infos) {
    wire::ValueInfo& message = *messages.Add();
    message.set_name(info.name);
    if (info.type != ElementType::Undefined) write_type(info, message.mutable_type());
  }
}

class Writer {
 public:
  explicit Writer(const ExternalWriter& external) : external_(external) {}

  void write(const Graph& graph, wire::Graph& message) const {
    message.set_name(graph.name);
    for (const Node& node : graph.nodes) write(node, *message.add_nodes());
    for (const Initializer& tensor : graph.initializers) write(tensor, *message.add_initializers());
    write_infos(graph.inputs, *message.mutable_inputs());
    write_infos(graph.outputs, *message.mutable_outputs());
  }

  void write(const Function& function, wire::Function& message) const {
    message.set_name(function.name);
    message.set_domain(function.domain);
    message.set_overload(function.overload);
    for (const Node& node : function.body.nodes) write(node, *message.add_nodes());
    for (const ValueInfo& input : function.body.inputs) message.add_inputs(input.name);
    for (const ValueInfo& output : function.body.outputs) message.add_outputs(output.name);
    for (const auto& name : function.required_attributes) message.add_required_attributes(name);
    write(function.default_attributes, *message.mutable_default_attributes());
    write_opsets(function.opsets, *message.mutable_opsets());
  }

 private:
  void write(const Node& node, wire::Node& message) const {
    message.set_op_type(node.op_type);
    message.set_name(node.name);
    message.set_domain(node.domain);
    if (!node.overload.empty()) message.set_overload(node.overload);
    for (const auto& name : node.inputs) message.add_inputs(name);
    for (const auto& name : node.outputs) message.add_outputs(name);
    write(node.attributes, *message.mutable_attributes());
  }

  void write(const Attributes& attributes, Repeated<wire::Attribute>& messages) const {
    for (const auto& [name, attribute] : attributes) {
      wire::Attribute& message = *messages.Add();
      message.set_name(name);
      message.set_kind(write_value(attribute, message));
    }
  }

  int write_value(const Attribute& attribute, wire::Attribute& message) const {
    if (const auto* real = std::get_if<float>(&attribute)) {
      message.set_real(*real);
      return kReal;
    }
    if (const auto* integer = std::get_if<int64_t>(&attribute)) {
      message.set_integer(*integer);
      return kInteger;
    }
    if (const auto* text = std::get_if<std::string>(&attribute)) {
      message.set_text(*text);
      return kText;
    }
    if (const auto* tensor = std::get_if<Initializer>(&attribute)) {
      write(*tensor, *message.mutable_tensor());
      return kTensor;
    }
    if (const auto* graph = std::get_if<std::shared_ptr<const Graph>>(&attribute)) {
      write(**graph, *message.mutable_graph());
      return kGraph;
    }
    if (const auto* reals = std::get_if<std::vector<float>>(&attribute)) {
      message.mutable_reals()->Add(reals->begin(), reals->end());
      return kReals;
    }
    if (const auto* integers = std::get_if<std::vector<int64_t>>(&attribute)) {
      message.mutable_integers()->Add(integers->begin(), integers->end());
      return kIntegers;
    }
    if (const auto* texts = std::get_if<std::vector<std::string>>(&attribute)) {
      for (const auto& text : *texts) message.add_texts(text);
      return kTexts;
    }
    if (const auto* type = std::get_if<ValueInfo>(&attribute)) {
      write_type(*type, message.mutable_type());
      return kType;
    }
    const auto& reference = std::get<AttributeReference>(attribute);
    message.set_reference(reference.name);
    return reference.kind;
  }

  void write(const Initializer& initializer, wire::Tensor& message) const {
    message.set_name(initializer.name);
    message.set_type(static_cast<int32_t>(initializer.type));
    for (const int64_t extent : initializer.tensor.shape()) message.add_dims(extent);
    const SharedBytes content = to_raw_data(initializer);
    const auto place = external_ ? external_(initializer, content) : std::nullopt;
    if (!place) return message.set_raw(content.bytes);
    message.set_location(kExternalLocation);
    write_entry("location", place->location, *message.mutable_external());
    write_entry("offset", std::to_string(place->offset), *message.mutable_external());
    write_entry("length", std::to_string(content.bytes.size()), *message.mutable_external());
  }

  const ExternalWriter& external_;
};

}  // namespace

Model parse_model(std::string_view bytes, const ExternalReader& external) {
  if (bytes.empty()) fail("the file is empty");
  if (bytes.size() > INT_MAX) fail("an ONNX file holds at most 2 GB; save it with external data");
  wire::Model message;
  if (!message.ParseFromString(bytes) || !message.has_graph() || message.opsets().empty()) {
    fail("not an ONNX model, or one that is cut short or damaged");
  }
  const Reader reader(external);
  Model model{message.ir_version(), read_opsets(message.opsets()),
              reader.graph(*message.mutable_graph())};
  for (auto& function : *message.mutable_functions()) {
    model.functions.push_back(reader.function(function));
  }
  for (const auto& entry : message.metadata()) model.metadata[entry.key()] = entry.value();

  std::set<std::string_view> weights;
  for (const Initializer& weight : model.graph.initializers) weights.insert(weight.name);
  std::erase_if(model.graph.inputs, [&](const auto& in) { return weights.contains(in.name); });
  return model;
}

std::string serialize_model(const Model& model, const ExternalWriter& external) {
  // Before version 4, every initializer had to be listed as an input as well.
  constexpr int64_t kOldestIrVersion = 4;
  wire::Model message;
  message.set_ir_version(std::max(model.ir_version, kOldestIrVersion));
  write_opsets(model.opsets, *message.mutable_opsets());
  const Writer writer(external);
  writer.write(model.graph, *message.mutable_graph());
  for (const Function& function : model.functions) writer.write(function, *message.add_functions());
  for (const auto& [key, value] : model.metadata) {
    write_entry(key, value, *message.mutable_metadata());
  }
  if (message.ByteSizeLong() > INT_MAX) fail("the model needs external data: it is over 2 GB");
  return message.SerializeAsString();
}

}  // namespace ingot::onnx

#pragma once

#include <functional>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "onnx/element_type.h"
#include "support/mapped_file.h"

/// An ONNX file as plain values. Copies share their weights and subgraphs.
namespace ingot::onnx {

struct Initializer {
  std::string name;
  /// On the host, and possibly in read-only memory.
  Tensor tensor;
  /// Says more than the tensor's type only for the types that `DType` lacks.
  ElementType type = element_type(tensor.dtype());
};

/// A declared extent.
struct Axis {
  std::optional<int64_t> extent;  // Absent if the axis is free.
  std::string name;               // May be empty.
};

struct ValueInfo {
  std::string name;
  ElementType type = ElementType::Undefined;
  std::optional<std::vector<Axis>> shape;  // Absent if not even the rank is declared.
  bool is_sequence = false;
  bool is_optional = false;
};

struct Graph;

/// In a function's body: the value of the caller's attribute of this name.
struct AttributeReference {
  std::string name;
  int kind = 0;  // ONNX's number for the attribute's type.
};

using Attribute = std::variant<int64_t, float, std::string, std::vector<int64_t>,
                               std::vector<float>, std::vector<std::string>, Initializer,
                               std::shared_ptr<const Graph>, ValueInfo, AttributeReference>;
using Attributes = std::map<std::string, Attribute, std::less<>>;

struct Node {
  std::string op_type;
  std::vector<std::string> inputs;  // An empty name leaves an optional one out.
  std::vector<std::string> outputs;
  Attributes attributes;
  std::string name;
  std::string domain;  // Empty for the default one.
  std::string overload;
};

struct Graph {
  std::string name;
  std::vector<Node> nodes;  // In any order.
  std::vector<Initializer> initializers;
  /// Those of the main graph leave out the initializers that a file also lists as inputs.
  std::vector<ValueInfo> inputs;
  std::vector<ValueInfo> outputs;
};

/// Versions by domain.
using Opsets = std::map<std::string, int64_t, std::less<>>;

struct Function {
  std::string name;
  std::string domain;
  std::string overload;
  Graph body;
  std::vector<std::string> required_attributes;
  Attributes default_attributes;
  Opsets opsets;
};

struct Model {
  int64_t ir_version = 0;
  Opsets opsets;
  Graph graph;
  std::vector<Function> functions;
  std::map<std::string, std::string> metadata;
  /// The files of external data that `read_model` used, each once, in the order of first use.
  std::vector<std::filesystem::path> external_files;
};

/// Reads a file, and maps its external data. That must be named by a relative path without `..`,
/// and really lie under the folder of `path` or of the file that `path` links to. Throws
/// ModelError, naming the file.
Model read_model(const std::filesystem::path& path);

/// The whole content of the external file at a location.
using ExternalReader = std::function<SharedBytes(const std::string& location)>;

/// Copies what is inside `bytes`. External tensors refer to the reader's memory if they are aligned
/// to their element's size. Throws ModelError.
Model parse_model(std::string_view bytes, const ExternalReader& external = nullptr);

struct ExternalPlace {
  std::string location;
  uint64_t offset = 0;
};

/// Is offered every tensor of a model, with the bytes that stand for it in a file. If it gives a
/// place, it must see that they get there. If not, they stay inside the model.
using ExternalWriter =
    std::function<std::optional<ExternalPlace>(const Initializer&, const SharedBytes& content)>;

std::string serialize_model(const Model& model, const ExternalWriter& external = nullptr);

}  // namespace ingot::onnx

#pragma once

#include "runtime/cases.h"
#include "runtime/engine_state.h"

namespace ingot::quantization {

/// What a model's main graph is made of, for one set of input shapes.
class Survey {
 public:
  /// `sample` is only asked for where the data decides a size.
  Survey(std::shared_ptr<const onnx::Importer> source, const runtime::InputShapes& shapes,
         const std::function<std::vector<Tensor>()>& sample);

  const std::shared_ptr<const onnx::Importer>& source() const { return source_; }
  const onnx::Model& model() const { return source_->model(); }
  const onnx::Node& node(size_t position) const { return model().graph.nodes[position]; }
  /// The nodes that the outputs need, in running order.
  const std::vector<size_t>& order() const { return order_; }
  const runtime::InputShapes& input_shapes() const { return input_shapes_; }
  bool is_staged() const { return is_staged_; }

  /// The float tensors that depend on an input.
  const std::map<std::string, Shape>& activations() const { return activations_; }
  bool is_activation(const std::string& tensor) const { return activations_.contains(tensor); }
  const Shape& shape(const std::string& activation) const { return activations_.at(activation); }
  /// As F32, if it is a float operand of a layer that depends on no input.
  const Tensor* constant(const std::string& tensor) const;

  std::optional<size_t> producer(const std::string& tensor) const;
  /// The nodes that read its values, and not only its shape.
  std::span<const size_t> readers(const std::string& tensor) const;
  bool is_output(const std::string& tensor) const;
  /// The one node that reads a tensor which is no output.
  std::optional<size_t> only_reader(const std::string& tensor) const;

 private:
  void find_activations(const std::function<std::vector<Tensor>()>& sample);
  void find_constants();

  std::shared_ptr<const onnx::Importer> source_;
  runtime::InputShapes input_shapes_;
  std::vector<size_t> order_;
  std::map<std::string, size_t> producers_;
  std::map<std::string, std::vector<size_t>> readers_;
  std::map<std::string, Shape> activations_;
  std::map<std::string, Tensor> constants_;
  bool is_staged_ = false;
};

int64_t element_count(const Shape& shape);

/// The version of the standard operators that a model uses.
int64_t opset_of(const onnx::Model& model);

/// Whether a model rounds its activations already.
bool is_quantized(const onnx::Model& model);
bool has_quantized_weights(const onnx::Model& model);

/// Sorts the nodes, and drops what the outputs do not need.
void tidy(onnx::Graph& graph);

}  // namespace ingot::quantization

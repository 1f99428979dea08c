#include "onnx/operators.h"

#include <unordered_map>

namespace ingot::onnx {

std::span<const Family> operator_families() {
  static const Family kFamilies[] = {
      {"Element by element", elementwise_operators()},
      {"Types and quantisation", conversion_operators()},
      {"Shapes", shape_operators()},
      {"Indexing", indexing_operators()},
      {"Reductions", reduction_operators()},
      {"Matrix products and convolutions", linear_operators()},
      {"Quantised arithmetic", quantized_operators()},
      {"Normalisation and losses", normalization_operators()},
      {"Pooling", pooling_operators()},
      {"Resizing", resize_operators()},
      {"Sampling at computed places", sampling_operators()},
      {"Results whose size depends on data", selection_operators()},
      {"Attention", attention_operators()},
      {"Recurrent layers", recurrent_operators()},
      {"Signals", signal_operators()},
      {"Counting n-grams", ngram_operators()},
      {"Random numbers", random_operators()},
      {"Sequences and optionals", sequence_operators()},
      {"Control flow", control_operators()},
  };
  return kFamilies;
}

const Operator* find_operator(std::string_view name) {
  static const auto kByName = [] {
    std::unordered_map<std::string_view, const Operator*> by_name;
    for (const Family& family : operator_families()) {
      for (const Operator& op : family.operators) by_name[op.name] = &op;
    }
    return by_name;
  }();
  const auto found = kByName.find(name);
  return found == kByName.end() ? nullptr : found->second;
}

}  // namespace ingot::onnx

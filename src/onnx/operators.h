#pragma once

#include "onnx/op.h"

/// The table of operators. Each file in `ops/` holds one family's functions and rows.
namespace ingot::onnx {

constexpr int64_t kOldestOpset = 7;
constexpr int64_t kNewestOpset = 28;

constexpr std::string_view kOwnDomain = "ingot";

struct Operator {
  /// With its domain, unless that is the default one. Those of kOwnDomain serve expansions.
  std::string_view name;
  Outputs (*lower)(Op&) = nullptr;
  /// What a user should know, for docs/operators.md.
  std::string_view note;
  /// In place of `lower`: a function of simpler nodes that stands for the node.
  Function (*expand)(const Step&) = nullptr;
};

using Operators = std::span<const Operator>;

Operators elementwise_operators();
Operators conversion_operators();
Operators shape_operators();
Operators indexing_operators();
Operators reduction_operators();
Operators linear_operators();
Operators quantized_operators();
Operators normalization_operators();
Operators pooling_operators();
Operators resize_operators();
Operators sampling_operators();
Operators selection_operators();
Operators attention_operators();
Operators recurrent_operators();
Operators signal_operators();
Operators ngram_operators();
Operators random_operators();
Operators sequence_operators();
Operators control_operators();

struct Family {
  std::string_view title;
  Operators operators;
};

std::span<const Family> operator_families();

/// Null if there is none.
const Operator* find_operator(std::string_view name);

}  // namespace ingot::onnx

#pragma once

#include "onnx/program.h"

namespace ingot::onnx {

/// A Loop takes (trip count, condition, carried..) and gives (carried.., scanned..). Its body takes
/// (round, condition, carried..) and gives (condition, carried.., scanned..).
struct LoopLayout {
  /// Throws ModelError if the counts do not fit.
  explicit LoopLayout(const Step& step);

  /// A scan output after no rounds, whose other extents only the body's declaration can tell.
  Item empty_scan(size_t position) const;

  const Block& body;
  size_t carried;
  size_t scanned;
};

/// For expansions: a node of `kOwnDomain`.
Node own_node(std::string op_type, std::vector<std::string> inputs,
              std::vector<std::string> outputs, Attributes attributes = {});
/// For expansions: `count` names that no model uses.
std::vector<std::string> own_names(std::string_view stem, size_t count);
std::vector<ValueInfo> undeclared(const std::vector<std::string>& names);
std::vector<std::string> chained(std::initializer_list<std::vector<std::string>> lists);

}  // namespace ingot::onnx

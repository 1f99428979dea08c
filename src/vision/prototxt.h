#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace ingot::vision {

/// A field of protobuf's text format, read without a schema: a value, or a message of more fields.
struct TextField {
  std::string name;
  int line = 1;
  std::string value;
  std::vector<TextField> fields;

  /// Every field of this name, in order.
  std::vector<const TextField*> all(std::string_view field) const;
  /// The field of this name, or null. These and `number` throw ModelError, naming the line.
  const TextField* find(std::string_view field) const;
  const TextField& require(std::string_view field) const;
  double number() const;

  [[noreturn]] void fail(std::string_view problem) const;
};

/// Throws ModelError, naming the line.
TextField parse_prototxt(std::string_view text);

}  // namespace ingot::vision

#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

namespace ingot::test {

/// One of the file formats that Ingot parses itself.
struct Reader {
  std::string name;
  /// Takes any bytes. It may throw Error, and must do nothing worse.
  std::function<void(std::string_view)> read;
  /// Files that it accepts.
  std::function<std::vector<std::string>()> examples;
};

std::span<const Reader> readers();

}  // namespace ingot::test

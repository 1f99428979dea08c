#pragma once

#include <functional>
#include <optional>
#include <set>
#include <span>
#include <string>

namespace ingot::runtime {

struct WideLayers {
  std::set<std::string> layers;
  double error = 0;
};

/// Looks for few of the layers, which are in running order, to keep wide. `error_with` gives the
/// error with those layers wide, if it is acceptable. Gives nothing if it never was.
std::optional<WideLayers> search_wide_layers(
    std::span<const std::string> layers,
    const std::function<std::optional<double>(const std::set<std::string>&)>& error_with);

/// Such as "a, b and 7 more".
std::string name_some(const std::set<std::string>& layers);

}  // namespace ingot::runtime

#pragma once

#include <functional>
#include <set>
#include <span>
#include <string>
#include <vector>

/// Finding the layers whose rounding does the most harm.
namespace ingot::quantization {

struct Suspect {
  std::string name;
  /// A guess at its squared error, in any unit.
  double noise = 1;
  /// The time that widening it adds, in any unit.
  double cost = 0;
};

/// Orders layers, which come in running order, by the error that widening them removes for the
/// time that it costs. `squared_error_of` measures the error with only the given ones rounded.
std::vector<std::string> rank_by_harm(
    std::span<const Suspect> suspects,
    const std::function<double(const std::set<std::string>&)>& squared_error_of);

}  // namespace ingot::quantization

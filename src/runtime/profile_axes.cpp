#include "runtime/profile_axes.h"

#include <fmt/format.h>
#include <ingot/error.h>

#include <algorithm>
#include <map>

#include "runtime/rehearsal.h"

namespace ingot::runtime {
namespace {

struct Place {
  size_t input = 0;
  size_t axis = 0;
};

/// Some exporters give all free axes one name, so those of one input are not namesakes.
std::vector<std::vector<Place>> namesakes(std::span<const TensorInfo> inputs,
                                          const Profile& profile) {
  std::map<std::tuple<std::string, int, int64_t, int64_t>, std::vector<Place>> places;
  for (size_t i = 0; i < inputs.size(); ++i) {
    std::map<std::string, int> repeats;
    for (size_t a = 0; a < profile.best[i].size(); ++a) {
      const std::string name = axis_name(inputs[i], a);
      const int64_t low = profile.low[i].at(a);
      const int64_t high = profile.high[i].at(a);
      if (low > high) throw ModelError("a profile does not ascend");
      if (low < high) places[{name, repeats[name]++, low, high}].push_back({i, a});
    }
  }
  std::vector<std::vector<Place>> sets;
  for (auto& [key, set] : places) {
    if (set.size() > 1) sets.push_back(std::move(set));
  }
  return sets;
}

}  // namespace

std::string axis_name(const TensorInfo& input, size_t axis) {
  return input.has_rank ? input.shape[axis].name : fmt::format("{}_{}", input.name, axis);
}

AxisGroups find_equal_axes(std::span<const TensorInfo> inputs, const Profile& profile,
                           const std::function<bool(Trial&, std::span<const ir::Shape>)>& attempt) {
  // Cases multiply with each. A name that more have, such as the length of every layer's cache,
  // is meant.
  constexpr size_t kMostMeanings = 3;
  AxisGroups groups;
  size_t count = 0;
  for (const Shape& shape : profile.best) {
    for (size_t& group : groups.emplace_back(shape.size())) group = count++;
  }
  const std::vector<std::vector<Place>> sets = namesakes(inputs, profile);
  if (sets.empty()) return groups;

  Trial trial;
  const std::vector<ir::Shape> terms = choose_shapes(trial, profile, groups);
  bool has_run = false;
  try {
    has_run = attempt(trial, terms);
  } catch (const Trial::Unforeseeable&) {
    has_run = false;  // The search will say why.
  }
  for (const std::vector<Place>& set : sets) {
    std::vector<Place> meanings;
    for (const Place& place : set) {
      const auto equal = std::ranges::find_if(meanings, [&](const Place& other) {
        return trial.needs_equal(terms[place.input][place.axis], terms[other.input][other.axis]);
      });
      if (equal == meanings.end()) {
        meanings.push_back(place);
      } else {
        groups[place.input][place.axis] = groups[equal->input][equal->axis];
      }
    }
    if (has_run && meanings.size() <= kMostMeanings) continue;
    for (const Place& place : set)
      groups[place.input][place.axis] = groups[set[0].input][set[0].axis];
  }
  return groups;
}

std::vector<ir::Shape> choose_shapes(Trial& trial, const Profile& profile,
                                     const AxisGroups& groups) {
  std::map<size_t, ir::Dim> chosen;
  std::vector<ir::Shape> shapes;
  for (size_t i = 0; i < groups.size(); ++i) {
    ir::Shape& shape = shapes.emplace_back();
    for (size_t a = 0; a < groups[i].size(); ++a) {
      const auto [entry, is_new] = chosen.try_emplace(groups[i][a]);
      if (is_new) {
        entry->second = trial.choose(profile.low[i][a], profile.high[i][a], profile.best[i][a]);
      }
      shape.push_back(entry->second);
    }
  }
  return shapes;
}

bool is_within(std::span<const Shape> shapes, const Profile& profile) {
  const auto is_at_most = [](const Shape& a, const Shape& b) {
    return std::ranges::equal(a, b, std::less_equal());
  };
  return std::ranges::equal(profile.low, shapes, is_at_most) &&
         std::ranges::equal(shapes, profile.high, is_at_most);
}

}  // namespace ingot::runtime

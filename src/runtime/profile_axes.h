#pragma once

#include <functional>

#include "ir/dim.h"
#include "runtime/settings.h"

/// How a trial chooses the extents of a profile's axes.
namespace ingot::runtime {

class Trial;

/// For each axis of each input, a number that it shares with those that are taken to equal it.
using AxisGroups = std::vector<std::vector<size_t>>;

/// Also for an input whose rank is free.
std::string axis_name(const TensorInfo& input, size_t axis);

/// Axes of different inputs that have one name and one range are equal, as ONNX has it. But many
/// exports give one name to, say, the lengths of two texts. So `attempt` goes through a call,
/// unless that fails, and axes that it has not needed to be equal are told apart.
AxisGroups find_equal_axes(std::span<const TensorInfo> inputs, const Profile& profile,
                           const std::function<bool(Trial&, std::span<const ir::Shape>)>& attempt);

std::vector<ir::Shape> choose_shapes(Trial& trial, const Profile& profile,
                                     const AxisGroups& groups);

bool is_within(std::span<const Shape> shapes, const Profile& profile);

}  // namespace ingot::runtime

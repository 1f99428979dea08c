// Brings a model's class or depth map to the size of the picture.

#include <fmt/format.h>
#include <ingot/vision.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "onnx/ops/tools.h"
#include "vision/best_class.h"
#include "vision/outputs.h"

namespace ingot {
namespace vision {
namespace {

using ir::Dim;
using ir::ReduceOp;
using ir::Value;

struct Map {
  Tensor tensor;
  bool channels_last = false;
  int64_t channels = 1, height = 0, width = 0;
  Interpolation interpolation = Interpolation::Bilinear;

  bool holds_labels() const { return !is_float(tensor.dtype()); }
  bool suits_depth() const { return !holds_labels() && channels == 1; }
  bool suits_segment() const { return !holds_labels() || channels == 1; }
};

/// The first output that has a height and a width.
std::optional<Map> find_map(const Outputs& outputs) {
  for (const Tensor& tensor : outputs.tensors) {
    const Shape& shape = tensor.shape();
    if ((shape.size() != 2 && shape.size() != 3) || tensor.size() == 0) continue;
    Map map{tensor, shape.size() == 3 && outputs.network->input().channels_last() && shape[0] != 1};
    const size_t rows = shape.size() == 3 && !map.channels_last ? 1 : 0;
    map.height = shape[rows];
    map.width = shape[rows + 1];
    map.channels = tensor.size() / (map.height * map.width);
    if (map.holds_labels()) map.interpolation = Interpolation::Nearest;
    if (map.suits_depth() && outputs.network->input().settings().has_cubic_depth)
      map.interpolation = Interpolation::Bicubic;
    return map;
  }
  return std::nullopt;
}

/// Where the centre of one of the picture's pixels lies among a map's, unless a crop hid it.
std::optional<double> position_in_map(int pixel, const AxisPlacement& axis, int64_t extent) {
  const double in_input = axis.to_input(pixel + 0.5), input = static_cast<double>(axis.input);
  if (in_input < 0 || in_input > input) return std::nullopt;
  return in_input * static_cast<double>(extent) / input - 0.5;
}

std::vector<Sample> samples_along(const AxisPlacement& axis, int64_t extent) {
  const int last = static_cast<int>(extent) - 1;
  std::vector<Sample> samples(axis.picture);
  for (int i = 0; i < axis.picture; ++i) {
    const std::optional<double> seen = position_in_map(i, axis, extent);
    const double position = std::clamp<double>(seen.value_or(0), 0, last);
    const int low = static_cast<int>(position);
    samples[i] = {low, std::min(low + 1, last), static_cast<float>(position - low),
                  seen.has_value()};
  }
  return samples;
}

/// For each of the picture's rows and then its columns: the map's that make it, and their weights,
/// which are NaN where a crop hid it.
std::vector<Tensor> tables_for(const Map& map, const Placement& placement) {
  const int taps = plain_taps(map.interpolation);
  const Shape shape{int64_t{placement.y.picture} + placement.x.picture, taps};
  std::vector<Tensor> tables{{DType::I32, shape}, {DType::F32, shape}};
  int32_t* cells = tables[0].values<int32_t>().data();
  float* weights = tables[1].values<float>().data();
  for (const auto& [axis, extent] :
       {std::pair(placement.y, map.height), {placement.x, map.width}}) {
    for (int pixel = 0; pixel < axis.picture; ++pixel) {
      const std::optional<double> position = position_in_map(pixel, axis, extent);
      const int first = static_cast<int>(std::floor(position.value_or(0) + 1 - taps / 2.0));
      for (int cell = first; cell < first + taps; ++cell) {
        *cells++ = std::clamp(cell, 0, static_cast<int>(extent) - 1);
        *weights++ =
            position ? static_cast<float>(weight_at(cell - *position, {map.interpolation, false}))
                     : std::numeric_limits<float>::quiet_NaN();
      }
    }
  }
  return tables;
}

/// The ways to read a map. Its sizes are the map's height and width, and then the picture's.
class MapGraph {
 public:
  MapGraph(const Map& map, std::span<const Dim> sizes)
      : sizes_(sizes),
        inputs_{ir::input(0, map.tensor.dtype(),
                          map.channels_last ? ir::Shape{sizes[0], sizes[1], map.channels}
                                            : ir::Shape{map.channels, sizes[0], sizes[1]}),
                ir::input(1, DType::I32, {sizes[2] + sizes[3], plain_taps(map.interpolation)}),
                ir::input(2, DType::F32, {sizes[2] + sizes[3], plain_taps(map.interpolation)})},
        values_(
            cast(map.channels_last ? inputs_[0] : transpose(inputs_[0], {1, 2, 0}), DType::F32)) {}

  ir::Graph depth() const { return finish(interpolated_plane()); }

  ir::Graph nearest_label() const {
    Value labels = plane();
    for (const int axis : {1, 0})
      labels = hide(onnx::take(labels, onnx::pick(cells(axis), 1, 0), axis), axis);
    return finish(cast(labels, DType::I32));
  }

  ir::Graph foreground() const {
    const Value excess = onnx::maximum(plane() * -1, plane() - 1);
    const Value most = reduce(ReduceOp::Max, reduce(ReduceOp::Max, excess, {1}), {0});
    const Value threshold =
        select(onnx::at_most(most, ir::scalar(0)), ir::scalar(0.5), ir::scalar(0));
    return classes(onnx::less(threshold, interpolated_plane()));
  }

  ir::Graph best_class() const {
    // A copy with the classes last is read in whole vectors. Repeats of the last class never win.
    constexpr int kVector = 8;
    const Dim& count = values_->shape[2];
    const Value order = onnx::clamp_index(ir::iota(ceil_div(count, kVector) * kVector), count);
    const Value logits = stretched(stretched(onnx::take(values_, order, 2), 0), 1);
    return classes(onnx::squeeze(reduce(ReduceOp::ArgMax, logits, {2}), 2));
  }

 private:
  Value part(const Value& table, int axis) const {
    return slice(table, 0, axis == 0 ? 0 : sizes_[2], sizes_[2 + axis]);
  }
  Value cells(int axis) const { return cast(part(inputs_[1], axis), DType::I64); }
  Value weights(int axis) const { return part(inputs_[2], axis); }
  Value plane() const { return onnx::squeeze(values_, 2); }

  Value stretched(const Value& x, int axis) const {
    return resample(x, cells(axis), weights(axis), axis);
  }

  /// The view between the two steps keeps them apart, so that the larger blends whole rows.
  Value interpolated_plane() const { return stretched(onnx::squeeze(stretched(values_, 1), 2), 0); }

  Value hide(const Value& labels, int axis) const {
    const Value weight = onnx::along(onnx::pick(weights(axis), 1, 0), axis, 2);
    return select(unary(ir::ScalarOp::IsNan, weight), onnx::like(-1, labels), labels);
  }

  ir::Graph classes(const Value& found) const {
    return finish(cast(hide(hide(cast(found, DType::F32), 0), 1), DType::I32));
  }

  ir::Graph finish(const Value& result) const { return {inputs_, {result}}; }

  std::span<const Dim> sizes_;
  std::vector<Value> inputs_;
  Value values_;  // Height x width x channels.
};

Routine routine_for(const Map& map, std::string_view name, ir::Graph (MapGraph::*read)() const) {
  return {fmt::format("{} of {} {}{}", name, map.channels, name_of(map.tensor.dtype()),
                      map.channels_last ? " last" : ""),
          {256, 256, 1080, 1920},
          [map, read](std::span<const Dim> sizes) { return (MapGraph(map, sizes).*read)(); }};
}

Routine depth_routine(const Map& map) { return routine_for(map, "depth", &MapGraph::depth); }

Routine segment_routine(const Map& map) {
  if (map.holds_labels()) return routine_for(map, "nearest label", &MapGraph::nearest_label);
  return map.channels == 1 ? routine_for(map, "foreground", &MapGraph::foreground)
                           : routine_for(map, "best class", &MapGraph::best_class);
}

Tensor run(const Routine& routine, const Map& map, const Outputs& outputs) {
  const Placement& placement = outputs.placement;
  std::vector<Tensor> inputs = outputs.network->map_tables().get(
      {placement, map.height, map.width}, [&] { return tables_for(map, placement); });
  inputs.insert(inputs.begin(), map.tensor);
  const std::array<int64_t, 4> sizes{map.height, map.width, placement.y.picture,
                                     placement.x.picture};
  return outputs.network->routines().run(routine, sizes, inputs);
}

Tensor best_class_on_cpu(const Map& map, const Outputs& outputs) {
  const Tensor values = outputs.floats(map.tensor);
  const Logits logits{values.values<float>().data(),
                      map.channels,
                      map.height,
                      map.width,
                      map.channels_last ? 1 : map.height * map.width,
                      map.channels_last ? map.channels : 1};
  return best_class_by_contenders(logits, samples_along(outputs.placement.y, map.height),
                                  samples_along(outputs.placement.x, map.width), outputs.threads);
}

}  // namespace

std::vector<Routine> map_routines(const Outputs& outputs) {
  const std::optional<Map> map = find_map(outputs);
  std::vector<Routine> routines;
  if (map && map->suits_segment()) routines.push_back(segment_routine(*map));
  if (map && map->suits_depth()) routines.push_back(depth_routine(*map));
  return routines;
}

}  // namespace vision

Tensor Prediction::segmentation() const {
  const std::optional<vision::Map> map = vision::find_map(*outputs_);
  if (!map || !map->suits_segment()) {
    outputs_->refuse("segment", "logits of N x classes x H x W, or integer labels of N x H x W");
  }
  if (map->channels > 1 && !outputs_->network->uses_graphs_only())
    return vision::best_class_on_cpu(*map, *outputs_);
  return vision::run(vision::segment_routine(*map), *map, *outputs_);
}

Tensor Prediction::depth() const {
  const std::optional<vision::Map> map = vision::find_map(*outputs_);
  if (!map || !map->suits_depth())
    outputs_->refuse("depth", "a float output of N x H x W or N x 1 x H x W");
  return vision::run(vision::depth_routine(*map), *map, *outputs_);
}

}  // namespace ingot

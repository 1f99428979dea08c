#include <algorithm>
#include <cmath>

#include "ir/elements.h"
#include "ir/fold.h"
#include "onnx/lowering.h"
#include "onnx/ops/convert.h"
#include "onnx/ops/sampling.h"

namespace ingot::onnx {
namespace {

struct Method {
  std::string_view mode;
  std::string_view coordinates;
  std::string_view rounding;
};

/// How one axis changes. Coordinates are computed in F32, so that ties round as they do elsewhere.
struct AxisChange {
  int axis = 0;
  Dim from;
  Dim to;
  /// If it is given, and not just the ratio of the two extents.
  std::optional<double> scale;
  /// In place of that, one that follows from shapes.
  Value changing_scale;
  double roi_start = 0;
  double roi_end = 1;

  Value factor() const {
    if (changing_scale) return changing_scale;
    return scale ? ir::scalar(*scale) : number(to, DType::F32) / number(from, DType::F32);
  }

  /// The factor, if it is plainly a whole number.
  std::optional<int64_t> whole_factor() const {
    const int64_t factor = (to / from.hint()).hint();
    const bool is_whole = !changing_scale && factor >= 1 && same(to, from * factor);
    return is_whole && scale.value_or(factor) == static_cast<double>(factor) ? std::optional(factor)
                                                                             : std::nullopt;
  }
};

Method method_of(const Op& op) {
  Method method{op.choice("mode", {"nearest", "linear", "cubic", "bilinear"})};
  if (op.opset() < 11) return {method.mode, "asymmetric", "by_direction"};
  method.coordinates =
      op.choice("coordinate_transformation_mode",
                {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                 "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"});
  method.rounding =
      op.choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"});
  return method;
}

/// Where each position of the result lies in the source, as [to, 1].
Value source_coordinates(std::string_view mode, const AxisChange& change) {
  const Value x = positions(change.to, 0, 2, DType::F32);
  const Value scale = change.factor();
  const Value from = number(change.from, DType::F32);
  const Value to = number(change.to, DType::F32);
  if (mode == "asymmetric") return x / scale;
  if (mode == "tf_half_pixel_for_nn") return (x + 0.5) / scale;
  const Value centred = (x + 0.5) / scale - 0.5;
  if (mode == "half_pixel") return centred;
  if (mode == "half_pixel_symmetric")
    return centred + from / 2 * (like(1, x) - to / (scale * from));

  const Value is_single = at_most(to, like(1, x));
  if (mode == "pytorch_half_pixel") return select(is_single, like(0, x), centred);
  const Value last = to - 1;
  if (mode == "align_corners") return select(is_single, like(0, x), x * (from - 1) / last);
  const Value span = (from - 1) * (change.roi_end - change.roi_start);
  return (from - 1) * change.roi_start + select(is_single, span / 2, x * span / last);
}

Value nearest_index(const Value& x, std::string_view rounding, const AxisChange& change) {
  if (rounding == "by_direction") rounding = change.to < change.from ? "ceil" : "floor";
  Value whole;
  if (rounding == "round_prefer_floor") {
    whole = unary(ScalarOp::Ceil, x - 0.5);
  } else if (rounding == "round_prefer_ceil") {
    whole = floor(x + 0.5);
  } else {
    whole = unary(rounding == "ceil" ? ScalarOp::Ceil : ScalarOp::Floor, x);
  }
  return clamp_index(cast(whole, DType::I64), change.from);
}

/// Whether a whole factor makes each element a run of equal ones.
bool repeats_elements(const Method& method) {
  if (method.coordinates == "asymmetric")
    return method.rounding == "floor" || method.rounding == "by_direction";
  return method.coordinates.ends_with("half_pixel") && method.rounding.starts_with("round");
}

Value interpolate(const Op& op, const Value& x, const Value& coordinates, bool is_cubic,
                  const AxisChange& change) {
  int64_t radius = is_cubic ? 2 : 1;
  const bool is_widened =
      op.flag("antialias") && (change.scale ? *change.scale < 1 : change.to < change.from);
  if (is_widened) {
    radius = change.scale
                 ? static_cast<int64_t>(std::ceil(static_cast<double>(radius) / *change.scale))
                 : ceil_div(change.from * radius, change.to).specialize();
  }
  const Value taps = floor(coordinates) +
                     (positions(2 * radius, 1, 2, DType::F32) - static_cast<double>(radius - 1));
  Value distance = abs(taps - coordinates);
  if (is_widened) distance = distance * change.factor();
  Value weights =
      is_cubic ? cubic_weight(distance, op.real("cubic_coeff_a", -0.75)) : linear_weight(distance);
  const bool excludes_outside = op.flag("exclude_outside");
  if (excludes_outside) weights = select(is_inside(taps, change.from), weights, like(0, weights));
  if (excludes_outside || is_widened)
    weights = weights / maximum(sum(weights, {1}), like(1e-30, weights));
  return resample(x, clamp_index(cast(taps, DType::I64), change.from), cast(weights, x->dtype),
                  change.axis);
}

Value resize_axis(const Op& op, const Value& x, const Method& method, const AxisChange& change) {
  const std::optional<int64_t> factor = change.whole_factor();
  if (factor == 1 && change.roi_start == 0 && change.roi_end == 1) return x;
  if (factor && method.mode == "nearest" && repeats_elements(method))
    return repeat_each(x, change.axis, *factor);

  const Value coordinates = source_coordinates(method.coordinates, change);
  const Value y =
      method.mode == "nearest"
          ? take(x, squeeze(nearest_index(coordinates, method.rounding, change), 1), change.axis)
          : interpolate(op, x, coordinates, method.mode == "cubic", change);
  if (method.coordinates != "tf_crop_and_resize") return y;
  return select(along(is_inside(coordinates, change.from), change.axis, x->rank()), y,
                like(op.real("extrapolation_value", 0), y));
}

/// `changing` has a value for each scale that follows from shapes, if there is any.
void apply_scales(Op& op, const std::vector<double>& scales, std::vector<AxisChange>& changes,
                  const std::vector<Value>& changing = {}) {
  if (scales.size() != changes.size())
    fail("it needs a scale or a size for each of {} axes", changes.size());
  for (size_t i = 0; i < scales.size(); ++i) {
    constexpr double kLimit = 1e9;
    if (!(scales[i] > 1 / kLimit && scales[i] < kLimit)) fail("a scale cannot be {}", scales[i]);
    AxisChange& change = changes[i];
    if (!changing.empty() && changing[i]) {
      change.changing_scale = changing[i];
    } else {
      change.scale = scales[i];
    }
    const Value length = cast(number(change.from, DType::F32) * change.factor(), DType::I64);
    change.to = change.scale == 1 ? change.from : op.measure(length);
  }
}

/// With align_corners, the standard's formula divides by the result's length, as ONNX Runtime and
/// PyTorch do, but ONNX's reference divides by that length before it is rounded down.
void refuse_disputed_scales(const std::vector<AxisChange>& changes) {
  for (const AxisChange& change : changes) {
    const auto length =
        static_cast<float>(change.from.specialize()) * static_cast<float>(change.scale.value_or(1));
    if (length == std::floor(length)) continue;
    fail(
        "with align_corners, runtimes disagree on a scale that is given at run time and leads to "
        "the length {}; give `sizes` or constant scales",
        length);
  }
}

void apply_scales_input(Op& op, const Method& method, std::vector<AxisChange>& changes) {
  const size_t input = op.opset() < 11 ? 1 : 2;
  // The number of taps of an antialiasing filter depends on the scale.
  const auto known = op.flag("antialias")
                         ? std::nullopt
                         : ir::shape_arithmetic(op[input], op.lowering().derivations());
  if (!known) {
    apply_scales(op, op.reals(input), changes);
    if (method.coordinates == "align_corners" && op.was_read(input))
      refuse_disputed_scales(changes);
    return;
  }
  const Value scales = along(cast(op[input], DType::F32), 0, 1);
  std::vector<Value> changing;
  for (const bool changes_with_shapes : known->changes) {
    changing.push_back(changes_with_shapes ? pick(scales, 0, changing.size()) : nullptr);
  }
  apply_scales(op, ir::to_reals(known->value), changes, changing);
}

void apply_sizes(const Op& op, const Shape& sizes, std::vector<AxisChange>& changes) {
  if (sizes.size() != changes.size()) fail("it needs a size for each of {} axes", changes.size());
  for (size_t i = 0; i < sizes.size(); ++i) changes[i].to = sizes[i];
  const std::string_view policy =
      op.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  if (policy == "stretch") return;
  const auto ratio = [](const AxisChange& change) {
    return static_cast<double>(change.to.specialize()) /
           static_cast<double>(change.from.specialize());
  };
  const auto [least, most] = std::ranges::minmax(changes, {}, ratio);
  const double scale = ratio(policy == "not_larger" ? least : most);
  for (AxisChange& change : changes) {
    change.scale = scale;
    change.to = std::llround(scale * static_cast<double>(change.from.specialize()));
  }
}

std::vector<AxisChange> changes_of(Op& op, const Method& method) {
  const Value& x = with_rank(op[0], 1, kAnyRank);
  std::vector<int> axes = normal_axes(ir::to_shape(op.integers("axes")), x->rank());
  if (axes.empty()) axes = axes_from(0, x->rank());
  std::vector<AxisChange> changes;
  for (const int axis : axes) changes.push_back({axis, x->shape[axis]});

  if (op.has("scales")) {
    const std::vector<float> scales = op.reals("scales");
    apply_scales(op, {scales.begin(), scales.end()}, changes);
  } else if (op.has_elements(3)) {
    apply_sizes(op, op.dims(3), changes);
  } else {
    apply_scales_input(op, method, changes);
  }
  if (method.coordinates == "tf_crop_and_resize" && op.has_elements(1)) {
    const std::vector<double> roi = op.reals(1);
    if (roi.size() != 2 * axes.size()) fail("roi needs a start and an end for each axis");
    for (size_t i = 0; i < axes.size(); ++i) {
      changes[i].roi_start = roi[i];
      changes[i].roi_end = roi[axes.size() + i];
    }
  }
  return changes;
}

Outputs resize(Op& op) {
  const Method method = method_of(op);
  Value x = op[0];
  if (method.mode != "nearest" && !is_float(x->dtype)) {
    x = cast(x, size_of(x->dtype) <= 2 ? DType::F32 : DType::F64);
  }
  for (const AxisChange& change : changes_of(op, method)) x = resize_axis(op, x, method, change);
  if (x->dtype == op[0]->dtype) return x;
  if (method.mode == "cubic" || op.flag("antialias")) return quantize(x, nullptr, op.type(0));
  return cast(x, op[0]->dtype);
}

constexpr Operator kOperators[] = {
    {"Resize", resize,
     "With `align_corners`, a scale that gives a fractional length is read as ONNX Runtime reads "
     "it, and refused if it is an input of the call."},
    {"Upsample", resize},
};

}  // namespace

Operators resize_operators() { return kOperators; }

}  // namespace ingot::onnx

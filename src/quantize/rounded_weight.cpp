#include "quantize/rounded_weight.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "onnx/ops/convert.h"
#include "runtime/constants.h"
#include "runtime/model_edits.h"

namespace ingot::quantization {
namespace {

using namespace runtime;

ir::Value along(std::span<const float> values, int axis, int rank) {
  Shape shape(rank, 1);
  shape[axis] = std::ssize(values);
  return ir::constant(tensor_of(values).reshaped(shape));
}

std::vector<float> reduce_to(std::optional<int> kept, ir::ReduceOp op, const ir::Value& x) {
  std::vector<int> axes;
  for (int axis = 0; axis < x->rank(); ++axis) {
    if (axis != kept) axes.push_back(axis);
  }
  const Tensor result = evaluate_constant(ir::reduce(op, x, axes));
  const std::span<const float> values = result.values<const float>();
  return {values.begin(), values.end()};
}

}  // namespace

bool is_same(const RoundedWeight& a, const RoundedWeight& b) {
  const Tensor& levels = a.levels.tensor;
  return a.axis == b.axis && a.scales == b.scales && a.levels.type == b.levels.type &&
         levels.shape() == b.levels.tensor.shape() &&
         std::memcmp(levels.data(), b.levels.tensor.data(), levels.bytes()) == 0;
}

std::optional<RoundedWeight> round_weight(const Weight& weight, const WeightRounding& how) {
  const auto& [type, per_channel, power_of_two, factors, means, given_scales] = how;
  using namespace ir;
  Value values = constant(weight.values);
  const int rank = values->rank();
  if (!factors.empty()) values = values * along(factors, *weight.input_axis, rank);

  RoundedWeight rounded;
  if (per_channel) rounded.axis = weight.output_axis;
  rounded.scales = reduce_to(rounded.axis, ReduceOp::Max, unary(ScalarOp::Abs, values));
  if (!std::ranges::all_of(rounded.scales, [](float x) { return std::isfinite(x); })) return {};
  // A dead channel gets a scale that still leaves room for its bias in 32 bits.
  const float least = std::max(std::ranges::max(rounded.scales) * 1e-4F, 1e-20F);
  for (float& scale : rounded.scales) {
    scale = std::max(scale, least) / highest_level(type);
    if (power_of_two) scale = round_up_to_power_of_two(scale);
  }
  if (!given_scales.empty()) rounded.scales = given_scales;
  const Value scales = along(rounded.scales, weight.output_axis, rank);
  rounded.levels = {"", evaluate_constant(onnx::quantize(values / scales, nullptr, type).tensor),
                    type};
  if (means.empty()) return rounded;

  const Value levels = cast(onnx::numbers_of(onnx::constant_item(rounded.levels)), DType::F32);
  Value inputs = along(means, *weight.input_axis, rank);
  if (!factors.empty()) inputs = inputs / along(factors, *weight.input_axis, rank);
  rounded.lost_means =
      reduce_to(weight.output_axis, ReduceOp::Sum, (values - levels * scales) * inputs);
  return rounded;
}

}  // namespace ingot::quantization

#include "onnx/ops/tools.h"

namespace ingot::onnx {
namespace {

using Axes = std::vector<int>;

struct Standardized {
  Value value;
  Value mean;
  Value inverse_deviation;
};

Value inverse_root_mean_square(const Value& x, const Axes& axes, double epsilon) {
  return unary(ScalarOp::Rsqrt, mean(x * x, axes) + epsilon);
}

Standardized standardize(const Value& x, const Axes& axes, double epsilon) {
  const Value average = mean(x, axes);
  const Value centred = x - average;
  const Value inverse = inverse_root_mean_square(centred, axes, epsilon);
  return {centred * inverse, average, inverse};
}

double epsilon_of(const Op& op, double fallback = 1e-5) { return op.real("epsilon", fallback); }

/// An input with a value for each channel of the first, in its type.
Value per_channel(const Op& op, size_t input) {
  return along(cast(op[input], op[0]->dtype), std::min(op[0]->rank() - 1, 1), op[0]->rank());
}

Outputs batch_normalization(Op& op) {
  const Value& x = op[0];
  const auto parameter = [&](size_t input) {
    return op.flag("spatial", true) ? per_channel(op, input) : op[input];
  };
  Value average = parameter(3);
  Value variance = parameter(4);
  std::vector<Item> outputs(1);
  if (op.flag("training_mode")) {
    Axes axes = axes_from(2, x->rank());
    axes.push_back(0);
    average = mean(x, axes);
    variance = mean(power(x - average, 2), axes);
    const double momentum = op.real("momentum", 0.9);
    for (const auto& [input, current] : {std::pair(3, average), std::pair(4, variance)}) {
      const Value running = parameter(input) * momentum + current * (1 - momentum);
      outputs.emplace_back(cast(along(running, 0, 1), op[input]->dtype), op.type(input));
    }
  }
  const Value scale = parameter(1) * unary(ScalarOp::Rsqrt, variance + epsilon_of(op));
  outputs[0] = x * scale + (parameter(2) - average * scale);
  return outputs;
}

Outputs instance_normalization(Op& op) {
  const Value y = standardize(op[0], axes_from(2, op[0]->rank()), epsilon_of(op)).value;
  return y * per_channel(op, 1) + per_channel(op, 2);
}

Outputs group_normalization(Op& op) {
  const Value& x = with_rank(op[0], 2, kAnyRank);
  const Dim groups = op.integer("num_groups");
  const Value grouped = split_axis(x, 1, {groups, x->shape[1] / groups});
  const Value y = standardize(grouped, axes_from(2, grouped->rank()), epsilon_of(op)).value;
  // Opset 18 had a scale and a bias for each group.
  const auto parameter = [&](size_t input) {
    return repeat_each(per_channel(op, input), 1, x->shape[1] / op[input]->size());
  };
  return reshape(y, x->shape) * parameter(1) + parameter(2);
}

Axes trailing_axes(const Op& op) { return axes_from(op.axis(-1), op[0]->rank()); }

Item statistic(const Op& op, const Value& x) {
  const ElementType type = op.type("stash_type", ElementType::F32);
  return {cast(x, type == ElementType::F64 ? DType::F64 : DType::F32), type};
}

Outputs layer_normalization(Op& op) {
  const Standardized y = standardize(op[0], trailing_axes(op), epsilon_of(op));
  return {plus_optional(y.value * op[1], op.optional(2)), statistic(op, y.mean),
          statistic(op, y.inverse_deviation)};
}

Outputs rms_normalization(Op& op) {
  const Value inverse = inverse_root_mean_square(op[0], trailing_axes(op), epsilon_of(op));
  return {Item(cast(op[0] * inverse, op[1]->dtype) * op[1], op.type(1)), statistic(op, inverse)};
}

Outputs skip_layer_normalization(Op& op) {
  const Value total = plus_optional(op[0] + op[1], op.optional(4));
  const Standardized y = standardize(total, {total->rank() - 1}, epsilon_of(op, 1e-12));
  return {plus_optional(y.value * op[2], op.optional(3)), statistic(op, y.mean),
          statistic(op, y.inverse_deviation), total};
}

Outputs skip_rms_normalization(Op& op) {
  const Value total = plus_optional(op[0] + op[1], op.optional(3));
  const Value inverse = inverse_root_mean_square(total, {total->rank() - 1}, epsilon_of(op, 1e-12));
  return {total * inverse * op[2], statistic(op, ir::full(inverse->shape, 0)),
          statistic(op, inverse), total};
}

Outputs embed_layer_normalization(Op& op) {
  const Value& ids = with_rank(op[0], 2);
  const auto embedded = [&](size_t table, const Value& indices) {
    return take(op[table], checked_index(indices, with_rank(op[table], 2)->shape[0]), 0);
  };
  Value total = embedded(2, ids) + embedded(3, op.has(8) ? op[8] : positions(ids->shape[1], 1, 2));
  if (op.has(1)) total = total + embedded(4, op[1]);
  const Value y = standardize(total, {2}, epsilon_of(op, 1e-12)).value * op[5] + op[6];
  const Value lengths =
      op.has(7) ? squeeze(sum(op[7], {1}), 1) : ir::full({ids->shape[0]}, 0, DType::I32);
  return {y, lengths, total};
}

Outputs mean_variance_normalization(Op& op) {
  const Axes axes = normal_axes(ir::to_shape(op.integers("axes", {0, 2, 3})), op[0]->rank());
  const Value centred = op[0] - mean(op[0], axes);
  return centred / (sqrt(mean(centred * centred, axes)) + 1e-9);
}

Outputs lp_normalization(Op& op) {
  const Value length = norm(op[0], {op.axis(-1)}, op.integer("p", 2));
  return select(equal(length, like(0, length)), like(0, length), op[0] / length);
}

Outputs local_response_normalization(Op& op) {
  const Value& x = with_rank(op[0], 2, kAnyRank);
  const int64_t size = op.integer("size");
  const Value squares = window(pad_axis(x * x, 1, (size - 1) / 2, size / 2), 1, size, 1);
  const Value energy = squeeze(mean(squares, {x->rank()}), x->rank());
  return x / power(energy * op.real("alpha", 1e-4) + op.real("bias", 1), op.real("beta", 0.75));
}

Value likelihood_loss(const Op& op, const Value& log_probabilities) {
  const Value labels = cast(op[1], DType::I64);
  const Value is_ignored = op.has("ignore_index")
                               ? equal(labels, number(op.integer("ignore_index")))
                               : ir::full(labels->shape, 0, DType::Bool);
  const Value classes = checked_index(select(is_ignored, number(0), labels),
                                      with_rank(log_probabilities, 2, kAnyRank)->shape[1]);
  const Value zero = like(0, log_probabilities);
  Value weights = like(1, zero);
  if (op.has(2)) weights = take(reshape(op[2], {log_probabilities->shape[1]}), classes, 0);
  const Value chosen = squeeze(gather(log_probabilities, unsqueeze(classes, 1), 1), 1);
  const Value losses = select(is_ignored, zero, unary(ScalarOp::Neg, chosen) * weights);
  const std::string_view reduction = op.choice("reduction", {"mean", "sum", "none"});
  if (reduction == "none") return losses;
  const auto total = [](const Value& x) { return reshape(sum(x, axes_from(0, x->rank())), {}); };
  return reduction == "sum" ? total(losses)
                            : total(losses) / total(select(is_ignored, zero, weights));
}

Outputs softmax_cross_entropy_loss(Op& op) {
  const Value log_probabilities = log_softmax(op[0], {1});
  return {likelihood_loss(op, log_probabilities), log_probabilities};
}

constexpr Operator kOperators[] = {
    {"BatchNormalization", batch_normalization},
    {"GroupNormalization", group_normalization},
    {"InstanceNormalization", instance_normalization},
    {"LRN", local_response_normalization},
    {"LayerNormalization", layer_normalization},
    {"LpNormalization", lp_normalization},
    {"MeanVarianceNormalization", mean_variance_normalization},
    {"NegativeLogLikelihoodLoss", [](Op& op) -> Outputs { return likelihood_loss(op, op[0]); }},
    {"RMSNormalization", rms_normalization},
    {"SimplifiedLayerNormalization", rms_normalization,
     "ONNX Runtime's name for RMSNormalization."},
    {"SoftmaxCrossEntropyLoss", softmax_cross_entropy_loss},
    {"com.microsoft.EmbedLayerNormalization", embed_layer_normalization},
    {"com.microsoft.SkipLayerNormalization", skip_layer_normalization},
    {"com.microsoft.SkipSimplifiedLayerNormalization", skip_rms_normalization},
};

}  // namespace

Operators normalization_operators() { return kOperators; }

}  // namespace ingot::onnx

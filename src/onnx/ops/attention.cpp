// Attention is written out in matrix products and a softmax, which a later pass recognises.

#include <array>

#include "onnx/lowering.h"
#include "onnx/ops/tools.h"

namespace ingot::onnx {
namespace {

/// From [batch, sequence, heads * size] to [batch, heads, sequence, size].
Value split_heads(const Value& x, const Dim& heads) {
  if (heads < 1) fail("the number of heads must be positive");
  return move_axis(split_axis(x, 2, {heads, with_rank(x, 3)->shape[2] / heads}), 2, 1);
}

Value join_heads(const Value& x) { return merge_axes(move_axis(x, 1, 2), 2, 4); }

/// Repeats each head of keys or values for the heads of queries that share it.
Value shared_heads(const Value& x, const Value& queries) {
  return repeat_each(x, 1, with_rank(queries, 4)->shape[1] / with_rank(x, 4)->shape[1]);
}

Value scale_of(const Op& op, const Value& q) {
  const double scale = op.real("scale", 0);
  return scale != 0 ? like(scale, q) : unary(ScalarOp::Rsqrt, number(q->shape.back(), q->dtype));
}

Value scores_of(const Op& op, const Value& q, const Value& k) {
  const Value products = contract(q, shared_heads(k, q));
  return products * scale_of(op, q);
}

Value soft_capped(const Op& op, const Value& scores) {
  const double cap = op.real("softcap", 0);
  return cap > 0 ? tanh(scores / cap) * cap : scores;
}

Value weighted_values(const Value& weights, const Value& v) {
  return matrix_product(weights, shared_heads(v, weights));
}

Value after_past(const Value& past, const Value& x) { return past ? ir::concat({past, x}, 2) : x; }

Value as_bias(const Value& is_allowed, double otherwise, const Value& q) {
  return select(is_allowed, like(0, q), like(otherwise, q));
}

/// How many places each key lies after each query, the first of which is at `offset`.
Value key_distances(const Value& q, const Value& k, const Value& offset) {
  return positions(k->shape[2], 3, 4) - (positions(q->shape[2], 2, 4) + offset);
}

/// All that masks the standard operator's scores, or null.
Value attention_bias(const Op& op, const Value& q, const Value& k) {
  const Dim& keys = k->shape[2];
  Value bias = op.optional(3);
  if (bias) {
    bias = bias->dtype == DType::Bool ? as_bias(bias, -kInfinity, q) : cast(bias, q->dtype);
    const Dim& covered = with_rank(bias, 1, 4)->shape.back();
    if (op.opset() >= 24 && covered < keys)
      bias = pad_axis(bias, bias->rank() - 1, 0, keys - covered, -kInfinity);
  }
  const auto allow_only = [&](const Value& is_allowed) {
    bias = plus_optional(as_bias(is_allowed, -kInfinity, q), bias);
  };
  Value offset = number(op.has(4) ? op[4]->shape[2] : 0);
  if (op.has(6)) {
    const Value lengths = along(op[6], 0, 4);
    offset = lengths - number(q->shape[2]);
    allow_only(less(positions(keys, 3, 4), lengths));
  }
  const Value distances = key_distances(q, k, offset);
  const int64_t left = op.integer("left_window_size", -1);
  const int64_t right = op.flag("is_causal") ? 0 : op.integer("right_window_size", -1);
  if (left >= 0) allow_only(at_most(number(-left), distances));
  if (right >= 0) allow_only(at_most(distances, number(right)));
  return bias;
}

Outputs attention(Op& op) {
  const bool is_packed = with_rank(op[0], 3, 4)->rank() == 3;
  const auto heads = [&](size_t input, std::string_view count) {
    return is_packed ? split_heads(op[input], op.integer(count)) : with_rank(op[input], 4);
  };
  const Value q = heads(0, "q_num_heads");
  const Value k = after_past(op.optional(4), heads(1, "kv_num_heads"));
  const Value v = after_past(op.optional(5), heads(2, "kv_num_heads"));

  const Value raw = scores_of(op, q, k);
  const Value capped = soft_capped(op, raw);
  const Value bias = attention_bias(op, q, k);
  const Value biased = plus_optional(capped, bias);
  Value weights = softmax(biased, {3});
  if (bias) weights = select(unary(ScalarOp::IsNan, weights), like(0, q), weights);
  const Value y = cast(weighted_values(cast(weights, v->dtype), v), q->dtype);

  const int64_t shown = op.integer("qk_matmul_output_mode", 0);
  if (shown < 0 || shown > 3) fail("qk_matmul_output_mode cannot be {}", shown);
  return {is_packed ? join_heads(y) : y, k, Item(v, op.type(2)),
          std::array{raw, capped, biased, weights}[shown]};
}

Outputs flex_attention(Op& op) {
  const auto modified = [&](std::string_view name, const Value& x) {
    if (!op.has(name)) return x;
    const DType dtype = op.type("softmax_precision", element_type(x->dtype)) == ElementType::F64
                            ? DType::F64
                            : DType::F32;
    const auto results =
        op.lowering().lower(op.step().block(name), {Item(cast(x, dtype), element_type(dtype))});
    if (results.size() != 1 || !results[0].tensor) fail("{} must give one tensor", name);
    return broadcast(cast(results[0].tensor, x->dtype), x->shape);
  };
  const Value scores = modified("score_mod", scores_of(op, op[0], op[1]));
  return weighted_values(modified("prob_mod", softmax(scores, {3})), op[2]);
}

/// The core of ONNX Runtime's two operators. `mask` marks the keys to use, or gives their number.
Value masked_attention(const Op& op, const std::array<Value, 3>& qkv, const Value& mask,
                       Value bias) {
  const auto& [q, k, v] = qkv;
  if (mask) {
    Value is_allowed;
    if (mask->rank() > 1) {
      is_allowed = unsqueeze(cast(with_rank(mask, 2, 3), DType::Bool), 1);
      if (mask->rank() == 2) is_allowed = unsqueeze(is_allowed, 1);
    } else {
      const Dim& batch = q->shape[0];
      if (mask->size() != batch && mask->size() != 2 * batch)
        fail("this form of mask is not supported");
      const auto bounds = [&](const Dim& first) {
        return along(cast(slice(mask, 0, first, batch), DType::I64), 0, 4);
      };
      const Value key = positions(k->shape[2], 3, 4);
      is_allowed = less(key, bounds(0));
      if (mask->size() != batch) is_allowed = both(is_allowed, at_most(bounds(batch), key));
    }
    bias = plus_optional(as_bias(is_allowed, op.real("mask_filter_value", -10000), q), bias);
  }
  if (op.flag("unidirectional")) {
    const Value distances = key_distances(q, k, number(k->shape[2] - q->shape[2]));
    bias = plus_optional(as_bias(at_most(distances, number(0)), -kInfinity, q), bias);
  }
  return join_heads(weighted_values(softmax(plus_optional(scores_of(op, q, k), bias), {3}), v));
}

Outputs projected_attention(Op& op) {
  if (op.flag("do_rotary") || op.flag("past_present_share_buffer")) {
    fail("do_rotary and past_present_share_buffer are not supported");
  }
  const Value all =
      plus_optional(matrix_product(with_rank(op[0], 3), with_rank(op[1], 2)), op.optional(2));
  const Shape sizes = op.has("qkv_hidden_sizes") ? ir::to_shape(op.integers("qkv_hidden_sizes"))
                                                 : Shape(3, all->shape[2] / 3);
  if (sizes.size() != 3) fail("qkv_hidden_sizes needs three values");
  const std::vector<Value> parts = split(all, 2, sizes);
  std::array<Value, 3> qkv;
  for (int i = 0; i < 3; ++i) {
    qkv[i] = after_past(i > 0 && op.has(4) ? pick(op[4], 0, i - 1) : nullptr,
                        split_heads(parts[i], op.integer("num_heads")));
  }
  return {masked_attention(op, qkv, op.optional(3), op.optional(5)),
          op.wants(1) ? stack({qkv[1], qkv[2]}, 0) : nullptr};
}

Outputs multi_head_attention(Op& op) {
  if (op.has(8) || op.has(9)) fail("a shared cache buffer is not supported");
  std::array<Value, 3> qkv;
  Dim start = 0;
  for (size_t i = 0; i < 3; ++i) {
    // Keys and values that already have heads come from a cache, with their bias.
    qkv[i] = with_rank(op[i], 3, i == 0 ? 3 : 4);
    if (qkv[i]->rank() == 4) continue;
    const Dim size = qkv[i]->shape[2];
    if (op.has(3)) qkv[i] = qkv[i] + slice(op[3], 0, start, size);
    start = start + size;
    qkv[i] = after_past(i > 0 ? op.optional(5 + i) : nullptr,
                        split_heads(qkv[i], op.integer("num_heads")));
  }
  return {masked_attention(op, qkv, op.optional(4), op.optional(5)), qkv[1], qkv[2]};
}

/// Turns the first pairs of each head of x by angles [batch, sequence, pairs].
Value rotate(const Op& op, const Value& x, const Value& cos, const Value& sin,
             const Dim& head_count) {
  const Value heads = x->rank() == 3 ? split_heads(x, head_count) : with_rank(x, 4);
  const Dim pairs = with_rank(cos, 3)->shape[2];
  const Dim turned = op.integer("rotary_embedding_dim", 0);
  if (turned != 0 && turned != 2 * pairs) fail("the caches do not suit rotary_embedding_dim");
  const bool is_interleaved = op.flag("interleaved") || op.flag("rotary_interleaved");
  const int64_t step = is_interleaved ? 2 : 1;
  const Value a = slice(heads, 3, 0, pairs, step);
  const Value b = slice(heads, 3, is_interleaved ? 1 : pairs, pairs, step);
  const Value c = unsqueeze(cos, 1);
  const Value s = unsqueeze(sin, 1);
  const Value rotated =
      merge_axes(stack({a * c - b * s, a * s + b * c}, is_interleaved ? 4 : 3), 3, 5);
  const Value y = ir::concat({rotated, slice(heads, 3, 2 * pairs, heads->shape[3] - 2 * pairs)}, 3);
  return x->rank() == 3 ? join_heads(y) : y;
}

Value cached_angles(const Value& cache, const Value& places) {
  return places ? take(cache, checked_index(places, with_rank(cache, 2)->shape[0]), 0) : cache;
}

Outputs rotary_embedding(Op& op) {
  return rotate(op, op[0], cached_angles(op[1], op.optional(3)),
                cached_angles(op[2], op.optional(3)), op.integer("num_heads", 0));
}

Outputs microsoft_rotary_embedding(Op& op) {
  if (op.flag("is_packed_batching") || op.real("scale", 1) != 1)
    fail("packed batches and a scale are not supported");
  const Value& x = with_rank(op[0], 3, 4);
  const Value places =
      op[1]->rank() == 2 ? op[1] : reshape(op[1], {}) + positions(x->shape[x->rank() - 2], 1, 2);
  const Dim heads = op.integer("num_heads", 0) != 0
                        ? op.integer("num_heads")
                        : x->shape.back() / (2 * with_rank(op[2], 2)->shape[1]);
  return rotate(op, x, cached_angles(op[2], places), cached_angles(op[3], places), heads);
}

/// Each sequence of the batch has its own length, and its new keys follow its own old ones.
Outputs group_query_attention(Op& op) {
  for (size_t input = 11; input < op.input_count(); ++input) {
    if (op.has(input)) fail("input {} is not supported", input);
  }
  if (op.integer("smooth_softmax", 0) > 0) fail("smooth_softmax is not supported");
  const Shape heads = {op.integer("num_heads"), op.integer("kv_num_heads"),
                       op.integer("kv_num_heads")};
  std::vector<Value> qkv;
  if (op.has(1)) {
    for (size_t i = 0; i < 3; ++i) qkv.push_back(split_heads(op[i], heads[i]));
  } else {
    qkv = split(split_heads(op[0], heads[0] + 2 * heads[1]), 1, heads);
  }
  const Dim count = qkv[0]->shape[2];
  const Dim total = op.dim(6);
  const Value lengths = along(cast(op[5], DType::I64), 0, 4) + 1;
  const Value offset = count == total ? number(0) : lengths - number(count);
  const Value places = positions(count, 2, 4) + offset;
  if (op.flag("do_rotary")) {
    const Value turns = op.has(9) ? op[9] : merge_axes(places, 1, 4);
    for (size_t i = 0; i < 2; ++i)
      qkv[i] =
          rotate(op, qkv[i], cached_angles(op[7], turns), cached_angles(op[8], turns), heads[i]);
  }
  for (size_t i = 1; i < 3; ++i) {
    const Value past = op.has(2 + i) ? with_rank(op[2 + i], 4) : slice(qkv[i], 2, 0, 0);
    const Value cache = pad_axis(past, 2, 0, larger(total - past->shape[2], 0));
    qkv[i] =
        scatter(cache, broadcast(checked_index(places, cache->shape[2]), qkv[i]->shape), qkv[i], 2);
  }

  const Value distances = key_distances(qkv[0], qkv[1], offset);
  Value is_allowed =
      both(at_most(distances, number(0)), less(positions(qkv[1]->shape[2], 3, 4), lengths));
  if (const int64_t size = op.integer("local_window_size", -1); size >= 0) {
    is_allowed = both(is_allowed, less(number(-size), distances));
  }
  const Value bias = plus_optional(as_bias(is_allowed, -kInfinity, qkv[0]), op.optional(10));
  const Value weights = softmax(soft_capped(op, scores_of(op, qkv[0], qkv[1])) + bias, {3});
  return {join_heads(weighted_values(weights, qkv[2])), qkv[1], qkv[2]};
}

Outputs linear_attention(Op& op) {
  constexpr int64_t kLongest = 1024;
  const std::string_view rule =
      op.choice("update_rule", {"gated_delta", "linear", "gated", "delta"});
  const Dim heads = op.integer("kv_num_heads");
  const Value q = split_heads(op[0], op.integer("q_num_heads"));
  const Value k = split_heads(op[1], heads);
  const Value v = split_heads(op[2], heads);
  const int64_t length = q->shape[2].specialize();
  if (length > kLongest) fail("it takes sequences of up to {}", kLongest);
  const auto row = [](const Value& x, int64_t time) { return slice(x, 2, time, 1); };
  const auto read = [](const Value& key, const Value& state) {
    return sum(swap_last_axes(key) * state, {2});
  };

  Value state =
      op.has(3) ? op[3] : ir::full({k->shape[0], heads, k->shape[3], v->shape[3]}, 0, q->dtype);
  std::vector<Value> outputs;
  for (int64_t time = 0; time < length; ++time) {
    if (rule.starts_with("gated"))
      state = state * exp(swap_last_axes(row(split_heads(op[4], heads), time)));
    Value value = row(v, time);
    if (rule.ends_with("delta")) {
      value = row(split_heads(op[5], with_rank(op[5], 3)->shape[2]), time) *
              (value - read(row(k, time), state));
    }
    state = state + swap_last_axes(row(k, time)) * value;
    outputs.push_back(read(row(q, time), shared_heads(state, q)));
  }
  return {join_heads(concat(outputs, 2)) * scale_of(op, q),
          Item(state, op.type(op.has(3) ? 3 : 0))};
}

constexpr Operator kOperators[] = {
    {"Attention", attention},
    {"LinearAttention", linear_attention, "Unrolled, for up to 1024 positions."},
    {"RotaryEmbedding", rotary_embedding},
    {"ai.onnx.preview.FlexAttention", flex_attention},
    {"com.microsoft.Attention", projected_attention, "Not `do_rotary` or a shared cache buffer."},
    {"com.microsoft.GroupQueryAttention", group_query_attention,
     "Not head sinks, a smooth softmax or a quantised cache."},
    {"com.microsoft.MultiHeadAttention", multi_head_attention,
     "Not packed inputs or a shared cache buffer."},
    {"com.microsoft.RotaryEmbedding", microsoft_rotary_embedding, "Not packed batches."},
};

}  // namespace

Operators attention_operators() { return kOperators; }

}  // namespace ingot::onnx

// Rules that project channels at a low resolution instead of a high one.

#include <algorithm>

#include "passes/match.h"
#include "passes/rules.h"

namespace ingot::passes {

using namespace ir;

namespace {

/// A multiplication of this depth costs about as much as upsampling its result.
constexpr int64_t kShallow = 16;

/// Whether x treats the channels of a smaller tensor alike and linearly, for one reader.
bool is_upsampled(const Value& x, const Rewriter& context) {
  const int last = x->rank() - 1;
  const auto* resample = x->as<prim::Resample>();
  const auto* gather = x->as<prim::Gather>();
  const bool repeats_rows = keeps_rows(x) && x->is<prim::Reshape>() &&
                            x->inputs[0]->is<prim::Broadcast>() &&
                            !is_uniform_along(x->inputs[0], x->inputs[0]->rank() - 1);
  const bool is_linear = repeats_rows || (resample && resample->axis != last) ||
                         (gather && gather->axis != last && is_uniform_along(x->inputs[1], last));
  return is_linear && !is_fixed(x->inputs[0]) && context.has_one_user(x) &&
         x->size().hint() > unbroadcast(x->inputs[0])->size().hint();
}

bool is_worth_moving(const Value& x, const Dim& columns, const Rewriter& context) {
  return is_upsampled(x, context) && x->shape.back().hint() >= std::min(kShallow, columns.hint());
}

}  // namespace

Value project_before_upsampling(const Value& node, const Rewriter& context) {
  if (!is_projection(node) || !is_worth_moving(node->inputs[0], node->shape.back(), context)) {
    return nullptr;
  }
  const Value& x = node->inputs[0];
  const Value small = matmul_for(node, x->inputs[0], node->inputs[1]);
  const OriginScope origin(x->origin);
  if (x->is<prim::Reshape>()) return reshape(small, node->shape);
  if (const auto* by = x->as<prim::Gather>()) {
    const Value indices = slice(x->inputs[1], x->rank() - 1, 0, 1);
    return gather(small, indices, by->axis);
  }
  return resample(small, x->inputs[1], x->inputs[2], x->as<prim::Resample>()->axis);
}

Value split_projection_of_concat(const Value& node, const Rewriter& context) {
  if (!is_projection(node)) return nullptr;
  const Value& x = node->inputs[0];
  const int last = x->rank() - 1;
  if (!x->is<prim::Concat>() || x->as<prim::Concat>()->axis != last || !context.has_one_user(x)) {
    return nullptr;
  }

  // A part that is one pixel repeated, as after global pooling, gains the most.
  std::vector<Value> terms;
  std::vector<Value> other_parts;
  std::vector<Value> other_weights;
  Dim start = 0;
  for (const Value& part : x->inputs) {
    const Value w = slice(node->inputs[1], 1, start, part->shape.back());
    start = start + part->shape.back();
    const bool is_repeated = part->is<prim::Broadcast>() && !is_uniform_along(part, last);
    if (is_repeated || is_worth_moving(part, node->shape.back(), context)) {
      terms.push_back(matmul_for(node, part, w));
    } else {
      other_parts.push_back(part);
      other_weights.push_back(w);
    }
  }
  if (terms.empty()) return nullptr;
  if (!other_parts.empty()) {
    terms.push_back(matmul_for(node, concat(other_parts, last), concat(other_weights, 1)));
  }
  Value sum = terms[0];
  for (const Value& term : std::span(terms).subspan(1)) sum = sum + term;
  return broadcast(sum, node->shape);
}

}  // namespace ingot::passes

#include "plan/group.h"

#include <algorithm>

namespace ingot::plan {
namespace {

std::vector<int> distinct(std::vector<int> buffers) {
  std::ranges::sort(buffers);
  buffers.erase(std::ranges::unique(buffers).begin(), buffers.end());
  std::erase(buffers, -1);
  return buffers;
}

}  // namespace

std::vector<Access*> accesses_of(Group& group) {
  std::vector<Access*> accesses;
  for (Expr& expr : group.exprs) {
    if (expr.kind == Expr::Kind::Load) accesses.push_back(&expr.access);
  }
  for (Store& store : group.stores) accesses.push_back(&store.access);
  return accesses;
}

std::vector<const Operand*> operands_of(const Group& group) {
  if (const auto* matmul = group.as<MatMul>()) return {&matmul->a, &matmul->b};
  if (const auto* conv = group.as<Conv>()) return {&conv->x, &conv->w};
  const auto* attention = group.as<Attention>();
  if (attention == nullptr) return {};
  std::vector<const Operand*> operands = {&attention->q, &attention->k, &attention->v};
  if (attention->bias) operands.push_back(&*attention->bias);
  return operands;
}

std::vector<int> buffers_read(const Group& group) {
  std::vector<int> buffers;
  if (const auto* opaque = group.as<Opaque>()) buffers = opaque->operands;
  buffers.push_back(group.moments_read.buffer);
  for (const Operand* operand : operands_of(group)) buffers.push_back(operand->access.buffer);
  for (const Expr& expr : group.exprs) {
    if (expr.kind == Expr::Kind::Load) buffers.push_back(expr.access.buffer);
  }
  return distinct(std::move(buffers));
}

std::vector<int> buffers_written(const Group& group) {
  if (const auto* opaque = group.as<Opaque>()) return {opaque->result};
  if (const auto* attention = group.as<Attention>()) return {attention->result.access.buffer};
  std::vector<int> buffers(group.stores.size());
  std::ranges::transform(group.stores, buffers.begin(),
                         [](const Store& store) { return store.access.buffer; });
  buffers.push_back(group.moments_written.buffer);
  return distinct(std::move(buffers));
}

}  // namespace ingot::plan

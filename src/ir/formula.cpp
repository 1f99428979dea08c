#include "ir/formula.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "ir/element_types.h"
#include "ir/elements.h"
#include "ir/scalar_math.h"
#include "support/hash.h"

namespace ingot::ir {
namespace {

template <class Lane>
Wide narrowed(Lane value, DType dtype) {
  Wide result = 0;
  visit_type(dtype, [&]<class T>(T) {
    const T element = convert<T, Lane>(value);
    result = is_float(dtype) ? Wide{convert<double, T>(element)}
                             : static_cast<Wide>(convert<int64_t, T>(element));
  });
  return result;
}

Wide value_at(const Formula& formula, Wide a, Wide b) {
  const DType source = formula.operands[0]->dtype;
  const auto result = [&](auto x, auto y) {
    return narrowed(formula.op == ScalarOp::Cast ? x : apply(formula.op, source, x, y),
                    formula.dtype);
  };
  return is_float(source) ? result(static_cast<double>(a), static_cast<double>(b))
                          : result(static_cast<int64_t>(a), static_cast<int64_t>(b));
}

/// Whether the result never turns back while one operand rises. Rounding keeps that so.
bool is_monotone(const Formula& formula, const Bounds& a, const Bounds& b) {
  using enum ScalarOp;
  const bool takes_floats = is_float(formula.operands[0]->dtype);
  if (formula.op == Cast) {
    return is_float(formula.dtype) || (formula.dtype == DType::Bool ? a.low >= 0 : takes_floats);
  }
  if (!takes_floats) return false;
  switch (formula.op) {
    case Neg:
    case Sign:
    case Floor:
    case Ceil:
    case Round:
    case Exp:
    case Add:
    case Sub:
    case Mul:
    case Min:
    case Max:
    case Less:
    case LessEqual:
      return true;
    case Abs:
    case Sqrt:
    case Rsqrt:
    case Log:
    case Pow:
      return a.low >= 0;
    case Div:
      return b.low > 0 || b.high < 0;
    default:
      return false;
  }
}

Bounds anything(DType dtype) {
  constexpr Wide kEndless = std::numeric_limits<Wide>::infinity();
  if (dtype == DType::Bool) return {0, 1};
  return is_float(dtype) ? Bounds{-kEndless, kEndless} : Bounds{INT64_MIN, INT64_MAX};
}

bool is_point(const Bounds& x) { return !(x.low < x.high); }  // NaN is one.

}  // namespace

FormulaPtr formula_of(const Dim& dim, DType dtype) {
  return std::make_shared<const Formula>(
      Formula{.dtype = dtype, .dim = dim, .hash = hash_mix(static_cast<int>(dtype), dim.hash())});
}

FormulaPtr formula_of(double real, DType dtype) {
  const uint64_t hash = hash_mix(static_cast<int>(dtype), std::bit_cast<uint64_t>(real));
  return std::make_shared<const Formula>(Formula{.dtype = dtype, .real = real, .hash = hash});
}

FormulaPtr formula_of(ScalarOp op, std::vector<FormulaPtr> operands, DType dtype) {
  constexpr int kLargestSize = 512;
  Formula formula{dtype, op, std::move(operands)};
  formula.hash = hash_mix(static_cast<int>(dtype), static_cast<int>(op));
  for (const FormulaPtr& operand : formula.operands) {
    if (!operand) return nullptr;
    formula.hash = hash_mix(formula.hash, operand->hash);
    formula.size += operand->size;
  }
  return formula.size > kLargestSize ? nullptr
                                     : std::make_shared<const Formula>(std::move(formula));
}

FormulaPtr with_dims(const FormulaPtr& formula, const std::function<Dim(const Dim&)>& replace) {
  if (formula->operands.empty()) {
    return formula->dim.is_static() ? formula : formula_of(replace(formula->dim), formula->dtype);
  }
  std::vector<FormulaPtr> operands;
  for (const FormulaPtr& x : formula->operands) operands.push_back(with_dims(x, replace));
  return formula_of(formula->op, std::move(operands), formula->dtype);
}

void for_each_dim(const Formula& formula, const std::function<void(const Dim&)>& visit) {
  if (!formula.dim.is_static()) visit(formula.dim);
  for (const FormulaPtr& operand : formula.operands) for_each_dim(*operand, visit);
}

Bounds bounds_of(const Formula& formula, const std::function<Bounds(const Dim&)>& bounds_of_dim) {
  if (formula.operands.empty()) {
    if (is_float(formula.dtype)) return {formula.real, formula.real};
    const Bounds bounds = bounds_of_dim(formula.dim);
    return bounds.low < INT64_MIN || bounds.high > INT64_MAX ? anything(formula.dtype) : bounds;
  }
  const Bounds a = bounds_of(*formula.operands[0], bounds_of_dim);
  const Bounds b =
      formula.operands.size() > 1 ? bounds_of(*formula.operands[1], bounds_of_dim) : Bounds{};
  const Wide first = value_at(formula, a.low, b.low);
  if (is_point(a) && is_point(b)) return {first, first};
  if (!is_monotone(formula, a, b)) return anything(formula.dtype);
  const auto corners = {first, value_at(formula, a.low, b.high), value_at(formula, a.high, b.low),
                        value_at(formula, a.high, b.high)};
  if (std::ranges::any_of(corners, [](Wide x) { return std::isnan(x); })) {
    return anything(formula.dtype);
  }
  return {std::min(corners), std::max(corners)};
}

}  // namespace ingot::ir

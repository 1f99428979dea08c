#include "onnx/ops/einsum.h"

#include <algorithm>
#include <cctype>

#include "onnx/ops/tools.h"

namespace ingot::onnx {
namespace {

/// A tensor with a label for each axis. The axes of an ellipsis are labelled ..., 3, 2, 1.
struct Term {
  Value value;
  std::string labels;

  int axis_of(char label) const { return static_cast<int>(labels.find(label)); }
  const Dim& extent(char label) const { return value->shape[axis_of(label)]; }
};

bool has(const std::string& labels, char label) { return labels.find(label) != std::string::npos; }

std::string ellipsis_labels(int count) {
  std::string labels;
  for (int i = count; i > 0; --i) labels += static_cast<char>(i);
  return labels;
}

std::string expand_ellipsis(std::string labels, int count) {
  const size_t at = labels.find("...");
  if (at != std::string::npos) labels.erase(at, 3);
  if (!std::ranges::all_of(labels, [](unsigned char c) { return std::isalpha(c) != 0; })) {
    fail("the equation has the malformed term '{}'", labels);
  }
  return at == std::string::npos ? labels : labels.insert(at, ellipsis_labels(count));
}

/// In this order, with an axis of 1 for each label that the term lacks.
Value arranged(const Term& term, const std::string& labels) {
  std::vector<int> order;
  Shape shape;
  for (const char label : labels) {
    if (has(term.labels, label)) order.push_back(term.axis_of(label));
    shape.push_back(has(term.labels, label) ? term.extent(label) : 1);
  }
  return reshape(transpose(term.value, order), shape);
}

Term take_diagonals(Term term) {
  for (int axis = term.value->rank() - 1; axis > 0; --axis) {
    const int first = term.axis_of(term.labels[axis]);
    if (first == axis) continue;
    const Dim extent = term.value->shape[first];
    if (extent != term.value->shape[axis]) fail("a diagonal runs over axes of different extents");
    const Value square = merge_axes(move_axis(term.value, axis, first + 1), first, first + 2);
    term.value = slice(square, first, 0, extent, extent.specialize() + 1);
    term.labels.erase(axis, 1);
  }
  return term;
}

Term sum_all_but(Term term, const std::string& needed) {
  for (int axis = term.value->rank() - 1; axis >= 0; --axis) {
    if (has(needed, term.labels[axis])) continue;
    term.value = squeeze(sum(term.value, {axis}), axis);
    term.labels.erase(axis, 1);
  }
  return term;
}

Term multiply(Term a, Term b, const std::string& needed) {
  a = sum_all_but(a, needed + b.labels);
  b = sum_all_but(b, needed + a.labels);
  std::string batch;
  std::string rows;
  std::string columns;
  std::string depth;
  for (const char label : a.labels) {
    (!has(b.labels, label) ? rows : has(needed, label) ? batch : depth) += label;
  }
  for (const char label : b.labels) {
    if (!has(a.labels, label)) columns += label;
  }
  const std::string labels = batch + rows + columns;
  const auto is_broadcast = [&](char label) { return a.extent(label) != b.extent(label); };
  if (depth.empty() || std::ranges::any_of(depth, is_broadcast)) {
    const std::string all = labels + depth;
    return sum_all_but({arranged(a, all) * arranged(b, all), all}, labels);
  }
  const int lead = static_cast<int>(batch.size());
  Shape own;
  const auto matrices = [&](const Term& term, const std::string& free) {
    const Value x = arranged(term, batch + free + depth);
    const int end = lead + static_cast<int>(free.size());
    own = joined({own, extents(x, lead, end)});
    return merge_axes(merge_axes(x, end, x->rank()), lead, end);
  };
  const Value left = matrices(a, rows);
  const Value product = contract(left, matrices(b, columns));
  return {reshape(product, joined({extents(product, 0, lead), own})), labels};
}

}  // namespace

Value einsum(std::string equation, const std::vector<Value>& operands) {
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  const std::string left = equation.substr(0, arrow) + ",";
  if (std::ranges::count(left, ',') != std::ssize(operands)) {
    fail("the equation '{}' does not have {} operands", equation, operands.size());
  }
  std::vector<Term> terms;
  int ellipsis_rank = 0;
  size_t start = 0;
  for (const Value& operand : operands) {
    const std::string text = left.substr(start, left.find(',', start) - start);
    start += text.size() + 1;
    const int unnamed = operand->rank() - static_cast<int>(expand_ellipsis(text, 0).size());
    const std::string labels = expand_ellipsis(text, unnamed);
    terms.push_back(take_diagonals({with_rank(operand, static_cast<int>(labels.size())), labels}));
    ellipsis_rank = std::max(ellipsis_rank, unnamed);
  }

  std::string result = ellipsis_labels(ellipsis_rank);
  if (arrow != std::string::npos) {
    result = expand_ellipsis(equation.substr(arrow + 2), ellipsis_rank);
  } else {
    for (char label = 'A'; label <= 'z'; ++label) {
      if (std::ranges::count(left, label) == 1) result += label;
    }
  }

  Term product = terms[0];
  for (size_t i = 1; i < terms.size(); ++i) {
    std::string needed = result;
    for (size_t later = i + 1; later < terms.size(); ++later) needed += terms[later].labels;
    product = multiply(product, terms[i], needed);
  }
  product = sum_all_but(product, result);
  if (product.labels.size() != result.size())
    fail("the equation '{}' has an invalid result", equation);
  return arranged(product, result);
}

}  // namespace ingot::onnx

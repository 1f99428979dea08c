#include <algorithm>

#include "ir/elements.h"
#include "onnx/ops/tools.h"

namespace ingot::onnx {
namespace {

Value table_of(std::span<const int64_t> values) {
  return ir::constant(ir::from_integers(DType::I64, {std::ssize(values)}, values));
}

/// How often each of `grams` [g, n] occurs in each row of x [b, length], as [b, g].
Value occurrences(const Value& x, const Value& grams, int64_t most_skipped) {
  const int64_t size = grams->shape[1].hint();
  Value total = ir::full({x->shape[0], grams->shape[0]}, 0);
  for (int64_t gap = 1; gap <= (size == 1 ? 1 : most_skipped + 1); ++gap) {
    const Dim starts = x->shape[1] - (size - 1) * gap;
    if (starts < 1) break;
    Value matches = ir::scalar(1, DType::Bool);
    for (int64_t i = 0; i < size; ++i) {
      matches = both(matches, equal(unsqueeze(slice(x, 1, i * gap, starts), 1),
                                    along(pick(grams, 1, i), 1, 3)));
    }
    total = total + squeeze(sum(cast(matches, DType::F32), {2}), 2);
  }
  return total;
}

Outputs tf_idf_vectorizer(Op& op) {
  constexpr int64_t kMostSkipped = 1024;
  constexpr int64_t kMostColumns = int64_t{1} << 31;
  if (op.has("pool_strings")) fail("strings are not supported");
  const Value x = cast(merge_axes(with_rank(op[0], 1, 2), 0, op[0]->rank() - 1), DType::I64);
  const std::vector<int64_t> pool = op.integers("pool_int64s");
  const std::vector<int64_t> columns = op.integers("ngram_indexes");
  const int64_t most_skipped = op.integer("max_skip_count");
  if (most_skipped < 0 || most_skipped > kMostSkipped) fail("it cannot skip {}", most_skipped);
  if (columns.empty() || std::ranges::min(columns) < 0 ||
      std::ranges::max(columns) >= kMostColumns) {
    fail("ngram_indexes must hold positions in the result");
  }

  std::vector<int64_t> bounds = op.integers("ngram_counts");
  bounds.push_back(std::ssize(pool));
  if (bounds.size() < 2 || bounds[0] < 0 || !std::ranges::is_sorted(bounds)) {
    fail("ngram_counts must ascend within the pool");
  }
  std::vector<Value> counts;
  for (int64_t size = 1; size < std::ssize(bounds); ++size) {
    const auto part = std::span(pool).subspan(bounds[size - 1], bounds[size] - bounds[size - 1]);
    const Value grams = reshape(table_of(part), {std::ssize(part) / size, size});
    const bool is_wanted =
        size >= op.integer("min_gram_length") && size <= op.integer("max_gram_length");
    counts.push_back(is_wanted ? occurrences(x, grams, most_skipped)
                               : ir::full({x->shape[0], grams->shape[0]}, 0));
  }
  Value found = concat(counts, 1);
  const std::string_view mode = op.choice("mode", {"TF", "IDF", "TFIDF"});
  if (mode == "IDF") found = minimum(found, like(1, found));
  if (const std::vector<float> given = op.reals("weights"); mode != "TF" && !given.empty()) {
    const std::vector<double> weights(given.begin(), given.end());
    found = found * ir::constant(ir::from_reals(DType::F32, {std::ssize(weights)}, weights));
  }
  const Value y = scatter(ir::full({x->shape[0], std::ranges::max(columns) + 1}, 0),
                          broadcast(table_of(columns), found->shape), found, 1, ReduceOp::Sum);
  return op[0]->rank() == 1 ? squeeze(y, 0) : y;
}

constexpr Operator kOperators[] = {
    {"TfIdfVectorizer", tf_idf_vectorizer, "Not on strings."},
};

}  // namespace

Operators ngram_operators() { return kOperators; }

}  // namespace ingot::onnx

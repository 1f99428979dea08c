#include "runtime/judge.h"

#include <fmt/format.h>
#include <ingot/error.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/constants.h"
#include "runtime/tensors.h"

namespace ingot::runtime {
namespace {

constexpr int64_t kBoxFields = 4;

struct Query {
  std::vector<double> scores;  // Of the real classes.
  std::span<const float> box;
};

std::vector<Query> queries_of(const Tensor& logits, const Tensor& boxes, int64_t picture) {
  const int64_t count = logits.shape()[1];
  const int64_t classes = logits.shape()[2];
  std::vector<Query> queries;
  for (int64_t row = picture * count; row < (picture + 1) * count; ++row) {
    const auto own = logits.values<const float>().subspan(row * classes, classes);
    const double peak = std::ranges::max(own);
    std::vector<double> scores;
    for (const float logit : own) scores.push_back(std::exp(logit - peak));
    const double sum = std::reduce(scores.begin(), scores.end());
    scores.pop_back();
    for (double& score : scores) score /= sum;
    queries.push_back(
        {std::move(scores), boxes.values<const float>().subspan(row * kBoxFields, kBoxFields)});
  }
  return queries;
}

double intersection_over_union(std::span<const float> a, std::span<const float> b) {
  if (std::ranges::equal(a, b)) return 1;
  const auto common = [&](int axis) {
    const double first = a[axis + 2];
    const double second = b[axis + 2];
    const double reach = (first + second) / 2 - std::abs(a[axis] - b[axis]);
    return std::max(std::min({reach, first, second}), 0.0);
  };
  const double both = common(0) * common(1);
  return both > 0 ? both / (double{a[2]} * a[3] + double{b[2]} * b[3] - both) : 0;
}

/// Matches each query with the most alike on the other side, so that their order does not matter.
/// Its error is the change in its score or 1 - IoU, whichever is more, and counts by its score.
double error_of_detections(std::span<const Query> got, std::span<const Query> want) {
  double squared_error = 0;
  double squares = 0;
  // The first pass finds what is lost, and the second what is invented.
  for (const auto& [own, others] : {std::pair(want, got), std::pair(got, want)}) {
    for (const Query& query : own) {
      const auto best = std::ranges::max_element(query.scores);
      double error = 1;
      for (const Query& other : others) {
        const double change = std::abs(other.scores[best - query.scores.begin()] - *best);
        error =
            std::min(error, std::max(change, 1 - intersection_over_union(query.box, other.box)));
      }
      squared_error += std::pow(*best * error, 2);
      squares += *best * *best;
    }
  }
  // A picture of nothing is judged as if it had one sure detection on either side.
  return std::sqrt(squared_error / std::max(squares, 2.0));
}

/// Of the worst picture. Nothing, unless the tensors are finite and hold what `QueryOutputs` says.
std::optional<double> error_of_detections(const QueryOutputs& where, std::span<const Tensor> got,
                                          std::span<const Tensor> want) {
  std::vector<Tensor> floats;
  for (const size_t output : {where.logits, where.boxes}) {
    if (got[output].shape() != want[output].shape()) return std::nullopt;
    for (const Tensor& tensor : {got[output], want[output]}) {
      const auto values = floats.emplace_back(convert(tensor, DType::F32)).values<const float>();
      if (!std::ranges::all_of(values, [](float x) { return std::isfinite(x); })) return {};
    }
  }
  const Shape& shape = floats[0].shape();
  if (shape.size() != 3 || shape[2] < 2 ||
      floats[2].shape() != Shape{shape[0], shape[1], kBoxFields}) {
    return std::nullopt;
  }
  double error = 0;
  for (int64_t picture = 0; picture < shape[0]; ++picture) {
    error = std::max(error, error_of_detections(queries_of(floats[1], floats[3], picture),
                                                queries_of(floats[0], floats[2], picture)));
  }
  return error;
}

}  // namespace

std::optional<QueryOutputs> find_query_outputs(std::span<const TensorInfo> outputs) {
  const auto holds = [](const TensorInfo& info, bool logits) {
    return is_float(info.dtype) && info.shape.size() == 3 &&
           (info.name.find("logits") != std::string::npos) == logits;
  };
  for (const QueryOutputs where : {QueryOutputs{0, 1}, QueryOutputs{1, 0}}) {
    if (outputs.size() >= 2 && holds(outputs[where.logits], true) &&
        holds(outputs[where.boxes], false) && outputs[where.boxes].shape[2].extent == kBoxFields) {
      return where;
    }
  }
  return std::nullopt;
}

void check_judge(const Settings& settings) {
  if (settings.judge != Judge::Detections || find_query_outputs(settings.outputs)) return;
  throw OptionError(fmt::format(
      "--judge detections needs 'logits' and boxes of 4 numbers for each query as the first two "
      "outputs, but the outputs are {}",
      list_names(settings.outputs)));
}

std::vector<Deviation> judge_outputs(std::optional<Judge> judge,
                                     std::span<const TensorInfo> outputs,
                                     std::span<const Tensor> got, std::span<const Tensor> want,
                                     std::span<const std::optional<Tensor>> parts) {
  std::vector<Deviation> deviations;
  for (size_t i = 0; i < want.size(); ++i) deviations.push_back(compare(got[i], want[i], parts[i]));
  const auto where = judge == Judge::Detections ? find_query_outputs(outputs) : std::nullopt;
  if (!where) return deviations;
  if (const std::optional<double> error = error_of_detections(*where, got, want)) {
    deviations[where->logits] = deviations[where->boxes] = {*error};
  }
  return deviations;
}

}  // namespace ingot::runtime

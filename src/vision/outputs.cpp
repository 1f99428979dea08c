#include "vision/outputs.h"

#include <fmt/ranges.h>
#include <ingot/error.h>
#include <ingot/vision.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ir/elements.h"

namespace ingot {
namespace vision {

std::string Outputs::label(int class_index) const {
  const std::vector<std::string>& labels = input->settings().labels;
  return class_index >= 0 && class_index < std::ssize(labels) ? labels[class_index] : "";
}

void Outputs::refuse(std::string_view task, std::string_view needs) const {
  std::vector<std::string> given;
  for (size_t i = 0; i < tensors.size(); ++i) {
    given.push_back(fmt::format("'{}' is {} Nx{}", names[i], name_of(tensors[i].dtype()),
                                fmt::join(tensors[i].shape(), "x")));
  }
  throw ModelError(fmt::format("{} needs {}, but {}", task, needs, fmt::join(given, ", ")));
}

Tensor as_floats(const Tensor& tensor) {
  if (tensor.dtype() == DType::F32) return tensor;
  return ir::from_reals(DType::F32, tensor.shape(), ir::to_reals(tensor));
}

void softmax(std::span<float> values) {
  const float largest = std::ranges::max(values);
  double total = 0;
  for (float& value : values) total += value = std::exp(value - largest);
  for (float& value : values) value = static_cast<float>(value / total);
}

}  // namespace vision

std::vector<Classification> Prediction::classes(int top_k) const {
  if (top_k < 1) throw OptionError(fmt::format("top_k is {}, but must be at least 1", top_k));
  const auto is_scores = [](const Tensor& tensor) {
    return is_float(tensor.dtype()) && tensor.size() > 1 &&
           std::ranges::count(tensor.shape(), tensor.size()) == 1;
  };
  const auto found = std::ranges::find_if(outputs_->tensors, is_scores);
  if (found == outputs_->tensors.end())
    outputs_->refuse("classify", "a float output of N x classes");
  const Tensor output = vision::as_floats(*found);
  std::vector<float> scores(output.values<float>().begin(), output.values<float>().end());
  const double total = std::accumulate(scores.begin(), scores.end(), 0.0);
  if (std::ranges::min(scores) < 0 || std::abs(total - 1) > 0.01) vision::softmax(scores);
  if (std::ranges::any_of(scores, [](float score) { return std::isnan(score); })) {
    throw InputError("the model's scores are not finite");
  }

  std::vector<int> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  const auto last = order.begin() + std::min<ptrdiff_t>(top_k, std::ssize(order));
  std::ranges::partial_sort(order, last, {}, [&](int i) { return std::pair(-scores[i], i); });
  std::vector<Classification> best;
  for (const int index : std::span(order.begin(), last))
    best.push_back({index, scores[index], outputs_->label(index)});
  return best;
}

}  // namespace ingot

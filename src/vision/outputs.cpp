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
  const std::vector<std::string>& labels = network->input().settings().labels;
  return class_index >= 0 && class_index < std::ssize(labels) ? labels[class_index] : "";
}

void Outputs::check_labels(int64_t classes) const {
  vision::check_labels(network->input().settings(), classes, "its label file");
}

void Outputs::refuse(std::string_view task, std::string_view needs) const {
  std::vector<std::string> given;
  for (size_t i = 0; i < tensors.size(); ++i) {
    given.push_back(fmt::format("'{}' is {} Nx{}", names[i], name_of(tensors[i].dtype()),
                                fmt::join(tensors[i].shape(), "x")));
  }
  throw ModelError(fmt::format("{} needs {}, but {}", task, needs, fmt::join(given, ", ")));
}

Tensor Outputs::floats(const Tensor& tensor) const {
  Tensor host = tensor.device() == Device() ? tensor : network->engine().to_host(tensor);
  if (host.dtype() == DType::F32) return host;
  return ir::from_reals(DType::F32, host.shape(), ir::to_reals(host));
}

bool is_scores(DType dtype, const Shape& shape) {
  return is_float(dtype) && std::ranges::count(shape, 1) + 1 == std::ssize(shape) &&
         std::ranges::max(shape) > 1;
}

}  // namespace vision
namespace {

void softmax(std::span<float> values) {
  const float largest = std::ranges::max(values);
  double total = 0;
  for (float& value : values) total += value = std::exp(value - largest);
  for (float& value : values) value = static_cast<float>(value / total);
}

}  // namespace

std::vector<Classification> Prediction::classes(int top_k) const {
  if (top_k < 1) throw OptionError(fmt::format("top_k is {}, but must be at least 1", top_k));
  const auto found = std::ranges::find_if(outputs_->tensors, [](const Tensor& tensor) {
    return vision::is_scores(tensor.dtype(), tensor.shape());
  });
  if (found == outputs_->tensors.end())
    outputs_->refuse("classify", "a float output of N x classes");
  outputs_->check_labels(found->size());
  const Tensor output = outputs_->floats(*found);
  std::vector<float> scores(output.values<float>().begin(), output.values<float>().end());
  const double total = std::accumulate(scores.begin(), scores.end(), 0.0);
  if (std::ranges::min(scores) < 0 || std::abs(total - 1) > 0.01) softmax(scores);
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

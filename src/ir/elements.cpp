#include "ir/elements.h"

#include <ingot/error.h>

#include <algorithm>

#include "ir/element_types.h"

namespace ingot::ir {
namespace {

/// Calls `use` with the span of the tensor's elements.
template <class Use>
void visit_elements(const Tensor& tensor, Use use) {
  visit_type(tensor.dtype(), [&]<class T>(T) { use(tensor.values<T>()); });
}

template <class Wide>
std::vector<Wide> widen(const Tensor& tensor) {
  std::vector<Wide> values(tensor.size());
  visit_elements(tensor, [&]<class T>(std::span<T> elements) {
    std::ranges::transform(elements, values.begin(), convert<Wide, T>);
  });
  return values;
}

template <class Wide>
Tensor narrow(DType dtype, std::vector<int64_t> shape, std::span<const Wide> values) {
  Tensor tensor(dtype, std::move(shape));
  if (tensor.size() != std::ssize(values)) throw Error("the values do not fill the tensor's shape");
  visit_elements(tensor, [&]<class T>(std::span<T> elements) {
    std::ranges::transform(values, elements.begin(), convert<T, Wide>);
  });
  return tensor;
}

}  // namespace

std::vector<double> to_reals(const Tensor& tensor) { return widen<double>(tensor); }

std::vector<int64_t> to_integers(const Tensor& tensor) { return widen<int64_t>(tensor); }

Tensor from_reals(DType dtype, std::vector<int64_t> shape, std::span<const double> values) {
  return narrow(dtype, std::move(shape), values);
}

Tensor from_integers(DType dtype, std::vector<int64_t> shape, std::span<const int64_t> values) {
  return narrow(dtype, std::move(shape), values);
}

}  // namespace ingot::ir

#include "runtime/compare.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "ir/ops.h"
#include "runtime/constants.h"
#include "runtime/program.h"
#include "runtime/tensors.h"

namespace ingot::runtime {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int kMostParts = 256;
constexpr int kDeepestJoin = 8;
/// Fewer values may all be near zero by chance, which would make their relative error large.
constexpr int64_t kLeastPartSize = 16;

template <class T>
Deviation compare_floats(std::span<T> got, std::span<T> want, const std::optional<Tensor>& parts) {
  struct Sums {
    double squared_error = 0;
    double squares = 0;
    double worst_error = 0;
    double largest = 0;
  };
  std::vector<Sums> by_part(parts ? kMostParts : 1);
  for (size_t i = 0; i < want.size(); ++i) {
    const double a = got[i];
    const double b = want[i];
    if (!std::isfinite(a) || !std::isfinite(b)) {
      if (a == b || (std::isnan(a) && std::isnan(b))) continue;
      return {kInfinity, kInfinity};
    }
    Sums& sums = by_part[parts ? static_cast<const uint8_t*>(parts->data())[i] : 0];
    sums.squared_error += (a - b) * (a - b);
    sums.squares += b * b;
    sums.worst_error = std::max(sums.worst_error, std::abs(a - b));
    sums.largest = std::max(sums.largest, std::abs(b));
  }
  const auto ratio = [](double part, double whole) { return whole > 0 ? part / whole : part; };
  Deviation deviation;
  for (const Sums& sums : by_part) {
    deviation.error = std::max(deviation.error, std::sqrt(ratio(sums.squared_error, sums.squares)));
    deviation.worst = std::max(deviation.worst, ratio(sums.worst_error, sums.largest));
  }
  return deviation;
}

/// The same views and joins, of tensors that each hold their own number.
ir::Value number_parts(const ir::Value& x, int depth, int& count) {
  const bool moves = x->is_strided_view() || x->is<ir::prim::Concat>();
  if (!moves || depth == kDeepestJoin || count >= kMostParts - 1) {
    const bool counts = x->size().hint() >= kLeastPartSize && count < kMostParts - 1;
    return ir::full(x->shape, counts ? ++count : 0, x->dtype);
  }
  std::vector<ir::Value> operands;
  for (const ir::Value& operand : x->inputs) {
    operands.push_back(number_parts(operand, depth + 1, count));
  }
  return ir::rebuild(x, std::move(operands));
}

std::optional<Tensor> find_parts(const ir::Value& output) {
  if (output->dtype != DType::F32) return std::nullopt;
  int count = 0;
  const ir::Value numbers = number_parts(output, 0, count);
  if (count < 2) return std::nullopt;
  return evaluate_constant(ir::cast(numbers, DType::U8));
}

}  // namespace

double Deviation::score(Precision precision) const {
  return std::max(error, worst / (precision == Precision::Fp32 ? 5 : 2));
}

Deviation compare(const Tensor& got, const Tensor& want, const std::optional<Tensor>& parts) {
  if (got.dtype() != want.dtype() || got.shape() != want.shape()) return {kInfinity, kInfinity};
  if (want.size() == 0) return {};
  if (want.dtype() == DType::F64) {
    return compare_floats(got.values<double>(), want.values<double>(), parts);
  }
  if (is_float(want.dtype())) {
    return compare_floats(convert(got, DType::F32).values<float>(),
                          convert(want, DType::F32).values<float>(), parts);
  }
  const size_t size = size_of(want.dtype());
  double differing = 0;
  for (size_t at = 0; at < want.bytes(); at += size) {
    differing += std::memcmp(static_cast<const char*>(got.data()) + at,
                             static_cast<const char*>(want.data()) + at, size) != 0;
  }
  return {differing / static_cast<double>(want.size())};
}

std::vector<std::optional<Tensor>> parts_of_outputs(const onnx::Importer& source,
                                                    std::span<const Tensor> inputs) {
  std::vector<TensorInfo> fixed;
  for (const Tensor& input : inputs) {
    fixed.push_back({.dtype = input.dtype()});
    for (const int64_t extent : input.shape()) fixed.back().shape.push_back({extent});
  }
  std::vector<std::optional<Tensor>> parts(source.model().graph.outputs.size());
  if (const auto lowering = lower(source, fixed, shapes_of(inputs))) {
    std::ranges::transform(lowering->graph.outputs, parts.begin(), find_parts);
  }
  return parts;
}

double default_tolerance(Precision precision) {
  switch (precision) {
    case Precision::Fp32:
      return 1e-4;
    case Precision::Bf16:
      return 0.05;
    case Precision::Int8:
    case Precision::Fp8:
      return 0.1;
    default:
      return 0.01;
  }
}

}  // namespace ingot::runtime

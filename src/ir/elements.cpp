#include "ir/elements.h"

#include <ingot/error.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace ingot::ir {
namespace {

struct Boolean {
  uint8_t byte = 0;

  Boolean() = default;
  explicit Boolean(double value) : byte(value != 0) {}
  explicit operator double() const { return byte != 0; }
};

struct BFloat16 {
  uint16_t bits = 0;

  BFloat16() = default;
  explicit BFloat16(double value) {
    const auto wide = std::bit_cast<uint32_t>(static_cast<float>(value));
    const uint32_t to_even = 0x7fff + (wide >> 16 & 1);
    bits = std::isnan(value) ? 0x7fc0 : (wide + to_even) >> 16;
  }
  explicit operator double() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

template <class To, class From>
To convert(From value) {
  if constexpr (std::is_integral_v<To> && std::is_integral_v<From>) {
    return static_cast<To>(value);
  } else {
    const auto real = static_cast<double>(value);
    if constexpr (std::is_integral_v<To>) {
      using Limits = std::numeric_limits<To>;
      if (std::isnan(real)) return 0;
      if (real <= static_cast<double>(Limits::min())) return Limits::min();
      if (real >= static_cast<double>(Limits::max())) return Limits::max();
    }
    return static_cast<To>(real);
  }
}

/// Calls `use` with the span of the tensor's elements.
template <class Use>
void visit_elements(const Tensor& tensor, Use use) {
  switch (tensor.dtype()) {
    case DType::Bool:
      return use(tensor.values<Boolean>());
    case DType::I8:
      return use(tensor.values<int8_t>());
    case DType::U8:
      return use(tensor.values<uint8_t>());
    case DType::I16:
      return use(tensor.values<int16_t>());
    case DType::U16:
      return use(tensor.values<uint16_t>());
    case DType::I32:
      return use(tensor.values<int32_t>());
    case DType::U32:
      return use(tensor.values<uint32_t>());
    case DType::I64:
      return use(tensor.values<int64_t>());
    case DType::U64:
      return use(tensor.values<uint64_t>());
    case DType::F16:
      return use(tensor.values<_Float16>());
    case DType::BF16:
      return use(tensor.values<BFloat16>());
    case DType::F32:
      return use(tensor.values<float>());
    case DType::F64:
      return use(tensor.values<double>());
  }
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

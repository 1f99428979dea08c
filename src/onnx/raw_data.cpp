#include "onnx/raw_data.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "onnx/fail.h"

namespace ingot::onnx {
namespace {

static_assert(std::endian::native == std::endian::little);

size_t packed_size(int64_t count, int bits) { return static_cast<size_t>((count * bits + 7) / 8); }

/// Elements follow one another from the lowest bit up, and may straddle two bytes.
void unpack(std::string_view packed, int bits, const Tensor& result) {
  const auto byte = [&](size_t i) { return i < packed.size() ? uint8_t(packed[i]) : 0; };
  const bool is_signed = result.dtype() == DType::I8;
  size_t position = 0;
  for (uint8_t& element : result.values<uint8_t>()) {
    const int pair = byte(position / 8) | byte(position / 8 + 1) << 8;
    const auto top = static_cast<uint8_t>(pair >> position % 8 << (8 - bits));
    element = static_cast<uint8_t>((is_signed ? static_cast<int8_t>(top) : top) >> (8 - bits));
    position += bits;
  }
}

std::string pack(const Tensor& tensor, int bits) {
  std::string packed(packed_size(tensor.size(), bits) + 1, 0);
  size_t position = 0;
  for (const uint8_t element : tensor.values<uint8_t>()) {
    const int pair = (element & ((1 << bits) - 1)) << position % 8;
    packed[position / 8] |= static_cast<char>(pair);
    packed[position / 8 + 1] |= static_cast<char>(pair >> 8);
    position += bits;
  }
  packed.pop_back();
  return packed;
}

}  // namespace

int64_t checked_count(std::span<const int64_t> shape) {
  constexpr int64_t kLimit = int64_t{1} << 40;
  int64_t count = 1;
  for (const int64_t extent : shape) {
    if (extent < 0) fail("its shape has the negative extent {}", extent);
    if (extent > kLimit / count) fail("it has more than 2^40 elements");
    count *= std::max<int64_t>(extent, 1);
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : count;
}

Tensor from_raw_data(ElementType type, std::vector<int64_t> shape, const SharedBytes& raw) {
  const DType dtype = storage_type(type);
  const int bits = bit_width(type);
  const size_t size = packed_size(checked_count(shape), bits);
  if (raw.bytes.size() != size) {
    fail("its shape calls for {} bytes, but it has {}", size, raw.bytes.size());
  }
  const bool is_aligned = reinterpret_cast<uintptr_t>(raw.bytes.data()) % size_of(dtype) == 0;
  if (bits >= 8 && dtype != DType::Bool && is_aligned && size > 0) {
    return {dtype, std::move(shape), const_cast<char*>(raw.bytes.data()), {}, raw.owner};
  }
  Tensor tensor(dtype, std::move(shape));
  if (bits < 8) {
    unpack(raw.bytes, bits, tensor);
  } else if (dtype == DType::Bool) {
    std::ranges::transform(raw.bytes, tensor.values<bool>().begin(), [](char c) { return c != 0; });
  } else {
    std::ranges::copy(raw.bytes, static_cast<char*>(tensor.data()));
  }
  return tensor;
}

SharedBytes to_raw_data(const Initializer& initializer) {
  const Tensor& tensor = initializer.tensor;
  if (const int bits = bit_width(initializer.type); bits < 8) {
    const auto packed = std::make_shared<std::string>(pack(tensor, bits));
    return {*packed, packed};
  }
  return {{static_cast<const char*>(tensor.data()), tensor.bytes()},
          std::make_shared<Tensor>(tensor)};
}

}  // namespace ingot::onnx

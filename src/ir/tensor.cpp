#include <fmt/format.h>
#include <fmt/ranges.h>
#include <ingot/error.h>
#include <ingot/tensor.h>

#include <algorithm>
#include <array>
#include <cstdlib>

namespace ingot {
namespace {

constexpr size_t kAlignment = 64;

struct TypeFacts {
  std::string_view name;
  size_t size;
};

constexpr std::array<TypeFacts, 14> kTypes = {{
    {"bool", 1},
    {"int8", 1},
    {"uint8", 1},
    {"int16", 2},
    {"uint16", 2},
    {"int32", 4},
    {"uint32", 4},
    {"int64", 8},
    {"uint64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"float8_e4m3fn", 1},
}};

size_t checked_bytes(DType dtype, const std::vector<int64_t>& shape) {
  if (std::ranges::any_of(shape, [](int64_t extent) { return extent < 0; })) {
    throw Error(fmt::format("the shape {} has a negative extent", shape));
  }
  if (std::ranges::count(shape, 0) > 0) return 0;
  auto bytes = static_cast<int64_t>(size_of(dtype));
  for (int64_t extent : shape) {
    if (__builtin_mul_overflow(bytes, extent, &bytes)) {
      throw OutOfMemory(
          fmt::format("a {} tensor of shape {} is too large for memory", name_of(dtype), shape));
    }
  }
  return static_cast<size_t>(bytes);
}

}  // namespace

size_t size_of(DType dtype) { return kTypes.at(static_cast<size_t>(dtype)).size; }

std::string_view name_of(DType dtype) { return kTypes.at(static_cast<size_t>(dtype)).name; }

Tensor::Tensor(DType dtype, std::vector<int64_t> shape) : dtype_(dtype), shape_(std::move(shape)) {
  const size_t bytes = checked_bytes(dtype_, shape_);
  const size_t blocks = std::max<size_t>(1, (bytes + kAlignment - 1) / kAlignment);
  // glibc's aligned_alloc asks for more than its freed blocks hold, so a loop that keeps anything
  // small between calls would grow by one tensor each time.
  size_t space = (blocks + 1) * kAlignment;
  void* memory = std::malloc(space);
  if (memory == nullptr) {
    throw OutOfMemory(fmt::format("out of host memory for a {} tensor of shape {} ({} bytes)",
                                  name_of(dtype_), shape_, bytes));
  }
  owner_.reset(memory, [](void* block) { std::free(block); });
  data_ = std::align(kAlignment, blocks * kAlignment, memory, space);
}

Tensor::Tensor(DType dtype, std::vector<int64_t> shape, void* data, Device device,
               std::shared_ptr<void> owner)
    : dtype_(dtype),
      shape_(std::move(shape)),
      data_(data),
      device_(device),
      owner_(std::move(owner)) {
  checked_bytes(dtype_, shape_);
}

int64_t Tensor::size() const {
  uint64_t count = 1;  // Unsigned, since the extents before a zero may overflow.
  for (int64_t extent : shape_) count *= static_cast<uint64_t>(extent);
  return static_cast<int64_t>(count);
}

Tensor Tensor::reshaped(std::vector<int64_t> shape) const {
  Tensor result(dtype_, std::move(shape), data_, device_, owner_);
  if (result.size() != size()) {
    throw Error(fmt::format("cannot reshape a tensor from {} to {}", shape_, result.shape_));
  }
  return result;
}

}  // namespace ingot

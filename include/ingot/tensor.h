#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

namespace ingot {

/// F8 is E4M3FN. It serves only inside an engine: a model's 8-bit floats come and go as U8.
enum class DType : uint8_t { Bool, I8, U8, I16, U16, I32, U32, I64, U64, F16, BF16, F32, F64, F8 };

/// Bytes in one element.
size_t size_of(DType dtype);
/// The name that NumPy uses, such as "float32".
std::string_view name_of(DType dtype);
constexpr bool is_float(DType dtype) { return dtype >= DType::F16; }

/// Where memory lives, or where an engine runs.
struct Device {
  enum class Kind : uint8_t { Cpu, Cuda };
  Kind kind = Kind::Cpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

/// A dense row-major array. Copies share the memory.
class Tensor {
 public:
  Tensor() = default;
  /// Allocates uninitialised host memory, aligned to 64 bytes.
  Tensor(DType dtype, std::vector<int64_t> shape);
  /// Refers to existing memory, which `owner`, if given, keeps alive.
  Tensor(DType dtype, std::vector<int64_t> shape, void* data, Device device = {},
         std::shared_ptr<void> owner = nullptr);

  DType dtype() const { return dtype_; }
  const std::vector<int64_t>& shape() const { return shape_; }
  Device device() const { return device_; }
  /// The number of elements.
  int64_t size() const;
  size_t bytes() const { return static_cast<size_t>(size()) * size_of(dtype_); }
  void* data() const { return data_; }

  /// The elements of a host tensor. `T` must have the size of the tensor's type.
  template <class T>
  std::span<T> values() const {
    return {static_cast<T*>(data_), static_cast<size_t>(size())};
  }

  /// The same memory under another shape with as many elements.
  Tensor reshaped(std::vector<int64_t> shape) const;

 private:
  DType dtype_ = DType::F32;
  std::vector<int64_t> shape_;
  void* data_ = nullptr;
  Device device_;
  std::shared_ptr<void> owner_;
};

}  // namespace ingot

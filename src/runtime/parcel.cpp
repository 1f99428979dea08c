#include "runtime/parcel.h"

#include <cstring>

namespace ingot::runtime {
namespace {

constexpr size_t kCapacity = size_t{64} << 10;
constexpr size_t kAlignment = 256;

}  // namespace

void* Parcel::add(const Tensor& tensor) {
  const size_t bytes = tensor.bytes();
  const size_t offset = (on_host_.size() + kAlignment - 1) / kAlignment * kAlignment;
  if (bytes > kSmallTensorBytes || offset + bytes > kCapacity) return nullptr;
  if (!on_device_) on_device_ = backend_.allocate(kCapacity);
  on_host_.resize(offset + bytes);
  std::memcpy(on_host_.data() + offset, tensor.data(), bytes);
  return static_cast<std::byte*>(on_device_.get()) + offset;
}

void Parcel::upload(plan::Stream& stream) const {
  if (!on_host_.empty()) stream.upload(on_device_.get(), on_host_.data(), on_host_.size());
}

}  // namespace ingot::runtime

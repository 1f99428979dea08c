#include "runtime/parcel.h"

#include <algorithm>

namespace ingot::runtime {
namespace {

/// A larger tensor takes longer to pack than a transfer takes to start.
constexpr size_t kLargestPart = size_t{16} << 10;
constexpr size_t kCapacity = size_t{64} << 10;
constexpr size_t kAlignment = 256;

}  // namespace

void Parcel::clear() {
  on_host_.clear();
  parts_.clear();
}

void* Parcel::add(const Tensor& tensor) {
  const size_t bytes = tensor.bytes();
  const size_t offset = (on_host_.size() + kAlignment - 1) / kAlignment * kAlignment;
  if (bytes > kLargestPart || offset + bytes > kCapacity) return nullptr;
  if (!on_device_) on_device_ = backend_.allocate(kCapacity);
  on_host_.resize(offset + bytes);
  parts_.push_back({{static_cast<std::byte*>(tensor.data()), bytes}, offset});
  return static_cast<std::byte*>(on_device_.get()) + offset;
}

void Parcel::upload(plan::Stream& stream) {
  if (parts_.empty()) return;
  for (const Part& part : parts_) std::ranges::copy(part.memory, &on_host_[part.offset]);
  stream.upload(on_device_.get(), on_host_.data(), on_host_.size());
}

void Parcel::download(plan::Stream& stream) {
  if (!parts_.empty()) stream.download(on_host_.data(), on_device_.get(), on_host_.size());
}

void Parcel::unpack() const {
  for (const Part& part : parts_) {
    std::copy_n(&on_host_[part.offset], part.memory.size(), part.memory.data());
  }
}

}  // namespace ingot::runtime
